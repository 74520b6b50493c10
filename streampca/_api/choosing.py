"""n_components="auto": try more modes than are likely to be real, and keep those above noise."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from streampca._api.job import Job
from streampca._errors import PlanError
from streampca._labels.analysis import Analysis
from streampca._locations.location import Location
from streampca._math import rule_n
from streampca._math.modes import Modes, Solution
from streampca._math.sampling import Sampling
from streampca._options import FitOptions

_ALL_MODES = 2048  # With at most this many features, finding every mode costs little.
_FIRST_TRY, _GROWTH = 32, 8


class AllAboveNoise(Exception):
    """So more modes must be tried."""


def is_auto(options: FitOptions) -> bool:
    return bool(options.n_components == "auto")


def job_for(data: object, options: FitOptions, checkpoint: Location | None, **settings: Any) -> Job:
    """Return the job of a fit; under "auto", that of its first try."""
    if not is_auto(options):
        return Job(data, options, checkpoint, **settings)
    analysis = data if isinstance(data, Analysis) else Analysis(data, options)
    n, m = analysis.grid.size, math.prod(analysis.fitted.table.sample_shape)
    k = max(n if math.isnan(m) else min(m, n), 1)
    if k < n or n > _ALL_MODES or options.solver in ("randomized", "sketch"):
        k = min(k, _FIRST_TRY)
    job = _largest(
        k, 1, lambda k: Job(data, replace(options, n_components=k), checkpoint, **settings)
    )
    job.choose_modes()
    return job


def next_job(job: Job) -> Job:
    """Return the job that tries more modes."""
    tried = job.plan.n_components
    most = min(job.plan.n_samples or 0, job.plan.n_features)
    try:
        return _largest(min(_GROWTH * tried, most), tried, job.seeking)
    except PlanError:
        raise PlanError(
            f"All {tried:,} modes that were tried stand above noise, and memory has no room to "
            f"try more. Raise memory_limit, or pass n_components={tried} to accept these."
        ) from None


def _largest(k: int, floor: int, make: Callable[[int], Job]) -> Job:
    """Halve k until its job has room in memory, but stay above the floor."""
    while k // 2 > floor:
        with suppress(PlanError):
            return make(k)
        k //= 2
    return make(k)


def count_above_noise(modes: Modes, sampling: Sampling | None, n_features: int) -> int:
    """One more mode than that has been tried, unless there is none."""
    if sampling is None:
        raise PlanError(
            'n_components="auto" finds no values in the first samples and features that it looks '
            "at. Select the part that has values, or give n_components a number."
        )
    count, k = sampling.verdict.n_above(modes.variance), len(modes.variance)
    if count == k < min(modes.n_samples, n_features):
        raise AllAboveNoise
    if count == 0:
        raise PlanError(
            f'n_components="auto" finds no mode above noise: {_why_none(modes, sampling)}. To keep '
            "some all the same, give n_components a number."
        )
    return count


def _why_none(modes: Modes, sampling: Sampling) -> str:
    laws, is_too_short = sampling.verdict
    if not laws:
        return "no feature varies"
    if is_too_short and len(laws) == 1:
        return "the record has too few independent samples to tell"
    first, limit = modes.variance[0], laws[0].quantile(rule_n.USUAL_LEVEL)
    return (
        f"the first has a variance of {first:.3g}, and independent features could give {limit:.3g}"
        ". If the features are in different units, pass standardize=True"
    )


def truncated(solution: Solution, sampling: Sampling | None) -> Solution:
    """Keep the modes above noise. The others need be neither resolved nor converged."""
    k = count_above_noise(solution.modes, sampling, int(solution.counts.seen.sum()))
    variances = (*solution.modes.variance[k:].tolist(), *solution.next_variances)
    return solution._replace(
        modes=solution.modes.select(np.arange(k)),
        next_variances=variances[:1],
        unconverged=tuple(mode for mode in solution.unconverged if mode <= k),
    )


def require_undated(is_dated: bool) -> None:
    if is_dated:
        raise PlanError(
            'n_components="auto" must know how much dated samples persist, which statistics and '
            "batches do not keep. Fit the data itself; or give n_components a number, and the "
            "scores to rule_n."
        )
