"""The covariance solver: one read for the moments, then one n × n eigenproblem."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from streampca._math import resolving, symmetric
from streampca._math.arrays import widen
from streampca._math.baseline import Baseline
from streampca._math.faults import GapsFound
from streampca._math.modes import MOST_FURTHER, Solution
from streampca._math.moments import Moments, fitted_and_base
from streampca._math.scale import Request, Scale, Scaling
from streampca._math.scatter import Scatter
from streampca._math.sketch import Sketch, Sketching
from streampca._math.totals import Totals
from streampca._matrix.matrix import Matrix
from streampca._run.costs import Budget, Cost, Solver, free_pass, one_pass, sparse_share, total_cost
from streampca._solvers import gaps


def solve(x: Matrix, request: Request, form: Any = Scatter) -> Solution:
    if request.missing == "fill_mean":  # Gaps take the baseline, which only a first read can tell.
        filled, scale = gaps.read_anomalies(x, request)
        seen = scale.features.baseline.seen
        filled, scaling = filled.select(columns=seen), request.scaling.take(seen)
        return modes_of(scatter_of(filled, scaling, form, request.n_components), scale)
    if x.samples.role is None:
        # Centre, multiply, merge.
        moments = moments_of(x, request.scaling, request.missing, form, request.n_components)
    else:
        moments, request = _with_base(x, request, form)
    solution = modes_of(*about_baseline(moments, request, x.samples.n_groups))
    return solution._replace(moments=moments)


def about_baseline(moments: Moments, request: Request, n_groups: int) -> tuple[Any, Scale]:
    if base := request.base:
        drops = request.missing == "drop_features"
        moments = moments.within(base.checked(moments.counts, moments.regression.groups, drops))
    baseline = base.over(moments.counts.seen) if base else moments.baseline(n_groups)
    scatter = moments.about(baseline)
    features = moments.features(baseline, scatter.diagonal())
    features = features._replace(groups=base.groups) if base else features
    return scatter, gaps.scale_of(features, request)  # Scale.


def modes_of(scatter: Any, scale: Scale) -> Solution:
    seen = scale.features.baseline.seen
    factor, rounding = scale.factor[seen], scale.request.product_rounding
    is_sketch = isinstance(scatter, Sketch)
    wanted = scale.n_modes + 1 + (MOST_FURTHER if is_sketch else 0)
    found = scatter.leading(factor, wanted, rounding)  # Solve.
    pairs = found.leading(scale.kept(found.values[: scale.n_modes + 1]))
    if isinstance(scatter, Scatter):
        pairs = resolving.of_scatter(scatter.matrix, scatter.probes, pairs, scale)
    on_scores = scatter.times(widen(pairs.vectors, factor > 0) * factor, scale.light[seen])
    total = scale.total or 1
    if is_sketch:
        solution = Solution.of(pairs, scale, on_scores, scatter.error_bound(factor))
        return solution.with_further(found.values / total)
    concentration = scatter.squared_norm(factor / total**0.5)
    return Solution.of(pairs, scale, on_scores)._replace(concentration=concentration)


def moments_of(
    x: Matrix,
    scaling: Scaling,
    missing: str,
    form: Any,
    k: int | None = None,
    statistic: Any = Moments.of,
) -> Any:
    if form is Sketch:
        form = Sketching(x.passes.schedule.block, x.precision, scaling.relative())
    label = "sketch" if isinstance(form, Sketching) else "covariance"
    check = partial(_check, scaling, gaps.stops_at_gaps(x, missing))
    return x.reduce(label, partial(statistic, form=form, k=k), whole="rows", check=check)


def _with_base(x: Matrix, request: Request, form: Any) -> tuple[Moments, Request]:
    k = request.n_components
    totals = moments_of(x, request.scaling, request.missing, form, k, fitted_and_base)
    [(_, moments)], [(_, base)] = totals.parts("fitted"), totals.parts("base")
    plain = request._replace(scaling=Scaling(), ddof=0)
    return moments, request._replace(
        base=about_baseline(base, plain, x.samples.n_groups)[1].as_base()
    )


def scatter_of(anomalies: Matrix, scaling: Scaling, form: Any, k: int | None = None) -> Any:
    """Weighted anomalies need not have a mean of zero."""
    moments = moments_of(anomalies, scaling, "fill_mean", form, k)
    return moments.about(Baseline.zero(anomalies.shape[1]))


def _check(scaling: Scaling, refuses_gaps: bool, found: Moments | Totals) -> None:
    for moments in found.values() if isinstance(found, Totals) else [found]:
        scaling.check(moments.counts.seen)
        if refuses_gaps and moments.counts.has_gaps:
            raise GapsFound(moments.counts, False)


def costs(budget: Budget) -> Iterator[Cost]:
    problem, n = budget.problem, budget.problem.shape[1]
    flops, scratch = n * sparse_share(problem) ** 2, 8 * n * n * (3 if problem.is_sparse else 1)
    yield cost_of_moments(
        budget,
        2,
        symmetric.flops(n, budget.k),
        shortest_slab=min(4 * n, 4096),
        flops=flops,
        scratch=scratch,
    )


def cost_of_moments(budget: Budget, driver_copies: int, solving: float, **work: Any) -> Cost:
    n = budget.problem.shape[1]
    main = one_pass(budget, "rows", result=8 * n * n + 16 * n * budget.problem.n_groups, **work)
    free = (free_pass(budget, 0), int(budget.missing == "fill_mean"))
    method = f"it builds one {n:,} × {n:,} matrix from whole samples"
    driver = driver_copies * 8 * n * n + 32 * n * budget.k
    return total_cost(
        budget, "rows", method, (main, 1), free, held=0, driver=driver, order=n, flops=solving
    )


COVARIANCE = Solver("covariance", solve, costs, 32_000, whole="rows", form=Scatter)
