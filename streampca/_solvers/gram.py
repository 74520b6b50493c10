"""The gram solver: the m × m problem between samples, then one more read for the components."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from streampca._debugging import log
from streampca._math import eigen, probes, products, resolving, symmetric
from streampca._math.arrays import Floats, widen
from streampca._math.eigen import Eigenpairs
from streampca._math.modes import Solution
from streampca._math.partial_sums import PartialSums
from streampca._math.scale import Request, Scale
from streampca._math.scatter import RFactor, squared_norm
from streampca._math.sketch import Sketching
from streampca._matrix.matrix import Matrix
from streampca._run.costs import Budget, Cost, PassCost, Solver, free_pass, one_pass, total_cost
from streampca._solvers import gaps

_MOST_READS = 6  # To gather whole features from chunks of whole samples.
_SPARE_MODES = 16
_REFINED_ERROR = 3e-13  # Of the largest eigenvalue.
_WORTH_REFINING = 2e11  # Operations for the matrix.
LARGEST_QR = 2**31 - 1


def solve(x: Matrix, request: Request) -> Solution:
    if x.passes.schedule.refines and (solution := _refined(x, request)):
        log.info("A float32 Gram matrix, corrected in float64, has settled the modes.")
        return solution
    anomalies, scale, totals = read_gram(x, request)
    pairs, concentration = _eigenpairs(x, totals, scale, 1)
    del totals
    pairs = pairs.leading(scale.kept(pairs.values))
    solution = read_components(anomalies, scale, pairs, is_exact=True)
    return solution._replace(concentration=concentration)


def _eigenpairs(
    x: Matrix, totals: PartialSums, scale: Scale, n_spare: int
) -> tuple[Eigenpairs, float]:
    """Return the leading eigenpairs of ZZᵀ, and the sum of the squared shares of all of them."""
    m = x.shape[0]
    rounding = max(scale.request.product_rounding, float(np.finfo(x.precision).eps))
    gram = totals.matrix((m, m))
    concentration = squared_norm(gram, np.full(m, (scale.total or 1) ** -0.5))
    return symmetric.leading(gram, scale.n_modes + n_spare, rounding), concentration


def _refined(x: Matrix, request: Request) -> Solution | None:
    """Build the matrix in float32, at twice the speed, and correct its modes in float64.

    The read that finds the components does that. An eigenvalue is then off by at most its
    residual² over its gap; None means that this is too much.
    """
    _, scale, totals = read_gram(x.in_float32(), request)
    first, concentration = _eigenpairs(x.in_float32(), totals, scale, _SPARE_MODES)
    # The rounding of the large eigenvalues would swamp the squares of the small ones.
    concentration -= ((first.values / (scale.total or 1)) ** 2).sum()
    del totals
    basis = x.passes.keep(first.vectors.T.copy())
    _, scale, totals = read_gram(x, request, basis)
    images = totals.matrix(basis.shape)
    values, rotation = eigen.eigh(basis.T @ images)
    vectors, k = rotation @ basis.T, scale.kept(values)
    residuals = np.linalg.norm(rotation @ images.T - values[:, None] * vectors, axis=1)
    apart = values[:k] - values[-1] - 2 * residuals.max()
    error = _REFINED_ERROR * values[0]
    if not (residuals[:k] ** 2 < error * apart).all() or values[k - 1] < eigen.MARGIN * error:
        return None
    loadings = rotation[:k] @ totals.matrix((x.shape[1], len(values)), "loadings").T
    pairs = Eigenpairs(values, vectors, np.full(len(values), error))
    concentration += ((values / scale.total) ** 2).sum()
    solution = Solution.of_samples(pairs.leading(k), scale, loadings)
    return solution._replace(concentration=float(concentration))


def read_gram(
    x: Matrix, request: Request, basis: Floats | Sketching | None = None
) -> tuple[Matrix, Scale, PartialSums]:
    """Find the baseline, and ZZᵀ, its sketch or ZZᵀ·basis, in one read of whole columns."""
    offered, scaling = None, request.scaling.relative()
    if is_one_field := scaling.fields is not None and not scaling.fields.any():
        scaling = scaling._replace(fields=None)
    if scaling.fields is not None:  # No slab sees a whole field.
        scaling = scaling.by_field(gaps.read_anomalies(x, request)[1].features.squares)
    if request.gaps.drops_samples:
        x, offered = gaps.complete_samples(x, gaps.read_features(x, request), request)
    statistic = partial(
        products.feature_moments_and_gram,
        refuses_gaps=gaps.stops_at_gaps(x, request.gaps),
        basis=basis,
        keeps_loadings=x.passes.schedule.keeps_loadings,
        baseline=request.base and request.base.baseline,
    )
    totals = x.reduce("gram", partial(statistic, scaling=scaling), whole="columns")
    anomalies, scale = gaps.anomalies(x, totals, request, offered)
    counts, fullest = scale.features.counts, (x.present.max() for _, x in totals.parts("features"))
    if counts.drops_features and any(0 < count < counts.n_rows for count in fullest):
        # A gap as wide as a slab looked like a sample with no values, so its features went in.
        weights = np.where(counts.seen, 1 if scaling.weights is None else scaling.weights, 0.0)
        again = partial(statistic, scaling=scaling._replace(weights=weights))
        totals = x.reduce("gram", again, whole="columns")
    if is_one_field:  # Its one number can wait until the end.
        squares, mean = scale.features.squares, scale.features.baseline.mean[0]
        total = float(scaling.factor(squares, counts.seen, mean) ** 2 @ squares)
        totals = PartialSums(
            {k: x / (total or 1) if k[0] == "sum" else x for k, x in totals.items()}
        )
    return anomalies, scale, totals


def read_components(
    anomalies: Matrix, scale: Scale, pairs: Eigenpairs, *, is_exact: bool
) -> Solution:
    """Turn eigenvectors over samples into components. The same read settles modes in doubt.

    Probes show whether those are null. The loadings of a full basis are a root of the scatter.
    """
    (m, n), k, r = anomalies.shape, len(pairs.values), pairs.n_resolved
    is_in_doubt, may_be_null = r < min(k, scale.rank), resolving.may_be_null(pairs, scale.rank)
    has_room = 56 * (m - k) * n <= scale.request.spare_bytes and m * n <= LARGEST_QR
    # A full basis costs more than a second fit in float64, which cannot mend mixed units though.
    is_full = is_in_doubt and has_room and (m <= 2 * k + 64 or eigen.is_graded(scale.sizes))
    vectors = pairs.padded(m).vectors if is_full else pairs.vectors
    rows = _read_loadings(anomalies, vectors, probes.N_PROBES if may_be_null else 0)

    if may_be_null:
        evidence = np.vstack([rows[:r], rows[len(vectors) :]])[:, scale.used]
        if resolving.has_rank(evidence, r, scale):
            pairs, is_in_doubt = pairs.null_from(r), False
    if is_in_doubt and is_full:
        return _of_root(rows[:m], scale, k)
    if is_in_doubt and has_room and anomalies.precision == "float64":
        return _of_root(_read_loadings(anomalies, pairs.padded(m).vectors), scale, k)
    solution = Solution.of_samples(pairs, scale, rows[:k])
    return solution._replace(unit_scores=pairs.vectors if is_exact else None)


def _of_root(root: Floats, scale: Scale, k: int) -> Solution:
    scaled = root[:, scale.used] * scale.factor[scale.used]
    pairs = eigen.of_root(scaled, k + 1, scale.request.product_rounding).leading(k)
    on_scores = RFactor(root).times(
        widen(pairs.vectors, scale.used) * scale.factor, scale.low_weight
    )
    return Solution.of(pairs, scale, on_scores)


def _read_loadings(anomalies: Matrix, vectors: Floats, n_probes: int = 0) -> Floats:
    """Return rows of vectors·C, and then of probes."""
    m, n = anomalies.shape
    operand = np.hstack([vectors.T, probes.weights(slice(0, m), n_probes)])
    operand = anomalies.passes.keep(np.ascontiguousarray(operand))
    totals = anomalies.reduce("components", partial(products.transpose_times, matrix=operand))
    return totals.matrix((n, operand.shape[1])).T


def order_with_components(order: int, budget: Budget) -> float:
    """The n × k components go through one QR, whose size LAPACK must be able to count."""
    return order if budget.problem.shape[1] * budget.k <= LARGEST_QR else math.inf


def reads_before(budget: Budget) -> int:
    """At most, in `read_gram`."""
    drops = budget.gaps.drops_samples
    return drops + (budget.gaps.drops_features) + budget.is_by_field * (1 + drops)


def matrix_pass(budget: Budget, flops: float, scratch: float = 0, reads: int = 1) -> PassCost:
    """The read that builds ZZᵀ."""
    m = budget.problem.shape[0]
    return one_pass(
        budget,
        "columns",
        shortest_slab=min(4 * m, 4096),
        flops=flops,
        result=8 * m * m,
        scratch=max(4 * m * m, scratch),
        slab_copies=3,
        reads=reads,
    )


def costs(budget: Budget) -> Iterator[Cost]:
    m, n = budget.problem.shape
    matrix, modes = 8 * m * m, 8 * n * budget.k
    free = (free_pass(budget, budget.k), 1 + reads_before(budget))
    driver, order = max(2 * matrix + 16 * m * budget.k, 4 * modes), order_with_components(m, budget)
    ways = [*range(1, _MOST_READS + 1)] if budget.problem.is_direct else [1]
    if budget.caches and len(ways) > 1:  # Then gathering costs no read.
        ways = [1, 2, 4, 8, 16, 32, 64]
    is_large = m * m * n > _WORTH_REFINING and 16 * (budget.k + _SPARE_MODES) < m
    for reads in ways:
        refines = is_large and budget.problem.is_exact_in_float32
        refines &= budget.gaps.refuses or budget.gaps.fills
        refines &= (reads == 1 or budget.caches) and not budget.is_by_field
        main = matrix_pass(budget, m / 2 + 4 * budget.k if refines else m, reads=reads)
        gathered = f", gathered in {reads} reads" if reads > 1 and not budget.caches else ""
        method = f"it builds one {m:,} × {m:,} matrix from whole features{gathered}"
        held = 4 * n * 8 * (budget.k + _SPARE_MODES) if refines else modes
        cost = total_cost(
            budget,
            "columns",
            method,
            (main, 1),
            free,
            held=held,
            driver=driver,
            order=order,
            flops=symmetric.flops(m, budget.k) + 8 * n * budget.k**2,
        )
        yield cost._replace(
            schedule=cost.schedule._replace(refines=refines, keeps_loadings=refines)
        )


GRAM = Solver("gram", solve, costs, 32_000, whole="columns")
