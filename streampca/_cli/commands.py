"""What each command does. Every output is checked before any long work starts."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import xarray as xr

from streampca._api import functions as api
from streampca._cli import data as inputs
from streampca._cli.analyses import scores_of
from streampca._cli.cluster import running
from streampca._cli.demo import demo
from streampca._cli.places import held, outputs, remote
from streampca._cli.report import (
    check_page,
    effective_samples,
    rotated_as_asked,
    write_analysis_page,
    write_page,
)
from streampca._cli.settings import COMMANDS, RESULTS, Settings
from streampca._errors import FormatError, PlanError, listing
from streampca._labels.grid import template
from streampca._labels.packing import jsonable
from streampca._labels.table import as_table, coords_on
from streampca._locations.locate import is_url, locate
from streampca._locations.location import Location
from streampca._models.analyses import CoupledModel, Field, Result
from streampca._models.model import PCAModel
from streampca._models.statistics import Statistics
from streampca._options import FitOptions, checked, choice
from streampca._sources.opening import open_data
from streampca._store.bundle import check_bundle, is_bundle
from streampca._store.checkpoint import MANIFEST, discard_checkpoint
from streampca._store.draft import Draft
from streampca._store.files import NETCDF, format_of
from streampca._store.output import check_output
from streampca._store.ownership import exists_error, refuse_inputs

__all__ = [
    "accumulate",
    "demo",
    "export",
    "fit",
    "info",
    "merge",
    "plan",
    "reconstruct",
    "report",
    "transform",
]


def fit(settings: Settings) -> None:
    data, options = inputs.open_for_fit(settings)
    if settings.arguments.scores and isinstance(data, Statistics):
        raise PlanError(
            "Statistics hold no samples to score. Run `streampca transform` on the data."
        )
    with held(outputs(settings, "model", "scores", "report", "checkpoint")) as places:
        _fit(settings, data, options, places)


def _fit(
    settings: Settings, data: Any, options: dict[str, Any], places: dict[str, Location]
) -> None:
    arguments = settings.arguments
    # A run that died after saving its model left its checkpoint, and owns what it wrote.
    is_resumed = "checkpoint" in places and places["checkpoint"].get(MANIFEST) is not None
    overwrite = arguments.overwrite or (is_resumed and is_bundle(places["model"]))
    check_bundle(places["model"], "model", overwrite)
    if arguments.scores:
        check_output(places["scores"], overwrite)
        _check_scores(places["scores"], data, FitOptions(**options))
    if arguments.report:
        check_page(places["report"], overwrite)

    with running(settings.cluster, places.get("checkpoint")):
        model, scores = api.fit_and_score(
            data,
            FitOptions(**options),
            places.get("checkpoint"),
            arguments.progress,
            wants_scores=bool(arguments.scores),
            orient=arguments.orient,
            flip=arguments.flip or (),
            whiten=arguments.whiten,
        )
        if overwrite and not arguments.overwrite:
            earlier = api.load(arguments.model, **remote(settings))
            if not earlier.explained_variance.equals(model.explained_variance):
                raise exists_error(places["model"])
        else:
            model.save(arguments.model, overwrite=overwrite, **remote(settings))
        if arguments.scores:
            api.write(
                scores,
                arguments.scores,
                overwrite=overwrite,
                progress=arguments.progress,
                **remote(settings),
            )
    is_readable = format_of(places["scores"]) in (None, NETCDF) if arguments.scores else True
    if arguments.report:
        write_page(places["report"], model, _scores(settings) if is_readable else scores, arguments)
    if arguments.checkpoint and not isinstance(data, Statistics):
        discard_checkpoint(places["checkpoint"])
    is_dated = is_readable and model._metadata.findings.get("period")
    effective = effective_samples(None, model, _scores(settings)) if is_dated else None
    print(model._summary(effective)._replace(warnings=[]).as_text(most_rows=20))


def _check_scores(target: Location, data: Any, options: FitOptions) -> None:
    """Whether the format suits the samples shows before any model exists."""
    if form := format_of(target):
        with warnings.catch_warnings(action="ignore"):  # The fit will give them.
            table = as_table(data, options)
        dims, coords = (
            (*table.sample_dims, "mode"),
            coords_on(table.holder, table.sample_dims).coords,
        )
        scores = template((*table.sample_shape, 1), dims, coords, {})
        form.check(scores.to_dataset(name="scores"), Path(target.name))


def export(settings: Settings) -> None:
    arguments, model = settings.arguments, _chosen_modes(settings)
    if isinstance(model, Result):
        every = model.to_dataset()
        wanted = [
            name for name in every if any(what in str(name) for what in arguments.what or [""])
        ]
        if not wanted:
            raise PlanError(
                f"This {model._kind} has no {listing(arguments.what)}, only {listing(every, 20)}."
            )
        return _write(settings, every[wanted])
    parts, asked = (
        [],
        [checked("what", choice(*RESULTS), x) for x in arguments.what or ["patterns"]],
    )
    for what in asked:
        found = _variances(model) if what == "variances" else getattr(model, what)
        found = found() if callable(found) else found
        is_named = isinstance(found, xr.Dataset) and len(asked) > 1 and what != "variances"
        parts.append(found.rename({x: f"{what}_{x}" for x in found}) if is_named else found)
    return _write(
        settings,
        xr.merge(parts, compat="override", combine_attrs="drop") if parts[1:] else parts[0],
    )


def _variances(model: Any) -> xr.Dataset:
    found = [model.explained_variance, model.explained_variance_ratio]
    found += [model.north_errors()] if isinstance(model, PCAModel) else []
    return xr.Dataset({each.name: each for each in found})


def transform(settings: Settings) -> None:
    whiten, device = settings.arguments.whiten, settings.fit.device

    def scores(model: Any, data: Any) -> Any:
        is_pca = not isinstance(model, Result | Field)
        return (
            model.transform(data, whiten=whiten, device=device)
            if is_pca
            else scores_of(model, data)
        )

    _apply(settings, scores)


def reconstruct(settings: Settings) -> None:
    if isinstance(_load_model(settings), Result):
        raise PlanError("Only the model of a fit reconstructs its data. Use transform or export.")
    _apply(settings, lambda model, data: model.reconstruct(data, device=settings.fit.device))


def plan(settings: Settings) -> None:
    data, options = inputs.open_for_fit(settings)
    with running(settings.cluster):
        planned = api.plan(data, **options)
    print(json.dumps(planned.to_dict(), indent=2) if settings.arguments.json else planned)


def info(settings: Settings) -> None:
    loaded = api.load(settings.arguments.model, **remote(settings))
    if isinstance(loaded, Result):
        found = {"version": 1, "kind": loaded._kind, **loaded._facts, **loaded._values}
        print(json.dumps(jsonable(found), indent=2) if settings.arguments.json else loaded)
        return
    metadata, is_model = loaded._metadata, isinstance(loaded, PCAModel)
    effective = effective_samples(settings.arguments.effective_samples, loaded, _scores(settings))
    if not settings.arguments.json:
        print((loaded._summary(effective) if is_model else loaded._summary()).as_text(most_rows=50))
        return
    found = {
        "version": 1,
        "kind": "model" if is_model else "statistics",
        "source": metadata.source,
        "n_samples": loaded.n_samples if is_model else loaded.count,
        "n_features": metadata.grid.size,
        "options": metadata.options,
    }
    if is_model:
        errors = loaded.north_errors(effective)
        per_mode = (
            loaded.explained_variance,
            loaded.explained_variance_ratio,
            errors,
            errors["separated"],
        )
        found |= {array.name: array.values.tolist() for array in per_mode}
        found |= {
            "total_variance": loaded.total_variance,
            "solver": metadata.findings["solver"],
            "warnings": metadata.findings["warnings"],
        }
        if metadata.grid.is_dataset and loaded._modes.components.size:
            shares = metadata.grid.shares(loaded._modes.components).T.tolist()
            found["field_share"] = dict(zip(map(str, metadata.grid.templates), shares))
    print(json.dumps(found, indent=2))


def report(settings: Settings) -> None:
    arguments, model = settings.arguments, _load_model(settings)
    stored = PurePosixPath(locate(arguments.model, settings.input.storage_options).name)
    beside = f"{stored.stem}.html" if is_url(arguments.model) else f"{stored.with_suffix('')}.html"
    page = locate(arguments.report or beside, settings.input.storage_options)
    check_page(page, arguments.overwrite)
    if isinstance(model, Result):
        figure = model.plot_modes(arguments.modes or 4, select=arguments.level)  # type: ignore[attr-defined]
        write_analysis_page(page, model._summary(), figure)
    else:
        write_page(page, model, _scores(settings), arguments)
    print(page.name)


def accumulate(settings: Settings) -> None:
    arguments = settings.arguments
    data = inputs.open_input(settings, settings.fit.label_names)
    data = inputs.select_part(data, settings) if arguments.part else data
    keys = [key for key in COMMANDS["accumulate"].optional if hasattr(settings.fit, key)]
    options = {key: getattr(settings.fit, key) for key in keys}
    options |= {
        "checkpoint": arguments.checkpoint,
        "progress": arguments.progress,
        **remote(settings),
    }
    with held(outputs(settings, "statistics", "checkpoint")) as places:
        check_bundle(places["statistics"], "statistics", arguments.overwrite)
        with running(settings.cluster, places.get("checkpoint")):
            statistics = api.accumulate(data, **options)
        statistics.save(arguments.statistics, overwrite=arguments.overwrite, **remote(settings))
        if arguments.checkpoint:
            discard_checkpoint(places["checkpoint"])
    print(statistics)


def merge(settings: Settings) -> None:
    arguments = settings.arguments
    check_bundle(outputs(settings, "statistics")["statistics"], "statistics", arguments.overwrite)
    total = inputs.load_statistics(settings)
    total.save(arguments.statistics, overwrite=arguments.overwrite, **remote(settings))
    print(total)


def _apply(settings: Settings, method: Callable[[Any, Any], Any]) -> None:
    model = _chosen_modes(settings)
    if isinstance(model, CoupledModel):
        if settings.arguments.side is None:
            raise PlanError(
                "This model has two fields. Say which the input is: --side left or right."
            )
        model = getattr(model, settings.arguments.side)
    design, fitted = model._metadata.design, list(model._metadata.grid.templates)
    data = inputs.open_input(settings, design.label_names, fitted)
    with running(settings.cluster, Draft(outputs(settings, "output")["output"]).work):
        _write(settings, method(model, data))


def _chosen_modes(settings: Settings) -> Any:
    arguments, model = settings.arguments, _load_model(settings)
    if isinstance(model, Result):
        if arguments.modes or arguments.varimax or arguments.promax or arguments.whiten:
            raise PlanError(f"The modes of {model._kind} cannot be cut, rotated or whitened.")
        return model
    model = model.truncate(arguments.modes) if arguments.modes else model
    return rotated_as_asked(model, arguments) or model


def _write(settings: Settings, result: Any) -> None:
    arguments, target = settings.arguments, outputs(settings, "output")["output"]
    refuse_inputs(target, [locate(arguments.model, settings.input.storage_options).name])
    writing: dict[str, Any] = {"overwrite": arguments.overwrite, "progress": arguments.progress}
    api.write(result, arguments.output, **writing, **remote(settings))
    print(
        f"Wrote {target.name} "
        f"({', '.join(f'{dim}: {size:,}' for dim, size in result.sizes.items())})"
    )


def _load_model(settings: Settings) -> Any:
    model = api.load(settings.arguments.model, **remote(settings))
    if isinstance(model, Statistics):
        raise FormatError("These are statistics, not a model. Run `streampca fit` on them first.")
    return model


def _scores(settings: Settings) -> Any:
    path = settings.arguments.scores
    return path and open_data(path, variables="scores", **remote(settings))
