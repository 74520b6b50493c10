"""Reword what the numerics find wrong, in the user's own labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from streampca._errors import LayoutError, MissingDataError
from streampca._labels.grid import Grid
from streampca._math.arrays import Ints
from streampca._math.faults import (
    BaseMissing,
    GapFound,
    GapsFound,
    GroupMissing,
    InfinityFound,
    WeightMissing,
)


@contextmanager
def in_labels(grid: Grid, features: Any = None, groups: Any = ()) -> Iterator[None]:
    """`features` holds the grid's number for each column of the matrix."""
    numbers = np.arange(grid.size) if features is None else features
    try:
        yield
    except GapsFound as gaps:
        raise MissingDataError(_gaps_text(gaps, grid, numbers)) from None
    except GapFound as fault:
        raise MissingDataError(
            f"The data has gaps; one is in {grid.describe(numbers[fault.feature])}. Fill the gaps, "
            'or pass missing="fill_mean" to fill them with the mean.'
        ) from None
    except InfinityFound as fault:
        raise MissingDataError(
            f"The data holds infinity, or a value too large to square, for "
            f"{grid.describe(numbers[fault.feature])}. Replace it with NaN, or open the data "
            "with nodata=inf."
        ) from None
    except BaseMissing as fault:
        raise MissingDataError(
            f"base_period has no value for {grid.describe(numbers[fault.feature])}, which has "
            "others. Widen the period, or leave the feature out."
        ) from None
    except GroupMissing as fault:
        raise MissingDataError(
            f"base_period has no sample with values in the group {groups[fault.group]}. Widen "
            "the period, or select the other groups."
        ) from None
    except WeightMissing as fault:
        raise LayoutError(
            f"feature_weights is NaN for {grid.describe(numbers[fault.feature])}, which has "
            "data. Give it a weight; zero leaves it out."
        ) from None


def _gaps_text(found: GapsFound, grid: Grid, numbers: Ints) -> str:
    gaps = found.counts
    if any(each.sizes.get("expver", 1) > 1 for each in grid.templates.values()):
        return (
            "The data has gaps, as each 'expver' of ERA5 holds only some of the times. Merge them "
            "with data.max('expver'), or keep the final one with select expver=1."
        )
    gappy = np.flatnonzero((gaps.present > 0) & (gaps.present < gaps.n_rows))
    first = gappy[numbers[gappy].argmin()]
    seen = (
        f"{grid.describe(numbers[first])}, present in {gaps.present[first]:,} of {gaps.n_rows:,} "
        "samples"
    )
    fill = 'missing="iterate" to fill them from the modes ("fill_mean": with the mean)'
    if (gaps.present == gaps.n_rows).any():
        fill = f'missing="drop_features" to fit the complete features, or {fill}'
    if not found.is_final:
        return (
            f"The data has gaps; one is {seen} in the part that showed it. Fill the gaps, or pass "
            f'missing="drop_samples" to fit the complete samples, or {fill}.'
        )
    n_gaps = int((gaps.n_rows - gaps.present[gappy]).sum())
    drop = f'missing="drop_samples" to fit the {gaps.n_complete:,} complete samples, or '
    if gaps.n_complete < 2:
        drop, fill = "", f"{fill}: too few samples are complete to drop the rest"
    return (
        f"The data has {n_gaps:,} gaps, in {len(gappy):,} of {np.count_nonzero(gaps.present):,} "
        f"features; the first is {seen}. Fill the gaps, or pass {drop}{fill}."
    )


def worst_features(grid: Grid, present: Ints, n_rows: int) -> str:
    """Name the features with the most gaps."""
    lacking = np.where(present > 0, n_rows - present, 0)
    worst = [i for i in np.argsort(-lacking, kind="stable")[:3] if lacking[i]]
    return "; ".join(f"{grid.describe(int(i))} lacks {lacking[i]:,}" for i in worst)
