"""Choose the solver, or refuse the job and say what would work."""

from collections.abc import Iterator

import numpy as np

from streampca._errors import PlanError, size_text
from streampca._options import FitOptions
from streampca._run.costs import Effort
from streampca._run.plan import Plan, Problem, Resources
from streampca._run.solvers import LARGEST_ORDER, Candidate, Job, candidates, streams

DEFAULT_MAX_PASSES = 20
# The randomized solver is taken over an exact one only if it saves this factor and this time.
_FAR_DEARER, _WORTH_SAVING_SECONDS = 3, 5
_NOT_WORTH_A_READ_SECONDS = 0.1
_FRACTION_MODES = 100  # Sought by the randomized solver for a variance_fraction with no cap.


def make_plan(problem: Problem, resources: Resources, options: FitOptions) -> Plan:
    m, n = problem.shape
    k = _modes_wanted(m if problem.is_counted else None, n, options)
    job = Job(problem, resources, k, options.missing, options.max_passes or DEFAULT_MAX_PASSES)
    if not problem.is_counted:
        return _plan_uncounted(job, options)

    uncapped = options.n_components is None and options.variance_fraction is not None
    if uncapped and options.solver == "randomized":
        job = job._replace(k=min(job.k, _FRACTION_MODES))
    chosen = _choose(job, options)
    while chosen is None and uncapped and job.k > 1:  # Seek the fraction among fewer modes.
        job = job._replace(k=job.k // 2)
        chosen = _choose(job, options)
    if chosen is None:
        raise PlanError(_refusal(job, options))
    candidate, reason = chosen
    if uncapped and candidate.solver == "randomized" and job.k > _FRACTION_MODES:
        job = job._replace(k=_FRACTION_MODES)
        candidate = _best("randomized", job) or candidate
    if candidate.solver == "randomized" and candidate.passes > job.max_passes:
        raise PlanError(
            f"max_passes={job.max_passes} is too few: with these chunks and options the "
            f"randomized solver needs at least {candidate.passes}."
        )
    return _as_plan(candidate, reason, job)


def plan_for_statistics(
    solver: str, shape: tuple[int, int], resources: Resources, options: FitOptions
) -> Plan:
    """The pass is done, so only the eigenproblem is left."""
    m, n = shape
    k = _modes_wanted(m, n, options)
    peak = 8 * n * n * (6 if solver == "svd" else 1) + 32 * n * k
    reason = "the statistics hold all that it needs"
    return Plan(solver, reason, m, n, k, 0, 0, 0, 0, peak, peak, resources.driver_memory)


def _modes_wanted(m: int | None, n: int, options: FitOptions) -> int:
    most = n if m is None else min(m, n)
    if (options.n_components or 0) > most:
        samples = "" if m is None else f"{m:,} samples and "
        raise PlanError(
            f"n_components={options.n_components} is more modes than exist: {samples}{n:,} "
            f"features give at most {most:,}. Ask for fewer."
        )
    return options.n_components or most


def _plan_uncounted(job: Job, options: FitOptions) -> Plan:
    """Only the one-read solvers can run without knowing where each chunk's rows lie."""
    m, n = job.problem.shape
    solver = "covariance" if options.solver == "auto" else options.solver
    is_cheap = options.solver != "auto" or n <= 4096
    if solver in ("covariance", "svd") and options.missing != "fill_mean" and is_cheap:
        best = _best(solver, job)
        if best is not None:
            reason = "one read; sizes are guesses, as the chunks' lengths are unknown"
            return _as_plan(best, reason, job)
    reason = "the chunks' lengths are unknown, so one more pass counts them before planning"
    size, limit = int(m * n * job.problem.value_bytes), job.resources.memory
    return Plan(
        options.solver, reason, None, n, job.k, 1, size, len(job.problem.heights), 0, 0, 0, limit
    )


def _efforts(resources: Resources) -> Iterator[Effort]:
    """Yield ways to run, from the quickest to the most frugal."""
    threads = resources.threads
    while threads:
        for shrink in (1, 4, 16, 256):
            yield Effort(threads, shrink, False)
            yield Effort(threads, shrink, True)
        threads = 0 if resources.workers else threads // 2  # A worker's threads are not ours.


def _best(solver: str, job: Job, *, streaming: bool = False) -> Candidate | None:
    """Return the best way that fits: for gram the fewest reads, for the others the quickest."""
    found: list[Candidate] = []
    for effort in _efforts(job.resources):
        fitting = [
            candidate
            for candidate in candidates(solver, job, effort)
            if candidate.fits(job.resources) and (not streaming or streams(candidate, job.problem))
        ]
        if fitting and solver in ("covariance", "svd"):
            return fitting[0]
        # Small slabs cost time that the forecast does not count.
        slowdown = (
            1 + (effort.shrink > 4) + 0.05 * effort.holds_segments + 0.1 * (effort.shrink > 1)
        )
        found += [each._replace(seconds=each.seconds * slowdown) for each in fitting]
    if solver == "gram":
        return min(found, key=lambda each: (each.passes, each.seconds), default=None)
    return min(found, key=lambda each: each.seconds, default=None)


def _choose(job: Job, options: FitOptions) -> tuple[Candidate, str] | None:
    if options.solver != "auto":
        forced = _best(options.solver, job, streaming=options.solver == "randomized")
        forced = forced or _best(options.solver, job)
        return forced and (forced, f"as asked; {_method(forced, job)}")
    m, n = job.problem.shape
    covariance = _best("covariance", job)
    gram = None
    if covariance is None or (m < n and covariance.seconds > _NOT_WORTH_A_READ_SECONDS):
        gram = _best("gram", job, streaming=True) or _best("gram", job)
    exact = min(filter(None, [covariance, gram]), key=lambda each: each.seconds, default=None)
    randomized = _best("randomized", job, streaming=True) or _best("randomized", job)
    if exact is None:
        return randomized and (randomized, f"no exact solver fits; {_method(randomized, job)}")
    if randomized and exact.seconds > _FAR_DEARER * randomized.seconds + _WORTH_SAVING_SECONDS:
        ratio = exact.seconds / randomized.seconds
        reason = f"{exact.solver} would take about {ratio:.0f} times as long"
        return randomized, f"{reason}; {_method(randomized, job)}"
    return exact, f"the cheapest exact solver; {_method(exact, job)}"


def _method(candidate: Candidate, job: Job) -> str:
    m, n = job.problem.shape
    strategy = candidate.strategy
    if candidate.solver == "randomized":
        reads = "two reads" if strategy.whole == "neither" else "one read"
        return f"{strategy.block} vectors at a time, {reads} for each step"
    if candidate.solver != "gram":
        return f"it builds one {n:,} × {n:,} matrix from whole samples"
    slices = strategy.strips.slices
    how = f"whole features, gathered in {slices} reads" if slices > 1 else "whole features"
    return f"it builds one {m:,} × {m:,} matrix from {how}"


def _as_plan(candidate: Candidate, reason: str, job: Job) -> Plan:
    m, n = job.problem.shape
    return Plan(
        solver=candidate.solver,
        reason=reason,
        n_samples=m if job.problem.is_counted else None,
        n_features=n,
        n_components=job.k,
        passes=candidate.passes,
        bytes_read=int(candidate.passes * m * n * job.problem.value_bytes),
        tasks=candidate.tasks,
        peak_task_bytes=int(candidate.task_bytes),
        peak_driver_bytes=int(candidate.driver_bytes),
        peak_bytes=int(candidate.peak(job.resources)),
        memory_limit=job.resources.memory,
        _strategy=candidate.strategy,
    )


def _refusal(job: Job, options: FitOptions) -> str:
    """Say what the job needs, and try changes to it until some are found to work."""
    problem, resources = job.problem, job.resources
    m, n = problem.shape
    solvers = ["covariance", "gram", "randomized"] if options.solver == "auto" else [options.solver]
    *_, frugal = _efforts(resources)
    least = min(
        (each for solver in solvers for each in candidates(solver, job, frugal)),
        key=lambda each: max(each.peak(resources), each.driver_bytes),
    )
    needed = max(least.peak(resources), least.driver_bytes)
    modes = f"all {job.k:,}" if options.n_components is None else f"{job.k:,}"
    text = (
        f"Finding {modes} modes of {m:,} samples × {n:,} features with the {least.solver} solver "
        f"needs {size_text(needed)} of memory, and the limit is {size_text(resources.memory)}."
    )
    is_too_large = least.order > LARGEST_ORDER[least.solver]
    if is_too_large:
        text += f" Its matrix is also past LAPACK's safe order, {LARGEST_ORDER[least.solver]:,}."
    chunk = int(problem.heights.max()) * int(problem.widths.max()) * problem.value_bytes
    if 2 * chunk > resources.memory:
        text += f" One chunk alone is {size_text(chunk)}, and reading it takes twice that."

    ways = []
    few = job._replace(k=min(job.k, 10))
    auto = FitOptions(missing=options.missing)
    if few.k < job.k and _choose(few, options):
        ways.append(f"pass n_components={few.k} or another small number")
    if options.solver != "auto" and (other := _choose(few, auto)):
        count = "" if _choose(job, auto) else f" and n_components={few.k}"
        ways.append(f'pass solver="{other[0].solver}"{count}')
    for height, width in _chunk_shapes(job, options.solver):
        chunked = problem._replace(heights=_even(m, height), widths=_even(n, width))
        if not ways[:1] or options.solver != "auto":
            works = next(
                (j for j in (job, few) if _choose(j._replace(problem=chunked), options)), None
            )
            if works:
                count = "" if works is job else f", with n_components={few.k}"
                ways.append(f"store it in chunks of {height:,} samples × {width:,} features{count}")
                break
    if resources.workers and resources.threads > 1:
        ways.append("give each worker fewer threads")
    if not is_too_large:
        ways.append(f"raise memory_limit above {size_text(needed)}")
    return f"{text} To go on, {', or '.join(ways or ['fit fewer features or samples'])}."


def _chunk_shapes(job: Job, solver: str) -> Iterator[tuple[int, int]]:
    m, n = job.problem.shape
    values = int(min(job.resources.memory / 16, 64 << 20) / max(job.problem.value_bytes, 1))
    if solver != "gram" and n <= values:
        yield min(values // n, m), n
    if solver not in ("covariance", "svd") and m <= values:
        yield m, min(values // m, n)
    side = max(int(values**0.5), 1)
    yield min(side, m), min(side, n)


def _even(size: int, chunk: int) -> np.ndarray:
    return np.diff(np.append(np.arange(0, size, chunk), size))
