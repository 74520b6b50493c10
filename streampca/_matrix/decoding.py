"""Decode stored values as the CF conventions have it: mask first, then unpack."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from array_api_compat import is_cupy_array
from numpy.typing import NDArray

from streampca._errors import FormatError
from streampca._fetch.ranges import Fetch
from streampca._math.arrays import Array, dense, is_short_integer, namespace, to_host
from streampca._matrix.source import Box, Packed, Source, Wrapper, unmasked, unpacked
from streampca._run.buffers import empty_values
from streampca._run.scheduler import warn_driver


class Decoding:
    """What takes a block of stored values to its meaning, with NaN where that is missing."""

    def __init__(
        self,
        raw_type: np.dtype[Any],
        attrs: Mapping[Any, Any],
        fills: Sequence[Any] = (),
        nodata: Sequence[float] = (),
        subject: str | None = None,
    ) -> None:
        """`subject` names the variable, if its valid range applies."""
        self._raw_type, self._stored_type = raw_type, _stored_type(raw_type, attrs)
        self._scale, self._offset = (_packing(attrs, key) for key in ("scale_factor", "add_offset"))
        self.is_packed = bool((self._scale != 1).any() or self._offset.any())
        self._nodata = tuple(nodata)
        fills = [*numbers_in(attrs, "_FillValue"), *numbers_in(attrs, "missing_value"), *fills]
        self._fills = sorted({*map(self._as_stored, fills), *map(self._exactly, nodata)} - {None})
        self._bounds, self._bounds_are_unpacked = (
            self._valid_range(attrs, subject) if subject else ([], False)
        )
        self._subject = subject
        self.changes_values = bool(
            self.is_packed or self._fills or self._bounds or self._stored_type != raw_type
        )
        self.dtype = self._stored_type
        if (
            self.is_packed
        ):  # CF unpacks to the type of the attributes; zarr's, being JSON, have none.
            given = [
                np.asarray(attrs[k]).dtype for k in ("scale_factor", "add_offset") if k in attrs
            ]
            self.dtype = np.result_type(*given, self.dtype, np.float32)
        elif self.dtype.kind != "f" and (self._fills or self._bounds):
            self.dtype = np.dtype(float)

    @property
    def only_fill(self) -> int | None:
        """The fill of short integers, if masking it is all that there is to do."""
        is_plain = not (self.is_packed or self._bounds) and self._stored_type == self._raw_type
        is_one = is_plain and is_short_integer(self._raw_type) and len(self._fills) == 1
        return int(self._fills[0]) if is_one else None

    @property
    def range_text(self) -> str:
        """Which values the valid range masks, in the numbers of the attributes."""
        words = {np.less: "below", np.greater: "above"}
        return " or ".join(f"{words[is_outside]} {bound:.6g}" for is_outside, bound in self._bounds)

    def unpacked_range(self) -> tuple[float, float]:
        """Return the lowest and the highest valid value, for data that is unpacked already."""
        found = {is_outside: float(bound) for is_outside, bound in self._bounds}
        ends = np.array([found.get(np.less, -np.inf), found.get(np.greater, np.inf)])
        if self.is_packed and not self._bounds_are_unpacked:
            slack = 0 if self._stored_type.kind == "f" else 0.5  # Unpacking rounds.
            ends = (ends + np.array([-slack, slack])) * self._scale.prod() + self._offset.sum()
            ends = ends[::-1] if self._scale.prod() < 0 else ends
        return float(ends[0]), float(ends[1])

    def __call__(self, block: Array, box: Box | None = None) -> Array:
        if scipy.sparse.issparse(block) and 0 not in self._fills and not self._offset.any():
            block = scipy.sparse.csr_array(block)
            data = self._decode(block.data, None)
            return scipy.sparse.csr_array((data, block.indices, block.indptr), block.shape)
        if is_cupy_array(block):
            return namespace(block).asarray(self._decode(to_host(block), box))
        if isinstance(block, np.ma.MaskedArray):
            return unmasked(np.ma.array(self._decode(block.data, box), mask=block.mask))
        return self._decode(np.asarray(dense(block)), box)

    def _decode(self, raw: NDArray[Any], box: Box | None) -> NDArray[Any]:
        raw = raw.astype(raw.dtype.newbyteorder("="), copy=False).view(self._stored_type)
        values = raw
        if self.is_packed:
            scale = _within(self._scale, box).astype(self.dtype) if self._scale.size else 1
            values = empty_values(raw.shape, self.dtype)
            np.multiply(raw, scale, dtype=self.dtype, out=values)
            if self._offset.any():
                values += _within(self._offset, box).astype(self.dtype)
        tests = [(raw, np.equal, fill) for fill in self._fills]
        if self.is_packed:  # A user may mean the sentinel as stored, or as xarray shows it.
            tests += [(values, np.equal, value) for value in self._nodata]
        tests += [(values if self._bounds_are_unpacked else raw, *bound) for bound in self._bounds]
        for subject, is_missing, threshold in tests:
            if (missing := is_missing(subject, threshold)).any():
                values = values.astype(self.dtype) if values is raw else values
                if self._subject and is_missing is not np.equal:
                    self._report(missing & ~np.isnan(values), values)
                np.copyto(values, np.nan, where=missing)
        return values.astype(self.dtype, copy=False)

    def _report(self, is_outside: NDArray[Any], values: NDArray[Any]) -> None:
        if is_outside.any():
            subject, self._subject = self._subject, None  # Once is enough.
            warn_driver(
                f"Values of {subject}, such as {values[is_outside][0]:.6g}, lie outside its "
                "valid_range, valid_min or valid_max, and are masked. If that range is stale, open "
                "it with open_data and valid_range=False (--no-valid-range)."
            )

    def _as_stored(self, value: Any) -> Any:
        """Return an attribute's value as the data would hold it, or None if it cannot."""
        kind, bits = self._stored_type.kind, 8 * self._stored_type.itemsize
        if kind == "u" and self._raw_type.kind == "i" and value < 0:
            value = int(value) + (1 << bits)
        return self._exactly(value)

    def _exactly(self, value: Any) -> Any:
        dtype = self._stored_type
        if np.isnan(value) or dtype.kind not in "fiu":
            return None
        if dtype.kind == "f":  # float32's lowest, typed with few digits, may round past it.
            largest = float(np.finfo(dtype).max)
            if np.isfinite(value) and abs(abs(float(value)) / largest - 1) < 1e-5:
                value = np.copysign(largest, value)
            return dtype.type(value) if np.isinf(value) or abs(float(value)) <= largest else None
        fits = np.isfinite(value) and value == int(value)
        return (
            dtype.type(value)
            if fits and np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max
            else None
        )

    def _valid_range(
        self, attrs: Mapping[Any, Any], subject: str
    ) -> tuple[list[tuple[Any, Any]], bool]:
        try:
            both, low, high = (numbers_in(attrs, f"valid_{key}") for key in ("range", "min", "max"))
        except FormatError as error:
            raise FormatError(
                f"The valid range of {subject} cannot be read. {error} Or open it with open_data "
                "and valid_range=False (--no-valid-range)."
            ) from None
        low, high = (both[:1], both[1:]) if len(both) == 2 else (low[:1], high[:1])
        is_unpacked = self.is_packed and self._stored_type.kind != "f"
        is_unpacked = is_unpacked and self._means_unpacked([x for x in (low, high) if len(x)])
        bounds = []
        for is_outside, bound in ((np.less, low), (np.greater, high)):
            if len(bound):
                as_stored = None if is_unpacked else self._as_stored(bound[0])
                bounds.append((is_outside, bound[0] if as_stored is None else as_stored))
        return bounds, is_unpacked

    def _means_unpacked(self, bounds: list[NDArray[Any]]) -> bool:
        """A range has the type of the values that it bounds, unless it cannot be meant so."""
        types = {x.dtype for x in (self._scale, self._offset) if x.size} - {self._raw_type}
        if not any(bound.dtype.kind == "f" or bound.dtype in types for bound in bounds):
            return False
        given, limits = np.concatenate(bounds).astype(float), np.iinfo(self._stored_type)
        if any(self._as_stored(bound) is None for bound in given):
            return True
        ends = (
            np.array([limits.min, limits.max], float) * [*self._scale.flat, 1][0]
            + [*self._offset.flat, 0][0]
        )
        is_far = (abs(given - ends.mean()) > 1.5 * np.ptp(ends)).any()
        is_apart = len(given) == 2 and (given.min() > ends.max() or given.max() < ends.min())
        return not (is_far or is_apart)


