"""Choose the reader of a path, by its name or else by its first bytes."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from streampca._errors import FormatError
from streampca._locations.locate import is_url
from streampca._locations.location import Folder
from streampca._locations.secrets import without_secrets
from streampca._options import InputOptions
from streampca._sources.anndata import read_h5ad, read_npz
from streampca._sources.catalog import Catalog
from streampca._sources.csv import read_csv
from streampca._sources.files import File, natural_key, reading
from streampca._sources.geotiff import read_geotiff
from streampca._sources.grib import read_grib
from streampca._sources.hdf5 import read_hdf5
from streampca._sources.netcdf import read_netcdf
from streampca._sources.npy import read_npy
from streampca._sources.parquet import parquet_parts, read_parquet

Reader = Callable[[File, InputOptions], Catalog]
_BY_SUFFIX: dict[str, Reader] = {
    **dict.fromkeys([".nc", ".nc3", ".nc4", ".cdf", ".netcdf"], read_netcdf),
    **dict.fromkeys([".h5", ".hdf5", ".he5", ".hdf"], read_hdf5),
    **dict.fromkeys([".grib", ".grib2", ".grb", ".grb2"], read_grib),
    **dict.fromkeys([".tif", ".tiff"], read_geotiff),
    **dict.fromkeys([".parquet", ".pq"], read_parquet),
    **dict.fromkeys([".csv", ".tsv"], read_csv),
    ".h5ad": read_h5ad,
    ".npy": read_npy,
    ".npz": read_npz,
}
_ZARR_KEYS = ("zarr.json", ".zarray", ".zgroup")


def files_in(path: Any) -> list[tuple[Any, Reader | None]]:
    """Return files with their readers, or a zarr store with None. A folder may be one table."""
    if not isinstance(path, str) or is_url(path) or not Path(path).is_dir():
        return [(path, _reader(path))]
    folder = Path(path)
    if not any((folder / key).exists() for key in _ZARR_KEYS):
        tables = (x for suffix in ("parquet", "pq") for x in folder.rglob(f"*.{suffix}"))
        if next(tables, None):
            return [(file, read_parquet) for file in parquet_parts(path)]
        if arrays := [name for name in Folder(path).entries() if name.endswith(".npy")]:
            return [(str(folder / name), read_npy) for name in sorted(arrays, key=natural_key)]
    return [(path, None)]


def _reader(path: Any) -> Reader | None:
    if not isinstance(path, str):
        return None
    suffixes = [suffix.lower() for suffix in PurePosixPath(without_secrets(path)).suffixes]
    if suffixes[-2:] in ([".csv", ".gz"], [".tsv", ".gz"]):
        return read_csv
    if suffixes and suffixes[-1] in _BY_SUFFIX:
        return _BY_SUFFIX[suffixes[-1]]
    if is_url(path) or suffixes[-1:] == [".zip"]:
        return None
    if (target := Folder(path).name) != path:  # A link with no suffix may lead to a file with one.
        return _reader(target)
    with reading(path):
        head = File(path, None).head(4)
    if head.startswith((b"CDF", b"\x89HDF", b"GRIB")):
        return read_grib if head == b"GRIB" else read_netcdf
    raise FormatError(
        f"The format of {path} is not known. Give a zarr store or .zip, or a file that ends in "
        f"{', '.join(_BY_SUFFIX)}."
    )
