"""Numbers and dates as people write them in a table."""

import re
import time
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streampca._math.arrays import Floats, Mask

ABSENT = (
    *("", "NA", "N/A", "n/a", "#N/A", "#NA", "#N/A N/A", "<NA>", "NULL", "null", "None"),
    *("NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)
# What is meant as a number in some notation, or is one with a sign such as < or % beside it.
LIKE_A_NUMBER = re.compile(
    r"[<>]? ?[-+−(]?[$€£]?[\d.,'’ \u00a0\u202f]*\d[.,]?([eE][-+]?\d+)? ?[%)€]?"
    r"|(?i:[-+]?inf(inity)?|true|false)"
)
_SPACES_AND_APOSTROPHES = " \u00a0\u202f'’"  # These can only group digits.
_ZONE = re.compile(r"(:\d\d(?:[.,]\d+)?) ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$")
_SHORT_YEAR = re.compile(r"\d\d?[-./](\d\d?|[A-Z][a-z]{2})[-./]\d\d( .*)?")
_PLAIN_DAYS = [  # In these, no day can be taken for a month.
    *("%Y/%m/%d", "%Y.%m.%d", "%Y-%m-%d", "%Y/%m", "%m/%Y", "%m-%Y"),
    *(x.format(m) for m in ("%b", "%B") for x in ("%d {} %Y", "%d-{}-%Y", "%d{}%Y", "{} %d, %Y")),
    *(x.format(m) for m in ("%b", "%B") for x in ("{} %d %Y", "{} %Y", "{}-%Y", "%Y-{}")),
]
_HOURS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")


class Ambiguous(Exception):
    """Text has two readings. The message gives them, and the way out."""


class Notation(NamedTuple):
    """How one file writes its numbers and dates."""

    decimal: str = "."
    thousands: str = ""
    absent: tuple[str, ...] = ABSENT
    dayfirst: bool | None = None
    date_format: str | None = None

    def numbers(self, texts: Any) -> tuple[Floats, Mask]:
        """Return the values of Arrow strings, and which are neither a number nor absent."""
        point, marks = re.escape(self.decimal), f"[{_SPACES_AND_APOSTROPHES}{self.thousands}]"
        digits = rf"(\d+|\d{{1,3}}({marks}\d{{2,3}})*{marks}\d{{3}})({point}\d*)?|{point}\d+"
        pattern = rf"(?i)^([-+−]?(({digits})(e[-+]?\d+)?|inf|infinity)|true|false)$"
        is_absent = pc.is_in(texts, pa.array(self.absent))
        is_number = pc.and_not(pc.match_substring_regex(texts, pattern), is_absent)
        plain = pc.replace_substring_regex(pc.if_else(is_number, texts, "nan"), marks, "")
        plain = pc.ascii_lower(plain)
        for typed, meant in ((self.decimal, "."), ("−", "-"), ("true", "1"), ("false", "0")):
            plain = pc.replace_substring(plain, typed, meant)
        return np.array(plain.cast("float64")), ~np.asarray(pc.or_(is_number, is_absent))

    def dates(self, texts: pd.Index) -> NDArray[np.datetime64] | None:
        """Return distinct texts as dates on their own clock, or None if they are no dates."""
        if len(texts) == 0:
            return None
        if self.date_format and (dates := _parsed(texts, self.date_format)) is not None:
            return dates
        if _SHORT_YEAR.fullmatch(texts[0]):
            raise Ambiguous(
                f"the year of {texts[0]!r} has two digits. Pass csv_options (--csv-options) such "
                "as date_format=%d/%m/%y"
            )
        if len(texts[0]) > 40 or not re.search(r"(?<!\d)[12]\d{3}(?!\d)", texts[0]):
            return None
        texts = texts.str.replace(_ZONE, r"\1", regex=True)
        tries = (_parsed(texts, each) for each in self._spellings(texts[0]))
        readings = [dates for dates in tries if dates is not None]
        for other in readings[1:]:
            if (differs := other != readings[0]).any():
                raise Ambiguous(
                    f"{texts[differs][0]!r} could have its day or its month first. Pass "
                    "csv_options (--csv-options) dayfirst=true or dayfirst=false"
                )
        return readings[0] if readings else None

    def _spellings(self, first: str) -> list[str]:
        if re.match(r"\d{4}-\d\d", first):
            return ["ISO8601"]
        days = [*_PLAIN_DAYS]
        for mark in "/-.":  # Only those who put the day first part it off with a full stop.
            if self.dayfirst is not False:
                days.append(f"%d{mark}%m{mark}%Y")
            if self.dayfirst is False or (self.dayfirst is None and mark != "."):
                days.append(f"%m{mark}%d{mark}%Y")
        return [day + hour for day in days for hour in _HOURS if _is_spelt(first, day + hour)]


def _is_spelt(text: str, spelling: str) -> bool:
    try:
        return bool(time.strptime(text, spelling))
    except ValueError:
        return False


def _parsed(texts: pd.Index, spelling: str) -> NDArray[np.datetime64] | None:
    try:
        return pd.to_datetime(texts, format=spelling).tz_localize(None).to_numpy()
    except (ValueError, OverflowError):
        return None
