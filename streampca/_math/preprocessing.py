"""Steps on each sample. All of them leave zero as it is, so sparse values stay sparse."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse

from streampca._errors import MissingDataError
from streampca._math.arrays import Array
from streampca._math.faults import FillFound
from streampca._math.fills import SMALLEST_FILL, fill_text, refuse_fill

NEEDS_WHOLE_SAMPLES = frozenset({"normalize_total", "l2"})
_TOTAL = 1e4


def preprocessed(
    block: Array, steps: Sequence[str], features: tuple[int, ...], dtype: str
) -> Array:
    """Return a new block. Gaps stay gaps, and count for nothing in a sample's total."""
    if not scipy.sparse.issparse(block):
        values = block.astype(dtype)
        values = values.filled(np.nan) if isinstance(values, np.ma.MaskedArray) else values
        _refuse_fill(values)
        for step in steps:
            _apply(step, values, lambda x: np.nansum(x, features, float, keepdims=True))
        return values
    is_by_rows = features == (1,)
    rows = scipy.sparse.csr_array(block if is_by_rows else block.T, dtype=dtype, copy=True)
    rows.sum_duplicates()
    _refuse_fill(rows.data)
    lengths = np.diff(rows.indptr)

    def totals(terms: Array) -> Array:
        terms = np.where(np.isnan(terms), 0, terms)
        sums = np.add.reduceat(terms, rows.indptr[:-1][lengths > 0], dtype=float)
        return sums.repeat(lengths[lengths > 0])

    for step in steps if rows.nnz else ():
        _apply(step, rows.data, totals)
    return rows if is_by_rows else rows.T


def _refuse_fill(values: Array) -> None:
    """A step would make it look like data."""
    if np.any(abs(values) >= SMALLEST_FILL):
        try:
            refuse_fill(values.reshape(-1, 1), 0)
        except FillFound as fault:
            raise MissingDataError(fill_text(fault.value)) from None


def _apply(step: str, values: Array, totals: Array) -> None:
    is_bad = values <= -1 if step == "log1p" else step != "l2" and values < 0
    if np.any(is_bad):
        raise MissingDataError(
            f"preprocess={step!r} is for counts, and meets the value "
            f"{float(values[is_bad][0]):.4g}. "
            "If the data is already scaled, leave the step out, or choose the raw counts."
        )
    if step not in NEEDS_WHOLE_SAMPLES:
        getattr(np, step)(values, out=values)
        return
    size = np.sqrt(totals(values.astype(float) ** 2)) if step == "l2" else totals(values) / _TOTAL
    values /= np.where((size > 0) & np.isfinite(size), size, 1)  # The pass names any infinity.
