"""netCDF 3 and 4. xarray keeps a bounded cache of open files, and the locks that HDF5 needs."""

from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

from streampca._errors import FormatError, require
from streampca._matrix.source import Box
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.deflated import can_inflate, read_deflated
from streampca._sources.files import File, FileSource

_SMALL_FILE = 1 << 19


class LazyVariable(FileSource):
    def __init__(self, file: File, path: str, variable: xr.Variable) -> None:
        super().__init__(file, variable.shape, variable.dtype, variable.encoding.get("chunksizes"))
        self._variable, self._path = variable, path
        self._inflates = (
            bool(variable.encoding.get("zlib")) and variable.ndim > 1 and can_inflate(file)
        )

    def read_file(self, box: Box) -> Any:
        values = read_deflated(self.file, self._path, self.shape, box) if self._inflates else None
        return self._variable[box].values if values is None else values


def read_netcdf(file: File, options: InputOptions) -> Catalog:
    wanted = options.wanted
    if (head := file.head(4)).startswith(b"CDF"):
        _check_length(file)
    engine = "netcdf4" if file.is_local else require("h5netcdf", "hdf5", "Remote netCDF").__name__
    settings: dict[str, Any] = {"decode_cf": False, "cache": False, "create_default_indexes": False}
    groups = {"/": xr.open_dataset(file.handle(), engine=engine, **settings)}
    is_nested = any("/" in name.strip("/") for name in wanted or ())
    if (is_nested or not groups["/"].data_vars) and not head.startswith(b"CDF"):
        groups = xr.open_groups(file.handle(), engine=engine, **settings)
    arrays = {
        f"{group}/{name}".lstrip("/"): Stored(
            tuple(map(str, v.dims)),
            v.attrs,
            LazyVariable(file, f"{group}/{name}", v),
            _default_fill(v),
        )
        for group, dataset in groups.items()
        for name, v in dataset.variables.items()
    }
    return Catalog(file.name, arrays)


def _default_fill(variable: xr.Variable) -> tuple[Any, ...]:
    """What the library leaves where nothing was written. Bytes use their whole range."""
    dtype = variable.dtype
    applies = dtype.kind in "iu" and dtype.itemsize > 1 and "_FillValue" not in variable.attrs
    return (netCDF4.default_fillvals[dtype.str[1:]],) if dtype.kind == "f" or applies else ()


def _check_length(file: File) -> None:
    """The library reads zeros past the end of a classic file, but objects if it is in memory."""

    def last_values(image: Any) -> list[bytes]:
        with netCDF4.Dataset(file.name, memory=image) as dataset:
            dataset.set_auto_maskandscale(False)
            return [
                np.asarray(x[(-1,) * x.ndim]).tobytes()
                for x in dataset.variables.values()
                if x.size
            ]

    path, is_whole = Path(file.local_path("netCDF 3")), True
    try:
        if path.stat().st_size > _SMALL_FILE:
            last_values(np.memmap(path, mode="r"))
        else:  # The header is read in blocks, which may pass the end, so pad it in two ways.
            a, b = (last_values(path.read_bytes() + byte * _SMALL_FILE) for byte in (b"\0", b"\1"))
            is_whole = a == b
    except (RuntimeError, PermissionError):
        is_whole = False
    if not is_whole:
        raise FormatError(
            f"{file.name} is truncated: it is shorter than its header says. Copy it again."
        )
