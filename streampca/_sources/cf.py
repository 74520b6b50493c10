"""Decode stored values as the CF conventions have it: mask first, then unpack.

xarray leaves valid ranges and netCDF's default fill alone, and passes such values on as data.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import xarray as xr
from numpy.typing import NDArray

from streampca._errors import FormatError
from streampca._labels.grid import without_stale
from streampca._math.arrays import Array, dense
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks, Loaded, Source
from streampca._run.buffers import empty_bytes
from streampca._run.scheduler import warn_driver
from streampca._sources.catalog import Stored


class Decoded(Source):
    """A source whose missing values are NaN, and whose packed integers are unpacked."""

    def __init__(self, stored: Stored, nodata: Sequence[float], subject: str | None) -> None:
        """`subject` names the variable, if its valid range applies."""
        self._raw, attrs = stored.source, stored.attrs
        self._stored_type = _stored_type(self._raw.dtype, attrs)
        self._scale, self._offset = (
            _numbers(attrs, key)[:1] for key in ("scale_factor", "add_offset")
        )
        self._is_packed = bool((self._scale != 1).any() or self._offset.any())
        self._nodata = tuple(nodata)
        fills = [*_numbers(attrs, "_FillValue"), *_numbers(attrs, "missing_value"), *stored.fills]
        self._fills = sorted({*map(self._as_stored, fills), *map(self._exactly, nodata)} - {None})
        self._bounds, self._bounds_are_unpacked = (
            self._valid_range(attrs, subject) if subject else ([], False)
        )
        self._subject = subject
        self.changes_values = bool(
            self._is_packed or self._fills or self._bounds or self._stored_type != self._raw.dtype
        )
        dtype = self._stored_type
        if self._is_packed or (dtype.kind != "f" and (self._fills or self._bounds)):
            # CF unpacks to the type of the attributes; zarr's, being JSON, have none.
            given = [
                np.asarray(attrs[k]).dtype for k in ("scale_factor", "add_offset") if k in attrs
            ]
            dtype = (
                np.result_type(*given, dtype, np.float32) if self._is_packed else np.dtype(float)
            )
        super().__init__(self._raw.shape, dtype, self._raw.unit, is_fixed=self._raw.is_fixed)
        self.density, self.inputs = self._raw.density, (self._raw,)
        self.loaded_bytes, self.reads_runs = self._raw.loaded_bytes, self._raw.reads_runs

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        return self._raw.chunks(axes, n_bytes * self._raw.dtype.itemsize / self.dtype.itemsize)

    def read(self, box: Box) -> Array:
        return self.load(box).values()

    def load(self, box: Box) -> Loaded:
        return Loaded((self._raw.load(box),), self._finish)

    def _finish(self, block: Array) -> Array:
        if scipy.sparse.issparse(block) and 0 not in self._fills and not self._offset.any():
            return type(block)((self._decode(block.data), block.indices, block.indptr), block.shape)
        return self._decode(np.asarray(dense(block)))

    def _decode(self, raw: NDArray[Any]) -> NDArray[Any]:
        raw = raw.astype(raw.dtype.newbyteorder("="), copy=False).view(self._stored_type)
        values = raw
        if self._is_packed:
            scale = self._scale.astype(self.dtype)[0] if len(self._scale) else 1
            values = empty_bytes(raw.size * self.dtype.itemsize).view(self.dtype).reshape(raw.shape)
            np.multiply(raw, scale, dtype=self.dtype, out=values)
            if self._offset.any():
                values += self._offset.astype(self.dtype)[0]
        tests = [(raw, np.equal, fill) for fill in self._fills]
        if self._is_packed:  # A user may mean the sentinel as stored, or as xarray shows it.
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
                "valid_range, valid_min or valid_max, and are masked. If that range is stale, pass "
                "valid_range=False (--no-valid-range)."
            )

    def _as_stored(self, value: Any) -> Any:
        """Return an attribute's value as the data would hold it, or None if it cannot."""
        kind, bits = self._stored_type.kind, 8 * self._stored_type.itemsize
        if kind == "u" and self._raw.dtype.kind == "i" and value < 0:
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
        self, attrs: dict[str, Any], subject: str
    ) -> tuple[list[tuple[Any, Any]], bool]:
        try:
            both, low, high = (_numbers(attrs, f"valid_{key}") for key in ("range", "min", "max"))
        except FormatError as error:
            warnings.warn(f"Nothing of {subject} is masked by its range. {error}", stacklevel=6)
            return [], False
        low, high = (both[:1], both[1:]) if len(both) == 2 else (low[:1], high[:1])
        is_unpacked = self._is_packed and self._stored_type.kind != "f"
        is_unpacked = is_unpacked and self._means_unpacked([x for x in (low, high) if len(x)])
        bounds = []
        for is_outside, bound in ((np.less, low), (np.greater, high)):
            if len(bound):
                as_stored = None if is_unpacked else self._as_stored(bound[0])
                bounds.append((is_outside, bound[0] if as_stored is None else as_stored))
        return bounds, is_unpacked

    def _means_unpacked(self, bounds: list[NDArray[Any]]) -> bool:
        """A range has the type of the values that it bounds, unless it cannot be meant so."""
        types = {x.dtype for x in (self._scale, self._offset) if len(x)} - {self._raw.dtype}
        if not any(bound.dtype.kind == "f" or bound.dtype in types for bound in bounds):
            return False
        given, limits = np.concatenate(bounds).astype(float), np.iinfo(self._stored_type)
        if any(self._as_stored(bound) is None for bound in given):
            return True
        ends = np.array([limits.min, limits.max], float) * [*self._scale, 1][0] + self._offset.sum()
        is_far = (abs(given - ends.mean()) > 1.5 * np.ptp(ends)).any()
        is_apart = len(given) == 2 and (given.min() > ends.max() or given.max() < ends.min())
        return not (is_far or is_apart)


def _numbers(attrs: dict[str, Any], key: str) -> NDArray[Any]:
    values = np.atleast_1d(attrs.get(key, [])).ravel()
    try:
        return values if values.dtype.kind in "fiu" else values.astype(float)
    except (ValueError, TypeError):
        raise FormatError(
            f"The attribute {key} is {attrs[key]!r}, not a number. Correct it."
        ) from None


def _stored_type(dtype: np.dtype[Any], attrs: dict[str, Any]) -> np.dtype[Any]:
    is_unsigned = dtype.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true"
    return np.dtype(f"u{dtype.itemsize}") if is_unsigned else dtype.newbyteorder("=")


def decoded(stored: Stored, nodata: Sequence[float], subject: str | None = None) -> Stored:
    source = Decoded(stored, nodata, subject)
    return Stored(
        stored.dims, without_stale(stored.attrs), source if source.changes_values else stored.source
    )


def decoded_label(stored: Stored) -> xr.Variable:
    """Read a coordinate. Dates that cannot be decoded stay numbers."""
    values = np.asarray(stored.source.read(tuple(slice(0, size) for size in stored.source.shape)))
    values = values.astype(object) if values.dtype.kind == "T" else values
    attrs = {
        key: value for key, value in stored.attrs.items() if key not in ("bounds", "coordinates")
    }
    raw = xr.Dataset({"label": (stored.dims, values, attrs)})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)
        try:
            label = xr.decode_cf(raw, decode_timedelta=False)["label"].variable.load()
        except (ValueError, OverflowError):
            label = xr.decode_cf(raw, decode_times=False)["label"].variable.load()
    values = label.values.astype(str) if label.dtype.kind == "S" else label.values
    return xr.Variable(label.dims, values, label.attrs)
