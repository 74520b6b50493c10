"""The command that regresses a field on an index."""

from streampca._api.functions import write
from streampca._cli import data as inputs
from streampca._cli.cluster import running
from streampca._cli.outputs import held, job_options, outputs, remote
from streampca._cli.report import check_page, write_analysis_page
from streampca._cli.settings import Settings
from streampca._display import regression
from streampca._methods.regress import regressed
from streampca._store.checkpoint import discard_checkpoint
from streampca._store.output import check_output


def regress(settings: Settings) -> None:
    arguments = settings.arguments
    field, options = inputs.open_for_fit(settings)
    if "missing" not in settings.given:  # Gaps are then taken as they are.
        del options["missing"]
    index = inputs.open_index(settings)
    with held(outputs(settings, "output", "report", "checkpoint")) as places:
        check_output(places["output"], arguments.overwrite)
        if arguments.report:
            check_page(places["report"], arguments.overwrite)
        with running(settings.cluster, places.get("checkpoint")):
            result, model, details = regressed(
                field, index, arguments.lags, arguments.match, options | job_options(settings)
            )
        write(result, arguments.output, overwrite=arguments.overwrite, **remote(settings))
        told = regression.summary(result, model._summary(), details)
        if arguments.report:
            figure = regression.maps(result, model._metadata.grid, arguments.level)
            write_analysis_page(places["report"], told, figure)
        if arguments.checkpoint:
            discard_checkpoint(places["checkpoint"])
    print(told._replace(warnings=[]).as_text())
