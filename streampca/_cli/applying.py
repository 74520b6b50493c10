"""The commands that write what a saved model makes of data, or its own maps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import xarray as xr

from streampca._api import functions as api
from streampca._cli import data as inputs
from streampca._cli.cluster import running
from streampca._cli.outputs import outputs, remote
from streampca._cli.report import (
    rotated_as_asked,
)
from streampca._cli.settings import RESULTS, Settings
from streampca._errors import PlanError, listing, warn
from streampca._locations.locate import locate
from streampca._locations.location import Location
from streampca._models.coupled import CoupledField, CoupledModel
from streampca._models.model import RotatedModel
from streampca._models.paired import RealModel
from streampca._models.pca_model import PCAModel
from streampca._models.result import Result, real_parts
from streampca._options import checked, choice
from streampca._store.output import check_output, unfinished
from streampca._store.ownership import refuse_inputs


def export(settings: Settings) -> None:
    model, asked = chosen_modes(settings), settings.arguments.what
    if settings.arguments.whiten is not None and asked != ("affine",):
        raise PlanError("Of all that export writes, only --what affine can be whitened.")
    if isinstance(model, Result):
        found = _of_analysis(model, asked)
    else:
        found = _affine(model, settings) if "affine" in (asked or ()) else _of_pca(model, asked)
    write(settings, found, outputs(settings, "output")["output"])


def _of_analysis(model: Result, asked: Sequence[str] | None) -> xr.Dataset:
    every = model.to_dataset()
    wanted = [name for name in every if any(what in str(name) for what in asked or [""])]
    if not wanted:
        raise PlanError(
            f"This {model._kind} has no {listing(asked or ())}, only {listing(every, 20)}."
        )
    return every[wanted]


def _of_pca(model: Any, asked: Sequence[str] | None) -> Any:
    names, parts = [checked("what", choice(*RESULTS), x) for x in asked or ["patterns"]], []
    for what in names:
        found = _variances(model) if what == "variances" else getattr(model, what)
        found = found() if callable(found) else found
        is_named = isinstance(found, xr.Dataset) and len(names) > 1 and what != "variances"
        parts.append(found.rename({x: f"{what}_{x}" for x in found}) if is_named else found)
    return xr.merge(parts, compat="override", combine_attrs="drop") if parts[1:] else parts[0]


def _affine(model: Any, settings: Settings) -> xr.Dataset:
    """scores = x @ W + b, where x has been through the steps that the attributes name."""
    if len(settings.arguments.what) > 1:
        raise PlanError("The affine map is a file of its own. Export the rest to another.")
    matrix, offset = model.affine(whiten=settings.arguments.whiten)
    metadata, coords = model._metadata, {"mode": model.explained_variance["mode"].values}
    if metadata.is_table:
        coords["feature"] = model.mean["feature"].values
    steps = list(metadata.options["preprocess"] or ())
    if steps:
        warn(f"The map is for samples that have been through {listing(steps)}.")
    variables = {"W": (("feature", "mode"), matrix), "b": ("mode", offset)}
    return xr.Dataset(variables, coords, {"preprocess": " ".join(steps)})


def _variances(model: Any) -> xr.Dataset:
    found = [model.explained_variance, model.explained_variance_ratio]
    found += [model.north_errors()] if isinstance(model, PCAModel) else []
    return xr.Dataset({each.name: each for each in found})


def transform(settings: Settings) -> None:
    arguments, model = settings.arguments, chosen_modes(settings)
    if isinstance(model, CoupledModel):
        if arguments.side is None:
            raise PlanError(
                "This model has two fields. Say which the input is: --side left or right."
            )
        model = getattr(model, arguments.side)

    if not hasattr(model, "transform"):
        raise PlanError(f"The modes of {model._kind} give no scores. Use export or report.")

    def scores(data: Any) -> Any:
        if not isinstance(model, Result | CoupledField):
            return model.transform(data, whiten=arguments.whiten, **usage(settings))
        return in_real_parts(model.transform(data, **usage(settings)))  # type: ignore[union-attr]

    _apply(settings, inputs.open_as_fitted(settings, model._metadata), scores)


def in_real_parts(scores: Any) -> Any:
    return xr.Dataset(real_parts(scores, "scores")) if scores.dtype.kind == "c" else scores


def reconstruct(settings: Settings) -> None:
    model = chosen_modes(settings, whole := inputs.load_model(settings))
    if not hasattr(model, "reconstruct"):
        raise PlanError(
            "Only the model of a fit, mnf or tica reconstructs. Use transform or export."
        )
    k = len(whole._modes.variance)
    if (scores := inputs.input_as_scores(settings, model._metadata, k)) is not None:
        if "mode" not in scores.coords:
            warn(f"Took the {scores.sizes['mode']} columns of the input for scores.")
        scores = scores.isel(mode=slice(settings.arguments.modes))
        return _apply(settings, scores, model.inverse_transform)
    if settings.arguments.modes and not isinstance(
        model, Result
    ):  # They ask for the part that these modes explain.
        model = model._smoothing()
    data = inputs.open_as_fitted(settings, model._metadata)
    return _apply(settings, data, partial(model.reconstruct, **usage(settings)))


def usage(settings: Settings) -> dict[str, Any]:
    baseline, missing = settings.projection.baseline, settings.projection.missing
    return {"baseline": baseline, "missing": missing, "device": settings.fit.device}


def _apply(settings: Settings, data: Any, method: Callable[[Any], Any]) -> None:
    target = outputs(settings, "output")["output"]
    with running(settings.cluster, unfinished(target)):
        if settings.projection.baseline == "own":  # It reads the data before anything is written.
            check_output(target, settings.arguments.overwrite)
        write(settings, method(data), target)


def chosen_modes(settings: Settings, loaded: Any = None) -> Any:
    arguments, model = settings.arguments, loaded or inputs.load_model(settings)
    cuts = arguments.modes and not isinstance(model, RealModel)
    changes_modes = cuts or arguments.varimax or arguments.promax
    if isinstance(model, Result) and (changes_modes or arguments.whiten):
        raise PlanError(f"The modes of {model._kind} cannot be cut, rotated or whitened.")
    if isinstance(model, RotatedModel) and changes_modes:
        raise PlanError("These modes are rotated already. Cut or rotate the model of the fit.")
    model = model.truncate(arguments.modes) if arguments.modes else model
    return rotated_as_asked(model, arguments) or model


def write(settings: Settings, result: Any, target: Location) -> None:
    arguments = settings.arguments
    refuse_inputs(target, [locate(arguments.model, settings.input.storage_options).name])
    writing: dict[str, Any] = {"overwrite": arguments.overwrite, "progress": arguments.progress}
    writing["vector_column"] = arguments.vector_column
    api.write(result, arguments.output, **writing, **remote(settings))
    sizes = ", ".join(f"{dim}: {size:,}" for dim, size in result.sizes.items())
    print(f"Wrote {target.name} ({sizes})")
