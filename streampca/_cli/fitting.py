"""The commands that fit data, or prepare to. Every output is checked before the long work."""

import json
import warnings
from pathlib import Path
from typing import Any

from streampca._api import functions as api
from streampca._cli import data as inputs
from streampca._cli.cluster import running
from streampca._cli.outputs import held, job_options, outputs, remote
from streampca._cli.report import check_page, write_page
from streampca._cli.settings import COMMANDS, Settings
from streampca._errors import PlanError
from streampca._labels.grid import template
from streampca._labels.lookup import look_up
from streampca._labels.table import as_table, coords_on
from streampca._locations.locate import locate
from streampca._locations.location import Location
from streampca._models.statistics import Statistics
from streampca._options import FitOptions
from streampca._store.bundle import check_bundle, is_bundle
from streampca._store.checkpoint import MANIFEST, discard_checkpoint
from streampca._store.eigenvec import eigenval_beside, is_eigenvec
from streampca._store.files import NETCDF, check_vector_column, format_of
from streampca._store.obsm import require_free_genes
from streampca._store.output import check_output, unfinished
from streampca._store.ownership import exists_error


def fit(settings: Settings) -> None:
    data, options = inputs.open_for_fit(settings)
    if settings.arguments.scores and isinstance(data, Statistics):
        raise PlanError(
            "Statistics hold no samples to score. Run `streampca transform` on the data."
        )
    with held(outputs(settings, "model", "scores", "report", "checkpoint")) as places:
        _fit(settings, data, FitOptions(**options), places)


def _fit(settings: Settings, data: Any, options: FitOptions, places: dict[str, Location]) -> None:
    arguments = settings.arguments
    # A run that died after saving its model left its checkpoint, and owns what it wrote.
    is_resumed = "checkpoint" in places and places["checkpoint"].get(MANIFEST) is not None
    overwrite = arguments.overwrite or (is_resumed and is_bundle(places["model"]))
    check_bundle(places["model"], "model", overwrite)
    is_plink = "scores" in places and is_eigenvec(places["scores"])
    if arguments.scores:
        check_output(places["scores"], overwrite)
        if is_plink:
            beside = eigenval_beside(arguments.scores or "")
            check_output(locate(beside, settings.input.storage_options), overwrite)
        _check_scores(places["scores"], data, options, arguments.vector_column)
        if options.top_features and places["scores"].name.lower().endswith(".h5ad"):
            require_free_genes(Path(places["scores"].name), overwrite)
    elif arguments.vector_column:
        raise PlanError("vector_column is a form of the scores. Give --scores too.")
    if arguments.report:
        check_page(places["report"], overwrite)
    if arguments.color:
        if not arguments.report or isinstance(data, Statistics):
            raise PlanError("color is for the scores in a report. Give --report, and the data.")
        look_up(arguments.color, data, "color")
    shows_rows = (
        arguments.color
        or "feature" in getattr(data, "coords", ())
        or "band" in getattr(data, "dims", ())
    )

    unfinished_scores = unfinished(places["scores"]) if arguments.scores else None
    with running(settings.cluster, places.get("checkpoint"), unfinished_scores):
        model, scores = api.fit_and_score(
            data,
            options,
            places.get("checkpoint"),
            arguments.progress,
            wants_scores=bool(arguments.scores or (arguments.report and shows_rows)),
            orient=arguments.orient,
            flip=arguments.flip or (),
            whiten=bool(arguments.whiten),
            # plink2's vectors are those of the filled calls, as the fit saw them.
            missing="fill_mean" if is_plink and options.missing == "fill_mean" else None,
        )
        if overwrite and not arguments.overwrite:
            earlier: Any = api.load(arguments.model, **remote(settings))
            if not earlier.explained_variance.equals(model.explained_variance):
                raise exists_error(places["model"])
        else:
            model.save(arguments.model, overwrite=overwrite, **remote(settings))
        if arguments.scores:
            api.write(
                scores,
                arguments.scores,
                vector_column=arguments.vector_column,
                overwrite=overwrite,
                progress=arguments.progress,
                **remote(settings),
            )
    if arguments.report:
        # Reading the scores back costs less than computing them again.
        is_readable = arguments.scores and format_of(places["scores"]) in (None, NETCDF)
        scores = inputs.open_scores(settings, model._metadata) if is_readable else scores
        write_page(places["report"], model, scores, arguments)
    if arguments.checkpoint and not isinstance(data, Statistics):
        discard_checkpoint(places["checkpoint"])
    print(model._summary()._replace(warnings=[]).as_text(most_rows=20))


def _check_scores(
    target: Location, data: Any, options: FitOptions, vector_column: str | None
) -> None:
    """Whether the format suits the samples shows before any model exists."""
    check_vector_column(form := format_of(target), vector_column)
    if form:
        with warnings.catch_warnings(action="ignore"):  # The fit will give them.
            table = as_table(data, options)
        coords = coords_on(table.holder, table.sample_dims).coords
        scores = template((*table.sample_shape, 1), (*table.sample_dims, "mode"), coords, {})
        form.check(scores.to_dataset(name="scores"), Path(target.name))


def plan(settings: Settings) -> None:
    data, options = inputs.open_for_fit(settings)
    with running(settings.cluster):
        planned = api.plan(data, **options)
    print(json.dumps(planned.to_dict(), indent=2) if settings.arguments.json else planned)


def accumulate(settings: Settings) -> None:
    arguments = settings.arguments
    data = inputs.open_input(settings, settings.fit.label_names)
    data = inputs.select_part(data, settings) if arguments.part else data
    keys = [key for key in COMMANDS["accumulate"].optional if hasattr(settings.fit, key)]
    options = {key: getattr(settings.fit, key) for key in keys}
    options |= job_options(settings)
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
