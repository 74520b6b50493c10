"""Arrow's own files and streams: Feather, and what a Hugging Face cache holds."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from streampca._fetch.ranges import Fetch
from streampca._labels.arrow_columns import ArrowColumns, values_of
from streampca._labels.columns import Layout, layout_of
from streampca._matrix.slabs import overlaps
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks
from streampca._options import InputOptions
from streampca._sources import tables
from streampca._sources.catalog import Catalog
from streampca._sources.contents import Contents
from streampca._sources.files import File, FileSource


def read_arrow(file: File, options: InputOptions) -> Catalog:
    columns = _Columns(file, Contents(file))
    layout = layout_of(columns, options, is_strict=True)
    return tables.catalog_of(file, layout, _Batches(file, columns, layout._replace(labels={})))


def _reader(contents: Contents, fields: Sequence[int] = ()) -> Any:
    mapped = contents.mapped()
    is_file = mapped.read(6) == b"ARROW1"
    mapped.seek(0)
    options = pa.ipc.IpcReadOptions(included_fields=list(fields), use_threads=False)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(mapped, options=options)


def _batches(reader: Any, start: int = 0, stop: int | None = None) -> Iterator[Any]:
    """A stream has no index, but to pass over a mapped batch costs next to nothing."""
    if isinstance(reader, pa.ipc.RecordBatchStreamReader):
        return islice(reader, start, stop)
    return map(reader.get_batch, range(reader.num_record_batches)[start:stop])


class _Columns(ArrowColumns):
    def __init__(self, file: File, contents: Contents) -> None:
        self.name, self._file, self.contents = file.name, file, contents
        super().__init__(_reader(contents).schema)
        self.lengths = [len(batch) for batch in _batches(_reader(contents, [0]))]

    def fields(self, names: Any) -> list[int]:
        return sorted(map(self.schema.get_field_index, names))

    def read(self, names: list[str], is_head: bool) -> pa.Table:
        reader = _reader(self.contents, self.fields(names))
        table = pa.Table.from_batches(_batches(reader, 0, 2 if is_head else None), reader.schema)
        return table.select(names)

    def may_hold(self, name: str, is_named: bool) -> bool:
        if pa.types.is_nested(self.schema.field(name).type):
            return False
        head = self.read([name], True)
        return tables.may_hold(
            self._file, sum(self.lengths), head.nbytes / max(len(head), 1), is_named
        )


class _Batches(FileSource):
    def __init__(self, file: File, columns: _Columns, layout: Layout) -> None:
        super().__init__(file, (sum(columns.lengths), layout.features.size), layout.dtype)
        self._contents, self._layout = columns.contents, layout
        self._fields, self._edges = columns.fields(layout.widths), np.cumsum([0, *columns.lengths])
        self.is_fixed, self.location = True, None

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        most = max(int(n_bytes / self.dtype.itemsize / self.shape[1]), 1)
        heights: list[int] = []
        for length in tables.gathered(np.diff(self._edges).tolist(), most):
            heights += [most] * (length // most) + ([length % most] if length % most else [])
        return tuple(heights or [0]), (self.shape[1],)

    def decode_file(self, box: Box, fetch: Fetch) -> Any:
        parts = dict(overlaps(self._edges, box[0]))
        blocks = [np.empty((0, self.shape[1]), self.dtype)]
        if parts:
            batches = _batches(_reader(self._contents, self._fields), min(parts), max(parts) + 1)
            for i, batch in enumerate(batches, min(parts)):
                blocks.append(
                    values_of(batch[parts.get(i, slice(0))], self._layout, self.file.name)
                )
        return np.concatenate(blocks)[:, box[1]]
