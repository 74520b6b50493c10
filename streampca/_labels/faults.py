"""Reword what the numerics find wrong, in the user's own labels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from streampca._errors import LayoutError, MissingDataError
from streampca._labels.grid import Grid
from streampca._math.arrays import Ints
from streampca._math.faults import (
    BaseMissing,
    FillFound,
    GapFound,
    GapsFound,
    GroupMissing,
    InfinityFound,
    IntegersRounded,
    NoFeatureComplete,
    WeightMissing,
)
from streampca._math.fills import fill_text


@contextmanager
def in_labels(
    grid: Grid, features: Any = None, groups: Any = (), policies: Sequence[str] = ()
) -> Iterator[None]:
    """`features` holds the grid's number for each column of the matrix, and `policies` the values
    of `missing` that the call accepts.
    """
    numbers = np.arange(grid.size) if features is None else features
    try:
        yield
    except GapsFound as gaps:
        raise MissingDataError(_gaps_text(gaps, grid, numbers, policies)) from None
    except GapFound as fault:
        raise MissingDataError(
            f"The data has gaps; one is in {grid.describe(numbers[fault.feature])}. "
            + _ways_out(policies)
        ) from None
    except NoFeatureComplete:
        raise MissingDataError(
            'Every feature has a gap, so missing="drop_features" leaves none. '
            + _ways_out([name for name in policies if name != "drop_features"])
        ) from None
    except FillFound as fault:
        raise MissingDataError(
            fill_text(fault.value, f", for {grid.describe(numbers[fault.feature])}")
        ) from None
    except IntegersRounded as fault:
        raise MissingDataError(
            f"The integers of {grid.describe(numbers[fault.feature])} are near or above 2**53, and "
            "vary too little for float64 to hold. Subtract a typical value from them "
            "first, as integers."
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


def _gaps_text(found: GapsFound, grid: Grid, numbers: Ints, policies: Sequence[str]) -> str:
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
    if not (gaps.present == gaps.n_rows).any():
        policies = [name for name in policies if name != "drop_features"]
    if not found.is_final:
        return f"The data has gaps; one is {seen} in the part that showed it. {_ways_out(policies)}"
    n_gaps = int((gaps.n_rows - gaps.present[gappy]).sum())
    text = (
        f"The data has {n_gaps:,} gaps, in {len(gappy):,} of {np.count_nonzero(gaps.present):,} "
        f"features; the first is {seen}."
    )
    if gaps.n_complete < 2 and "drop_samples" in policies:
        text += " There are too few complete samples to drop the rest."
        policies = [name for name in policies if name != "drop_samples"]
    return f"{text} {_ways_out(policies, f'the {gaps.n_complete:,} complete samples')}"


def _ways_out(policies: Sequence[str], complete: str = "the complete samples") -> str:
    effects = {
        "drop_samples": f"to fit {complete}",
        "drop_features": "to fit the complete features",
        "iterate": "with n_components to fill them from the modes",
        "fill_mean": "to fill them with the mean",
    }
    ways = ", or ".join(f'missing="{name}" {effects[name]}' for name in policies)
    return f"Fill the gaps, or pass {ways}." if ways else "Fill the gaps, or leave them out."


def worst_features(grid: Grid, present: Ints, n_rows: int) -> str:
    """Name the features with the most gaps."""
    lacking = np.where(present > 0, n_rows - present, 0)
    worst = [i for i in np.argsort(-lacking, kind="stable")[:3] if lacking[i]]
    return "; ".join(f"{grid.describe(int(i))} lacks {lacking[i]:,}" for i in worst)
