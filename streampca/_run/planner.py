"""Choose among solvers by their costs, or refuse the job and say what would work."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from streampca._debugging import fast_paths_are_on
from streampca._errors import PlanError, size_text
from streampca._math.gaps import POLICIES
from streampca._options import FitOptions
from streampca._run.advice import FIT, Accepted
from streampca._run.costs import MIB, Budget, Cost, Solver, read_seconds
from streampca._run.plan import Plan, Problem, Resources

# An iterative solver is taken over an exact one only if it saves this factor and this time:
_WORTH_SAVING = (1.2, 1)
_WORTH_SAVING_IF_FINAL = (3, 5)  # where that loses digits, or there could be no turning back.
_SECONDS_TO_START_A_PASS = 0.1
_FRACTION_MODES = 100  # Sought by iteration for a variance_fraction with no cap.


class _Choice(NamedTuple):
    solver: Solver
    cost: Cost
    reason: str
    exact: "_Choice | None" = None  # What it was preferred to.


def make_plan(
    problem: Problem,
    resources: Resources,
    options: FitOptions,
    solvers: Sequence[Solver],
    may_switch: bool,
    accepted: Accepted = FIT,
) -> Plan:
    """With `may_switch`, an iteration that proves slow can give way to an exact solver."""
    m, n = problem.shape
    k = modes_wanted(m if problem.is_counted and not problem.is_part else None, n, options)
    budget = Budget(
        problem,
        resources,
        k,
        POLICIES[options.missing],
        options.most_passes,
        may_switch,
        options.standardize == "field" and problem.n_fields > 1,
    )
    automatic = [each for each in solvers if each.is_automatic]
    allowed = [each for each in solvers if each.name == options.solver] or automatic
    if not problem.is_counted:
        return _plan_uncounted(budget, allowed, options)
    if plan := _plan(budget, allowed, options):
        return plan
    # The forecast for what is not ours to shrink is rough, so that alone stops no job.
    bare = budget._replace(problem=replace(problem, source_bytes=0, held_bytes=0))
    if plan := _plan(bare, allowed, options):
        return _over_limit(plan, problem, resources)
    others = [each for name in accepted.solvers for each in solvers if each.name == name]
    raise PlanError(_refusal(bare, allowed, others, accepted))


def modes_wanted(m: int | None, n: int, options: FitOptions) -> int:
    most = n if m is None else min(m, n)
    if (options.n_components or 0) > most:
        samples = "" if m is None else f"{m:,} samples and "
        raise PlanError(
            f"n_components={options.n_components} is more modes than exist: {samples}{n:,} "
            f"features give at most {most:,}. Ask for fewer."
        )
    return options.n_components or most


def _plan(budget: Budget, solvers: Sequence[Solver], options: FitOptions) -> Plan | None:
    is_uncapped = options.n_components is None and options.variance_fraction is not None
    few = budget._replace(k=min(budget.k, _FRACTION_MODES)) if is_uncapped else budget
    budget = budget if any(each.is_exact for each in solvers) else few
    choice = _choose(budget, solvers)
    while choice is None and is_uncapped and budget.k > 1:  # Seek the fraction among fewer modes.
        budget = budget._replace(k=budget.k // 2)
        choice = _choose(budget, solvers)
    if choice is None:
        return None
    if choice.solver.is_exact or choice.solver.form:
        return _as_plan(choice, budget)
    exact_cost = choice.exact and choice.exact.cost
    exact = choice.exact and _as_plan(choice.exact._replace(reason="iteration was slow"), budget)
    if few.k < budget.k and (cheaper := _best(choice.solver, few, streams=True)):
        budget, choice = few, choice._replace(cost=cheaper.cost)
    if choice.cost.passes > budget.max_passes:
        raise PlanError(
            f"max_passes={budget.max_passes} is too few: with these chunks and options the "
            f"{choice.solver.name} solver needs at least {choice.cost.passes}."
        )
    plan, problem = _as_plan(choice, budget), budget.problem
    if exact and exact_cost and budget.may_switch:
        slower = exact_cost.seconds / choice.cost.seconds
        # Iterate for about as long as the exact solver would take.
        most = min(
            max(math.ceil(choice.cost.likely_passes * slower), 5),
            budget.max_passes,
        )
        reason = f"{plan.reason}; {exact.solver} takes over if {most} passes do not converge"
        more = {
            name: getattr(plan, name) + getattr(exact, name)
            for name in ("passes", "bytes_read", "tasks")
        }
        peak = max(plan.peak_bytes, exact.peak_bytes)
        return replace(
            plan, reason=reason, peak_bytes=peak, _exact=exact, _most_passes=most, **more
        )
    as_stored = budget._replace(problem=replace(problem, is_direct=True))
    if not problem.is_direct and (other := _choose(as_stored, solvers)) and other.solver.is_exact:
        return _with_warning(
            plan,
            f"The exact {other.solver.name} solver would fit in memory if it could read the store "
            "itself, but Dask computes these chunks, as after a selection or arithmetic. So the "
            f"{plan.solver} solver runs. For the exact one, write the data out first, or raise "
            "memory_limit.",
        )
    return plan


def _plan_uncounted(budget: Budget, solvers: Sequence[Solver], options: FitOptions) -> Plan:
    """Only a solver that reads once can run without knowing where each chunk's rows lie."""
    problem, n = budget.problem, budget.problem.shape[1]
    if not POLICIES[options.missing].fills and (len(solvers) == 1 or n <= 4096):
        choices = (_best(each, budget, streams=False) for each in solvers if each.form)
        if choice := next(filter(None, choices), None):
            reason = "one read; sizes are guesses, as the chunks' lengths are unknown"
            return _as_plan(choice._replace(reason=reason), budget)
    reason = "the chunks' lengths are unknown, so one more pass counts them before planning"
    size, tasks, limit = int(problem.n_bytes), len(problem.heights), budget.resources.memory
    return Plan(options.solver, reason, None, n, budget.k, 1, size, tasks, 0, 0, 0, limit)


