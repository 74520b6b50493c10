"""The randomized solver: block Krylov on ZᵀZ or ZZᵀ, with a read or two for each product."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from streampca._math import products
from streampca._math.arrays import Floats, Mask
from streampca._math.eigen import Eigenpairs
from streampca._math.krylov import Krylov, Ritz, orthonormalise
from streampca._math.modes import Solution
from streampca._math.scale import Request, Scale
from streampca._math.totals import Totals
from streampca._matrix.matrix import Matrix
from streampca._run import costs as cost_of
from streampca._run.costs import LAPACK_FLOPS, Budget, Cost, Solver
from streampca._solvers import gaps, gram

# Products needed on spectra such as 1/j, by (least block, blocks kept).
_USUAL_PRODUCTS = {(64, 6): 5, (40, 8): 6, (40, 3): 8}


def solve(x: Matrix, request: Request) -> Solution:
    schedule, (m, n) = x.passes.schedule, x.shape
    on_samples = _is_on_samples(schedule.whole, m, n)
    # Each sample or feature gets the same numbers, however the data is chunked.
    positions = x.grid.rows.positions() if on_samples else x.grid.column_positions()
    start = np.random.default_rng(request.seed).standard_normal((schedule.block, len(positions)))
    start, images = start[:, positions], None
    if schedule.whole == "columns":
        start = x.passes.keep(orthonormalise(start))
        c, scale, totals = gram.read_gram(x, request, start.T.copy())
        images = _gram_images(c, totals, len(start), 1)
        del totals
    else:
        c, scale = _anomalies(x, request)
        start = x.passes.keep(orthonormalise(start if on_samples else start * scale.used))
    if scale.total == 0:  # Nothing varies.
        nothing = Eigenpairs(np.zeros(0), np.zeros((0, 0)), np.zeros(0))
        return _with_residuals(Solution.of(nothing, scale, np.zeros((0, scale.light.sum()))), [])

    reads_again = on_samples and not schedule.keeps_loadings
    multiply = _over_samples if on_samples else _over_features
    last_start = request.max_passes - reads_again - (1 if schedule.whole else 2)
    ritz, unconverged = _iterate(c, scale, multiply, start, images, last_start)

    k, rounding = len(unconverged), request.product_rounding
    noise = np.full(len(ritz.values), 2 * rounding * ritz.values[0])
    pairs = Eigenpairs(ritz.values, ritz.vectors, noise).leading(k)
    if reads_again:
        solution = gram.read_components(c, scale, pairs)
    elif on_samples:
        solution = Solution.of_samples(pairs, scale, ritz.images[:k, m:])
    else:
        pairs = pairs._replace(vectors=pairs.vectors[:, scale.used])
        solution = Solution.of(pairs, scale, ritz.images[:k, n:])
    late = tuple(int(mode) + 1 for mode in np.flatnonzero(unconverged))
    return _with_residuals(solution, ritz.residuals(rounding)[:k])._replace(unconverged=late)


def _iterate(
    c: Matrix,
    scale: Scale,
    multiply: Callable[[Matrix, Scale, Floats], Floats],
    vectors: Floats,
    images: Floats | None,
    last_start: int,
) -> tuple[Ritz, Mask]:
    """Grow the space until the modes converge, or `last_start` reads have been exceeded."""
    passes, request = c.passes, scale.request
    schedule, size = passes.schedule, vectors.shape[1]
    carried = (
        c.shape[1] * schedule.keeps_loadings if multiply is _over_samples else scale.light.sum()
    )
    krylov = Krylov(size, schedule.block, schedule.capacity, int(carried))
    for step in count():
        ritz = krylov.extend(vectors, multiply(c, scale, vectors) if images is None else images)
        k = scale.kept(ritz.values)
        unconverged = ritz.unconverged(k, request.tol, request.product_rounding)
        # Random vectors hardly show a mode that stands just above a flat spectrum.
        if (step and not unconverged.any()) or passes.reads > last_start:
            break
        vectors, images = passes.keep(krylov.next_vectors(ritz)), None
        if len(vectors) == 0:
            break
    return ritz, unconverged


def _is_on_samples(whole: str | None, m: int, n: int) -> bool:
    return whole == "columns" or (whole is None and m < n)


def _anomalies(x: Matrix, request: Request) -> tuple[Matrix, Scale]:
    totals, offered = gaps.read_features(x, request), None
    if request.missing == "drop_samples":
        x, offered = gaps.complete_samples(x, totals, request)
        totals = gaps.read_features(x, request) if offered.has_gaps else totals
    return gaps.anomalies(x, totals, request, offered)


def _over_features(c: Matrix, scale: Scale, rows: Floats) -> Floats:
    """Return rows of ZᵀZv, each followed by CᵀZv for the light features.

    Z has unit norm inside, to stay in float32's range.
    """
    (m, n), norm = c.shape, np.sqrt(scale.total)
    operand = (rows * (scale.factor / norm)).T.copy()
    if c.passes.schedule.whole:
        totals = _read(c, products.scatter_times, operand)
    else:
        scores = _read(c, products.times, operand).matrix((m, len(rows)))
        totals = _read(c, products.transpose_times, scores)
    product = totals.matrix((n, len(rows))).T
    images = product * (scale.factor * norm)
    return np.hstack([images, product[:, scale.light] * norm]) if scale.light.any() else images


def _over_samples(c: Matrix, scale: Scale, rows: Floats) -> Floats:
    (m, n), schedule = c.shape, c.passes.schedule
    factor = scale.factor / np.sqrt(scale.total)
    if schedule.whole:
        times = partial(products.gram_times, factor=factor, keeps_loadings=schedule.keeps_loadings)
        return _gram_images(c, _read(c, times, rows.T.copy()), len(rows), scale.total)
    operand = _read(c, products.transpose_times, rows.T.copy()).matrix((n, len(rows)))
    operand = operand * factor[:, None] ** 2
    return _read(c, products.times, operand).matrix((m, len(rows))).T * scale.total


def _read(c: Matrix, product: Callable[..., Totals], operand: Floats) -> Totals:
    statistic = partial(product, matrix=operand)
    return c.reduce(f"read {c.passes.reads + 1}", statistic, c.passes.schedule.whole)


def _gram_images(c: Matrix, totals: Totals, width: int, total: float) -> Floats:
    """Return rows of ZZᵀv, each followed by Cᵀv if the pass kept that."""
    images = totals.matrix((c.shape[0], width)).T * total
    if not c.passes.schedule.keeps_loadings:
        return images
    return np.hstack([images, totals.matrix((c.shape[1], width), "loadings").T])


def _with_residuals(solution: Solution, residuals: Any) -> Solution:
    variance = solution.modes.variance
    residual = np.append(residuals, np.zeros(len(variance)))[: len(variance)] * (variance > 0)
    return solution._replace(modes=solution.modes._replace(residual=residual))


def costs(budget: Budget) -> Iterator[Cost]:
    for whole in ("rows", "columns", None):
        for sizes in _USUAL_PRODUCTS:
            yield _cost(budget, whole, *sizes, keeps_loadings=False)
    m, n = budget.problem.shape
    if n <= 8 * m:  # Wider, the loadings would dwarf the basis.
        yield _cost(budget, "columns", *next(iter(_USUAL_PRODUCTS)), keeps_loadings=True)


def _cost(
    budget: Budget, whole: str | None, least_block: int, blocks_kept: int, keeps_loadings: bool
) -> Cost:
    problem, k = budget.problem, budget.k
    m, n = problem.shape
    on_samples = _is_on_samples(whole, m, n)
    size = m if on_samples else n
    block = min(max(least_block, k + 20, k * 5 // 4), size)
    capacity, vectors = min(blocks_kept * block, size), 8 * size * block

    main = free = cost_of.free_pass(budget, block)
    reads, between = 2, 3 * 8 * max(m, n) * block
    if whole:
        flops = (4 * block + 30) * cost_of.sparse_share(problem)
        main = cost_of.one_pass(
            budget, whole, shortest_slab=256, flops=flops, result=vectors, scratch=vectors
        )
        reads, between = 1, 8 * n * (capacity + 3 * block) * keeps_loadings
    others = (budget.missing == "drop_samples") + (whole != "columns")  # For the baseline,
    others += on_samples and not keeps_loadings  # and for the components.
    most = max((budget.max_passes - problem.reads_before - others) // reads, 1)
    basis = 16 * size * capacity + 16 * capacity**2
    cost = cost_of.total_cost(
        budget,
        whole,
        f"{block} vectors at a time, {'one read' if whole else 'two reads'} for each step",
        (main, most * reads),
        (free, others),
        held=basis + 2 * vectors + between,
        driver=basis + 7 * vectors + between + 32 * n * k,
        order=gram.order_with_components(capacity, budget) if on_samples else capacity,
    )
    usual = _USUAL_PRODUCTS[least_block, blocks_kept]
    seconds = main.seconds * usual * reads + free.seconds * others
    seconds += (usual * 16 * size * block * capacity / 3 + capacity**3) / LAPACK_FLOPS
    schedule = cost.schedule._replace(block=block, capacity=capacity, keeps_loadings=keeps_loadings)
    return cost._replace(schedule=schedule, seconds=seconds)


RANDOMIZED = Solver("randomized", solve, costs, 16_000, is_exact=False)
