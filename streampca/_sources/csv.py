"""Text tables. Opening one counts its rows and reads its labels; tasks parse the numbers."""

import codecs
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from streampca._errors import FormatError, PlanError
from streampca._fetch.ranges import Fetch, Range, fetch_now
from streampca._labels import doubts
from streampca._labels.columns import Columns, Kind, is_spoiled, layout_of
from streampca._matrix.slabs import overlaps
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks
from streampca._options import InputOptions
from streampca._run.buffers import empty_values
from streampca._sources import tables
from streampca._sources.catalog import Catalog
from streampca._sources.contents import COMPRESSIONS, Contents
from streampca._sources.csv_blocks import Block, Parser, surveyed, whole_rows
from streampca._sources.csv_dialect import PASS, dialect_of, notation_of, settings_of
from streampca._sources.csv_header import header_of
from streampca._sources.files import File, FileSource

SUFFIXES = tuple(
    x + end for x in (".csv", ".tsv", ".txt", ".tab", ".dat") for end in ("", *COMPRESSIONS)
)
_HEAD_BYTES, _FEWEST_HEAD_LINES = 256 << 10, 12
_BLOCK_BYTES, _DISTANT_BLOCK_BYTES, _LARGEST_BLOCK = 1 << 19, 8 << 20, 16 << 20
_BLOCK_ROWS = 256  # Arrow pays a price for each column of each block.
_HELD_BYTES = 4 << 20  # Text up to this size is parsed at once, and may then change or go.


def read_csv(file: File, options: InputOptions) -> Catalog:
    settings = settings_of(options.csv_options)
    encoding = settings.get("encoding") or "utf-8"
    with _decoding(file, encoding):
        columns = _TextColumns(file, Contents(file, encoding), settings, options)
        layout = layout_of(columns, options, is_strict=True)
        source = _Numbers(file, columns, [columns.numbers[name] for name in layout.widths])
    catalog = tables.catalog_of(file, layout._replace(labels={}), source)
    catalog.texts, catalog.notation = layout.labels, columns.parser.notation
    catalog.warnings[:0] = columns.warnings
    return catalog


@contextmanager
def _decoding(file: File, encoding: str = "utf-8") -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise FormatError(
            f"{file.name} is not in {encoding.upper()}. {PASS} encoding=cp1252 or "
            "encoding=utf-16, as the program that saved it had it."
        ) from None