def _choose(budget: Budget, solvers: Sequence[Solver]) -> _Choice | None:
    if len(solvers) == 1:
        return _best(solvers[0], budget, streams=not solvers[0].is_exact)

    def quickest(is_exact: bool) -> _Choice | None:
        choices = (_best(x, budget, streams=True) for x in solvers if x.is_exact == is_exact)
        return min(
            filter(None, choices),
            key=lambda x: x.cost.seconds + _SECONDS_TO_START_A_PASS * x.cost.passes,
            default=None,
        )

    exact = quickest(True)
    one_read = read_seconds(budget.problem) / budget.resources.all_threads
    is_quick = exact and exact.cost.seconds <= _WORTH_SAVING[0] * one_read + _WORTH_SAVING[1]
    iterative = None if is_quick or (exact and not fast_paths_are_on()) else quickest(False)
    if exact is None:
        return iterative and iterative._replace(reason="no exact solver fits")
    seconds = exact.cost.seconds
    is_single = budget.problem.product_bytes == 4
    factor, saved = _WORTH_SAVING if budget.may_switch and is_single else _WORTH_SAVING_IF_FINAL
    if iterative and seconds > factor * iterative.cost.seconds + saved:
        ratio = seconds / iterative.cost.seconds
        reason = f"{exact.solver.name} would take about {ratio:.2g} times as long"
        return iterative._replace(reason=reason, exact=exact)
    return exact._replace(reason="the cheapest exact solver")


