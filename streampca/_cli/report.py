"""A model as one HTML page that needs nothing else to open."""

import base64
import io
import warnings
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from streampca._cli.settings import Arguments
from streampca._display.summary import Summary
from streampca._errors import LayoutError, PlanError, require
from streampca._locations.bucket import Bucket
from streampca._locations.location import Folder, Location
from streampca._locations.lock import confirm_lock, guarded, refuse_website
from streampca._models.labelling import is_whitened
from streampca._models.pca_model import PCAModel
from streampca._store.draft import workplace
from streampca._store.files import refuse_unless_file
from streampca._store.ownership import exists_error, foreign_error
from streampca._version import VERSION

_SIGNATURE = b'<meta name="generator" content="streampca'


def check_page(page: Location, overwrite: bool) -> None:
    require("jinja2", "plot", "A report")
    require("matplotlib", "plot", "A report").use("agg")
    refuse_website(page)
    refuse_unless_file(page, "A report")
    start = _start_of(page)
    if start is not None:
        if _SIGNATURE not in start:
            raise foreign_error(page, "report")
        if not overwrite:
            raise exists_error(page)
    (page if isinstance(page, Folder) else workplace(page, is_file=True)).check_writable()


def _start_of(page: Location) -> bytes | None:
    """Return None if nothing is there. A folder has no bytes."""
    if page.entries() or (isinstance(page, Folder) and page.path.is_dir()):
        return b""
    stamp = page.stamp("")
    if stamp is None:
        return None
    found = page.fetch("", 0, 4096) if stamp.size else None
    return bytes(found.data) if found else b""


def write_page(
    page: Location, model: PCAModel, scores: xr.DataArray | None, arguments: Arguments
) -> None:
    k = arguments.modes or arguments.varimax or arguments.promax or 4
    rotated = rotated_as_asked(model, arguments)
    if scores is not None and (
        "mode" not in scores.dims or scores.sizes["mode"] > len(model.explained_variance)
    ):
        raise LayoutError(
            "These scores are not of this model. Write them with `streampca transform`."
        )
    effective = effective_samples(arguments.effective_samples, model, scores)
    summary = model._summary(effective)
    _render(
        page,
        summary=summary,
        rotated=rotated and rotated._summary(),
        options={key: value for key, value in model._metadata.options.items() if value is not None},
        scree=_png(model.plot_scree(effective)),
        modes=_png((rotated or model).plot_modes(k, select=arguments.level)),
        scores=None
        if scores is None
        else _png(model.plot_scores(_like_maps(scores, model, rotated), k)),
    )


def write_analysis_page(page: Location, summary: Summary, figure: Any) -> None:
    _render(page, summary=summary, modes=_png(figure))


def _render(page: Location, **parts: Any) -> None:
    source = files("streampca._cli").joinpath("report.html").read_text("utf-8")
    template = require("jinja2", "plot", "A report").Template(source, autoescape=True)
    text = template.render(version=VERSION, **parts).encode(errors="replace")
    confirm_lock(page)
    if isinstance(page, Bucket):
        folder, key = page.parent()
        guarded(folder, page).put(key, text, {"Content-Type": "text/html; charset=utf-8"})
    else:
        path = Path(page.name)
        Folder(path.parent).put(path.name, text)


def rotated_as_asked(model: Any, arguments: Arguments) -> Any:
    if arguments.varimax and arguments.promax:
        raise PlanError("Give varimax or promax, not both.")
    if arguments.promax:
        return model.promax(arguments.promax)
    return model.varimax(arguments.varimax) if arguments.varimax else None


def effective_samples(given: int | None, model: Any, scores: xr.DataArray | None) -> Any:
    """Scores show how many samples are independent, if the fit could not and they fit in memory."""
    if given or scores is None or model._metadata.sampling() or scores.size > 1e8:
        return given
    with suppress(LayoutError):  # The summary then says that independence is assumed.
        model.north_errors(scores := scores.compute())
        return scores
    return None


def _like_maps(scores: xr.DataArray, model: PCAModel, rotated: Any) -> xr.DataArray:
    """The maps go with scores of unit variance, and may be rotated."""
    deviation = model.explained_variance.sel(mode=scores["mode"]) ** 0.5
    scores = scores * deviation if is_whitened(scores, model._metadata) else scores
    if rotated is not None:
        deviation = rotated.explained_variance**0.5
        if (k := len(deviation)) > scores.sizes["mode"]:
            raise LayoutError(f"Rotating {k} modes needs the scores of all of them.")
        mixing = rotated._modes.from_principal_scores()
        scores = scores.isel(mode=slice(0, k)).transpose(..., "mode")
        scores = scores.copy(data=scores.data @ mixing)
    return (scores / deviation.where(deviation > 0, np.inf)).drop_attrs(deep=False)


def _png(figure: Any) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The table has the name in full.
        figure.savefig(buffer, format="png", dpi=110, bbox_inches="tight")
    require("matplotlib.pyplot", "plot", "A report").close(figure)
    return base64.b64encode(buffer.getvalue()).decode()
