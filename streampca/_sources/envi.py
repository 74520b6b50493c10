"""ENVI rasters. GDAL reads the header, and the values lie bare in the file beside it."""

import warnings

import numpy as np

from streampca._errors import FormatError, PathNotFoundError
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog
from streampca._sources.files import File
from streampca._sources.geotiff import Raster, catalog_of
from streampca._sources.strided import Strided, c_strides

SUFFIXES = (".hdr", ".img", ".bil", ".bip", ".bsq")
_ORDERS = {"bsq": (0, 1, 2), "bil": (1, 0, 2), "bip": (1, 2, 0)}  # Of (band, y, x), slowest first.


def read_envi(file: File, options: InputOptions) -> Catalog:
    stem = file.path.rpartition(".")[0]
    if file.path.lower().endswith(".hdr"):
        header, file = (
            file,
            _beside(file, [stem + end for end in (*SUFFIXES[1:], ".dat", ".raw", "")]),
        )
    else:
        header = _beside(file, [f"{stem}.hdr", f"{file.path}.hdr"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dataset has no geotransform")
        with Raster(file, header).opened() as raster:
            tags = {key.lower(): value for key, value in raster.tags(ns="ENVI").items()}
            if int(tags.get("file_compression", 0)) or any("frame_offsets" in key for key in tags):
                raise FormatError(f"{file.name} is compressed or framed. Use gdal_translate on it.")
            dtype = np.dtype(raster.dtypes[0]).newbyteorder("<>"[int(tags.get("byte_order", 0))])
            shape, order = (
                (raster.count, *raster.shape),
                _ORDERS[tags.get("interleave", "bsq").lower()],
            )
            strides = np.take(
                c_strides([shape[i] for i in order], dtype.itemsize), np.argsort(order)
            )
            source = Strided(
                file, shape, dtype, int(tags.get("header_offset", 0)), strides.tolist()
            )
            source.inputs += (header.input,)
            catalog = catalog_of(file.name, raster, list(raster.indexes), source)
            if raster.transform.is_identity:  # It is an image, and no map.
                del catalog.coords["x"], catalog.coords["y"]
    return catalog


def _beside(file: File, paths: list[str]) -> File:
    if found := next(filter(None, map(file.neighbour, paths)), None):
        return found
    raise PathNotFoundError(
        f"{file.name} is half of an ENVI raster, and the other is not beside it."
    )
