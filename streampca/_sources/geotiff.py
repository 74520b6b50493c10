"""GeoTIFF bands: their values and masks through rasterio, their coordinates through rioxarray."""

from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import FormatError, require
from streampca._labels.geography import BAND_NAME
from streampca._matrix.source import Box
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.files import File, FileSource


def _open(file: File) -> Any:
    return require("rasterio", "geotiff", "Reading GeoTIFF").open(file.local_path("GeoTIFF"))


class _Bands(FileSource):
    def __init__(self, file: File, raster: Any, bands: list[int]) -> None:
        flags = {flag.name for each in raster.mask_flag_enums for flag in each}
        self._bands, self._alpha = bands, [x for x in raster.indexes if x not in bands]
        self._has_mask = "per_dataset" in flags and "alpha" not in flags
        dtype = np.dtype(raster.dtypes[0])
        dtype = np.dtype(float) if (self._alpha or self._has_mask) and dtype.kind != "f" else dtype
        shape = (len(bands), *raster.shape)
        super().__init__(file, shape, dtype, (len(bands), *raster.block_shapes[0]))

    def read_file(self, box: Box) -> Any:
        bands, window = self._bands[box[0]], tuple((span.start, span.stop) for span in box[1:])
        with _open(self.file) as raster:
            values = raster.read(bands, window=window, out_dtype=self.dtype)
            if self._has_mask:
                values[:, raster.read_masks(1, window=window) == 0] = np.nan
            for alpha in self._alpha:
                values[:, raster.read(alpha, window=window) == 0] = np.nan
        return values


def read_geotiff(file: File, options: InputOptions) -> Catalog:
    rioxarray = require("rioxarray", "geotiff", "Reading GeoTIFF")
    with _open(file) as raster:
        if raster.subdatasets:
            raise FormatError(
                f"{file.name} holds {len(raster.subdatasets):,} pages, which may be times, "
                "depths or unrelated images. Split them into files, as with gdal_translate -sds, "
                "and give those with concat_dim; or save the stack as .npy."
            )
    with _open(file) as raster, rioxarray.open_rasterio(file.name, lock=False) as labelled:
        bands = [i for i, kind in zip(raster.indexes, raster.colorinterp) if kind.name != "alpha"]
        source, names = _Bands(file, raster, bands), [raster.descriptions[i - 1] for i in bands]
        coords = {
            str(k): x.variable.to_base_variable()
            for k, x in labelled.sel(band=bands).coords.items()
        }
        attrs = {
            key: value for key, value in labelled.attrs.items() if not isinstance(value, tuple)
        }
        attrs["grid_mapping"] = labelled.rio.grid_mapping
        if "scales" in labelled.attrs or "offsets" in labelled.attrs:  # They differ between bands.
            for key, values in (("scale_factor", raster.scales), ("add_offset", raster.offsets)):
                attrs[key] = np.array([values[i - 1] for i in bands]).reshape(-1, 1, 1)
        notes = [
            f"Took band {i} of {file.name} for a mask, as it is marked alpha."
            for i in raster.indexes
            if i not in bands
        ]
    if all(names) and len(set(names)) == len(names) > 1:
        coords[BAND_NAME] = xr.Variable("band", np.array(names, object))
    stored = Stored(("band", "y", "x"), attrs, source)
    return Catalog(file.name, {"band_data": stored}, coords, "band_data", notes)