def _best(solver: Solver, budget: Budget, *, streams: bool) -> _Choice | None:
    """Return the best way to run a solver that fits in memory. In order, the rules are:

    1. With `streams`, no task holds a large share of a large dataset.
    2. An exact solver takes the fewest reads, and any other keeps the data in memory, or else
       takes one pass for each step.
    3. An iterative solver has slabs of a fair size, and every thread.
    4. The solver's own order holds, such as that of its Krylov spaces.
    5. The forecast is the shortest.
    """
    resources, is_large = budget.resources, budget.problem.n_bytes > 256 * MIB
    fitting: list[tuple[tuple[float, ...], Cost]] = []
    for level in _memory_levels(budget):
        # Small slabs cost time that the forecast does not count.
        slowdown = 1 + (level.shrink > 4) + 0.05 * level.holds_segments + 0.1 * (level.shrink > 1)
        cramping = (0, 0) if solver.is_exact else (level.shrink > 4, -level.threads)
        costs = [cost for cost in solver.costs(level) if _is_sound(cost, solver, level)]
        fits = [
            cost._replace(seconds=cost.seconds * slowdown, forecast=cost.forecast * slowdown)
            for cost in costs
            if cost.peak_bytes <= resources.memory and cost.driver_bytes <= resources.driver_memory
        ]
        for cost in fits:
            holds_much = streams and cost.schedule.whole_partition.regions < 4
            holds_much &= is_large or not solver.is_exact
            reads = cost.reads
            if not solver.is_exact:
                reads = 0 if level.caches else 1 + (cost.schedule.whole is None)
            rules = (holds_much, reads, *cramping, cost.rank, cost.seconds)
            fitting.append((rules, cost))
        if len(fits) == len(costs) and not level.caches:  # None needs to be more frugal.
            break
    if not fitting:
        return None
    return _Choice(solver, min(fitting, key=itemgetter(0))[1], solver.reason)


def _is_sound(cost: Cost, solver: Solver, budget: Budget) -> bool:
    is_reread = cost.passes - budget.problem.reads_before + budget.problem.reads_after > 1
    has_passes = cost.passes <= budget.max_passes or not cost.schedule.sketches
    return cost.order <= solver.largest_order and has_passes and (is_reread or not budget.caches)


def _memory_levels(budget: Budget) -> Iterator[Budget]:
    """Yield ways to run, from the quickest to the most frugal."""
    threads, may_cache = budget.resources.threads, _may_cache(budget.problem)
    may_cache &= budget.resources.settings.memory_cache and fast_paths_are_on()
    while threads:
        for shrink, holds, caches in product((1, 4, 16, 64, 256), (False, True), (True, False)):
            if not caches or (shrink <= 4 and threads == budget.resources.threads and may_cache):
                yield budget._replace(
                    threads=threads, shrink=shrink, holds_segments=holds, caches=caches
                )
        threads = 0 if budget.resources.workers else threads // 2  # A worker's are not ours.


def _may_cache(problem: Problem) -> bool:
    """Chunks are then read one by one, which many small ones are not worth."""
    n_chunks = len(problem.heights) * len(problem.widths)
    return problem.cached_bytes > 0 and n_chunks <= max(512, 4 * problem.n_bytes / MIB)


def _as_plan(choice: _Choice, budget: Budget) -> Plan:
    problem, cost = budget.problem, choice.cost
    m, n = problem.shape
    first = "; reductions in the Dask graph are computed first" if problem.reads_before else ""
    return Plan(
        solver=choice.solver.name,
        reason=f"{choice.reason}; {cost.method}{first}",
        n_samples=m if problem.is_counted else None,
        n_features=n,
        n_components=budget.k,
        passes=cost.reads,
        bytes_read=int(cost.reads * problem.n_bytes * problem.overread),
        tasks=cost.tasks,
        peak_task_bytes=int(cost.task_bytes),
        peak_driver_bytes=int(cost.driver_bytes),
        peak_bytes=int(cost.peak_bytes),
        memory_limit=budget.resources.memory,
        likely_passes=min(round(cost.likely_reads + 0.01), cost.reads),
        seconds=float(cost.forecast),
        requests=round(cost.fetches * problem.traffic.requests),
        bytes_fetched=round(cost.fetches * problem.traffic.n_bytes),
        _schedule=cost.schedule,
    )


def _with_warning(plan: Plan, text: str) -> Plan:
    return replace(plan, reason=f"{plan.reason}. {text}", _warnings=(*plan._warnings, text))


