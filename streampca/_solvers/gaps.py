"""What is done about gaps, and the first read of the solvers that need a baseline before they
multiply.
"""

from functools import partial

import numpy as np

from streampca._errors import MissingDataError
from streampca._math import products
from streampca._math.arrays import Ints, Mask
from streampca._math.counts import Counts
from streampca._math.faults import GapsFound, NoFeatureComplete
from streampca._math.features import Features
from streampca._math.gaps import GapPolicy
from streampca._math.partial_sums import PartialSums
from streampca._math.reference import ReferenceBaseline
from streampca._math.scale import Request, Scale, Scaling
from streampca._math.steps import RemoveBaseline, Weigh
from streampca._matrix.matrix import Matrix

# Up to this size a pass runs on past a gap, so that the error can count them all.
_COUNTED_BYTES = 256 << 20


def stops_at_gaps(x: Matrix, policy: GapPolicy) -> bool:
    return policy.refuses and x.problem.n_bytes > _COUNTED_BYTES


def scale_of(features: Features, request: Request) -> Scale:
    """Return the scale of the samples that the fit uses, unless gaps or their number forbid it."""
    counts, used = features.counts, request.gaps.n_samples(features.counts)
    if used < counts.n_rows and (request.gaps.refuses or used < max(2, request.ddof + 1)):
        raise GapsFound(counts, True)
    if used == 0:
        raise MissingDataError(
            "Every value is missing (NaN). Check the variable, the selection, nodata and "
            "valid_range."
        )
    if not counts.seen.any():
        raise NoFeatureComplete
    require_samples(used, request.ddof)
    require_weight(counts, request.ddof)
    return Scale(features, used, request)


def require_weight(counts: Counts, ddof: int) -> None:
    if counts.weights is not None and counts.divisor(0, ddof) <= 1e-9 * counts.weights[0]:
        raise MissingDataError(
            f"sample_weights are so uneven that they amount to no more than ddof={ddof} samples. "
            "Even them out, or lower ddof."
        )


def require_samples(count: int, ddof: int) -> None:
    if count < max(2, ddof + 1):
        need = f"ddof={ddof} needs more than {ddof}" if count >= 2 else "PCA needs at least two"
        noun = "sample" if count == 1 else "samples"
        raise MissingDataError(
            f"The data has {count} {noun} with values, and {need}. "
            "Check sample_dims, or add samples."
        )


def read_features(x: Matrix, request: Request) -> PartialSums:
    refuses_gaps = stops_at_gaps(x, request.gaps)
    return x.reduce("means", partial(products.feature_moments, refuses_gaps=refuses_gaps))


def complete_samples(x: Matrix, totals: PartialSums, request: Request) -> tuple[Matrix, Counts]:
    """Return the matrix without the samples that have gaps, and its counts with them."""
    counts, has_gap = _count(x, totals, request)
    if counts.has_gaps and counts.n_complete < max(2, request.ddof + 1):
        raise GapsFound(counts, True)
    return (x.select(rows=~has_gap) if counts.has_gaps else x), counts


def read_counted(x: Matrix, request: Request) -> tuple[Matrix, PartialSums, Counts | None]:
    """Return the matrix less any dropped samples, its totals, and its counts with them."""
    totals, offered = read_features(x, request), None
    if request.gaps.drops_samples:
        x, offered = complete_samples(x, totals, request)
        totals = read_features(x, request) if offered.has_gaps else totals
    return x, totals, offered


def read_anomalies(x: Matrix, request: Request) -> tuple[Matrix, Scale]:
    x, totals, offered = read_counted(x, request)
    return anomalies(x, totals, request, offered)


def read_base(x: Matrix, request: Request) -> ReferenceBaseline:
    return read_anomalies(x, request._replace(scaling=Scaling(), ddof=0))[1].as_base()


def anomalies(
    x: Matrix, totals: PartialSums, request: Request, offered: Counts | None = None
) -> tuple[Matrix, Scale]:
    """Return x less the baseline that a read has found, with any gaps at zero, and its scale.

    `offered` holds the counts from before any samples were dropped.
    """
    counts, parts = _count(x, totals, request)[0], [part for _, part in totals.parts("features")]
    features = Features.of(parts, offered or counts, x.samples.n_groups, request.base)
    in_float64 = sum(part.sum() for _, part in totals.parts("double"))
    scale = scale_of(features, request)
    return without_baseline(x, scale, in_float64, counts), scale


def without_baseline(
    x: Matrix,
    scale: Scale,
    in_float64: float,
    counts: Counts | None = None,
    drops_empty: bool = False,
) -> Matrix:
    """`in_float64` is how much of the variance the first read found float32 too coarse for."""
    features = scale.features
    x = x.in_float64() if in_float64 > features.squares.sum() / 4 else x
    kept = features.baseline.seen | (not drops_empty)
    has_nan = bool(((counts or features.counts).present[kept] < x.shape[0]).any())
    variance = features.squares[kept] / scale.weight
    baseline = features.baseline if kept.all() else features.baseline.take(kept)
    remove = RemoveBaseline.of(baseline, variance, has_nan)
    return x.select(columns=kept).map(remove).map(Weigh())


def values_per_sample(x: Matrix, totals: PartialSums) -> Ints:
    found = np.zeros(x.shape[0], np.min_scalar_type(x.shape[1]))
    for rows, n_values in totals.parts("values"):
        found[rows] = n_values
    return found


def _count(x: Matrix, totals: PartialSums, request: Request) -> tuple[Counts, Mask]:
    """Return the counts, and which samples have a gap."""
    present = np.concatenate([part.present for _, part in totals.parts("features")])
    n_values = values_per_sample(x, totals)
    has_value = n_values > 0
    has_gap = has_value & (n_values < np.count_nonzero(present))
    n_rows = int(has_value.sum())
    counts = Counts(present, n_rows, n_rows - int(has_gap.sum()))
    if request.gaps.drops_features:
        counts, has_gap = counts.without_gappy_features(), np.zeros_like(has_gap)
    if x.samples.weight is not None:
        weight = x.grid.rows.ravelled(x.samples.weight)
        counts = counts.weighing(weight[has_value if request.gaps.fills else has_value & ~has_gap])
    return counts, has_gap