class Decoded(Wrapper):
    """A source whose missing values are NaN, and whose packed integers are unpacked."""

    def __init__(self, array: Source, decoding: Decoding) -> None:
        super().__init__(array, decoding.dtype)
        self._decoding = decoding
        self.packed_bytes, self.reads_runs = array.packed_bytes, array.reads_runs

    def as_codes(self) -> tuple[Source, int] | None:
        fill = self._decoding.only_fill
        return None if fill is None else (self.array, fill)

    def decode(self, box: Box, fetch: Fetch) -> Packed:
        return Packed((self.array.decode(box, fetch),), partial(_unpack, self._decoding, box))


def _unpack(decoding: Decoding, box: Box, parts: tuple[Any, ...], within: Box) -> Array:
    spans = (range(outer.start, outer.stop)[inner] for outer, inner in zip(box, within))
    box = (*(slice(span.start, span.stop) for span in spans), *box[len(within) :])
    return decoding(unpacked(parts[0], within), box)


def _packing(attrs: Mapping[Any, Any], key: str) -> NDArray[Any]:
    """Return no number, one, or an array that a reader has shaped to broadcast against the data."""
    values = numbers_in(attrs, key)
    if values.size > 1 and np.ndim(attrs[key]) > 1:
        return values.reshape(np.shape(attrs[key]))
    if len(np.unique(values)) > 1:
        raise FormatError(
            f"The attribute {key} holds {len(values)} different numbers, and nothing says which "
            "values each is for. Unpack the data first, as with xarray, and pass that."
        )
    return values[:1].reshape(()) if len(values) else values


def _within(packing: NDArray[Any], box: Box | None) -> NDArray[Any]:
    if packing.size == 1 or box is None:
        return packing
    return packing[tuple(span if n > 1 else slice(None) for span, n in zip(box, packing.shape))]


def numbers_in(attrs: Mapping[Any, Any], key: str) -> NDArray[Any]:
    values = np.atleast_1d(attrs.get(key, [])).ravel()
    try:
        return values if values.dtype.kind in "fiu" else values.astype(float)
    except (ValueError, TypeError):
        raise FormatError(
            f"The attribute {key} is {attrs[key]!r}, not a number. Correct it."
        ) from None


def _stored_type(dtype: np.dtype[Any], attrs: Mapping[Any, Any]) -> np.dtype[Any]:
    is_unsigned = dtype.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true"
    return np.dtype(f"u{dtype.itemsize}") if is_unsigned else dtype.newbyteorder("=")
