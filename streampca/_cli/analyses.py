"""The commands of the other analyses."""

from dataclasses import replace
from typing import Any

from streampca._cli import data as inputs
from streampca._cli.cluster import running
from streampca._cli.outputs import held, job_options, outputs, remote
from streampca._cli.report import check_page, write_analysis_page
from streampca._cli.settings import COMMANDS, Settings
from streampca._methods.coupled import cca, mca
from streampca._methods.extended import extended
from streampca._methods.hilbert import hilbert
from streampca._methods.pop import pop
from streampca._store.bundle import check_bundle
from streampca._store.checkpoint import discard_checkpoint

METHODS: dict[str, Any] = {each.__name__: each for each in (mca, cca, extended, hilbert, pop)}


def analyse(name: str, settings: Settings) -> None:
    arguments = settings.arguments
    own = {
        key: getattr(arguments, key)
        for key in ("n_pcs", "lags", "match", "padding")
        if key in COMMANDS[name].optional
    }
    if "lags" in own:
        own["lags"] = own["lags"] or (0, 1)
    if len(arguments.n_pcs or ()) == 1:
        [own["n_pcs"]] = arguments.n_pcs
    if name in ("mca", "cca"):
        (x, left), (y, right) = (
            inputs.open_for_fit(_of_side(settings, side)) for side in ("left", "right")
        )
        shared = {key: left.pop(key) for key in ("sample_weights", "ddof", "n_components")}
        right = {key: value for key, value in right.items() if key not in shared}
        data, options = [x, y], shared | {"left": left, "right": right}
    else:
        x, options = inputs.open_for_fit(settings)
        data = [x]
    with held(outputs(settings, "model", "report", "checkpoint")) as places:
        check_bundle(places["model"], "model", arguments.overwrite)
        if arguments.report:
            check_page(places["report"], arguments.overwrite)
        with running(settings.cluster, places.get("checkpoint")):
            result = METHODS[name](*data, **own, **options, **job_options(settings))
        result.save(arguments.model, overwrite=arguments.overwrite, **remote(settings))
        if arguments.report:
            figure = result.plot_modes(select=arguments.level)
            write_analysis_page(places["report"], result._summary(), figure)
        if arguments.checkpoint:
            discard_checkpoint(places["checkpoint"])
    print(result._summary()._replace(warnings=[]).as_text(most_rows=20))


def _of_side(settings: Settings, side: str) -> Settings:
    """Return the settings as if one of two fields were the input."""
    arguments, fit = settings.arguments, settings.fit
    select = (fit.select or {}) | (getattr(arguments, f"{side}_select") or {})
    variables = getattr(arguments, f"{side}_variables") or settings.input.variables
    return settings._replace(
        arguments=replace(arguments, input=getattr(arguments, side)),
        input=replace(settings.input, variables=variables),
        fit=replace(fit, select=select),
    )