class _TextColumns(Columns):
    """The kinds of the columns are those of their first rows."""

    blocks: list[Block]  # Once the labels have been read.

    def __init__(
        self, file: File, contents: Contents, settings: dict[str, Any], options: InputOptions
    ) -> None:
        self.name, self.contents, self._file = file.name, contents, file
        skipped = settings.get("skiprows") or frozenset()
        mark, lines = self._first_lines(max(skipped, default=0) + _FEWEST_HEAD_LINES)
        shown = [b"\n" if i in skipped else line for i, line in enumerate(lines)] or [b""]
        dialect = dialect_of(shown, settings, ".tsv" in file.name.lower()[-9:])
        asked = {*(options.wanted or ()), *map(str, options.exclude or ()), options.id_column}
        header = header_of(list(dialect.rows(shown)), settings, asked - {None}, self.name)  # type: ignore[arg-type]
        self._rows, self.warnings = header.samples[: doubts.LOOKED_AT], header.warnings
        line = header.samples[0].line if header.samples else len(lines)
        if max(skipped, default=-1) >= line and header.samples:
            raise PlanError("skiprows can only pass over lines above the samples. Use select.")
        self._start, body = (mark + sum(map(len, lines[:line])), line), b"".join(lines[line:])
        self._row_bytes = len(body) / max(len(header.samples), 1) + 1

        labels = {options.id_column, *map(str, options.exclude or ())}
        looked_at = [j for j, name in enumerate(header.names) if name not in labels]
        cells = {x.cells[j] for x in self._rows for j in looked_at if j < len(x.cells)}
        notation = notation_of(cells, dialect, settings, self.name)
        is_tidy = dialect.separator != " " and not dialect.comment and notation.thousands == ""
        is_tidy &= f'{dialect.separator} "'.encode() not in body
        n_cells = len(self._rows[0].cells) if self._rows else 0
        self.parser = Parser(self.name, dialect, notation, header.names, n_cells, is_tidy=is_tidy)
        self._classify()

    def _first_lines(self, fewest: int) -> tuple[int, list[bytes]]:
        """Return the length of any byte-order mark, and what follows it."""
        size = _HEAD_BYTES
        while True:
            head = whole_rows(self.contents, 0, size, self.name)
            mark = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
            if (
                head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                or head[1:8:2] == b"\0" * 4
            ):
                raise UnicodeError
            lines = head[mark:].splitlines(keepends=True)
            if len(lines) >= fewest or len(head) == self.contents.size:
                return mark, lines
            size *= 4

    def _classify(self) -> None:
        names, shape = self.parser.names, (len(self._rows), len(self.parser.names))
        texts = self.parser.cells(self._rows, range(len(names)))
        self._values, self._is_text = (
            x.reshape(shape) for x in self.parser.notation.numbers(texts)
        )
        self._texts = np.array(texts, object).reshape(shape)

        def matches(pattern: str) -> Any:
            return np.asarray(pc.match_substring_regex(texts, pattern)).reshape(shape)

        is_integer = matches(r"^[-+]?\d{1,18}$").all(axis=0)
        is_empty = (self._texts == "").all(axis=0)
        self._is_code = is_integer & matches(r"^0\d").any(axis=0)
        booleans = np.flatnonzero(matches("(?i)^(true|false)$").any(axis=0))
        self.parser = self.parser._replace(booleans=frozenset(booleans.tolist()))
        self.numbers, self.kinds = dict[str, int](), {}
        for j, name in enumerate(names):
            if not (name.startswith("Unnamed: ") and is_empty[j]):
                dtype = np.dtype(np.int64 if is_integer[j] else float)
                self.numbers[name], self.kinds[name] = (
                    j,
                    Kind(None if self._is_text[:, j].any() else dtype),
                )
        if "Unnamed: 0" in self.kinds:  # pandas and R write the names of rows under no heading.
            self.key = "Unnamed: 0"

    def head(self, names: list[str]) -> pd.DataFrame:
        values = self._values[:, [self.numbers[name] for name in names]]
        is_integer = np.array([self.kinds[name].dtype == np.int64 for name in names])
        integers = pd.DataFrame(values[:, is_integer].astype(np.int64))
        frame = pd.concat([integers, pd.DataFrame(values[:, ~is_integer])], axis=1)
        order = np.argsort(~is_integer, kind="stable")
        return frame.set_axis([names[j] for j in order], axis=1)[names]

    def doubted(self, features: list[str]) -> list[doubts.Doubt]:
        codes = [name for name in features if self._is_code[self.numbers[name]]]
        return super().doubted(features) + [
            doubts.of_feature(name, "codes with leading zeros") for name in codes
        ]

    def flaws(self, names: list[str]) -> dict[str, str]:
        for name in names:
            j = self.numbers[name]
            texts = [x for x in self._texts[:, j] if x not in self.parser.notation.absent]
            if doubts.VECTOR_AS_TEXT.match(texts[0]):
                raise FormatError(
                    f"The column {name!r} of {self.name} holds vectors as text. Save the table as "
                    "Parquet, with a column of lists; or exclude the column."
                )
            if is_spoiled(texts):
                i = int(self._is_text[:, j].argmax())
                raise self.parser.not_a_number(j, self._texts[i, j], self._rows[i].line)
        return dict.fromkeys(names, "")

    def may_hold(self, name: str, is_named: bool) -> bool:
        each = sum(map(len, self._texts[:, self.numbers[name]])) / max(len(self._rows), 1)
        return tables.may_hold(self._file, self.contents.size / self._row_bytes, each, is_named)

    def labels(self, names: list[str]) -> dict[str, Any]:
        """The one read of all the text also finds where its rows lie."""
        is_distant = self.contents.is_as_stored and not self._file.is_local
        size = _DISTANT_BLOCK_BYTES if is_distant else _BLOCK_BYTES
        size = int(min(max(size, _BLOCK_ROWS * self._row_bytes), _LARGEST_BLOCK))
        numbers = [self.numbers[name] for name in names]
        self.blocks, texts = surveyed(self.contents, self.parser, self._start, size, numbers)
        return dict(zip(names, texts))


class _Numbers(FileSource):
    def __init__(self, file: File, columns: _TextColumns, numbers: list[int]) -> None:
        self._blocks, self._edges = (
            columns.blocks,
            np.cumsum([0, *(x.n_rows for x in columns.blocks)]),
        )
        super().__init__(file, (self._edges[-1], len(numbers)), float)
        self._contents, self._parser, self._numbers = columns.contents, columns.parser, numbers
        self.is_fixed, self._held = True, None
        if not self._contents.is_as_stored:
            self.location = None
        whole = (slice(0, self.shape[0]), slice(0, self.shape[1]))
        if self._contents.size * file.n_in_series <= _HELD_BYTES:
            self._held = self.decode_file(whole, fetch_now)
            self.packed_bytes, self.location = 0, None
        start = 0 if self._held is not None else self._edges[max(len(self._edges) - 3, 0)]
        if file.is_local or self._held is not None or len(self._blocks) > 1:
            last = self.decode((slice(int(start), self.shape[0]), whole[1]), fetch_now)
            tables.refuse_totals(file.name, last, self.shape[0])

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        most = min(n_bytes, CHUNK_BYTES / 16) / 8 / self.shape[1]
        return tables.gathered([block.n_rows for block in self._blocks], most), (self.shape[1],)

    def requests(self, box: Box) -> Iterator[Range]:
        for i, _ in overlaps(self._edges, box[0]) if self._held is None else ():
            yield from self._contents.requests(*self._blocks[i][:2])

    def decode(self, box: Box, fetch: Fetch) -> Any:
        return super().decode(box, fetch) if self._held is None else self._held[box]

    def decode_file(self, box: Box, fetch: Fetch) -> Any:
        (rows, _), numbers = box, self._numbers[box[1]]
        values = empty_values((len(numbers), rows.stop - rows.start), self.dtype).T
        for i, inside in overlaps(self._edges, rows) if numbers else ():
            block, first = self._blocks[i], int(self._edges[i]) + inside.start - rows.start
            data = self._contents.read(block.start, block.stop, fetch)
            with _decoding(self.file):
                parsed = self._parser.values(data, block, numbers)
            values[first : first + inside.stop - inside.start] = parsed[inside]
        return values
