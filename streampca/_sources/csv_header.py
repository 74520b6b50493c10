"""Which of a text table's first rows names its columns, and where its samples start."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from streampca._errors import FormatError
from streampca._labels.spelling import ABSENT, LIKE_A_NUMBER
from streampca._sources.csv_dialect import PASS, Row
from streampca._store.tables import distinct_names

_TYPICAL_ROWS = 40  # The last of the head, which show what a sample looks like.


class Header(NamedTuple):
    names: list[str]  # "Unnamed: i" where there is none.
    samples: list[Row]
    warnings: list[str]


class _Pattern:
    """Where the samples have their numbers."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = [row.cells for row in rows[len(rows) // 2 :][-_TYPICAL_ROWS:]]
        self.length = Counter(map(len, self.rows)).most_common(1)[0][0]
        self.used = max(len(_trimmed(x)) for x in self.rows if len(x) == self.length)
        votes = np.zeros(self.length)
        for cells in self.rows:
            votes[: len(cells)] += [_vote(cell) for cell in cells[: self.length]]
        self.numeric = np.flatnonzero(votes > 0).tolist()
        self.usual_count = np.median([len(self.numbers(cells)) for cells in self.rows])

    def cells(self, cells: list[str]) -> list[str]:
        return [cells[j] for j in self.numeric if j < len(cells)]

    def numbers(self, cells: list[str]) -> list[str]:
        return [cell for cell in self.cells(cells) if _vote(cell) > 0]

    def words(self, cells: list[str]) -> list[str]:
        return [cell for cell in self.cells(cells) if _vote(cell) < 0]

    def is_sample(self, cells: list[str]) -> bool:
        return 2 * len(self.numbers(cells)) > self.usual_count and 2 * len(cells) > self.used

    def could_be_names(self, cells: list[str]) -> bool:
        """R leaves out the name of its first column, so those of the others stand further left."""
        if len(cells) == self.used - 1:
            cells = ["", *cells]
        n_named = len(self.numeric) - (self.numeric[0] == 0 and not cells[0])
        return len(cells) >= self.used and 2 * len(self.words(cells)) > n_named


def header_of(
    rows: list[Row], settings: Mapping[str, Any], asked: Collection[str], name: str
) -> Header:
    """`asked` are the columns that the user has named."""
    if not rows:
        raise FormatError(f"{name} is empty. Check the export that made it.")
    pattern, warnings = _Pattern(rows), list[str]()
    at: int | None
    if "header" in settings:
        at = settings["header"]
        start = 0 if at is None else at + 1
        if start > len(rows):
            raise FormatError(f"{name} has no row {at} for its header. It has {len(rows)}.")
    else:
        at, start = _found(rows, pattern, asked, name, warnings)
        if passed := [row for i, row in enumerate(rows[:start]) if i != at]:
            lines = ", ".join(str(row.line + 1) for row in passed[:6]) + "…" * (len(passed) > 6)
            warnings.append(
                f"Passed over line {lines} of {name}, as a title or units: "
                f"{' '.join(passed[0].cells).strip():.60}"
            )
    if at is None:
        return Header([str(j) for j in range(pattern.used)], rows[start:], warnings)
    names = list(rows[at].cells)
    if names[0] == "#" and len(names) > pattern.length:  # As NumPy writes it.
        del names[0]
    names[0] = names[0].removeprefix("# ")
    if start < len(rows) and len(names) == pattern.used - 1:
        if pattern.used == 2 and "sep" not in settings:
            _refuse_split_numbers(rows[at], rows[start:], name)
        names.insert(0, "")
    names += [""] * (pattern.length - len(names))
    return Header(
        distinct_names([each or f"Unnamed: {j}" for j, each in enumerate(names)]),
        rows[start:],
        warnings,
    )


