"""A result as bare arrays: npy, npz and safetensors."""

import json
import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._math.arrays import spans
from streampca._store.tables import PIECE_VALUES, label_texts

TENSOR_TYPES = {"BOOL": "|b1", "U8": "|u1", "I8": "|i1"}  # By their names in safetensors.
TENSOR_TYPES |= {f"{x}{8 * n}": f"<{x.lower()}{n}" for x in "FIU" for n in (2, 4, 8)}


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


def numeric_variables(dataset: xr.Dataset, path: Path) -> dict[str, xr.Variable]:
    for name, field in dataset.data_vars.items():
        if field.dtype.str not in TENSOR_TYPES.values():
            raise LayoutError(f"{path.name} holds real numbers, unlike {name!r}. Write zarr.")
    return {str(name): field.variable for name, field in dataset.data_vars.items()}


def write_npy(dataset: xr.Dataset, path: Path, final: Path) -> None:
    with path.open("wb") as file:
        _write_array(only_variable(dataset, final).variable, file)


def write_npz(dataset: xr.Dataset, path: Path, final: Path) -> None:
    """The labels of each dim, and the attributes, are arrays too."""
    arrays = numeric_variables(dataset, final)
    for name, index in dataset.indexes.items():
        labels = dataset[name].variable
        arrays[str(name)] = (
            labels
            if index.dtype.kind in "fiuM"
            else xr.Variable(name, np.array(label_texts(labels), str))
        )
    arrays = {key: xr.Variable((), x) for key, x in _texts(dataset).items()} | arrays
    with zipfile.ZipFile(path, "w") as archive:
        for name, variable in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                _write_array(variable, file)


def write_safetensors(dataset: xr.Dataset, path: Path, final: Path) -> None:
    """The widest types come first, so that every tensor is aligned."""
    arrays = sorted(numeric_variables(dataset, final).items(), key=lambda x: -x[1].dtype.itemsize)
    names, start = {code: name for name, code in TENSOR_TYPES.items()}, 0
    header: dict[str, object] = {"__metadata__": _texts(dataset)}
    for name, x in arrays:
        offsets = [start, start := start + x.nbytes]
        header[name] = {"dtype": names[x.dtype.str], "shape": x.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, variable in arrays:
            _write_values(variable, file)


def _texts(dataset: xr.Dataset) -> dict[str, str]:
    return {
        key: x
        for key, x in dataset.attrs.items()
        if isinstance(x, str) and x and key not in ("streampca", "input")
    }


def _write_array(field: xr.Variable, file: IO[bytes]) -> None:
    header = {"descr": field.dtype.str, "fortran_order": False, "shape": field.shape}
    np.lib.format.write_array_header_1_0(file, header)
    _write_values(field, file)


def _write_values(field: xr.Variable, file: IO[bytes]) -> None:
    rows = max(PIECE_VALUES // max(math.prod(field.shape[1:]), 1), 1)
    for span in spans(len(field), rows) if field.ndim and field.size else [...]:
        file.write(field[span].values.astype(field.dtype, copy=False).tobytes())
