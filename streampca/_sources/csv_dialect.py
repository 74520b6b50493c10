"""How a text table parts its cells and writes its numbers, and the settings that overrule that."""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from streampca._errors import FormatError, PlanError, listing, suggestion
from streampca._labels.spelling import ABSENT, Notation
from streampca._options import Reader, checked, integer, names, switch, text

PASS = "Pass csv_options (--csv-options)"
_SNIFFED = 16 << 10  # Characters.
_GROUPED = r"[-+]?[1-9]\d{{0,2}}({0}\d{{3}})"

csv.field_size_limit(2**31 - 1)  # A cell may be a whole document.


class Row(NamedTuple):
    line: int  # Where it starts, from 0.
    cells: list[str]


class Dialect(NamedTuple):
    separator: str  # A space stands for any run of spaces and tabs.
    comment: str = ""

    def rows(self, lines: Iterable[bytes]) -> Iterator[Row]:
        """Yield those that hold anything."""
        reader = csv.reader(
            map(self._plain, lines), delimiter=self.separator, skipinitialspace=True
        )
        line = 0
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(line, cells)
            line = reader.line_num

    def _plain(self, line: bytes) -> str:
        plain = line.decode()
        if self.comment:
            plain = re.sub(rf'("[^"]*")|{re.escape(self.comment)}[^\r\n]*', r"\1", plain)
        return plain.replace("\t", " ").strip() + "\n" if self.separator == " " else plain


def settings_of(given: Mapping[str, Any] | None) -> dict[str, Any]:
    for key in (key for key in given or () if key not in _SETTINGS):
        raise PlanError(
            f"csv_options has no key {key!r}. It takes {listing(_SETTINGS)}."
            f"{suggestion(key, _SETTINGS)}"
        )
    return {
        key: None if value is None else checked(key, _SETTINGS[key], value)
        for key, value in (given or {}).items()
    }


def dialect_of(lines: list[bytes], settings: Mapping[str, Any], is_tsv: bool) -> Dialect:
    """The last lines are sniffed, as a title may stand above the first."""
    import clevercsv

    if (separator := settings.get("sep")) is None and is_tsv and b"\t" in lines[-1]:
        separator = "\t"
    if separator is None:
        sample = lines[-2:]
        for line in reversed(lines[:-2]):
            if sum(map(len, sample)) > _SNIFFED:
                break
            sample.insert(0, line)
        plain = "".join(line.decode().rstrip("\r\n") + "\n" for line in sample if line.strip())
        found = clevercsv.Detector().detect(
            plain.replace("\0", ""), delimiters=[",", ";", "\t", "|", " "]
        )
        separator = (found and found.delimiter) or ("\t" if is_tsv else ",")
    return Dialect(separator, settings.get("comment") or "")


def notation_of(
    cells: set[str], dialect: Dialect, settings: Mapping[str, Any], name: str
) -> Notation:
    """A mark is decimal if it stands last in some number and could not group its digits."""
    notation = Notation(
        absent=(*ABSENT, *(settings.get("na_values") or ())),
        dayfirst=settings.get("dayfirst"),
        date_format=settings.get("date_format"),
    )
    joined = "\n".join(cells)

    def first(pattern: str) -> str | None:
        found = re.search(f"^(?:{pattern})$", joined, re.MULTILINE)
        return found and found[0]

    def is_decimal(mark: str) -> bool:
        number = rf"[-+−]?[\d '’\u00a0\u202f{_other(mark)}]*{re.escape(mark)}\d+([eE][-+]?\d+)?"
        return bool(first(rf"(?!{_GROUPED.format(re.escape(mark))}$){number}"))

    def groups(mark: str) -> bool:
        start = _GROUPED.format(re.escape(mark))
        return bool(
            first(rf"{start}({re.escape(mark)}\d{{3}}|{re.escape(_other(mark))}\d+)[\d.,]*")
        )

    decimal, thousands = settings.get("decimal"), settings.get("thousands")
    if decimal is None and thousands in (".", ","):
        decimal = _other(thousands)
    if decimal is None:
        decimal = next((x for x in ".," if is_decimal(x) or groups(_other(x))), None)
    if decimal is None:
        comma, point = (first(_GROUPED.format(mark)) for mark in (",", r"\."))
        # Those who part cells with semicolons have decimal commas, and may group with points.
        has_semicolons = dialect.separator == ";"
        is_counts = point and has_semicolons and first(r"\d{3}") and not first(r"\d{4,}")
        if doubtful := point if is_counts else not has_semicolons and comma:
            raise FormatError(
                f"{doubtful!r} in {name} could have decimals or grouped digits. {PASS} "
                f"decimal={'.' if is_counts else ','} or thousands={'.' if is_counts else ','}"
            )
        decimal = "," if comma else "."
    if thousands is None:
        other = _other(decimal)
        thousands = other if groups(other) else ""
    return notation._replace(decimal=decimal, thousands=thousands)


def _other(mark: str) -> str:
    return "," if mark == "." else "."


def _character(value: Any) -> str:
    if not isinstance(value, str) or len(value) != 1 or not value.isascii() or value in '"\r\n]\\^':
        raise ValueError("one plain character")
    return value


def _separator(value: Any) -> str:
    return _character({"tab": "\t", "\\t": "\t", "space": " ", r"\s+": " "}.get(str(value), value))


def _header(value: Any) -> int | None:
    return None if str(value).lower() in ("none", "null", "false") else integer(0, 1000)(value)


def _skipped_lines(value: Any) -> frozenset[int]:
    if isinstance(value, str | int):
        return frozenset(range(integer(0, 1_000_000)(value)))
    return frozenset(map(integer(0, 1_000_000), names(value)))


def _encoding(value: Any) -> str:
    try:
        b"\0\0\0\0".decode(text(value))
    except LookupError:
        raise ValueError("the name of one, such as cp1252") from None
    return codecs.lookup(value).name


_SETTINGS: dict[str, Reader] = {
    "sep": _separator,
    "decimal": _character,
    "thousands": _character,
    "skiprows": _skipped_lines,
    "header": _header,
    "encoding": _encoding,
    "na_values": lambda x: tuple(map(str, x if isinstance(x, list | tuple | set) else [x])),
    "comment": _character,
    "dayfirst": switch,
    "date_format": text,
}
