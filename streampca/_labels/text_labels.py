"""Labels and headings that came as text: as numbers or dates, with their spelling beside them."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr
from numpy.typing import NDArray

from streampca._labels.spelling import Ambiguous, Notation

AMBIGUITY = "ambiguity"  # An attribute of text that may be dates, and so is refused as a condition.
_NAME_OF_DATES = re.compile(r"(?i).*(dat[eu]|time|day|month|yyyy).*")
_LOOKED_AT = 1000
_CODE = r"^(\+|-?0\d)|^-?\d{16,}$"  # Such text is no number, whatever it is made of.
_DIGITS_OF_DATES = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M"}


def as_typed(name: object) -> str:
    """Name the coordinate that has another's text, where a table would spell it otherwise."""
    return f"{name}_as_typed"


def label_coords(name: str, dim: str, texts: Any, notation: Notation) -> dict[str, xr.Variable]:
    """Return the coordinates for one column of Arrow strings."""
    if not _NAME_OF_DATES.fullmatch(name) and (integers := _integers(texts)) is not None:
        return {name: xr.Variable(dim, integers)}
    first = pc.unique(texts[:_LOOKED_AT])
    with suppress(Ambiguous):
        if len(first) == _LOOKED_AT and _meaning(first, notation, name == dim) is None:
            # Names have no repeats to share, and a table of them all would double their memory.
            return {name: xr.Variable(dim, np.array(pc.if_else(pc.equal(texts, ""), None, texts)))}
    distinct = pc.unique(texts)
    rows, typed = np.asarray(pc.index_in(texts, distinct)), np.array(distinct, object)
    try:
        values, attrs = _meaning(distinct, notation, name == dim), {}
    except Ambiguous as cause:
        values, attrs = None, {AMBIGUITY: f"The dates in {name!r} stay text, as {cause}."}
    if values is None:
        typed[typed == ""] = None
        return {name: xr.Variable(dim, typed[rows], attrs)}
    coords = {name: xr.Variable(dim, values[rows])}
    if (np.where(pd.isna(values), "", pd.Index(values).astype(str)) != typed).any():
        coords[as_typed(name)] = xr.Variable(dim, typed[rows])
    return coords


def heading_coords(features: xr.Variable, notation: Notation) -> dict[str, xr.Variable]:
    """Headings that are all numbers, such as wavelengths, become those numbers."""
    texts = pa.array(features.values, pa.string())
    readings = (_integers(texts), _numbers(texts, Notation()), _numbers(texts, notation))
    values = next((each for each in readings if each is not None), None)
    if values is None or np.isnan(values).any() or not pd.Index(values).is_unique:
        return {}
    return {
        "feature": xr.Variable("feature", values, features.attrs),
        as_typed("feature"): xr.Variable("feature", features.values),
    }


def _meaning(distinct: Any, notation: Notation, is_id: bool) -> NDArray[Any] | None:
    words = pd.Index(np.array(distinct, object), dtype=object)
    if len(words) and words[:9].str.lower().isin(["true", "false"]).all():
        return np.asarray(words.str.lower() == "true")
    if (integers := _integers(distinct)) is not None:
        lengths = set(words.str.len())
        spelling = _DIGITS_OF_DATES.get(lengths.pop()) if len(lengths) == 1 else None
        is_recent = spelling and all("17" <= word[:2] <= "22" for word in words)
        dates = Notation(date_format=spelling).dates(words) if is_recent else None
        return integers if dates is None else dates
    if (numbers := _numbers(distinct, notation)) is not None:
        # Ids that differ, such as 1.1 and 1.10, must not become one number.
        return numbers if not is_id or pd.Index(numbers).is_unique else None
    is_there = ~words.isin(notation.absent)
    if (dates := notation.dates(words[is_there])) is None:
        return None
    values = np.full(len(words), "NaT", dates.dtype)
    values[is_there] = dates
    return values


def _integers(texts: Any) -> NDArray[np.int64] | None:
    with suppress(pa.ArrowInvalid):
        integers = texts.cast("int64")
        if pc.all(pc.equal(integers.cast(texts.type), texts)).as_py():
            return np.array(integers)
    return None


def _numbers(distinct: Any, notation: Notation) -> NDArray[np.float64] | None:
    values, is_text = notation.numbers(distinct)
    is_code = pc.any(pc.match_substring_regex(distinct, _CODE)).as_py()
    return None if is_text.any() or is_code or np.isnan(values).all() else values
