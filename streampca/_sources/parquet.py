"""Parquet. The numeric columns are the features, by name; so is one column of vectors."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import FormatError, LayoutError, listing, require
from streampca._labels import doubts
from streampca._labels.columns import notes_on, require_columns, vector_labels
from streampca._locations.locate import is_url
from streampca._locations.location import is_desktop_file
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.csv import ID_ADVICE
from streampca._sources.files import TABLE_LOGS, File, FileSource, natural_key, versioned_table


def _open(file: File) -> Any:
    parquet = require("pyarrow.parquet", "parquet", "Reading Parquet")
    return parquet.ParquetFile(file.handle(), page_checksum_verification=True)


class _Table(FileSource):
    """Read by row groups, which may be of any length."""

    def __init__(self, file: File, metadata: Any, widths: dict[str, int], dtype: str) -> None:
        super().__init__(file, (metadata.num_rows, sum(widths.values())), dtype)
        self._widths, self.is_fixed = widths, True
        lengths = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        self._edges = np.cumsum([0, *lengths])

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        return tuple(np.diff(self._edges).tolist() or [0]), (self.shape[1],)

    def read_file(self, box: Box) -> Any:
        rows, columns = box
        first = int(np.searchsorted(self._edges, rows.start, side="right")) - 1
        groups = range(first, int(np.searchsorted(self._edges, rows.stop)))
        with _open(self.file) as opened:
            table = opened.read_row_groups(groups, list(self._widths), use_threads=False)
        table = table.slice(rows.start - self._edges[first], rows.stop - rows.start)
        blocks = [self._values(table[name], name, width) for name, width in self._widths.items()]
        if len(blocks) == 1:
            return blocks[0][:, columns]
        return np.concatenate([block.T for block in blocks]).T[:, columns]

    def _values(self, column: Any, name: str, width: int) -> Any:
        if _is_vectors(column.type):
            column = column.combine_chunks()
            if (column.value_lengths().to_numpy(zero_copy_only=False) != width).any():
                raise FormatError(
                    f"Not every {name!r} in {self.file.name} has {width} values. Drop or pad "
                    "those rows."
                )
            column = column.flatten()
        values = column.cast(self.dtype.name, safe=False).to_numpy(zero_copy_only=False)
        return values.reshape(-1, width)


def _is_vectors(kind: Any) -> bool:
    return "list" in str(kind).partition("<")[0] and _is_number(kind.value_type)


def _is_number(kind: Any) -> bool:
    return str(kind).startswith(("int", "uint", "float", "double", "halffloat", "decimal", "bool"))


def read_parquet(file: File, options: InputOptions) -> Catalog:
    with _open(file) as opened:
        schema, excluded = opened.schema_arrow, list(map(str, options.exclude or ()))
        index = [
            c for c in (schema.pandas_metadata or {}).get("index_columns", []) if isinstance(c, str)
        ]
        given = [*(options.wanted or ()), *excluded, *filter(None, [options.id_column])]
        require_columns(given, schema.names, file.name)
        skipped = {*index, *excluded, options.id_column}
        kinds = {field.name: field.type for field in schema if field.name not in skipped}
        names, notes, attrs = options.wanted or _features(file, kinds), [], {}
        for name in names:
            if not (_is_number(kinds.get(name)) or _is_vectors(kinds.get(name))):
                raise LayoutError(
                    f"The column {name!r} of {file.name} holds {schema.field(name).type}, and a "
                    "feature needs numbers or lists of them. To label samples, pass id_column=."
                )
        if not options.wanted:
            notes = notes_on(name for name in kinds if name not in names)
            attrs = doubts.as_attrs(_doubts(opened, kinds, names))
        widths, labels = dict.fromkeys(names, 1), list[str]()
        for name in names:
            if _is_vectors(kinds[name]) and opened.metadata.num_rows:
                widths[name] = len(next(opened.iter_batches(1, columns=[name]))[name][0])
            labels += vector_labels(name, widths[name]) if _is_vectors(kinds[name]) else [name]
        leaves = (str(getattr(kinds[name], "value_type", kinds[name])) for name in names)
        dtype = "float32" if set(leaves) <= {"float", "halffloat"} else "float64"
        coords = {"feature": xr.Variable("feature", np.array(labels, object), attrs)}
        dim, key = "sample", options.id_column or (index[0] if len(index) == 1 else None)
        if key and not (
            key.startswith("__") and _is_number(schema.field(key).type)
        ):  # Row numbers.
            dim = dim if key.startswith("__") or key in ("feature", "mode") else key
            coords[dim] = xr.Variable(dim, opened.read([key])[key].to_pandas().to_numpy())
        for name in {*excluded, *(index if len(index) > 1 else ())} - {*coords, "mode"}:
            if name in index or _is_short(opened.metadata, name):  # Groups, weights or names.
                coords[name] = xr.Variable(dim, opened.read([name])[name].to_pandas().to_numpy())
        source = _Table(file, opened.metadata, widths, dtype)
    stored = Stored((dim, "feature"), {}, source)
    return Catalog(file.name, {"data": stored}, coords, "data", notes, is_table=True)


def _is_short(metadata: Any, name: str) -> bool:
    """Labels are held in memory, which whole documents or vectors could not be."""
    for group in map(metadata.row_group, range(min(metadata.num_row_groups, 1))):
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema == name:
                return bool(column.total_uncompressed_size <= 128 * group.num_rows + 1024)
    return False


def _doubts(opened: Any, kinds: dict[str, Any], features: list[str]) -> list[doubts.Doubt]:
    """Floats are read only if their names are those of labels."""
    open_to_doubt = [
        name
        for name in features
        if str(kinds[name]).startswith(("int", "uint"))
        or (_is_number(kinds[name]) and doubts.NAMES_OF_LABELS.fullmatch(name))
    ]
    if not (open_to_doubt and opened.metadata.num_rows):
        return []
    head = next(opened.iter_batches(doubts.LOOKED_AT, columns=open_to_doubt))
    return doubts.of_labels(head.to_pandas(ignore_metadata=True), ID_ADVICE)


def parquet_parts(folder: str) -> list[str]:
    """Return the files of one table as pandas does: at any depth, but no "_" or "." ones."""
    dataset = require("pyarrow.dataset", "parquet", "Reading Parquet").dataset
    files = dataset(folder, schema=require("pyarrow", "parquet", "").schema([])).files
    files = [file for file in files if not any(map(is_desktop_file, Path(file).parts))]
    refuse_versioned_table(files)
    return sorted(files, key=natural_key)


def refuse_versioned_table(files: Iterable[str]) -> None:
    """Look for a table's log in every folder above some local files."""
    for folder in {each for file in files if not is_url(file) for each in Path(file).parents}:
        for log, kind in TABLE_LOGS.items():
            if os.path.exists(folder / log):  # noqa: PTH110
                raise versioned_table(str(folder), kind)
        if folder.name == "data" and any(folder.parent.glob("metadata/*.metadata.json")):
            raise versioned_table(str(folder.parent), "an Iceberg")


def _features(file: File, kinds: dict[str, Any]) -> list[str]:
    numbers = [name for name, kind in kinds.items() if _is_number(kind)]
    vectors = [name for name, kind in kinds.items() if _is_vectors(kind)]
    nested = [
        name
        for name, kind in kinds.items()
        if "list<" in str(kind) and str(kind).startswith("struct")
    ]
    if nested:
        raise LayoutError(
            f"{file.name} holds vectors inside the struct {listing(nested)}, as Spark writes them. "
            "Convert them there with vector_to_array, or choose other columns with variables=."
        )
    if not numbers + vectors:
        raise LayoutError(f"{file.name} has no numeric column among {listing(kinds)}.")
    if vectors and len(numbers + vectors) > 1:
        raise LayoutError(
            f"{file.name} holds several candidates: {listing(vectors + numbers)}. Choose with "
            "variables= (--variable), or name a column of ids with id_column= (--id-column)."
        )
    return numbers or vectors
