"""A model as one HTML page that needs nothing else to open."""

import base64
import io
import warnings
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._cli.settings import Arguments
from streampca._display import score_plots
from streampca._display.plots import Canvas
from streampca._display.summary import Summary
from streampca._errors import LayoutError, PlanError, require
from streampca._labels.text_labels import as_typed
from streampca._locations.bucket import Bucket
from streampca._locations.location import Folder, Location
from streampca._locations.lock import confirm_lock, guarded, refuse_website
from streampca._models.labelling import is_whitened, mode_positions
from streampca._models.pca_model import PCAModel
from streampca._models.result import Result
from streampca._store.draft import workplace
from streampca._store.files import refuse_unless_file
from streampca._store.ownership import exists_error, foreign_error
from streampca._version import VERSION

_MOST_LOADINGS, _MOST_CLASSES = 200, 12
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
    shown, scores = rotated or model, None if scores is None else _like_maps(scores, model, rotated)
    parts: dict[str, Any] = {
        "summary": summary,
        "rotated": rotated and rotated._summary(),
        "options": {key: x for key, x in model._metadata.options.items() if x is not None},
        "scree": _png(model.plot_scree(effective)),
        "modes": _png(shown.plot_modes(k, select=arguments.level)),
    }
    color = arguments.color
    if color and scores is None:
        raise PlanError("color needs the scores. Give them with --scores.")
    if model._metadata.is_table and not model._decomposition.is_lazy:
        parts["loadings"] = _loadings(shown, k)
        color = color or (None if scores is None else _only_classes(scores))
        if len(shown.explained_variance) > 1 and (scores is None or scores.sizes["mode"] > 1):
            parts["biplot"] = _png(shown.plot_biplot(scores, color=color))
    if scores is not None:
        scores = (
            score_plots.for_drawing(scores.isel(mode=slice(max(k, 3)))) if color is None else scores
        )
        if composite := score_plots.composite(scores):
            parts["composite"] = _png(composite)
        parts["scores"] = _png(shown.plot_scores(scores, k, color=color))
    _render(page, **parts)


def _loadings(model: Any, k: int) -> dict[str, Any]:
    """Of many columns, those that weigh most."""
    components = model.components[:k].fillna(0)
    order = np.argsort(-(components**2).sum("mode").values, kind="stable")
    kept = components[:, np.sort(order[:_MOST_LOADINGS])]
    rows = [
        [str(name), *(f"{x:.3f}" for x in values)]
        for name, values in zip(kept["feature"].values, kept.values.T)
    ]
    header = ["column", *(f"mode {mode}" for mode in kept["mode"].values)]
    return {"rows": [header, *rows], "of": components.shape[1]}


def _only_classes(scores: xr.DataArray) -> str | None:
    """If one label sorts the samples into a few classes, it is the one to colour them by."""
    found = [
        str(name)
        for name, x in scores.coords.items()
        if x.dims == scores.dims[:1]
        and x.dtype.kind in "OUb"
        and not str(name).endswith(as_typed(""))
        and 1 < len(pd.unique(x.values)) <= min(_MOST_CLASSES, x.size / 2)
    ]
    return found[0] if len(found) == 1 else None


def write_analysis_page(page: Location, summary: Summary, figure: Any) -> None:
    _render(page, summary=summary, modes=_png(figure))


def write_result_page(
    page: Location, result: Any, scores: xr.DataArray | None, arguments: Arguments
) -> None:
    k = {"k": arguments.modes} if arguments.modes else {}
    figures = {"modes": result.plot_modes(**k, select=arguments.level)}
    figures["spectrum"] = result._spectrum(Canvas()) if isinstance(result, Result) else None
    if scores is not None:
        scores = score_plots.for_drawing(scores.isel(mode=slice(max(arguments.modes or 4, 3))))
        figures |= {
            "scores": result.plot_scores(scores, **k),
            "composite": score_plots.composite(scores),
        }
    _render(page, summary=result._summary(), **{key: _png(x) for key, x in figures.items() if x})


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
    scores = scores.assign_coords(mode=mode_positions(scores, len(model.explained_variance)) + 1)
    deviation = model.explained_variance.sel(mode=scores["mode"]) ** 0.5
    scores = scores * deviation if is_whitened(scores, model._metadata) else scores
    if rotated is not None:
        deviation = rotated.explained_variance**0.5
        if (k := len(deviation)) > scores.sizes["mode"]:
            raise LayoutError(f"Rotating {k} modes needs the scores of all of them.")
        mixing = rotated._modes.from_principal_scores()
        scores = scores.isel(mode=slice(0, k)).transpose(..., "mode")
        scores = scores.copy(data=scores.data @ mixing)
    scores = (scores / deviation.where(deviation > 0, np.inf)).drop_attrs(deep=False)
    return scores.assign_coords(whitened=True)


def _png(figure: Any) -> str:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The table has the name in full.
        figure.savefig(buffer, format="png", dpi=110, bbox_inches="tight")
    require("matplotlib.pyplot", "plot", "A report").close(figure)
    return base64.b64encode(buffer.getvalue()).decode()