def _found(
    rows: list[Row], pattern: _Pattern, asked: Collection[str], name: str, warnings: list[str]
) -> tuple[int | None, int]:
    """Return the header's place, if there is one, and that of the first sample."""
    if not pattern.numeric:
        at = next(i for i, row in enumerate(rows) if len(row.cells) >= pattern.used)
        return at, at + 1
    first = next((i for i, row in enumerate(rows) if pattern.is_sample(row.cells)), len(rows) - 1)

    def merit(i: int) -> tuple[bool, bool, int, int]:
        cells = rows[i].cells
        n_words = len(set(pattern.words(cells)))
        # Empty lines part a title from the table, and units stand below the names.
        return any(x in asked for x in cells), len(cells) >= pattern.used, n_words, rows[i].line - i

    if candidates := [i for i in range(first) if pattern.could_be_names(rows[i].cells)]:
        return max(candidates, key=merit), candidates[-1] + 1
    while first and _is_sparse_sample(rows[first - 1].cells, pattern):
        first -= 1
    row, others = rows[first], [each.cells for each in rows[first + 1 :]]
    if any(cell in asked for cell in row.cells) or _has_names(row.cells, others, pattern):
        return first, first + 1
    if first and len(_trimmed(rows[first - 1].cells)) > 1 and rows[first - 1].line + 1 == row.line:
        raise FormatError(
            f"Line {row.line} of {name} names too few columns for the {pattern.used} below it. "
            f"If commas mark decimals too, save it with another separator. If it is a title, "
            f"pass csv_options (--csv-options) skiprows={row.line}."
        )
    values = _values([row.cells, *others[:200]], pattern)
    if _is_axis(values[0], values[1:]):
        warnings.append(f"Took the numbers in line {row.line + 1} of {name} for headings.")
        return first, first + 1
    if _is_like(values[0], values[1:]):
        warnings.append(f"Found no header in {name}, so its columns are numbered from 0.")
        return None, first
    raise FormatError(
        f"Line {row.line + 1} of {name} holds numbers. {PASS} header=none if they are a sample, or "
        f"header={first} if they name the columns."
    )


def _is_sparse_sample(cells: list[str], pattern: _Pattern) -> bool:
    return len(cells) >= pattern.used and bool(pattern.numbers(cells)) and not pattern.words(cells)


def _has_names(cells: list[str], others: list[list[str]], pattern: _Pattern) -> bool:
    """Whether a row of numbers shows by its other cells that it is no sample."""
    if len(cells) == pattern.used - 1 or pattern.words(cells):
        return True
    labels = [each[0] for each in others]
    if not cells[0]:
        return (
            all(labels)
            and len(set(labels)) == len(labels) > 1
            and not any("." in x for x in labels)
        )
    are_numbered = all(any(map(str.isdecimal, label)) for label in labels)
    return len(labels) > 1 and are_numbered and not any(map(str.isdecimal, cells[0]))


def _values(rows: list[list[str]], pattern: _Pattern) -> Any:
    cells = [x[j] if j < len(x) else "" for x in rows for j in pattern.numeric]
    values = pd.to_numeric(pd.Series(cells).str.replace(",", "."), errors="coerce")
    return values.to_numpy(float).reshape(len(rows), -1)


def _is_axis(row: Any, others: Any) -> bool:
    """Wavelengths or years run one way: by even steps, or far from the values below them."""

    def runs(x: Any) -> Any:
        return (np.diff(x) > 0).all(axis=-1) | (np.diff(x) < 0).all(axis=-1)

    if len(row) < 3 or len(others) < 4 or not runs(row):
        return False
    is_even = np.allclose(np.diff(row), row[1] - row[0], rtol=1e-3) and not runs(others).any()
    are_fractions = (others % 1 > 0).any()
    return bool((is_even and (len(row) > 7 or are_fractions)) or _far(row, others).mean() > 0.9)


def _is_like(row: Any, others: Any) -> bool:
    if len(others) < 4 or (len(row) > 2 and np.ptp(np.diff(row)) == 0 and row[0] != row[1]):
        return False
    has_their_fractions = (row % 1 > 0).any() or not (others % 1 > 0).any()
    return bool(has_their_fractions and _far(row, others).mean() < 0.2)


def _far(row: Any, others: Any) -> Any:
    low, high = np.fmin.reduce(others), np.fmax.reduce(others)
    return (row < low - (high - low)) | (row > high + (high - low))


def _refuse_split_numbers(header: Row, samples: list[Row], name: str) -> None:
    """One column with decimal commas looks like R's row names beside a column."""
    are_digits = all(x.removeprefix("-").isdecimal() for row in samples for x in row.cells[:2])
    if are_digits and set(np.diff([int(row.cells[0]) for row in samples])) != {1}:
        raise FormatError(
            f"Line {header.line + 1} of {name} names one column, and the rows have two numbers. "
            f"{PASS} 'sep=;' if those are one with a decimal comma, or else sep=,"
        )


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((j + 1 for j, cell in enumerate(cells) if cell), default=0)]


def _vote(cell: str) -> int:
    """Return 1 for a number, -1 for a word, and 0 for nothing."""
    if cell in ABSENT:
        return 0
    return 1 if LIKE_A_NUMBER.fullmatch(cell) else -1
