"""The largest arrays that are taken. Past these, metadata alone would exhaust time or memory."""

import math
from collections.abc import Sequence

from streampca._errors import PlanError

MOST_SAMPLES = 500_000_000_000
MOST_FEATURES = 10_000_000_000
MOST_CHUNKS = 20_000_000  # Of one variable. A shard counts as one.
MOST_LABELS = 1_000_000_000  # In one coordinate, which is read whole.


def chunk_counts(shape: Sequence[int], chunk_shape: Sequence[int]) -> tuple[int, ...]:
    """Return the number of chunks along each axis, unless they are too many in all."""
    counts = tuple(-(-int(size) // max(int(n), 1)) for size, n in zip(shape, chunk_shape))
    require_few_chunks(math.prod(max(count, 1) for count in counts), shape)
    return counts


def require_few_chunks(count: int, shape: Sequence[int]) -> None:
    if count > MOST_CHUNKS:
        raise PlanError(
            f"An array of shape {tuple(shape)} has {count:,} chunks, and the limit is "
            f"{MOST_CHUNKS:,}. Check that shape; if it is true, store the data in larger chunks or "
            "in shards, or accumulate it in parts."
        )


def require_shape(n_samples: float, n_features: float) -> None:
    if n_samples > MOST_SAMPLES:
        raise PlanError(
            f"The data has {n_samples:,} samples, and the limit is {MOST_SAMPLES:,}. Check its "
            "shape; if it is true, accumulate the samples in parts and merge them."
        )
    if n_features > MOST_FEATURES:
        raise PlanError(
            f"The data has {n_features:,} features, and the limit is {MOST_FEATURES:,}. Check its "
            "shape and sample_dims; if they are true, cut out a region first."
        )


def require_few_labels(dims: Sequence[str], shape: Sequence[int]) -> None:
    if (size := math.prod(shape)) > MOST_LABELS:
        raise PlanError(
            f"A coordinate on {tuple(dims)} has {size:,} labels, and the limit is {MOST_LABELS:,}. "
            "Check its shape; if it is true, store the data without that coordinate."
        )
