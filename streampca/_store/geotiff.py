"""A result as GeoTIFF, with a band for each mode."""

import itertools
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels.geography import BAND_NAME
from streampca._math.arrays import spans
from streampca._store.arrays import only_variable
from streampca._store.map_axes import is_grid_mapping, unplaceable
from streampca._store.placement import Placement, map_dims, placement
from streampca._store.tables import COLUMN_DIMS, PIECE_VALUES, label_texts

# GDAL puts a CRS that TIFF cannot hold in the first, and believes all of them over the file.
SIDECARS = (".aux.xml", ".ovr", ".msk")
_TILE = 512
_MOST_BANDS = 65_535
# Readers would act on these, and they are not true of the file.
_NOT_TAGS = {"grid_mapping", "crs", "coordinates", "transform", "scales", "offsets", "nodatavals"}


def as_raster(dataset: xr.Dataset, path: Path) -> tuple[xr.DataArray, Placement]:
    """Return the one variable as (bands, rows, columns), or with no bands, and where it lies."""
    field = only_variable(dataset, path)
    plane = map_dims(field) or tuple(dim for dim in field.dims if dim not in COLUMN_DIMS)
    others = sorted(
        (dim for dim in field.dims if dim not in plane),
        key=lambda dim: (field.sizes[dim] > 1, dim in COLUMN_DIMS),
    )
    if len(plane) != 2 or not field.size or any(field.sizes[dim] > 1 for dim in others[:-1]):
        raise LayoutError(
            f"A GeoTIFF holds bands of one map, and the result has the dims {dict(field.sizes)}. "
            "Write netCDF."
        )
    field = field.squeeze(others[:-1]).transpose(..., *plane)
    if field.dtype.kind not in "fiubc" or (others and len(field) > _MOST_BANDS):
        raise LayoutError(
            f"A GeoTIFF holds at most {_MOST_BANDS:,} bands of numbers, and the result has "
            f"{field.dtype} values on {listing(field.dims)}. Write netCDF."
        )
    found = placement(field, plane)
    _check_crs_is_kept(found)
    return field.isel(dict.fromkeys(found.reversed_dims, slice(None, None, -1))), found


def _check_crs_is_kept(found: Placement) -> None:
    """GDAL drops or alters what it cannot express, and says nothing."""
    import pyproj

    if found.crs is None or found.matrix is None or found.crs.srs.upper().startswith("EPSG:"):
        return
    points = found.matrix @ [[0, 1, 0], [0, 0, 1], [1, 1, 1]]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "probe.tif")
        with _opened(path, "w", **_profile(found, (1, 1, 1), "u1")):
            pass
        with _opened(path) as raster:
            kept = raster.crs and pyproj.CRS.from_wkt(raster.crs.to_wkt(version="WKT2_2019"))
    if kept and kept.equals(found.crs, ignore_axis_order=True):
        return
    try:
        to_kept = pyproj.Transformer.from_crs(found.crs, kept, always_xy=True)
        moved = np.array(to_kept.transform(*points))
    except pyproj.exceptions.ProjError:
        moved = np.full_like(points, np.nan)
    if not np.allclose(moved, points, rtol=0, atol=abs(found.matrix[:, :2]).max() / 100):
        raise unplaceable("GDAL cannot store its CRS", "Reproject it")


def write_geotiff(dataset: xr.Dataset, path: Path, final: Path) -> None:
    field, found = as_raster(dataset, final)
    bands = field.variable if field.ndim == 3 else field.variable.set_dims(("", *field.dims))
    dtype = {"bool": "uint8", "float16": "float32"}.get(field.dtype.name, field.dtype.name)
    layout = {"tiled": True, "blockxsize": _TILE, "blockysize": _TILE, "compress": "deflate"}
    profile = _profile(found, bands.shape, dtype) | layout
    with _opened(path, "w", **profile, BIGTIFF="IF_SAFER") as raster:
        _label(raster, field)
        width = _TILE * max(PIECE_VALUES // (len(bands) * _TILE**2), 1)
        for box in itertools.product(spans(raster.height, _TILE), spans(raster.width, width)):
            values = bands[:, box[0], box[1]].values.astype(dtype, copy=False)
            raster.write(values, window=tuple((span.start, span.stop) for span in box))


def _profile(found: Placement, shape: tuple[int, ...], dtype: str) -> dict[str, Any]:
    import rasterio

    return {
        "driver": "GTiff",
        **dict(zip(("count", "height", "width"), shape)),
        "dtype": np.dtype(dtype).name,
        "nodata": np.nan if np.dtype(dtype).kind == "f" else None,
        "photometric": "MINISBLACK",  # Or the last of four bands of bytes would be a mask.
        "crs": None if found.crs is None else rasterio.CRS.from_wkt(found.crs.to_wkt()),
        "transform": None if found.matrix is None else rasterio.Affine(*found.matrix.ravel()),
    }


@contextmanager
def _opened(path: Path, mode: str = "r", **profile: Any) -> Iterator[Any]:
    import rasterio

    with warnings.catch_warnings(), rasterio.Env(GDAL_PAM_ENABLED="YES"):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path, mode, **profile) as raster:
            yield raster


def _label(raster: Any, field: xr.DataArray) -> None:
    """Name the bands. Attributes and the labels that are not positions become tags."""
    coords = {str(name): x for name, x in field.coords.items() if not is_grid_mapping(x)}
    tags = {key: value for key, value in field.attrs.items() if key not in _NOT_TAGS}
    tags |= {name: label_texts(x.variable)[0] for name, x in coords.items() if not x.ndim}
    raster.update_tags(**{key: x for key, x in tags.items() if key not in ("ns", "bidx")})
    if "units" in field.attrs:
        raster.units = [str(field.attrs["units"])] * raster.count
    if field.ndim == 2:
        raster.descriptions = [tags.get(BAND_NAME, str(field.name))]
        return
    dim = field.dims[0]
    own = {name: label_texts(x.variable) for name, x in coords.items() if x.dims == (dim,)}
    labels = label_texts(field[dim].variable)
    if dim != "band" or field[dim].dtype.kind in "fiu":
        labels = [f"{dim} {label}" for label in labels]
    raster.descriptions = own.pop(BAND_NAME, labels)
    for name in own.keys() - {dim, "ns", "bidx"}:
        for number, label in enumerate(own[name], 1):
            raster.update_tags(number, **{name: label})
