"""GeoTIFF bands, through rioxarray."""

from collections.abc import Sequence
from typing import Any

import xarray as xr

from streampca._errors import FormatError, require
from streampca._matrix.source import Box
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.files import File, FileSource


class _Bands(FileSource):
    def __init__(self, file: File, raster: xr.DataArray) -> None:
        block = raster.encoding["preferred_chunks"]
        super().__init__(file, raster.shape, raster.dtype, (len(raster), block["y"], block["x"]))
        self._variable = raster.variable

    def read_file(self, box: Box) -> Any:
        return self._variable[box].values


def read_geotiff(file: File, wanted: Sequence[str] | None) -> Catalog:
    rioxarray = require("rioxarray", "geotiff", "Reading GeoTIFF")
    path = file.local_path("GeoTIFF")
    raster = rioxarray.open_rasterio(path, cache=False, lock=False)
    if "scales" in raster.attrs or "offsets" in raster.attrs:
        raise FormatError(
            f"The bands of {file.name} are packed with different scales. Unpack them first, as "
            "with gdal_translate -unscale -ot Float32."
        )
    coords = {str(name): coord.variable.to_base_variable() for name, coord in raster.coords.items()}
    attrs = {**raster.attrs, "grid_mapping": raster.rio.grid_mapping}
    for per_band in [key for key, value in attrs.items() if isinstance(value, tuple)]:
        del attrs[per_band]
    stored = Stored(raster.dims, attrs, _Bands(file, raster))
    return Catalog(file.name, {"band_data": stored}, coords, default="band_data")
