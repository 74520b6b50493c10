"""netCDF 3 and 4. xarray keeps a bounded cache of open files, and the locks that HDF5 needs."""

from pathlib import Path
from typing import Any

import netCDF4
import xarray as xr

from streampca._errors import require
from streampca._matrix import unwritten
from streampca._matrix.source import Box
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.deflated import read_deflated
from streampca._sources.files import File, FileSource


class LazyVariable(FileSource):
    def __init__(self, file: File, path: str, variable: xr.Variable) -> None:
        super().__init__(file, variable.shape, variable.dtype, variable.encoding.get("chunksizes"))
        self._variable, self._path = variable, path
        self._inflates = bool(variable.encoding.get("zlib")) and variable.ndim > 1 and file.is_local

    def read_file(self, box: Box) -> Any:
        values = read_deflated(self.file, self._path, self.shape, box) if self._inflates else None
        return self._variable[box].values if values is None else values


class _InHDF5(LazyVariable):
    """A variable of netCDF 4."""

    def check(self, subject: str, absent_chunks: str) -> unwritten.Holes | None:
        with unwritten.opened_unlocked(self.file.handle()) as opened:
            dataset = unwritten.netcdf_dataset(opened, self._path)
            is_meant = absent_chunks == "ignore" and unwritten.has_fill(dataset)
            if is_meant or unwritten.fill_means_missing(dataset):
                return None
            return unwritten.holes_of(dataset, self.shape)


def read_netcdf(file: File, options: InputOptions) -> Catalog:
    wanted = options.wanted
    if (head := file.head(4)).startswith(b"CDF"):
        unwritten.require_whole_classic(Path(file.local_path("netCDF 3")))
    engine = "netcdf4" if file.is_local else require("h5netcdf", "hdf5", "Remote netCDF").__name__
    settings: dict[str, Any] = {"decode_cf": False, "cache": False, "create_default_indexes": False}
    groups = {"/": xr.open_dataset(file.handle(), engine=engine, **settings)}
    is_nested = any("/" in name.strip("/") for name in wanted or ())
    if (is_nested or not groups["/"].data_vars) and not head.startswith(b"CDF"):
        groups = xr.open_groups(file.handle(), engine=engine, **settings)
    kind = LazyVariable if head.startswith(b"CDF") else _InHDF5
    arrays = {
        f"{group}/{name}".lstrip("/"): Stored(
            tuple(map(str, v.dims)),
            v.attrs,
            kind(file, f"{group}/{name}", v),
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
