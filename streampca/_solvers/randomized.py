"""The randomized solver: block Krylov on ZᵀZ or ZZᵀ, from a sketch or from random vectors."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streampca._math import probes, products, resolving
from streampca._math.arrays import Floats, Mask
from streampca._math.eigen import Eigenpairs
from streampca._math.krylov import Krylov, orthonormalise
from streampca._math.modes import Solution
from streampca._math.partial_sums import PartialSums
from streampca._math.scale import Request, Scale, Scaling
from streampca._math.sketch import Sketch, Sketching
from streampca._matrix.matrix import Matrix
from streampca._run import costs as cost_of
from streampca._run.costs import Budget, Cost, Solver
from streampca._solvers import gaps, gram, moments_pass, sketch

# Random vectors that ride along with a sketch. They show a mode that is too thinly spread over
# the data to have entered it.
_PROBES = 8
_FEW_MODES, _MANY_MODES = 12, 32
_SMALLEST_ROW = np.finfo(float).tiny ** 0.5


class _Start(NamedTuple):
    anomalies: Matrix
    scale: Scale
    features: Mask  # Those that the matrix has kept.
    vectors: Floats
    images: Floats | None = None


class _Product(NamedTuple):
    """Multiplies rows by ZᵀZ or ZZᵀ over its trace, which keeps them in float32's range."""

    c: Matrix
    scale: Scale
    features: Mask

    @property
    def on_samples(self) -> bool:
        return _is_on_samples(self.c.passes.schedule.whole, *self.c.shape)

    @property
    def n_extra(self) -> int:
        keeps_loadings = self.c.passes.schedule.keeps_loadings
        return (
            self.c.shape[1] * keeps_loadings
            if self.on_samples
            else int(self.scale.low_weight.sum())
        )

    def of(self, rows: Floats) -> Floats:
        norm = np.sqrt(self.scale.total)
        factor = self.scale.factor[self.features] / norm
        if self.on_samples:
            return _over_samples(self.c, factor, rows)
        product, low_weight = (
            _over_features(self.c, factor, rows),
            self.scale.low_weight[self.features],
        )
        # Each image is followed by CᵀZv for the features of low weight.
        extra = product[:, low_weight] * norm
        product *= factor
        return np.hstack([product, extra]) if low_weight.any() else product


class _Found(NamedTuple):
    values: Floats
    vectors: Floats
    extra: Floats
    residuals: Floats
    unconverged: Mask
    errors: Floats  # Estimated, as a share of each value.


def solve(x: Matrix, request: Request) -> Solution:
    schedule = x.passes.schedule
    reads_again = _is_on_samples(schedule.whole, *x.shape) and not schedule.keeps_loadings
    last_start = request.max_passes - reads_again - (1 if schedule.whole else 2)
    times, found = _iterate(x, request, last_start)
    scale = times.scale
    if found is None:  # Nothing varies.
        return _with_residuals(Solution.of_nothing(scale), [])

    values, vectors, extra, residuals, unconverged, errors = found
    k, level = len(unconverged), request.product_rounding * values[0]
    # A residual within eight times the rounding level is taken as converged, whatever its mode.
    noise = np.clip(residuals * values, 2 * level, 8 * level)
    pairs = Eigenpairs(values * scale.total, vectors, noise * scale.total).leading(k)
    if not reads_again and resolving.may_be_null(pairs, scale.rank):
        pairs = pairs.null_from(pairs.n_resolved) if _has_rank(times, pairs.n_resolved) else pairs
    if reads_again:
        solution = gram.read_components(times.c, scale, pairs, is_exact=False)
    elif times.on_samples:
        solution = Solution.of_samples(pairs, scale, extra)
    else:
        pairs = pairs._replace(vectors=vectors[:, scale.used[times.features]])
        solution = Solution.of(pairs, scale, extra)
    late = tuple(int(mode) + 1 for mode in np.flatnonzero(unconverged))
    error = float(errors[unconverged].max(initial=0))
    solution = _with_residuals(solution.with_further(values), residuals[:k])
    return solution._replace(unconverged=late, error=error)


