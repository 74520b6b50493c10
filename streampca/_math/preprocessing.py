"""Steps on each sample. All but Pearson residuals leave zero as it is, so sparse values stay so."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from streampca._errors import MissingDataError
from streampca._math.arrays import Array, Floats, Ints, dense, like
from streampca._math.faults import FillFound
from streampca._math.fills import SMALLEST_FILL, fill_text, refuse_fill

NEEDS_WHOLE_SAMPLES = frozenset({"normalize_total", "l2", "pearson_residuals"})
USUAL_TOTAL = 1e4
_OVERDISPERSION = 100  # θ of the negative binomial (Lause, Berens and Kobak, 2021).


class Steps(NamedTuple):
    names: tuple[str, ...]
    total: float = USUAL_TOTAL  # Of each sample, after normalize_total.
    shares: Floats | None = None  # For Pearson residuals: each feature's share of all the counts,
    limit: float = np.inf  # and the largest residual.

    @property
    def need_whole_samples(self) -> bool:
        return not NEEDS_WHOLE_SAMPLES.isdisjoint(self.names)

    @property
    def keep_zeros(self) -> bool:
        return self.shares is None


def preprocessed(
    block: Array,
    steps: Steps | tuple[str, ...],
    features: tuple[int, ...],
    dtype: str,
    kept: Ints | None = None,
) -> Array:
    """Return a new block. Gaps stay gaps, and count for nothing in a sample's total.

    With one axis of features, `kept` may name the only ones that are wanted.
    """
    steps = steps if isinstance(steps, Steps) else Steps(steps)
    is_sparse = scipy.sparse.issparse(block)
    if is_sparse and features != (1,):
        return preprocessed(block.T, steps, (1,), dtype, kept).T
    samples = _SparseSamples(block, dtype) if is_sparse else _DenseSamples(block, dtype, features)
    whole = [i for i, name in enumerate(steps.names) if name in NEEDS_WHOLE_SAMPLES]
    for i, name in enumerate(steps.names):
        _require_counts(name, samples.values)
        size = None
        if name == "l2":
            size = np.sqrt(samples.totals(samples.values.astype(float) ** 2))
        elif name in NEEDS_WHOLE_SAMPLES:
            size = samples.totals(samples.values)
        if kept is not None and i == max(whole, default=0):  # No later step needs the others.
            samples.keep(kept)
        if size is None:
            getattr(np, name)(samples.values, out=samples.values)
        elif name == "pearson_residuals":
            return _residuals(dense(samples.block), size, steps, features, kept)
        else:
            size = size / steps.total if name == "normalize_total" else size
            samples.divide(np.where((size > 0) & np.isfinite(size), size, 1))  # A pass names inf.
    return samples.block


def clipped(block: Array, low: Floats, high: Floats) -> Array:
    """The limits broadcast against the block. A sparse one stays so if they let zero be."""
    if scipy.sparse.issparse(block) and (low <= 0).all() and (high >= 0).all():
        entries = scipy.sparse.coo_array(block, copy=True)
        entries.sum_duplicates()
        low, high = (np.broadcast_to(x, block.shape)[entries.coords] for x in (low, high))
        np.clip(entries.data, low, high, out=entries.data)
        return entries.tocsr()
    block = dense(block)
    return np.clip(block, like(low, block), like(high, block))


class _DenseSamples:
    def __init__(self, block: Array, dtype: str, features: tuple[int, ...]) -> None:
        block = block.astype(dtype)
        self.block = block.filled(np.nan) if isinstance(block, np.ma.MaskedArray) else block
        self._features = features
        _refuse_fill(self.block)

    @property
    def values(self) -> Array:
        return self.block

    def totals(self, terms: Array) -> Array:
        return np.nansum(terms, self._features, float, keepdims=True)

    def keep(self, features: Ints) -> None:
        self.block = np.take(self.block, features, self._features[0])

    def divide(self, sizes: Array) -> None:
        self.block /= sizes


class _SparseSamples:
    def __init__(self, block: Array, dtype: str) -> None:
        rows = scipy.sparse.csr_array(block)
        if not rows.has_canonical_format:
            rows = rows.astype(dtype, copy=True)  # It shares its indices with the caller's.
            rows.sum_duplicates()
        self.block = scipy.sparse.csr_array(
            (rows.data.astype(dtype), rows.indices, rows.indptr), rows.shape
        )
        _refuse_fill(self.block.data)

    @property
    def values(self) -> Array:
        return self.block.data

    def totals(self, terms: Array) -> Floats:
        edges, sums = self.block.indptr, np.zeros((self.block.shape[0], 1))
        if (is_filled := np.diff(edges) > 0).any():
            sums[is_filled, 0] = np.add.reduceat(terms, edges[:-1][is_filled], dtype=float)
        if np.isnan(sums).any() and np.isnan(terms).any():
            return self.totals(np.where(np.isnan(terms), 0, terms))
        return sums

    def keep(self, features: Ints) -> None:
        self.block = self.block[:, features]

    def divide(self, sizes: Floats) -> None:
        self.block.data /= sizes.ravel().astype(self.block.dtype).repeat(np.diff(self.block.indptr))


def _residuals(
    counts: Array, totals: Array, steps: Steps, features: tuple[int, ...], kept: Ints | None
) -> Array:
    """Where no count is expected, as for a gene that no fitted cell had, the residual is zero."""
    assert steps.shares is not None
    shares = steps.shares if kept is None else steps.shares.take(kept, features[0])
    expected = like(totals, counts) * like(shares, counts)
    deviation = np.sqrt(expected + expected**2 / _OVERDISPERSION)
    deviation[deviation == 0] = np.inf
    counts -= expected
    counts /= deviation
    return np.clip(counts, -steps.limit, steps.limit, out=counts)


def _refuse_fill(values: Array) -> None:
    """A step would make it look like data."""
    if values.size and not max(-values.min(), values.max()) < SMALLEST_FILL:  # Or there is NaN.
        try:
            refuse_fill(values.reshape(-1, 1), 0)
        except FillFound as fault:
            raise MissingDataError(fill_text(fault.value)) from None


def _require_counts(step: str, values: Array) -> None:
    is_bad = values <= -1 if step == "log1p" else step != "l2" and values < 0
    if np.any(is_bad):
        raise MissingDataError(
            f"preprocess={step!r} is for counts, and meets the value "
            f"{float(values[is_bad][0]):.4g}. "
            "If the data is already scaled, leave the step out, or choose the raw counts."
        )
