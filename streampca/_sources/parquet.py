"""Parquet. The numeric columns are the features, by name; so is one column of vectors."""

import os
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import FormatError, LayoutError, listing, require
from streampca._fetch.ranges import WIDEST_GAP, Fetch, Range
from streampca._labels import doubts
from streampca._labels.columns import left_out_warnings, require_columns, vector_labels
from streampca._locations.locate import is_url
from streampca._locations.location import is_desktop_file
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.csv import ID_ADVICE
from streampca._sources.files import File, FileSource
from streampca._sources.finding import TABLE_LOGS, natural_key, versioned_table
from streampca._sources.parts import Span, merged

_FOOTER_GUESS = 64 << 10  # pyarrow reads this much of a file's end first.


@contextmanager
def _open(file: File, ranges: Iterable[Range] = (), fetch: Fetch | None = None) -> Iterator[Any]:
    parquet = require("pyarrow.parquet", "parquet", "Reading Parquet")
    with (
        file.handle(ranges, fetch, views=True) as handle,
        parquet.ParquetFile(handle, page_checksum_verification=True) as opened,
    ):
        yield opened


def _spans(metadata: Any, names: Container[str]) -> list[list[Span]]:
    """Return where some columns lie, in each row group."""
    paths = (metadata.schema.column(i).path for i in range(metadata.num_columns))
    # A list's values are a leaf beneath it, and a column's own name may hold dots.
    leaves = [i for i, x in enumerate(paths) if x in names or x.rsplit(".", 2)[0] in names]
    found = []
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        columns = [group.column(i) for i in leaves]
        starts = [x.dictionary_page_offset or x.data_page_offset for x in columns]
        spans = [(start, start + x.total_compressed_size) for start, x in zip(starts, columns)]
        found.append(merged(spans, WIDEST_GAP))
    return found


class _Table(FileSource):
    """Read by row groups, which may be of any length."""

    def __init__(self, file: File, metadata: Any, widths: dict[str, int], dtype: str) -> None:
        super().__init__(file, (metadata.num_rows, sum(widths.values())), dtype)
        self._widths, self.is_fixed, self._spans = widths, True, _spans(metadata, widths)
        lengths = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        self._edges = np.cumsum([0, *lengths])
        self._footer = max(file.size - max(metadata.serialized_size + 8, _FOOTER_GUESS), 0)

    def requests(self, box: Box) -> list[Range]:
        spans = [span for group in self._groups(box[0]) for span in self._spans[group]]
        return [self.file.range(*span) for span in [(self._footer, self.file.size), *spans]]

    def _groups(self, rows: slice) -> range:
        first = int(np.searchsorted(self._edges, rows.start, side="right")) - 1
        return range(first, int(np.searchsorted(self._edges, rows.stop)))

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        return tuple(np.diff(self._edges).tolist() or [0]), (self.shape[1],)

    def decode_file(self, box: Box, fetch: Fetch) -> Any:
        (rows, columns), groups = box, self._groups(box[0])
        with _open(self.file, self.requests(box), fetch) as opened:
            table = opened.read_row_groups(groups, list(self._widths), use_threads=False)
        table = table.slice(rows.start - self._edges[groups.start], rows.stop - rows.start)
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
        names, warnings, attrs = options.wanted or _features(file, kinds), [], {}
        for name in names:
            if not (_is_number(kinds.get(name)) or _is_vectors(kinds.get(name))):
                raise LayoutError(
                    f"The column {name!r} of {file.name} holds {schema.field(name).type}, and a "
                    "feature needs numbers or lists of them. To label samples, pass id_column=."
                )
        if not options.wanted:
            warnings = left_out_warnings(name for name in kinds if name not in names)
            attrs = doubts.as_attrs(_doubts(file, opened.metadata, kinds, names))
        widths, labels = dict.fromkeys(names, 1), list[str]()
        for name in names:
            if _is_vectors(kinds[name]) and opened.metadata.num_rows:
                widths[name] = _width(opened, name, kinds[name])
            labels += vector_labels(name, widths[name]) if _is_vectors(kinds[name]) else [name]
        leaves = (str(getattr(kinds[name], "value_type", kinds[name])) for name in names)
        dtype = "float32" if set(leaves) <= {"float", "halffloat"} else "float64"
        coords = {"feature": xr.Variable("feature", np.array(labels, object), attrs)}
        dim, key = "sample", options.id_column or (index[0] if len(index) == 1 else None)
        if key and not (
            key.startswith("__") and _is_number(schema.field(key).type)
        ):  # Row numbers.
            dim = dim if key.startswith("__") or key in ("feature", "mode") else key
            coords[dim] = xr.Variable(dim, _labels(file, opened.metadata, key))
        for name in {*excluded, *(index if len(index) > 1 else ())} - {*coords, "mode"}:
            if name in index or _is_short(opened.metadata, name):  # Groups, weights or names.
                coords[name] = xr.Variable(dim, _labels(file, opened.metadata, name))
        source = _Table(file, opened.metadata, widths, dtype)
    stored = Stored((dim, "feature"), {}, source)
    return Catalog(file.name, {"data": stored}, coords, "data", warnings, is_table=True)


def _width(opened: Any, name: str, kind: Any) -> int:
    """Return the length of a column's vectors, from the metadata unless they seem to differ."""
    if hasattr(kind, "list_size"):
        return int(kind.list_size)
    group = opened.metadata.row_group(0)
    for column in map(group.column, range(group.num_columns if group.num_rows else 0)):
        width, rest = divmod(column.num_values, group.num_rows)
        if column.path_in_schema.rsplit(".", 2)[0] == name and not rest:
            return int(width)
    return len(next(opened.iter_batches(1, columns=[name]))[name][0])


def _labels(file: File, metadata: Any, name: str) -> Any:
    ranges = [file.range(*span) for spans in _spans(metadata, [name]) for span in spans]
    with _open(file, ranges) as opened:
        return opened.read([name], use_threads=False)[name].to_pandas().to_numpy()


def _is_short(metadata: Any, name: str) -> bool:
    """Labels are held in memory, which whole documents or vectors could not be."""
    for group in map(metadata.row_group, range(min(metadata.num_row_groups, 1))):
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema == name:
                return bool(column.total_uncompressed_size <= 128 * group.num_rows + 1024)
    return False


def _doubts(
    file: File, metadata: Any, kinds: dict[str, Any], features: list[str]
) -> list[doubts.Doubt]:
    """Floats are read only if their names are those of labels."""
    open_to_doubt = [
        name
        for name in features
        if str(kinds[name]).startswith(("int", "uint"))
        or (_is_number(kinds[name]) and doubts.NAMES_OF_LABELS.fullmatch(name))
    ]
    if not (open_to_doubt and metadata.num_rows):
        return []
    with _open(file, [file.range(*x) for x in _spans(metadata, open_to_doubt)[0]]) as opened:
        head = next(opened.iter_batches(doubts.LOOKED_AT, columns=open_to_doubt, use_threads=False))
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
