"""GeoTIFF bands: their values and masks through rasterio, their coordinates through rioxarray."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from streampca._errors import FormatError, PathNotFoundError, require
from streampca._fetch.ranges import Fetch, Range
from streampca._labels.geography import BAND_NAME
from streampca._locations.location import AccessDenied
from streampca._locations.threads import side_by_side
from streampca._matrix.source import Box, Source
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.files import File, FileSource
from streampca._sources.parts import merged

_SIDECARS = (".aux.xml", ".msk")  # They may hold the nodata, the CRS or a mask.
_WORLD_FILE = ".tfw"
# rasterio adds each opener to a table of GDAL's, which no other thread may be reading then.
_one_opener = threading.Lock()


class Raster:
    """A raster with the files beside it, as GDAL is to see them."""

    def __init__(self, file: File, envi_header: File | None = None) -> None:
        self.file, self._name = file, PurePosixPath(file.name).name
        self._beside: dict[str, File] = {}
        self._driver = "GTiff" if envi_header is None else "ENVI"
        if envi_header is not None:
            self._beside[PurePosixPath(envi_header.name).name] = envi_header
        elif not file.is_local and file.key:  # A signed address allows only its own file.
            paths = [file.path + suffix for suffix in _SIDECARS]
            paths.append(file.path.rpartition(".")[0] + _WORLD_FILE)
            found = filter(None, side_by_side(self._sidecar, paths))
            self._beside = {PurePosixPath(each.name).name: each for each in found}

    def _sidecar(self, path: str) -> File | None:
        with suppress(PathNotFoundError, AccessDenied):
            (found := File(path, self.file.places)).end_opening()
            return found
        return None

    @contextmanager
    def opened(self, ranges: Iterable[Range] = (), fetch: Fetch | None = None) -> Iterator[Any]:
        rasterio = require("rasterio", "geotiff", f"Reading {self._driver}")
        if self.file.is_local:
            with rasterio.open(
                self.file.name, driver="ENVI" if self._driver == "ENVI" else None
            ) as raster:
                yield raster
            return
        with ExitStack() as stack:
            own = stack.enter_context(self.file.handle(ranges, fetch))

            def opener(path: str, mode: str = "rb") -> Any:
                if path == self._name:
                    return own.fs.opened()
                if path in self._beside:
                    return stack.enter_context(self._beside[path].handle())
                raise FileNotFoundError(path)

            # Other drivers may follow a file's own text to any address.
            with (
                _one_opener,
                rasterio.open(self._name, driver=self._driver, opener=opener) as raster,
            ):
                yield raster


class _Bands(FileSource):
    def __init__(self, tiff: Raster, raster: Any, bands: list[int]) -> None:
        flags = {flag.name for each in raster.mask_flag_enums for flag in each}
        self._bands, self._alpha = bands, [x for x in raster.indexes if x not in bands]
        self._has_mask = "per_dataset" in flags and "alpha" not in flags
        dtype = np.dtype(raster.dtypes[0])
        dtype = np.dtype(float) if (self._alpha or self._has_mask) and dtype.kind != "f" else dtype
        shape = (len(bands), *raster.shape)
        super().__init__(tiff.file, shape, dtype, (len(bands), *raster.block_shapes[0]))
        self._tiff, self._tiles = tiff, None if tiff.file.is_local else _tiles_of(raster)

    def requests(self, box: Box) -> list[Range]:
        if self._tiles is None:
            return []
        down, across = (
            slice(x.start // n, -(-x.stop // n)) for x, n in zip(box[1:], self.unit[1:])
        )
        planes = [band - 1 for band in (*self._bands[box[0]], *self._alpha)]
        tiles = self._tiles[planes if len(self._tiles) > 1 else [0], down, across].reshape(-1, 2)
        # A cloud-optimised file has four bytes before and after each tile, which GDAL checks.
        spans = [(max(at - 4, 0), min(at + n + 4, self.file.size)) for at, n in tiles.tolist() if n]
        return [self.file.range(*span) for span in (*self.file.header, *merged(spans))]

    def decode_file(self, box: Box, fetch: Fetch) -> Any:
        bands, window = self._bands[box[0]], tuple((span.start, span.stop) for span in box[1:])
        with self._tiff.opened(self.requests(box), fetch) as raster:
            values = raster.read(bands, window=window, out_dtype=self.dtype)
            if self._has_mask:
                values[:, raster.read_masks(1, window=window) == 0] = np.nan
            for alpha in self._alpha:
                values[:, raster.read(alpha, window=window) == 0] = np.nan
        return values


def _tiles_of(raster: Any) -> NDArray[np.int64]:
    """Return the offset and size of each tile or strip, as (planes, down, across, 2)."""
    planes = raster.indexes if raster.interleaving and raster.interleaving.name == "band" else [1]
    counts = [-(-size // n) for size, n in zip(raster.shape, raster.block_shapes[0])]
    found = [
        int(raster.get_tag_item(f"BLOCK_{tag}_{j}_{i}", "TIFF", bidx=plane) or 0)
        for plane in planes
        for i, j in np.ndindex(*counts)
        for tag in ("OFFSET", "SIZE")
    ]
    return np.array(found, np.int64).reshape(len(planes), *counts, 2)


def read_geotiff(file: File, options: InputOptions) -> Catalog:
    require("rioxarray", "geotiff", "Reading GeoTIFF")
    tiff = Raster(file)
    with tiff.opened() as raster:
        if raster.subdatasets:
            raise FormatError(
                f"{file.name} holds {len(raster.subdatasets):,} pages, which may be times, "
                "depths or unrelated images. Split them into files, as with gdal_translate -sds, "
                "and give those with concat_dim; or save the stack as .npy."
            )
        bands = [i for i, kind in zip(raster.indexes, raster.colorinterp) if kind.name != "alpha"]
        catalog = catalog_of(file.name, raster, bands, _Bands(tiff, raster, bands))
        catalog.warnings += [
            f"Took band {i} of {file.name} for a mask, as it is marked alpha."
            for i in raster.indexes
            if i not in bands
        ]
    return catalog


def catalog_of(name: str, raster: Any, bands: list[int], source: Source) -> Catalog:
    """Label the (band, y, x) values of an open raster."""
    labelled = require("rioxarray", "geotiff", "Reading rasters").open_rasterio(raster, lock=False)
    coords = {
        str(k): x.variable.to_base_variable() for k, x in labelled.sel(band=bands).coords.items()
    }
    attrs = {key: value for key, value in labelled.attrs.items() if not isinstance(value, tuple)}
    attrs["grid_mapping"] = labelled.rio.grid_mapping
    if "scales" in labelled.attrs or "offsets" in labelled.attrs:  # They differ between bands.
        for key, values in (("scale_factor", raster.scales), ("add_offset", raster.offsets)):
            attrs[key] = np.array([values[i - 1] for i in bands]).reshape(-1, 1, 1)
    names = [raster.descriptions[i - 1] for i in bands]
    if all(names) and len(set(names)) == len(names) > 1:
        coords[BAND_NAME] = xr.Variable("band", np.array(names, object))
    return Catalog(
        name, {"band_data": Stored(("band", "y", "x"), attrs, source)}, coords, "band_data"
    )
