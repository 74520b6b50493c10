"""Results as Parquet and CSV: a row for each sample, and a column for each mode."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels.geography import BAND_NAME
from streampca._labels.packing import NULLABLE
from streampca._labels.text_labels import as_typed
from streampca._labels.times import calendar_of
from streampca._math.arrays import spans
from streampca._store.map_axes import is_grid_mapping

PIECE_VALUES = 1 << 21
_SIGNED_NUMBER = re.compile(r"[-+][0-9.,]+([eE][-+]?[0-9]+)?")
COLUMN_DIMS = ("mode", "feature", "var", "band")


def table_dims(dataset: xr.Dataset, _: Any = None) -> tuple[list[Any], Any]:
    """Return the dims of the rows, and the one that is spread over columns, if any."""
    dims = {x.dims for x in dataset.data_vars.values()}
    if len(set(map(frozenset, dims))) != 1:
        raise LayoutError(
            f"A table needs variables of the same dims, not {listing(dims)}. "
            "Write them apart, or as netCDF."
        )
    if any(x.dtype.kind == "c" for x in dataset.data_vars.values()):
        raise LayoutError("A table holds no complex numbers. Write the two parts, or zarr.")
    name, first = next(iter(dataset.data_vars.items()))
    is_one_sample = first.dims == ("mode",) and str(name).startswith("scores")
    across = None
    if first.ndim > 1 or is_one_sample:
        across = next((dim for dim in COLUMN_DIMS if dim in first.dims), None)
    if dataset.encoding.get("vector_column") and (across is None or len(dataset.data_vars) > 1):
        raise LayoutError(f"vector_column takes one array with a dim among {listing(COLUMN_DIMS)}.")
    return [dim for dim in first.dims if dim != across], across


def labels_along(result: xr.Dataset | xr.DataArray, dims: list[Any]) -> list[Any]:
    """Return the coordinates that label the rows: the dims' own first, and the scalars last."""
    found = [
        name
        for name, x in result.coords.items()
        if set(x.dims) <= set(dims) and not is_grid_mapping(x) and (x.ndim or name != "whitened")
    ]
    return sorted(found, key=lambda name: (name not in dims, result[name].ndim == 0))


