"""A result as one bare array."""

import math
from pathlib import Path

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._math.arrays import spans
from streampca._store.tables import PIECE_VALUES


def only_variable(dataset: xr.Dataset, path: Path) -> xr.DataArray:
    if len(dataset.data_vars) != 1:
        raise LayoutError(
            f"{path.name} holds one array, and the result has "
            f"{listing(dataset.data_vars)}. Write one, or netCDF."
        )
    [field] = dataset.data_vars.values()
    if field.dtype.kind == "O":
        raise LayoutError(f"{path.name} holds numbers, and {field.name!r} is text. Write netCDF.")
    return field


def write_npy(dataset: xr.Dataset, path: Path, final: Path) -> None:
    field = only_variable(dataset, final).variable
    header = {"descr": field.dtype.str, "fortran_order": False, "shape": field.shape}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        rows = max(PIECE_VALUES // max(math.prod(field.shape[1:]), 1), 1)
        for span in spans(len(field), rows) if field.ndim and field.size else [...]:
            file.write(field[span].values.tobytes())
