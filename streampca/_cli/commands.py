"""The function behind each command."""

from collections.abc import Callable
from functools import partial

from streampca._cli import (
    analyses,
    applying,
    demo,
    describing,
    diagnosing,
    fitting,
    regression,
    studies,
)
from streampca._cli.settings import Settings

RUNNERS: dict[str, Callable[[Settings], None]] = {
    "fit": fitting.fit,
    "plan": fitting.plan,
    "accumulate": fitting.accumulate,
    "merge": fitting.merge,
    "transform": applying.transform,
    "reconstruct": applying.reconstruct,
    "diagnostics": diagnosing.diagnostics,
    "export": applying.export,
    "info": describing.info,
    "report": describing.report,
    "regress": regression.regress,
    **{name: partial(analyses.analyse, name) for name in analyses.METHODS},
    "fit-by": studies.fit_by,
    "compare": studies.compare,
    "update": studies.update,
    "demo": demo.demo,
}