def _pieces(
    dataset: xr.Dataset, is_text: bool
) -> Iterator[tuple[pd.DataFrame, list[str], list[Any]]]:
    """Yield runs of rows: their labels, and the headings and columns of their values."""
    rows, across = table_dims(dataset)
    height = dataset.sizes[rows[0]] if rows else 0
    size = sum(x.size for x in dataset.data_vars.values()) // max(height, 1)
    labels, typed = labels_along(dataset, rows), dataset.encoding.get("names", {})
    spelt = {name: as_typed(name) for name in labels if as_typed(name) in labels}
    labels = [name for name in labels if name not in spelt.values()]
    varying = [name for name in labels if dataset[name].ndim]
    nameless = [dim for dim in rows if dim not in varying and "row" not in varying]
    has_file = len(rows) == 1 and nameless and "input" in dataset.attrs and "file" not in labels
    vector_column = dataset.encoding.get("vector_column")
    headings = [vector_column] if vector_column else _headings(dataset, across)
    for span in spans(height, max(PIECE_VALUES // max(size, 1), 1)) if height else [slice(0, 0)]:
        piece = dataset.isel(dict.fromkeys(rows[:1], span)).compute()
        sizes = {dim: piece.sizes[dim] for dim in rows}
        columns: list[tuple[str, Any]] = []
        if has_file:
            columns.append(("file", np.full(sizes[rows[0]], dataset.attrs["input"], object)))
        for dim in nameless:
            positions = xr.Variable(dim, np.arange(sizes[dim]) + span.start * (dim == rows[0]))
            heading = "row" if len(rows) == 1 else typed.get(dim, dim)
            columns.append((heading, positions.set_dims(sizes).values.ravel()))
        for name in labels:
            spread = (
                piece[spelt.get(name, name) if is_text else name]
                .variable.to_base_variable()
                .set_dims(sizes)
            )
            columns.append((typed.get(name, name), plain_labels(spread)))
        values: list[Any] = []
        for field in piece.data_vars.values():
            array = field.transpose(..., *rows).values
            values += [x.ravel() for x in array] if across else [array.ravel()]
        # The values keep their headings, since programs look for mode_1.
        names = distinct_names([*headings, *(name for name, _ in columns)])
        frame = pd.DataFrame(dict(zip(names[len(headings) :], (x for _, x in columns))))
        yield frame, names[: len(headings)], values


def _frames(dataset: xr.Dataset, is_text: bool) -> Iterator[pd.DataFrame]:
    for labels, headings, values in _pieces(dataset, is_text):
        yield pd.concat([labels, pd.DataFrame(dict(zip(headings, values)))], axis=1)


def _with_vectors(labels: pd.DataFrame, headings: list[str], values: list[Any]) -> pa.Table:
    vectors = pa.FixedSizeListArray.from_arrays(np.stack(values, axis=1).ravel(), len(values))
    return pa.Table.from_pandas(labels, preserve_index=False).append_column(headings[0], vectors)


def _headings(dataset: xr.Dataset, across: Any) -> list[str]:
    names = [dataset.encoding.get("names", {}).get(name, name) for name in dataset.data_vars]
    if across is None:
        return names
    naming = (x for x in (BAND_NAME, as_typed(across)) if x in dataset.coords)
    coord = dataset[next((x for x in naming if dataset[x].dims == (across,)), across)]
    labels = label_texts(coord.variable)
    if coord.dtype.kind in "fiu":
        labels = [f"{across}_{label}" for label in labels]
    return [f"{name}_{x}" for name in names for x in labels] if len(names) > 1 else labels


def distinct_names(names: list[str]) -> list[str]:
    """Repeats gain .1, .2 and so on, as when pandas reads a CSV."""
    taken, found = set(names), dict[str, None]()
    for name in names:
        if name in found:
            name = next(new for i in count(1) if (new := f"{name}.{i}") not in taken)
            taken.add(name)
        found[name] = None
    return list(found)


def label_texts(labels: xr.Variable) -> list[str]:
    values = plain_labels(labels)
    return list(map(str, pd.Index(values).astype(str) if labels.dtype.kind in "Mm" else values))


def plain_labels(labels: xr.Variable) -> Any:
    values = labels.values.ravel()
    if "file_names" in labels.attrs:
        return np.array(labels.attrs["file_names"], object)[values]
    if kind := labels.attrs.get(NULLABLE):
        each = [None if x == "" or pd.isna(x) else x for x in values.tolist()]
        return pd.array([x if x is None or kind == "string" else int(x) for x in each], kind)
    if zone := labels.attrs.get("time_zone"):
        return pd.DatetimeIndex(values, tz="UTC").tz_convert(zone)
    if values.dtype == object and calendar_of(values):
        return np.array([date.isoformat() for date in values], object)
    return values.astype(object) if values.dtype.kind in "TU" else values


def write_parquet(dataset: xr.Dataset, path: Path, _: Path) -> None:
    import pyarrow.parquet

    if dataset.encoding.get("vector_column"):
        tables = (_with_vectors(*each) for each in _pieces(dataset, is_text=False))
    else:
        frames = _frames(dataset, is_text=False)
        tables = (pa.Table.from_pandas(x, preserve_index=False) for x in frames)
    first = next(tables)
    fields = list(dataset.data_vars.values())
    attrs = fields[0].attrs if len(fields) == 1 else {str(x.name): x.attrs for x in fields}
    # pandas reads these as the frame's attrs.
    schema = first.schema.with_metadata(first.schema.metadata | {"PANDAS_ATTRS": json.dumps(attrs)})
    with pyarrow.parquet.ParquetWriter(path, schema, write_page_checksum=True) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def write_csv(dataset: xr.Dataset, path: Path, _: Path, sep: str = ",") -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        for i, frame in enumerate(_frames(dataset, is_text=True)):
            texts = {k: x.map(_as_text) for k, x in frame.items() if x.dtype.kind in "OU"}
            frame.assign(**texts).rename(columns=_as_text).to_csv(
                file, sep=sep, header=i == 0, index=False
            )


def _as_text(text: Any) -> Any:
    """A spreadsheet would run these as formulas."""
    is_formula = isinstance(text, str) and text.lstrip(" ").startswith(
        ("=", "+", "-", "@", "\t", "\r", "\n")
    )
    return f"'{text}" if is_formula and not _SIGNED_NUMBER.fullmatch(text) else text
