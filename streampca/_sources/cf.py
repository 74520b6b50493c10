"""Decode the variables and the coordinates of a file, as the CF conventions have it."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from streampca._labels import periods
from streampca._labels.grid import without_stale
from streampca._labels.times import are_dates
from streampca._matrix.decoding import Decoded, Decoding
from streampca._matrix.limits import require_few_labels
from streampca._sources.catalog import Catalog, Stored


def decoded(stored: Stored, decoding: Decoding) -> Stored:
    source = Decoded(stored.source, decoding) if decoding.changes_values else stored.source
    return Stored(stored.dims, without_stale(stored.attrs), source, encoding=stored.encoding)


def decoding_of(
    stored: Stored, nodata: Sequence[float] = (), subject: str | None = None
) -> Decoding:
    return Decoding(stored.source.dtype, stored.attrs, stored.fills, nodata, subject)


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
    raw = xr.Dataset({"label": (stored.dims, values, attrs)})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)
        try:
            label = xr.decode_cf(raw, decode_timedelta=False)["label"].variable.load()
        except (ValueError, OverflowError):
            label = xr.decode_cf(raw, decode_times=False)["label"].variable.load()
    values = label.values.astype(str) if label.dtype.kind == "S" else label.values
    return xr.Variable(label.dims, values, label.attrs)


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
