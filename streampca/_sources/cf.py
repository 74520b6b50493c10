"""Decode the variables and the coordinates of a file, as the CF conventions have it."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

from streampca._labels import periods
from streampca._labels.grid import without_stale
from streampca._labels.times import are_dates
from streampca._matrix.decoding import Decoded, Decoding
from streampca._matrix.limits import require_few_labels
from streampca._sources.catalog import Catalog, Stored

_NEEDS_DECODING = {"missing_value", "scale_factor", "add_offset", "_Unsigned", "dtype"}


def decoded(stored: Stored, decoding: Decoding) -> Stored:
    source = Decoded(stored.source, decoding) if decoding.changes_values else stored.source
    return Stored(stored.dims, without_stale(stored.attrs), source, encoding=stored.encoding)


def decoding_of(
    stored: Stored, nodata: Sequence[float] = (), subject: str | None = None
) -> Decoding:
    return Decoding(stored.source.dtype, stored.attrs, stored.fills, nodata, subject)


def default_fills(dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> tuple[Any, ...]:
    """What netCDF leaves where nothing was written. Bytes use their whole range."""
    applies = dtype.kind in "iu" and dtype.itemsize > 1 and "_FillValue" not in attrs
    fill = netCDF4.default_fillvals.get(dtype.str[1:])
    return (fill,) if fill is not None and (dtype.kind == "f" or applies) else ()


def decoded_label(stored: Stored) -> xr.Variable:
    """Read a coordinate. Dates that cannot be decoded stay numbers."""
    require_few_labels(stored.dims, stored.source.shape)
    values = np.asarray(stored.source.read(tuple(slice(0, size) for size in stored.source.shape)))
    values = values.astype(object) if values.dtype.kind == "T" else values
    if not values.dtype.isnative:  # pandas can index no other byte order.
        values = values.astype(values.dtype.newbyteorder())
    attrs = {
        key: value for key, value in stored.attrs.items() if key not in ("bounds", "coordinates")
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)
        try:
            label = _decoded(xr.Variable(stored.dims, values, attrs), decode_times=True)
        except (ValueError, OverflowError):
            label = _decoded(xr.Variable(stored.dims, values, attrs), decode_times=False)
    values = label.values.astype(str) if label.dtype.kind == "S" else label.values
    return xr.Variable(label.dims, values, label.attrs)


def _decoded(label: xr.Variable, decode_times: bool) -> xr.Variable:
    """A Dataset costs a millisecond, which counts in a long series, and few labels need one."""
    fill = label.attrs.get("_FillValue", np.nan)
    is_unmasked = isinstance(fill, float | np.floating) and np.isnan(fill)
    if label.dtype.kind in "fiu" and is_unmasked and _NEEDS_DECODING.isdisjoint(label.attrs):
        label.attrs.pop("_FillValue", None)
        return xr.coders.CFDatetimeCoder().decode(label).load() if decode_times else label
    raw = xr.Dataset({"label": label})
    decoded = xr.decode_cf(raw, decode_times=decode_times, decode_timedelta=False)
    return decoded["label"].variable.load()


def midpoints(
    catalog: Catalog, field: str, labels: Mapping[str, Stored], coords: Mapping[str, xr.Variable]
) -> dict[str, xr.Variable]:
    """Return the middles of the periods of a field's dates, if those are stamped at their ends."""
    found: dict[str, xr.Variable] = {}
    for name, stored in labels.items():
        bounds = catalog.beside(field, stored.attrs.get("bounds"))
        if bounds is not None and are_dates(coords[name].values):
            inherited = {key: x for key, x in stored.attrs.items() if key in ("units", "calendar")}
            edges = decoded_label(bounds._replace(attrs=inherited | bounds.attrs))
            found |= periods.midpoints(name, coords[name], edges)
    return found
