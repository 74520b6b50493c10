"""The commands that write what a saved model makes of data, or its own maps."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import xarray as xr

from streampca._api import functions as api
from streampca._cli import data as inputs
from streampca._cli.cluster import running
from streampca._cli.places import outputs, remote
from streampca._cli.report import (
    rotated_as_asked,
)
from streampca._cli.settings import RESULTS, Settings
from streampca._errors import PlanError, listing
from streampca._locations.locate import locate
from streampca._locations.location import Location
from streampca._matrix.identity import Identity
from streampca._matrix.vouching import Watch
from streampca._models.analyses import CoupledModel, Field, Result, real_parts
from streampca._models.model import PCAModel
from streampca._options import checked, choice
from streampca._run import scheduler
from streampca._store.draft import Draft
from streampca._store.files import format_of
from streampca._store.output import check_output
from streampca._store.ownership import refuse_inputs
from streampca._store.results import as_dataset


def export(settings: Settings) -> None:
    model, asked = _chosen_modes(settings), settings.arguments.what
    found = _of_analysis(model, asked) if isinstance(model, Result) else _of_pca(model, asked)
    _write(settings, found, outputs(settings, "output")["output"])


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


def _variances(model: Any) -> xr.Dataset:
    found = [model.explained_variance, model.explained_variance_ratio]
    found += [model.north_errors()] if isinstance(model, PCAModel) else []
    return xr.Dataset({each.name: each for each in found})


def transform(settings: Settings) -> None:
    arguments, model = settings.arguments, _chosen_modes(settings)
    if isinstance(model, CoupledModel):
        if arguments.side is None:
            raise PlanError(
                "This model has two fields. Say which the input is: --side left or right."
            )
        model = getattr(model, arguments.side)

    def scores(data: Any) -> Any:
        if not isinstance(model, Result | Field):
            return model.transform(data, whiten=arguments.whiten, **_usage(settings))
        found = model.transform(data)  # type: ignore[union-attr]
        return xr.Dataset(real_parts(found, "scores")) if found.dtype.kind == "c" else found

    _apply(settings, model, scores)


def reconstruct(settings: Settings) -> None:
    model = _chosen_modes(settings)
    if isinstance(model, Result):
        raise PlanError("Only the model of a fit reconstructs its data. Use transform or export.")
    if settings.arguments.modes:  # They ask for the part that these modes explain.
        model = model._smoothing()
    _apply(settings, model, partial(model.reconstruct, **_usage(settings)))


def diagnostics(settings: Settings) -> None:
    model, level = _chosen_modes(settings), settings.projection.level
    if isinstance(model, Result):
        raise PlanError("Only the model of a fit has diagnostics. Use transform or export.")
    limits = model.limits(level)
    if limits.to_dataarray().isnull().all():
        raise PlanError(f"This model has no limits. {limits['t2'].attrs['reason']} See --modes.")
    data = inputs.open_as_fitted(settings, model._metadata)
    target = outputs(settings, "output")["output"]
    check_output(target, settings.arguments.overwrite)
    with running(settings.cluster, Draft(target).work):
        found = model.diagnostics(data, **_usage(settings))
        if form := format_of(target):
            form.check(as_dataset(found), Path(target.name))
        # Two numbers for each sample are held, so that counting them takes no second read.
        identity = Identity([x.data for x in found.data_vars.values() if x.chunks])
        scheduler.check_workers(identity.local_paths)
        with Watch(identity).over_a_job():
            flagged = _with_flags(found.compute(), limits)
        _write(settings, flagged, target)
    for name in map(str, limits):
        print(_verdict(name, flagged, float(limits[name]), level))


def _with_flags(found: xr.Dataset, limits: xr.Dataset) -> xr.Dataset:
    flagged = found.assign_attrs(level=limits.attrs["level"])
    for name, limit in limits.items():
        flagged[name].attrs["limit"] = float(limit)
        attrs = {"flag_values": [0, 1], "flag_meanings": "not_over over"}
        flagged[f"{name}_over"] = (
            found[name].dims,
            (found[name].data > float(limit)).astype("i1"),
            attrs,
        )
    flagged.encoding = found.encoding
    return flagged


def _verdict(name: str, flagged: xr.Dataset, limit: float, level: float) -> str:
    if math.isnan(limit):
        return f"{name}: no limit, so no sample is flagged"
    n_over, n_judged = int(flagged[f"{name}_over"].sum()), int(flagged[name].count())
    text = f"{name}: {n_over:,} of {n_judged:,} samples are over the limit of {limit:.6g}, where "
    text += f"chance would give {(1 - level) * n_judged:,.1f}"
    if n_left := flagged[name].size - n_judged:
        text += f"; {n_left:,} more have too few values to be judged"
    return text


def _usage(settings: Settings) -> dict[str, Any]:
    baseline, missing = settings.projection.baseline, settings.projection.missing
    return {"baseline": baseline, "missing": missing, "device": settings.fit.device}


def _apply(settings: Settings, model: Any, method: Callable[[Any], Any]) -> None:
    data = inputs.open_as_fitted(settings, model._metadata)
    target = outputs(settings, "output")["output"]
    with running(settings.cluster, Draft(target).work):
        if settings.projection.baseline == "own":  # It reads the data before anything is written.
            check_output(target, settings.arguments.overwrite)
        _write(settings, method(data), target)


def _chosen_modes(settings: Settings) -> Any:
    arguments, model = settings.arguments, inputs.load_model(settings)
    if isinstance(model, Result):
        if arguments.modes or arguments.varimax or arguments.promax or arguments.whiten:
            raise PlanError(f"The modes of {model._kind} cannot be cut, rotated or whitened.")
        if settings.projection.baseline != "model" or settings.projection.missing:
            raise PlanError(
                f"Only the model of a fit takes a baseline or missing, not {model._kind}."
            )
        return model
    model = model.truncate(arguments.modes) if arguments.modes else model
    return rotated_as_asked(model, arguments) or model


def _write(settings: Settings, result: Any, target: Location) -> None:
    arguments = settings.arguments
    refuse_inputs(target, [locate(arguments.model, settings.input.storage_options).name])
    writing: dict[str, Any] = {"overwrite": arguments.overwrite, "progress": arguments.progress}
    api.write(result, arguments.output, **writing, **remote(settings))
    sizes = ", ".join(f"{dim}: {size:,}" for dim, size in result.sizes.items())
    print(f"Wrote {target.name} ({sizes})")
