"""The benchmark's suites, one for each test of chance."""

from functools import partial

from bench.calibration import coupled, limits, modes, regression
from bench.calibration.rates import Calibration, report
from bench.measure import Bench

CALIBRATIONS = {
    "regress": regression.CALIBRATION,
    "rule-n": modes.RULE_N,
    "errors": modes.ERRORS,
    "coupled": coupled.CALIBRATION,
    "limits": limits.CALIBRATION,
}


def _run(calibrations: list[Calibration], bench: Bench) -> None:
    for calibration in calibrations:
        report(calibration, bench.shrink)


SUITES = {
    "calibration": partial(_run, list(CALIBRATIONS.values())),
    **{f"calibration-{name}": partial(_run, [each]) for name, each in CALIBRATIONS.items()},
}
