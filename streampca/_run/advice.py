"""The options that each kind of call takes, so that no message advises one that it would refuse."""

from typing import NamedTuple


class Accepted(NamedTuple):
    missing: tuple[str, ...]  # What it can do about gaps.
    solvers: tuple[str, ...] = ()  # Those worth advising, the best first.
    modes: str | None = None  # The option that sets how many modes are sought.
    is_estimator: bool = False  # These have no memory_limit, standardize or max_passes.


_DROPPING = ("drop_samples", "drop_features")
FIT = Accepted(
    (*_DROPPING, "iterate", "fill_mean"), ("covariance", "gram", "randomized"), "n_components"
)
LAZY_FIT = Accepted(("fill_mean",), (), "n_components")
STATISTICS = Accepted(_DROPPING, ("covariance", "sketch"))
FIT_OF_STATISTICS = Accepted((), (), "n_components")
REGRESSION = Accepted(_DROPPING)
ANALYSIS = Accepted((*_DROPPING, "fill_mean"), (), "n_pcs")
SPECTRA = Accepted((*_DROPPING, "fill_mean"))
ESTIMATOR = Accepted((), (), "n_components", is_estimator=True)
