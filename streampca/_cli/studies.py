"""The commands that fit by groups, compare two models, and bring a fit up to date."""

import math
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from streampca._api import functions as api
from streampca._api import updating
from streampca._cli import data as inputs
from streampca._cli.cluster import running
from streampca._cli.outputs import held, job_options, outputs, remote
from streampca._cli.report import check_page, write_analysis_page
from streampca._cli.settings import OF_PASS, OF_SOLVE, Settings
from streampca._display.summary import Summary
from streampca._errors import FormatError, PlanError
from streampca._locations.locate import locate
from streampca._methods.compare import compare as compare_models
from streampca._methods.groups import fit_by as fit_groups
from streampca._methods.groups import labels_of
from streampca._models.comparing import signs_like
from streampca._models.pca_model import PCAModel
from streampca._models.statistics import Statistics
from streampca._options import FitOptions
from streampca._store.bundle import check_bundle, is_bundle
from streampca._store.checkpoint import discard_checkpoint
from streampca._store.output import check_output
from streampca._store.ownership import refuse_inputs


def fit_by(settings: Settings) -> None:
    arguments = settings.arguments
    if "{}" not in arguments.model or not arguments.by:
        raise PlanError(
            "Give --by, and a MODEL with {} where each label goes, as in 'month-{}.nc'."
        )
    data, options = inputs.open_for_fit(settings)
    labels = labels_of(data, arguments.by, FitOptions(**options))
    paths = [arguments.model.replace("{}", quote(str(label), safe=" ,")) for label in labels]
    models = {
        path: outputs(settings._replace(arguments=replace(arguments, model=path)), "model")
        for path in paths
    }
    with held(outputs(settings, "checkpoint")) as places:
        for each in models.values():
            check_bundle(each["model"], "model", arguments.overwrite)
        with running(settings.cluster, places.get("checkpoint")):
            found = fit_groups(data, arguments.by, **options, **job_options(settings))
            for path, (label, model) in zip(paths, found.items()):
                model.save(path, overwrite=arguments.overwrite, **remote(settings))
                shares = " ".join(f"{x:.1%}" for x in model.explained_variance_ratio.values[:6])
                print(f"{arguments.by}={label!r}: {shares}; wrote {models[path]['model'].name}")
        if arguments.checkpoint:
            discard_checkpoint(places["checkpoint"])


def compare(settings: Settings) -> None:
    arguments = settings.arguments
    a, b = (_loaded(path, settings) for path in (arguments.model, arguments.other))
    found = compare_models(a, b)
    header = ["mode", *(f"with {mode}" for mode in found["mode_2"].values[:10])]
    rows = [
        [str(i), *(f"{x:.3f}" for x in row[:10])]
        for i, row in enumerate(found["congruence"].values, 1)
    ]
    names = [
        locate(path, settings.input.storage_options).name
        for path in (arguments.model, arguments.other)
    ]
    angles = ", ".join(f"{math.degrees(x):.1f}°" for x in found["angles"].values[:10])
    details = {"first": names[0], "second": names[1], "principal angles": angles}
    details["left out"] = "any feature that has values in only one"
    summary = Summary("The congruence of two models' components", details, [header, *rows], [])
    if arguments.report:
        check_page(page := outputs(settings, "report")["report"], arguments.overwrite)
        refuse_inputs(page, names)
        write_analysis_page(
            page, summary, a.plot_comparison(b, arguments.modes or 3, select=arguments.level)
        )
    print(summary.as_text(most_rows=20))


def update(settings: Settings) -> None:
    """The statistics are saved last, so a run that is cut short can simply be repeated."""
    arguments = settings.arguments
    with held(outputs(settings, "statistics", "model", "scores", "checkpoint")) as places:
        old = _loaded(arguments.statistics, settings) if is_bundle(places["statistics"]) else None
        overwrite = arguments.overwrite or old is not None
        check_bundle(places["statistics"], "statistics", overwrite)
        check_bundle(places["model"], "model", overwrite)
        if arguments.scores:
            check_output(places["scores"], overwrite)
        earlier = _loaded(arguments.model, settings) if old and is_bundle(places["model"]) else None
        if not (isinstance(old, Statistics | None) and isinstance(earlier, PCAModel | None)):
            raise FormatError(
                "update takes statistics, and then the model that was fitted to them."
            )
        settings = _as_before(settings, old, earlier)
        data, options = inputs.open_for_fit(settings)
        of_pass = {key: options[key] for key in (*OF_PASS, "memory_limit", "cache_dir", "device")}
        with running(settings.cluster, places.get("checkpoint")):
            how = (FitOptions(**of_pass), places.get("checkpoint"), arguments.progress)
            total = updating.with_new_samples(old, data, *how)
            model = api.fit(total, **{key: options[key] for key in (*OF_SOLVE, "memory_limit")})
            if arguments.orient:
                model = model._signed(model._signs_at(arguments.orient))
            elif earlier:
                model = model._signed(signs_like(earlier._decomposition, model._decomposition))
            whiten = (
                bool(earlier and earlier._metadata.whitens)
                if arguments.whiten is None
                else arguments.whiten
            )
            model = model._whitening() if whiten else model
            scores = (
                _scores(settings, model, data, is_first=old is None) if arguments.scores else None
            )
        model.save(arguments.model, overwrite=overwrite, **remote(settings))
        if scores is not None:
            api.write(
                scores,
                arguments.scores or "",
                overwrite=overwrite,
                progress=False,
                **remote(settings),
            )
        if total is not old:
            total.save(arguments.statistics, overwrite=overwrite, **remote(settings))
        if arguments.checkpoint:
            discard_checkpoint(places["checkpoint"])
    print(model._summary()._replace(warnings=[]).as_text(most_rows=20))
    print(f"Added {total.count - (old.count if old else 0):,} new samples.")


def _as_before(settings: Settings, old: Statistics | None, earlier: Any) -> Settings:
    """What the user does not give again is as it was."""
    if old is None:
        return settings
    kept = updating.recorded_options(old._metadata, [x for x in OF_PASS if x not in settings.given])
    if earlier is not None:
        kept |= updating.recorded_options(
            earlier._metadata, [x for x in OF_SOLVE if x not in settings.given]
        )
    opening = replace(settings.input, **inputs.fitted_options(settings, old._metadata))
    return settings._replace(fit=replace(settings.fit, **kept), input=opening)


def _scores(settings: Settings, model: Any, data: Any, is_first: bool) -> Any:
    scores, path = model.transform(data), settings.arguments.scores or ""
    place = locate(path, settings.input.storage_options)
    if is_first or not (place.entries() or place.stamp("")):
        return scores.compute()
    return updating.extended_scores(inputs.open_scores(settings, model._metadata), scores)


def _loaded(path: str, settings: Settings) -> Any:
    return api.load(path, **remote(settings))
