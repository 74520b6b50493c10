"""Where a fit's arithmetic falls short, fit again with better, or refuse."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from streampca._api.job import Job
from streampca._errors import PlanError
from streampca._labels.metadata import Metadata
from streampca._math.modes import Modes
from streampca._math.moments import Moments
from streampca._math.precision import FARTHEST, are_far
from streampca._run.advice import Accepted

_FARTHEST_OF_ANY = 1e4  # Past this many deviations, a small feature's own mode loses its 1%.


class Imprecise(Exception):
    """Rounding has spoiled a result."""


class Unresolved(Imprecise):
    """Modes are neither right to 1% of themselves nor null."""

    def __init__(self, n_resolved: int) -> None:
        super().__init__(f"mode {n_resolved + 1} is too small for its rounding")
        self.n_resolved = n_resolved


class Rounded(Imprecise):
    """float32 is too coarse for the values that `preprocess` makes."""

    def __init__(self) -> None:
        super().__init__("preprocess gives values far from zero, which float32 rounds")


def preprocesses_in_float32(job: Job) -> bool:
    dtypes = (field.array.dtype for field in job.matrix.fields)
    return bool(job.options.preprocess) and np.dtype(np.float32) in dtypes


def require_precise_steps(job: Job, modes: Modes) -> None:
    """Rounding what `preprocess` makes must not cost the variances 1e-6 of the first."""
    if not preprocesses_in_float32(job):
        return
    size = np.nan_to_num(np.abs(modes.baseline.mean).max(axis=0))
    deviation = np.sqrt(np.nan_to_num(modes.feature_variance))
    largest = (size * np.nan_to_num(modes.factor)).max()
    if (size > _FARTHEST_OF_ANY * deviation).any() or largest > FARTHEST * np.sqrt(
        modes.variance[0]
    ):
        raise Rounded


def has_far_features(moments: Moments) -> bool:
    """Statistics can be scaled later, so any feature may turn out to matter."""
    return are_far(moments.regression, moments.scatter.diagonal())


def next_job(job: Job, found: Imprecise) -> Job:
    """Return the cheapest job that does better, and fits in memory."""
    obstacle = ""
    for changes in _better_ways(job, found):
        with suppress(PlanError):
            return job.redone(str(found), precision="double", **changes)
        obstacle = ", and no more precise way to fit it has room in memory"
    text = f"The {job.plan.solver} solver falls short, as {found}{obstacle}."
    ways = _fewer_modes(found, job.metadata, job.accepted)
    if obstacle and not job.accepted.is_estimator:
        ways.append("raise memory_limit")
    raise PlanError(f"{text} To go on, {', or '.join(ways or ['fit fewer features'])}.")


def refusal_of_statistics(n_resolved: int, metadata: Metadata, accepted: Accepted) -> PlanError:
    found = Unresolved(n_resolved)
    ways = _fewer_modes(found, metadata, accepted)
    if accepted.is_estimator:
        ways.append("fit all the samples at once")
    elif metadata.diagnostics["product_rounding"] > 1e-10:
        ways.append('read the data again with precision="double" or solver="svd"')
    else:
        ways.append('read the data again with solver="svd"')
    return PlanError(
        f"The covariance falls short, as {found}, and the samples are no longer at hand. To go "
        f"on, {', or '.join(ways)}."
    )


def _better_ways(job: Job, found: Imprecise) -> Iterator[dict[str, Any]]:
    if isinstance(found, Rounded) or job.matrix.precision == "float32":
        yield {}
    if job.is_lazy or isinstance(found, Rounded):
        return
    if job.plan.solver == "randomized":
        m, n = job.matrix.shape
        yield {"solver": "covariance" if n <= m else "gram"}
    if job.plan.solver != "svd":
        yield {"solver": "svd"}


def _fewer_modes(found: Imprecise, metadata: Metadata, accepted: Accepted) -> list[str]:
    if not isinstance(found, Unresolved):
        return []
    ways = []
    if found.n_resolved:
        ways.append(f"pass {accepted.modes}={found.n_resolved} for the modes that are resolved")
    if accepted.is_estimator:
        ways.append("scale the features if they are in different units")
    elif metadata.options["standardize"] is not True:
        ways.append("pass standardize=True if the features are in different units")
    return ways
