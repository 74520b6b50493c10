"""Outputs that are one file. One process copies each from the finished zarr draft, in pieces."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import xarray as xr

from streampca._errors import PlanError, listing, require
from streampca._locations.bucket import Bucket
from streampca._locations.location import Folder, Location
from streampca._locations.lock import refuse_website
from streampca._options import checked, text
from streampca._store.arrays import (
    numeric_variables,
    only_variable,
    write_npy,
    write_npz,
    write_safetensors,
)
from streampca._store.eigenvec import VALUES, VECTORS, people_of, write_eigenval, write_eigenvec
from streampca._store.geotiff import SIDECARS, as_raster, write_geotiff
from streampca._store.netcdf import SUFFIXES, check_netcdf, write_netcdf
from streampca._store.obsm import check_h5ad, write_h5ad
from streampca._store.tables import table_dims, write_csv, write_parquet

_UNWRITABLE = {
    *(".xlsx", ".xls", ".ods", ".json", ".txt", ".h5", ".hdf5", ".hdf", ".mat", ".pkl"),
    *(".pickle", ".joblib", ".grib", ".grib2", ".grb", ".zip", ".gz", ".feather", ".arrow"),
    *(".png", ".jpg", ".pdf", ".html", ".loom", ".rds"),
}


class Format(NamedTuple):
    name: str
    write: Callable[[xr.Dataset, Path, Path], None]  # To a temporary path, and for a final one.
    check: Callable[[xr.Dataset, Path], object] = lambda *_: None
    needs: tuple[str, str] | None = None  # A module, and its extra.
    sidecars: tuple[str, ...] = ()  # What the names of the files that belong beside it add.


def format_of(target: Location, is_result: bool = True) -> Format | None:
    """Return None for zarr."""
    refuse_website(target)
    suffix = next((x for x in target.suffixes if x in (".zarr", *_FORMATS, *_UNWRITABLE)), "")
    found = _FORMATS.get(suffix)
    if suffix in _UNWRITABLE or (found not in (None, NETCDF) and not is_result):
        known = listing([".zarr", *(_FORMATS if is_result else [".nc"])], 20)
        raise PlanError(
            f"{target.name} cannot be written as {suffix}. End its name in one of {known}."
        )
    if found and found.name == "AnnData" and not isinstance(target, Folder):
        raise PlanError(
            f"Scores are added only to a local .h5ad file, and not to {target.name}. Download it "
            "first, or write them in another format."
        )
    if found:
        refuse_unless_file(target, found.name)
    if found and found.needs:
        require(*found.needs, f"Writing {found.name}")
    return found


def check_vector_column(form: Format | None, name: str | None) -> None:
    if name is not None and checked("vector_column", text, name) and form is not _PARQUET:
        raise PlanError("vector_column is for Parquet. End the output's name in .parquet.")


def refuse_unless_file(target: Location, what: str) -> None:
    if not (isinstance(target, Folder) or (isinstance(target, Bucket) and target.can_be_object)):
        raise PlanError(
            f"{what} cannot be written to {target.name}. Give a local path, or the s3://, gs:// or "
            "az:// URL of a file. Other stores take only zarr."
        )


NETCDF = Format("netCDF", write_netcdf, check_netcdf)
_PARQUET = Format("Parquet", write_parquet, table_dims)
_FORMATS = {
    **dict.fromkeys(SUFFIXES, NETCDF),
    **dict.fromkeys([".parquet", ".pq"], _PARQUET),
    ".csv": Format("CSV", write_csv, table_dims),
    ".tsv": Format("CSV", partial(write_csv, sep="\t"), table_dims),
    **dict.fromkeys(
        [".tif", ".tiff"],
        Format("GeoTIFF", write_geotiff, as_raster, ("rioxarray", "geotiff"), SIDECARS),
    ),
    ".npy": Format("npy", write_npy, only_variable),
    ".npz": Format("npz", write_npz, numeric_variables),
    ".safetensors": Format("safetensors", write_safetensors, numeric_variables),
    VECTORS: Format("eigenvec", write_eigenvec, people_of),
    VALUES: Format("eigenval", write_eigenval, only_variable),
    ".h5ad": Format("AnnData", write_h5ad, check_h5ad, ("anndata", "hdf5")),
}