def _has_rank(times: _Product, r: int) -> bool:
    """Read once more, to see whether r modes are all that there are."""
    c, scale, count = times.c.in_float64(), times.scale, r + probes.N_PROBES
    totals = c.reduce("rank", partial(products.probed, count=count))
    rows = totals.matrix((c.shape[1], count))[scale.used[times.features]].T
    return resolving.has_rank(rows, r, scale, are_random=True)


def _iterate(x: Matrix, request: Request, last_start: int) -> tuple[_Product, _Found | None]:
    """Grow the space until the modes converge, or `last_start` passes have been exceeded."""
    passes, schedule = x.passes, x.passes.schedule
    start = _from_sketch if schedule.sketches else _from_noise
    c, scale, features, vectors, images = start(x, request)
    times = _Product(c, scale, features)
    if scale.total == 0:
        return times, None
    size, rounding = vectors.shape[1], request.product_rounding
    krylov = Krylov(size, schedule.block, schedule.capacity, rounding, times.n_extra)
    pairs: Any = slice(None)
    steps = krylov.steps(times.of, vectors, images, lambda _: pairs, passes.keep)
    del vectors, images
    for step, ritz in enumerate(steps):
        k = scale.kept(ritz.values * scale.total)
        excess = ritz.excess(k, request.tol)
        # One product hardly shows a mode that stands just above a flat spectrum.
        is_clear = step > 0 or (schedule.sketches and ritz.outside[k - 1] < 0.5)
        if (is_clear and excess.max() <= 1) or passes.count > last_start:
            break
        if is_clear and not x.problem.is_sparse:  # Sparse products are compiled for one width.
            pairs = ritz.worth_expanding(excess)
    return times, _Found(*krylov.refined(ritz, k), ritz.residuals, excess > 1, ritz.errors(k))


def _is_on_samples(whole: str | None, m: int, n: int) -> bool:
    return whole == "columns" or (whole is None and m < n)


def _noise(x: Matrix, request: Request, count: int) -> Floats:
    """Each sample or feature gets the same numbers, however the data is chunked."""
    on_samples = _is_on_samples(x.passes.schedule.whole, *x.shape)
    positions = x.grid.rows.positions() if on_samples else x.grid.column_positions()
    noise = np.random.default_rng(request.seed).standard_normal((count, len(positions)))
    return noise.take(positions, axis=1)


def _from_noise(x: Matrix, request: Request) -> _Start:
    schedule, features = x.passes.schedule, np.ones(x.shape[1], bool)
    start = _noise(x, request, schedule.block)
    if schedule.whole == "columns":
        start = x.passes.keep(orthonormalise(start))
        c, scale, totals = gram.read_gram(x, request, start.T.copy())
        images = _gram_images(c, totals, len(start), 1 / (scale.total or 1))
        return _Start(c, scale, features, start, images)
    c, scale = gaps.read_anomalies(x, request)
    start = start if _is_on_samples(schedule.whole, *x.shape) else start * scale.used
    return _Start(c, scale, features, x.passes.keep(orthonormalise(start)))


def _from_sketch(x: Matrix, request: Request) -> _Start:
    """The read that finds the baseline also finds a nearly converged start."""
    block = x.passes.schedule.block
    form = Sketching(max(block - _PROBES, 1), x.precision, probes=_noise(x, request, _PROBES))
    if x.passes.schedule.whole == "columns":
        c, scale, totals = gram.read_gram(x, request, form)
        [(_, found)] = totals.parts("sketch")
        features, factor, kept = np.ones(x.shape[1], bool), np.ones(x.shape[0]), slice(None)
    else:
        c, scale, found = _sketch_rows(x, request, form)
        features = kept = scale.features.baseline.seen  # type: ignore[assignment]
        factor = scale.factor[features]
    rows = np.vstack([found.matrix, found.probed])
    rows /= np.maximum(rows.max(axis=1), -rows.min(axis=1)).clip(_SMALLEST_ROW)[:, None]
    rows *= factor
    start = orthonormalise(rows)[:block]
    if len(start) < block:  # The data has few modes.
        rest = _noise(x, request, block + _PROBES)[len(start) + _PROBES :, kept] * (factor > 0)
        start = np.vstack([start, orthonormalise(rest, start)])
    return _Start(c, scale, features, x.passes.keep(start))


