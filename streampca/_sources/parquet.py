"""Parquet tables, read by row groups."""

import os
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from streampca._fetch.ranges import WIDEST_GAP, Fetch, Range
from streampca._labels import doubts
from streampca._labels.arrow_columns import ArrowColumns, values_of
from streampca._labels.columns import Layout, layout_of
from streampca._locations.locate import is_url
from streampca._locations.location import is_desktop_file
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks
from streampca._options import InputOptions
from streampca._sources import tables
from streampca._sources.catalog import Catalog
from streampca._sources.files import File, FileSource
from streampca._sources.finding import TABLE_LOGS, natural_key, versioned_table
from streampca._sources.parts import Span, merged

_FOOTER_GUESS = 64 << 10  # pyarrow reads this much of a file's end first.


@contextmanager
def _open(file: File, ranges: Iterable[Range] = (), fetch: Fetch | None = None) -> Iterator[Any]:
    from pyarrow import parquet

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


def read_parquet(file: File, options: InputOptions) -> Catalog:
    with _open(file) as opened:
        columns = _Columns(file, opened.schema_arrow, opened.metadata, options)
    layout = layout_of(columns, options, is_strict=True)
    return tables.catalog_of(file, layout, _RowGroups(file, columns.metadata, layout))


class _Columns(ArrowColumns):
    def __init__(self, file: File, schema: Any, metadata: Any, options: InputOptions) -> None:
        self.name, self._file, self.metadata = file.name, file, metadata
        self._is_frugal = bool(options.wanted) and not file.is_local
        super().__init__(schema)

    def read(self, names: list[str], is_head: bool) -> Any:
        groups = _spans(self.metadata, names)[: 1 if is_head else None]
        with _open(self._file, [self._file.range(*x) for spans in groups for x in spans]) as opened:
            if is_head and self.metadata.num_rows:
                return next(opened.iter_batches(doubts.LOOKED_AT, columns=names, use_threads=False))
            return opened.read(names, use_threads=False)

    def width(self, name: str) -> int:
        """The metadata tells it, unless the vectors seem to differ."""
        for column in self._first_chunks():
            width, rest = divmod(column.num_values, self.metadata.row_group(0).num_rows)
            is_whole = not rest and not getattr(column.statistics, "null_count", 1)
            if column.path_in_schema.rsplit(".", 2)[0] == name and is_whole:
                return int(width)
        return super().width(name)

    def may_hold(self, name: str, is_named: bool) -> bool:
        if self._is_frugal and not is_named:  # Who lists columns of a bucket fetches no others.
            return False
        if name not in self._cell_bytes:  # It is nested, or there are no rows.
            return not self.metadata.num_rows
        return tables.may_hold(self._file, self.metadata.num_rows, self._cell_bytes[name], is_named)

    @cached_property
    def _cell_bytes(self) -> dict[str, float]:
        return {
            x.path_in_schema: x.total_uncompressed_size / max(x.num_values, 1)
            for x in self._first_chunks()
        }

    def _first_chunks(self) -> Iterator[Any]:
        for group in map(self.metadata.row_group, range(min(self.metadata.num_row_groups, 1))):
            yield from map(group.column, range(group.num_columns if group.num_rows else 0))


class _RowGroups(FileSource):
    """They may be of any length."""

    def __init__(self, file: File, metadata: Any, layout: Layout) -> None:
        super().__init__(file, (metadata.num_rows, layout.features.size), layout.dtype)
        self._layout, self._spans = layout._replace(labels={}), _spans(metadata, layout.widths)
        lengths = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        self._edges, self.is_fixed = np.cumsum([0, *lengths]), True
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
            table = opened.read_row_groups(groups, list(self._layout.widths), use_threads=False)
        table = table.slice(rows.start - self._edges[groups.start], rows.stop - rows.start)
        return values_of(table, self._layout, self.file.name)[:, columns]


def parquet_parts(folder: str) -> list[str]:
    """Return the files of one table as pandas does: at any depth, but no "_" or "." ones."""
    import pyarrow.dataset

    files = pyarrow.dataset.dataset(folder, schema=pyarrow.schema([])).files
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
