"""Runs of whole rows of a text table: where they lie, and their numbers and labels.

Arrow parses a block that is tidy. Any other goes cell by cell, which also finds what is wrong.
"""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from dask.system import CPU_COUNT

from streampca._debugging import fast_paths_are_on
from streampca._errors import FormatError
from streampca._labels.spelling import Notation
from streampca._math.arrays import Floats
from streampca._sources.contents import Contents
from streampca._sources.csv_dialect import PASS, Dialect, Row

_MOST_THREADS = 8
_LONGEST_ROW = 256 << 20
_MOST_LINES_IN_A_CELL = 10_000  # Past these, a quote that is not closed is just a character.


class Block(NamedTuple):
    start: int
    stop: int
    line: int  # Its first, from 0.
    n_rows: int


class Parser(NamedTuple):
    name: str  # Of the file.
    dialect: Dialect
    notation: Notation
    names: list[str]
    n_cells: int  # In a usual row.
    booleans: frozenset[int] = frozenset()
    is_tidy: bool = False  # Whether the first rows are such as Arrow reads.

    def cells(self, rows: Sequence[Row], columns: Sequence[int], line: int = 0) -> pa.Array:
        """Return the text of some columns, row after row. A short row ends in empty cells."""
        width, flat = len(self.names), list[str]()
        for row in rows:
            if any(row.cells[width:]):
                raise FormatError(
                    f"Line {line + row.line + 1} of {self.name} has {len(row.cells)} cells, and "
                    f"the header {width}. Put any cell that holds {self.dialect.separator!r} in "
                    "quotes."
                )
            cells = row.cells + [""] * (width - len(row.cells))
            flat += [cells[j] for j in columns]
        return pa.array(flat, pa.string())

    def values(self, data: bytes, block: Block, columns: Sequence[int]) -> Floats:
        kinds = {j: pa.bool_() if j in self.booleans else pa.float64() for j in columns}
        table = self._by_arrow(data, kinds)
        if table is not None and len(table) == block.n_rows > 0:
            if not self.booleans.isdisjoint(columns):
                table = table.cast(pa.schema([(x, pa.float64()) for x in table.column_names]))
            [batch] = table.combine_chunks().to_batches()
            return np.asarray(batch.to_tensor(null_to_nan=True, row_major=False))
        rows = list(self.dialect.rows(data.splitlines(keepends=True)))
        if len(rows) != block.n_rows:
            raise FormatError(
                f"The rows of {self.name} cannot be told apart after line {block.line + 1}. Look "
                "there for a quote that is not closed."
            )
        texts = self.cells(rows, columns, block.line)
        values, is_text = self.notation.numbers(texts)
        for at in np.flatnonzero(is_text)[:1].tolist():
            i, j = divmod(at, len(columns))
            raise self.not_a_number(columns[j], texts[at].as_py(), block.line + rows[i].line)
        return values.reshape(len(rows), len(columns))

    def not_a_number(self, column: int, text: str, line: int) -> FormatError:
        way_out = f"{PASS} na_values=TEXT if that marks an absent value"
        if re.fullmatch(r"[-+]?[0-9]*[.,][0-9.,]+", text):
            way_out = f"{PASS} decimal= and thousands= for the marks in its numbers"
        elif any(map(str.isdecimal, text)):
            way_out = "Save it with plain numbers"
        return FormatError(
            f"The column {self.names[column]!r} of {self.name} holds text, such as {text[:60]!r} "
            f"in line {line + 1}. {way_out}; or correct that line, or exclude the column."
        )

    def survey(self, data: bytes, line: int, columns: list[int]) -> tuple[int, list[pa.Array]]:
        """Count a block's rows, and return the text of some columns."""
        if self.is_tidy and (n_lines := self._count_full_lines(data)) is not None:
            if not columns and b'"' not in data:
                return n_lines, []
            table = self._by_arrow(data, dict.fromkeys(columns or [0], pa.string()))
            if table is not None:
                texts = table.columns[: len(columns)]
                return len(table), [pc.utf8_trim_whitespace(x.combine_chunks()) for x in texts]
        rows = list(self.dialect.rows(data.splitlines(keepends=True)))
        return len(rows), [self.cells(rows, [j], line) for j in columns]

    def _count_full_lines(self, data: bytes) -> int | None:
        """Return None if any line may be empty, or hold only separators."""
        codes = np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(codes[:-1] == ord("\n"))
        starts = np.append(0, ends + 1)
        if b"\r" in data:
            n_returns = np.count_nonzero(codes[:-2] == ord("\r"))
            if n_returns != np.count_nonzero(codes[ends - 1] == ord("\r")):
                return None
        first, second = codes[starts], codes.take(starts + 1, mode="clip")
        is_doubtful = (first <= ord(" ")) | (first == ord(self.dialect.separator))
        is_doubtful |= (first == ord('"')) & (second == ord('"'))
        if is_doubtful.any():
            blank = f' \t\r\n"{self.dialect.separator}'.encode()
            spans = zip(starts[is_doubtful], np.append(ends, len(data))[is_doubtful])
            if not all(data[start:stop].strip(blank) for start, stop in spans):
                return None
        return len(starts)

    def _by_arrow(self, data: bytes, kinds: dict[int, Any]) -> pa.Table | None:
        if not (self.is_tidy and fast_paths_are_on()) or max(kinds) >= self.n_cells:
            return None
        named = {f"f{j}": kind for j, kind in kinds.items()}
        with suppress(pa.ArrowInvalid, pa.ArrowKeyError):
            return pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=len(data) + 1,
                    column_names=[f"f{j}" for j in range(self.n_cells)],
                ),
                pyarrow.csv.ParseOptions(delimiter=self.dialect.separator, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    column_types=named,
                    include_columns=list(named),
                    null_values=self.notation.absent,
                    decimal_point=self.notation.decimal,
                ),
            )
        return None


