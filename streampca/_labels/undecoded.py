"""Mask what a variable calls missing, where the library that opened it passed that on as data.

xarray leaves valid ranges and netCDF's default fill alone. zarr, h5py, Dask and rioxarray mask
nothing. Packed values stay as their opener gave them.
"""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import h5py
import netCDF4
import numpy as np
import xarray as xr
import zarr
from dask.base import tokenize

from streampca._labels import provenance
from streampca._labels.inputs import as_chunked
from streampca._matrix import manifest, unwritten
from streampca._matrix.decoding import Decoded, Decoding, numbers_in
from streampca._matrix.graph import layers, plain_source
from streampca._matrix.source import ArraySource, as_dask

_FILLS = ("_FillValue", "missing_value")
_RANGE = ("valid_range", "valid_min", "valid_max")
_PACKING = ("scale_factor", "add_offset", "_Unsigned")


def masked(field: xr.DataArray, nodata: Sequence[float] = (), ranges: bool = True) -> xr.DataArray:
    """Return the field with NaN for those values, and for `nodata`."""
    if field.dtype.kind not in "fiu":
        return field
    fills = [fill for key in _FILLS for fill in numbers_in(field.attrs, key)]
    fills += [*_of_bare_arrays(field), *_default_fill(field)]
    if _packing(field) and (stored := [x for x in nodata if float(x).is_integer()]):
        fills += list(_as_decoded(np.array(stored).astype(field.encoding["dtype"]), field))
    bounds = _valid_range(field) if ranges else {}
    decoding = Decoding(field.dtype.newbyteorder("="), bounds, fills, nodata, _subject(field))
    if not decoding.changes_values:
        return field
    array = as_chunked(field)
    meta = da.utils.meta_from_array(array)
    if (source := plain_source(array)) is None:
        values = array.map_blocks(decoding, meta=meta.astype(decoding.dtype))
    else:
        token = tokenize(array.name, bounds, fills, nodata)
        values = as_dask(Decoded(source, decoding), token, like=meta)
    result = field.copy(deep=False, data=values)
    result.attrs = {key: x for key, x in field.attrs.items() if key not in _FILLS + _RANGE}
    result.encoding = field.encoding | provenance.of_decoding(decoding)
    return result


def _subject(field: xr.DataArray) -> str:
    return "the data" if field.name is None else repr(field.name)


def _of_bare_arrays(field: xr.DataArray) -> list[Any]:
    """Return the fills of the zarr and HDF5 arrays that are read with no xarray between."""
    if field.chunks is None:
        return []
    fills = []
    for held in (each for layer in layers(as_chunked(field)).values() for each in layer.holds):
        array = held.array if type(held) is ArraySource else held
        if isinstance(array, zarr.Array) and array.dtype == field.dtype:
            fills += manifest.declared_fills(array)
        elif isinstance(array, h5py.Dataset) and array.dtype == field.dtype:
            fills += unwritten.declared_fills(array)
    return fills


def _default_fill(field: xr.DataArray) -> list[Any]:
    """That of floats is so large that the fit itself refuses it."""
    stored = np.dtype(field.encoding.get("dtype", float))
    is_netcdf = "original_shape" in field.encoding and "source" in field.encoding
    is_declared = "_FillValue" in field.encoding or "_FillValue" in field.attrs
    if not is_netcdf or is_declared or stored.kind not in "iu" or stored.itemsize == 1:
        return []
    return list(_as_decoded(np.array([netCDF4.default_fillvals[stored.str[1:]]], stored), field))


def _valid_range(field: xr.DataArray) -> dict[str, Any]:
    """After arithmetic the attributes would be stale, and xarray has then dropped the encoding."""
    given = {key: field.attrs[key] for key in _RANGE if key in field.attrs}
    if not given or "dtype" not in field.encoding:
        return {}
    if field.attrs.keys() & set(_PACKING):  # The values are still packed, and a range may not be.
        return {}
    stored = np.dtype(field.encoding["dtype"])
    low, high = Decoding(stored, given | _packing(field), subject=_subject(field)).unpacked_range()
    return {key: x for key, x in (("valid_min", low), ("valid_max", high)) if np.isfinite(x)}


def _packing(field: xr.DataArray) -> dict[str, Any]:
    return {key: x for key, x in field.encoding.items() if key in _PACKING}


def _as_decoded(stored: Any, field: xr.DataArray) -> Any:
    return xr.decode_cf(xr.Dataset({"x": ("value", stored, _packing(field))}))["x"].values