def _sketch_rows(x: Matrix, request: Request, form: Sketching) -> tuple[Matrix, Scale, Sketch]:
    """Return the anomalies and the sketch of the features that have values."""
    form = form._replace(scaling=request.scaling.relative())
    if not request.gaps.fits_features_apart:
        moments = moments_pass.moments_of(x, request.scaling, request.gaps, form)
        found, scale = moments_pass.about_baseline(moments, request, x.samples.n_groups)
        return gaps.without_baseline(x, scale, found.in_float64, drops_empty=True), scale, found
    c, scale = gaps.read_anomalies(x, request)
    seen = scale.features.baseline.seen
    found = moments_pass.scatter_of(c, Scaling(), form)
    return c.select(columns=seen), scale, found.take(np.flatnonzero(seen))


def _over_features(c: Matrix, factor: Floats, rows: Floats) -> Floats:
    """Return rows of CᵀC·factor·v."""
    m, n = c.shape
    # Tasks share an operand that is in their precision already.
    is_single = c.precision == "float32" and not c.problem.is_sparse
    operand = np.empty(rows.shape[::-1], np.float32 if is_single else float)
    np.multiply(rows.T, factor[:, None], out=operand)
    if c.passes.schedule.whole:
        totals = _read(c, products.scatter_times, operand)
    else:
        scores = _read(c, products.times, operand).matrix((m, len(rows)))
        totals = _read(c, products.transpose_times, scores)
    return totals.matrix((n, len(rows))).T


def _over_samples(c: Matrix, factor: Floats, rows: Floats) -> Floats:
    (m, n), schedule = c.shape, c.passes.schedule
    if schedule.whole:
        times = partial(products.gram_times, factor=factor, keeps_loadings=schedule.keeps_loadings)
        return _gram_images(c, _read(c, times, rows.T.copy()), len(rows), 1)
    operand = _read(c, products.transpose_times, rows.T.copy()).matrix((n, len(rows)))
    operand = operand * factor[:, None] ** 2
    return _read(c, products.times, operand).matrix((m, len(rows))).T


def _read(c: Matrix, product: Callable[..., PartialSums], operand: Floats) -> PartialSums:
    statistic = partial(product, matrix=operand)
    return c.reduce(f"pass {c.passes.count + 1}", statistic, c.passes.schedule.whole)


def _gram_images(c: Matrix, totals: PartialSums, width: int, factor: float) -> Floats:
    """Return rows of ZZᵀv, each followed by Cᵀv if the pass kept that."""
    images = totals.matrix((c.shape[0], width)).T * factor
    if not c.passes.schedule.keeps_loadings:
        return images
    return np.hstack([images, totals.matrix((c.shape[1], width), "loadings").T])


def _with_residuals(solution: Solution, residuals: Any) -> Solution:
    variance = solution.modes.variance
    residual = np.append(residuals, np.zeros(len(variance)))[: len(variance)] * (variance > 0)
    return solution._replace(modes=solution.modes._replace(residual=residual))


class _Space(NamedTuple):
    """The size of the Krylov space, and how it starts."""

    block: int
    blocks_kept: int
    products: float  # The usual number, where variances fall as 1/j or a little faster.
    sketches: bool = False


