"""The commands of the other analyses."""

import inspect
from dataclasses import replace
from typing import Any

from streampca._api.functions import write
from streampca._cli import data as inputs
from streampca._cli.applying import in_real_parts
from streampca._cli.cluster import running
from streampca._cli.outputs import held, job_options, outputs, remote
from streampca._cli.report import check_page, write_result_page
from streampca._cli.settings import COMMANDS, Settings
from streampca._methods.coupled import cca, mca
from streampca._methods.dmd import dmd
from streampca._methods.extended import extended
from streampca._methods.hilbert import hilbert
from streampca._methods.mnf import mnf
from streampca._methods.pop import pop
from streampca._methods.spod import spod
from streampca._methods.tica import tica
from streampca._store.bundle import check_bundle
from streampca._store.checkpoint import discard_checkpoint
from streampca._store.output import check_output

METHODS: dict[str, Any] = {
    each.__name__: each for each in (mca, cca, extended, hilbert, pop, mnf, tica, dmd, spod)
}


def analyse(name: str, settings: Settings) -> None:
    """A method's own parameters are the flags of the same names."""
    arguments = settings.arguments
    keys = set(inspect.signature(METHODS[name]).parameters) & set(COMMANDS[name].optional)
    own = {key: getattr(arguments, key) for key in keys if hasattr(arguments, key)}
    if own.get("noise"):
        of_noise = replace(arguments, input=arguments.noise)
        own["noise"] = inputs.open_input(settings._replace(arguments=of_noise), [])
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
    with held(outputs(settings, "model", "scores", "report", "checkpoint")) as places:
        check_bundle(places["model"], "model", arguments.overwrite)
        if arguments.scores:
            check_output(places["scores"], arguments.overwrite)
        if arguments.report:
            check_page(places["report"], arguments.overwrite)
        with running(settings.cluster, places.get("checkpoint")):
            result = METHODS[name](*data, **own, **options, **job_options(settings))
            result.save(arguments.model, overwrite=arguments.overwrite, **remote(settings))
            has_scores = "scores" in COMMANDS[name].optional and (
                arguments.scores or arguments.report
            )
            scores = result.transform(x) if has_scores else None
            if arguments.scores:
                writing: dict[str, Any] = {
                    "overwrite": arguments.overwrite,
                    "progress": arguments.progress,
                }
                write(in_real_parts(scores), arguments.scores, **writing, **remote(settings))
            if arguments.report:
                write_result_page(places["report"], result, scores, arguments)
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
