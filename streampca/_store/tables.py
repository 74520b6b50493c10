"""Results as Parquet and CSV: a row for each sample, and a column for each mode."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels.times import calendar_of
from streampca._math.arrays import spans

PIECE_VALUES = 1 << 21
COLUMN_DIMS = ("mode", "feature", "var", "band")


def table_dims(dataset: xr.Dataset, _: Any = None) -> tuple[list[Any], Any]:
    """Return the dims of the rows, and the one that is spread over columns, if any."""
    dims = {x.dims for x in dataset.data_vars.values()}
    if len(set(map(frozenset, dims))) > 1 or not all(dims):
        raise LayoutError(
            f"A table needs variables of the same dims, not {listing(dims)}. "
            "Write them apart, or as netCDF."
        )
    first = next(iter(dataset.data_vars.values())).dims
    across = next((dim for dim in COLUMN_DIMS if dim in first and len(first) > 1), None)
    return [dim for dim in first if dim != across], across


def _frames(dataset: xr.Dataset) -> Iterator[pd.DataFrame]:
    rows, across = table_dims(dataset)
    height = dataset.sizes[rows[0]]
    size = sum(x.size for x in dataset.data_vars.values()) // max(height, 1)
    labels = [name for name, x in dataset.coords.items() if x.ndim and set(x.dims) <= set(rows)]
    nameless = [dim for dim in rows if dim not in labels and "row" not in labels]
    for span in spans(height, max(PIECE_VALUES // max(size, 1), 1)) if height else [slice(0, 0)]:
        piece = dataset.isel({rows[0]: span}).compute()
        sizes = {dim: piece.sizes[dim] for dim in rows}
        columns: dict[str, Any] = {}
        if len(rows) == 1 and nameless and "input" in dataset.attrs:
            columns["file"] = np.full(sizes[rows[0]], dataset.attrs["input"], object)
        for dim in nameless:
            positions = xr.Variable(dim, np.arange(sizes[dim]) + span.start * (dim == rows[0]))
            columns["row" if len(rows) == 1 else dim] = positions.set_dims(sizes).values.ravel()
        for name in sorted(labels, key=lambda name: name not in rows):
            columns[str(name)] = _plain(piece[name].variable.to_base_variable().set_dims(sizes))
        for name, field in piece.data_vars.items():
            if across is None:
                columns[str(name)] = field.transpose(*rows).values.ravel()
                continue
            values = field.transpose(across, *rows).values.reshape(field.sizes[across], -1)
            prefix = f"{name}_" * (len(piece.data_vars) > 1) + f"{across}_" * (
                field[across].dtype.kind in "fiu"
            )
            columns |= {f"{prefix}{label}": x for label, x in zip(field[across].values, values)}
        yield pd.DataFrame(columns)


def _plain(labels: xr.Variable) -> Any:
    values = labels.values.ravel()
    if "file_names" in labels.attrs:
        return np.array(labels.attrs["file_names"], object)[values]
    if zone := labels.attrs.get("time_zone"):
        return pd.DatetimeIndex(values, tz="UTC").tz_convert(zone)
    if values.dtype == object and calendar_of(values):
        return np.array([date.isoformat() for date in values], object)
    return values.astype(object) if values.dtype.kind in "TU" else values


def write_parquet(dataset: xr.Dataset, path: Path, _: Path) -> None:
    import pyarrow.parquet

    tables = (pyarrow.Table.from_pandas(x, preserve_index=False) for x in _frames(dataset))
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def write_csv(dataset: xr.Dataset, path: Path, final: Path) -> None:
    sep = "\t" if final.suffix.lower() == ".tsv" else ","
    with path.open("w", encoding="utf-8", newline="") as file:
        for i, frame in enumerate(_frames(dataset)):
            texts = {k: x.map(_as_text) for k, x in frame.items() if x.dtype.kind == "O"}
            frame.assign(**texts).rename(columns=_as_text).to_csv(
                file, sep=sep, header=i == 0, index=False
            )


def _as_text(text: Any) -> Any:
    """A spreadsheet would run these as formulas."""
    is_formula = isinstance(text, str) and text.lstrip(" ").startswith(
        ("=", "+", "-", "@", "\t", "\r", "\n")
    )
    return f"'{text}" if is_formula else text
