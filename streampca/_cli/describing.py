"""The commands that describe a saved model."""

import json
from pathlib import PurePosixPath
from typing import Any

from streampca._api import functions as api
from streampca._cli import data as inputs
from streampca._cli.outputs import remote
from streampca._cli.report import (
    check_page,
    effective_samples,
    write_page,
    write_result_page,
)
from streampca._cli.settings import Settings
from streampca._errors import PlanError
from streampca._labels.metadata import Metadata
from streampca._labels.packing import jsonable
from streampca._labels.remembering import of_variables
from streampca._locations.locate import is_url, locate
from streampca._models.model import Model
from streampca._models.paired import RealModel
from streampca._models.pca_model import PCAModel
from streampca._models.result import Result


def info(settings: Settings) -> None:
    loaded: Any = api.load(settings.arguments.model, **remote(settings))
    if isinstance(loaded, Result):
        found = {"version": 1, "kind": loaded._kind, **loaded._diagnostics, **loaded._values}
        found["warnings"] = loaded._summary().warnings
        print(json.dumps(jsonable(found), indent=2) if settings.arguments.json else loaded)
        return
    metadata, is_model = loaded._metadata, isinstance(loaded, Model)
    is_pca = isinstance(loaded, PCAModel)
    given, scores = settings.arguments.effective_samples, inputs.open_scores(settings, metadata)
    effective = effective_samples(given, loaded, scores) if is_pca else None
    if not settings.arguments.json:
        print((loaded._summary(effective) if is_pca else loaded._summary()).as_text(most_rows=50))
        return
    found = {
        "version": 1,
        "kind": "model" if is_model else "statistics",
        "source": metadata.source,
        "n_samples": loaded.n_samples if is_model else loaded.count,
        "n_features": metadata.grid.size,
        "options": metadata.options,
        "input": of_variables(metadata),
        "warnings": metadata.diagnostics.get("warnings", []),
    }
    if is_model:
        per_mode = [loaded.explained_variance, loaded.explained_variance_ratio]
        if is_pca:
            errors = loaded.north_errors(effective)
            per_mode += [errors, errors["separated"]]
        found |= {array.name: array.values.tolist() for array in per_mode}
        found |= {
            "total_variance": loaded.total_variance,
            "solver": metadata.diagnostics["solver"],
            "whiten": metadata.whitens,
            "suggested_k": loaded._suggestion(effective)[0] if is_pca else None,
        }
        if "filling" in metadata.diagnostics:
            found["filling"] = _filling(metadata)
        if metadata.grid.is_dataset and not loaded._decomposition.is_lazy:
            shares = metadata.grid.shares(loaded._modes.components).T.tolist()
            found["field_share"] = dict(zip(map(str, metadata.grid.templates), shares))
    print(json.dumps(found, indent=2))


def _filling(metadata: Metadata) -> dict[str, Any]:
    """The error is one number; or for a Dataset, one for each variable."""
    found, grid = metadata.diagnostics["filling"], metadata.grid
    by_name = dict(zip(map(str, grid.templates), found["rms_error"]))
    return {key: found[key] for key in ("modes", "most_modes", "held_out")} | {
        "rms_error": by_name if grid.is_dataset else found["rms_error"][0]
    }


def report(settings: Settings) -> None:
    arguments, model = settings.arguments, inputs.load_model(settings)
    stored = PurePosixPath(locate(arguments.model, settings.input.storage_options).name)
    beside = f"{stored.stem}.html" if is_url(arguments.model) else f"{stored.with_suffix('')}.html"
    page = locate(arguments.report or beside, settings.input.storage_options)
    check_page(page, arguments.overwrite)
    if not isinstance(model, PCAModel):
        if arguments.varimax or arguments.promax:
            raise PlanError("Only the model of a fit can be rotated. Leave out varimax and promax.")
        scores = (
            inputs.open_scores(settings, model._metadata) if isinstance(model, RealModel) else None
        )
        write_result_page(page, model, scores, arguments)
    else:
        write_page(page, model, inputs.open_scores(settings, model._metadata), arguments)
    print(page.name)