def _over_limit(plan: Plan, problem: Problem, resources: Resources) -> Plan:
    cause = (
        f"one chunk of this data is computed or decoded from {size_text(problem.source_bytes)} of "
        "others, as after a rechunk, a large reduction or a selection from large chunks. Fit the "
        "stored data, with groupby and detrend if you want anomalies, or write this data out first"
        if 2 * problem.source_bytes > problem.held_bytes
        else f"the samples' labels for groupby and detrend take {size_text(problem.held_bytes)}. "
        "Accumulate the samples in parts and merge them, or raise memory_limit"
    )
    peak = plan.peak_bytes + int(2 * problem.source_bytes + problem.held_bytes)
    text = f"The memory_limit of {size_text(resources.memory)} cannot be kept: {cause}."
    return _with_warning(replace(plan, peak_bytes=peak), text)


def _refusal(
    budget: Budget, allowed: Sequence[Solver], others: Sequence[Solver], accepted: Accepted
) -> str:
    """Say what the job needs, and try changes to it until some are found to work."""
    problem, resources = budget.problem, budget.resources
    m, n = problem.shape
    *_, frugal = _memory_levels(budget)
    solver, least = min(
        ((each, cost) for each in allowed for cost in each.costs(frugal)),
        key=lambda way: max(way[1].peak_bytes, way[1].driver_bytes),
    )
    needed = size_text(max(least.peak_bytes, least.driver_bytes))
    text = f"{m:,} samples × {n:,} features with the {solver.name} solver"
    if accepted.modes:
        how_many = f"all {budget.k:,}" if budget.k == min(m, n) else f"{budget.k:,}"
        text = f"Finding {how_many} modes of {text}"
    else:
        text = f"Reading {text}"
    text += f" needs {needed} of memory, and the limit is {size_text(resources.memory)}."
    is_too_large = least.order > solver.largest_order
    if is_too_large:
        text += f" Its matrix is also past LAPACK's safe order, {solver.largest_order:,}."
    if 2 * problem.chunk_bytes > resources.memory:
        chunk = size_text(problem.chunk_bytes)
        text += f" One chunk alone is {chunk}, and reading it takes twice that."

    few = budget._replace(k=min(budget.k, 10)) if accepted.modes else budget
    fewer = f"{accepted.modes}={few.k}"
    ways = [f"pass {fewer} or another small number"] if _choose(few, allowed) else []
    count = f" and {fewer}" if few.k < budget.k and not ways else ""
    exact = [each for each in others if each.is_exact]
    if len(allowed) == 1 and others and (other := _choose(few, exact) or _choose(few, others)):
        with_count = "" if _choose(budget, [other.solver]) else f" and {fewer}"
        ways.append(f'pass solver="{other.solver.name}"{with_count}')
    for height, width in _chunk_shapes(budget) if count or few == budget else ():
        chunked = replace(problem, heights=_even(m, height), widths=_even(n, width))
        if _choose(few._replace(problem=chunked), allowed):
            ways.append(f"store it in chunks of {height:,} samples × {width:,} features{count}")
            break
    if resources.workers and resources.threads > 1:
        ways.append("give each worker fewer threads")
    if not is_too_large and not accepted.is_estimator:
        ways.append(f"raise memory_limit above {needed}")
    return f"{text} To go on, {', or '.join(ways or ['fit fewer features or samples'])}."


def _chunk_shapes(budget: Budget) -> list[tuple[int, int]]:
    m, n = budget.problem.shape
    values = int(min(budget.resources.memory / 16, 64 * MIB) / max(budget.problem.value_bytes, 1))
    side = int(values**0.5)
    shapes = [(values // n, n), (m, values // m), (side, side)]
    return [(min(height, m), min(width, n)) for height, width in shapes if height and width]


def _even(size: int, chunk: int) -> np.ndarray:
    return np.diff(np.append(np.arange(0, size, chunk), size))