def _block(wanted: int, k: int) -> int:
    return math.ceil(max(wanted, k + 20, k * 5 // 4) / 8) * 8


def _from_random_vectors(budget: Budget) -> list[_Space]:
    """Return the space that serves best, and then ever smaller ones."""
    slowness = 2 if cost_of.sparse_share(budget.problem) < 1 else 1  # Counts are noisy.
    ladder = ((64, 8, 5), (64, 5, 5.5), (40, 3, 8))
    return [_Space(_block(width, budget.k), kept, n * slowness) for width, kept, n in ladder]


def _from_a_sketch(budget: Budget) -> list[_Space]:
    """A sketch saves reads, at the price of about two products of its own width."""
    problem, k = budget.problem, budget.k
    if cost_of.sparse_share(problem) < 1:  # It would be dense.
        return []
    ladder = [(5, 8, 2), (5, 4, 2.1), (5, 2, 2.3), (3, 4, 3.8), (2, 2, 5.3)]
    has_dear_reads = problem.traffic.is_distant or problem.value_bytes > 1
    if k > _MANY_MODES:  # Only a wide one pays, and only if reads do cost something.
        is_worthwhile = not budget.caches and min(problem.shape) > 150 * k
        ladder = ladder[:3] if is_worthwhile else []
    elif k <= _FEW_MODES and not budget.caches and has_dear_reads:
        ladder = [(8, 8, 1.6), (8, 4, 1.7), *ladder[1:]]
    spaces = []
    for times, kept, usual in ladder:
        width = _block(max(min(times * k, k + 50 * times), 7 * times + 20), k) + _PROBES
        spaces.append(_Space(width, kept, usual, sketches=True))
    # Workers would all wait while the driver searched the largest space.
    return spaces[1:] if budget.resources.workers else spaces


def costs(budget: Budget) -> Iterator[Cost]:
    """A step takes one pass on whole rows or whole columns, and otherwise two.

    Wide blocks come first, and so do sketches unless the data is in memory.
    """
    sketched, plain = _from_a_sketch(budget), _from_random_vectors(budget)
    for space in (*sketched, *plain):
        wider = {x.block for x in (sketched if space.sketches else plain) if x.block > space.block}
        rank = len(wider) + (0 if space.sketches or budget.caches else len(sketched))
        yield _cost(budget, "rows", space)._replace(rank=rank)
        yield _cost(budget, "columns", space, keeps_loadings=True)._replace(rank=rank)
        yield _cost(budget, "columns", space)._replace(rank=rank)
        if not space.sketches:
            yield _cost(budget, None, space)._replace(rank=rank)


def _cost(budget: Budget, whole: str | None, space: _Space, keeps_loadings: bool = False) -> Cost:
    problem, k = budget.problem, budget.k
    m, n = problem.shape
    on_samples = _is_on_samples(whole, m, n)
    size = m if on_samples else n
    block = min(space.block, size)
    capacity, vectors = min(space.blocks_kept * block, size), 8 * size * block

    main = free = cost_of.free_pass(budget, block)
    step, between = 2, 3 * 8 * max(m, n) * block
    # From a sketch, all products but the first are narrow.
    width = (block + (space.products - 1) * (k + 10)) / space.products if space.sketches else block
    if whole:
        flops = 4 * width * cost_of.sparse_share(problem)
        shortest = cost_of.shortest_for_products(problem, whole)
        main = cost_of.one_pass(
            budget,
            whole,
            shortest_slab=shortest,
            flops=flops,
            result=vectors,
            scratch=vectors / 2,
            slab_copies=1,
        )
        step, between = 1, 8 * n * (capacity + 3 * block) * keeps_loadings
    others = gram.reads_before(budget) if whole == "columns" else int(budget.gaps.drops_samples)
    if space.sketches:
        others += budget.gaps.fits_features_apart and whole == "rows"
    else:
        others += whole != "columns"  # For the baseline,
    others += on_samples and not keeps_loadings  # and for the components.
    most = max((budget.max_passes - problem.reads_before - others - space.sketches) // step, 1)
    basis = 2 * problem.product_bytes * size * capacity + 16 * capacity**2
    # The images and two copies of the operand; then a running total, or copies by other ways.
    has_total = problem.has_checkpoint or main.partition.tasks > main.partition.segment_tasks
    copies = (1.25 + problem.product_bytes / 4) if whole == "rows" and not has_total else 6
    copies = copies * vectors + min(16 * size * capacity, 48 * cost_of.MIB)
    used = min(space.products * block, size)
    start = "from a sketch, " if space.sketches else ""
    cost = cost_of.total_cost(
        budget,
        whole,
        f"{start}{block} vectors at a time, {'one pass' if whole else 'two passes'} for each step",
        (main, most * step),
        (free, others),
        first=sketch.sketching(budget, whole, block) if whole and space.sketches else None,
        likely=space.products * step,
        held=basis + 1.5 * vectors + between,
        driver=between + max(basis + copies, 32 * n * k + (basis + copies) * on_samples),
        order=gram.order_with_components(capacity, budget) if on_samples else capacity,
        flops=space.products * (16 * block * used * size + 4 * used**3)
        + space.products * keeps_loadings * n * block * (used + 200),
    )
    schedule = cost.schedule._replace(
        block=block, capacity=capacity, keeps_loadings=keeps_loadings, sketches=space.sketches
    )
    return cost._replace(schedule=schedule)


RANDOMIZED = Solver("randomized", solve, costs, 16_000, is_exact=False)