def whole_rows(contents: Contents, start: int, size: int, name: str) -> bytes:
    """Read about `size` bytes, up to the end of a row."""
    while size <= 2 * _LONGEST_ROW:
        data = contents.read(start, start + size)
        if len(data) < size:
            return data
        if end := _end_of_rows(data):
            return data[:end]
        size *= 4
    raise FormatError(f"{name} has a line of over 256 MiB, so is no table. Check the file.")


def _end_of_rows(data: bytes) -> int:
    """A line break inside quotes ends no row."""
    line_end = b"\n" if b"\n" in data else b"\r"
    last = end = data.rfind(line_end, 0, len(data) - (line_end == b"\r")) + 1
    n_quotes = data.count(b'"', 0, end) if b'"' in data else 0
    for _ in range(_MOST_LINES_IN_A_CELL):
        if n_quotes % 2 == 0 and end:
            return end
        if end == 0:
            return 0 if len(data) < 16 << 20 else last
        earlier = data.rfind(line_end, 0, end - 1) + 1
        n_quotes, end = n_quotes - data.count(b'"', earlier, end), earlier
    return last


def surveyed(
    contents: Contents, parser: Parser, first: tuple[int, int], size: int, columns: list[int]
) -> tuple[list[Block], list[pa.ChunkedArray]]:
    """Cut all from the `first` byte and line into blocks, and gather some columns of text."""

    def cut() -> Iterator[tuple[int, int, bytes]]:
        start, line = first
        while data := whole_rows(contents, start, size, parser.name):
            yield start, line, data
            start += len(data)
            line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))

    def survey(start: int, line: int, data: bytes) -> tuple[Block, list[pa.Array]]:
        n_rows, texts = parser.survey(data, line, columns)
        return Block(start, start + len(data), line, n_rows), texts

    threads, found, coming = min(CPU_COUNT, _MOST_THREADS), [], cut()
    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(survey, *each) for each in islice(coming, 2 * threads)]
        while running:
            found.append(running.pop(0).result())
            running += [pool.submit(survey, *each) for each in islice(coming, 1)]
    texts = [pa.chunked_array([x[j] for _, x in found], pa.string()) for j in range(len(columns))]
    return [block for block, _ in found if block.n_rows], texts
