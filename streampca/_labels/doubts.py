"""Columns of a table that may not be meant as features, or that may be and would be left out.

Such a table opens, since a model picks its own columns. A fit is refused until it is told.
"""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError
from streampca._labels.text_labels import as_typed

KEY = "streampca_doubts"  # An attribute of the features, as attributes outlast arithmetic.
LOOKED_AT = 2000  # Rows.
VECTOR_AS_TEXT = re.compile(r"\s*[\[({]\s*-?\d*\.\d\S*[,\s]\s*-?[\d.]")

_FEWEST_ROWS = 20  # With fewer, measurements could look like labels by chance.
NAMES_OF_LABELS = re.compile(
    r"(?i:(.*[\W_])?(id|uid|date|datetime|timestamp|yyyy\w*)|id[\W_].*|idx|index|level_\d|row"
    r"|row[\W_]?(id|no|num|number|names?)|unnamed: [\d.]+|__index_level_\d__)"
    r"|.*[a-z](ID|Id|Date)"
)


class Doubt(NamedTuple):
    feature: str | None  # None if it is about the table as a whole.
    text: str


def of_feature(name: object, looks: str) -> Doubt:
    return Doubt(
        str(name),
        f"The column {name!r} holds {looks}, and would be fitted as a feature. If it only labels "
        "samples, give open_data id_column= (--id-column) or exclude= (--exclude). If it is a "
        "feature, name the features with variables= (--variables).",
    )


def of_labels(head: pd.DataFrame) -> list[Doubt]:
    """Find the numeric columns whose names or first rows are those of ids or dates."""
    found = []
    is_integer = np.array([getattr(dtype, "kind", "O") in "iu" for dtype in head.dtypes], bool)
    by_values = dict(zip(head.columns[is_integer], _looks(head.loc[:, is_integer])))
    for name in head.columns:
        looks = by_values.get(name)
        if not looks and NAMES_OF_LABELS.fullmatch(str(name)) and _is_whole(head[name]):
            looks = "whole numbers, under the name of a label"
        if looks:
            found.append(of_feature(name, looks))
    return found


def as_attrs(found: Iterable[Doubt]) -> dict[str, str]:
    found = list(found)[:100]
    return {KEY: json.dumps(found)} if found else {}


def refuse(field: xr.DataArray) -> None:
    if "feature" not in field.coords or KEY not in field["feature"].attrs:
        return
    headings = field.coords.get(as_typed("feature"), field["feature"])
    features = set(map(str, np.ravel(headings.values)))
    for feature, text in json.loads(field["feature"].attrs[KEY]):
        if feature is None or feature in features:
            raise LayoutError(text)


def _is_whole(column: pd.Series) -> bool:
    values = column.dropna().to_numpy(float)
    return column.dtype.kind != "b" and len(values) > 0 and bool((values == np.round(values)).all())


def _looks(integers: pd.DataFrame) -> list[str | None]:
    """Return what each column looks like, or None for a measurement."""
    values: Any = integers.to_numpy(float, na_value=np.nan)
    if len(values) < 5:
        return [None] * values.shape[1]
    steps, ordered = np.diff(values, axis=0), np.sort(values, axis=0)
    is_long, lowest, highest = len(values) >= _FEWEST_ROWS, ordered[0], ordered[-1]
    is_unique = (np.diff(ordered, axis=0) > 0).all(axis=0)
    is_shuffled_run = is_unique & (highest - lowest == len(values) - 1)
    has_one_length = np.floor(np.log10(lowest.clip(1))) == np.floor(np.log10(highest.clip(1)))
    tests = {
        "dates as digits": _are_dates(values, lowest, highest),
        "consecutive numbers, like rows or years": (steps == 1).all(axis=0)
        | (is_long & is_shuffled_run),
        "numbers that only rise, like ids or times": is_long & (steps > 0).all(axis=0),
        "long numbers of one length, like ids or times": is_long
        & has_one_length
        & (lowest >= 1e9)
        & (lowest < highest),
    }
    return [
        next((looks for looks, holds in tests.items() if holds[i]), None)
        for i in range(values.shape[1])
    ]


def _are_dates(values: Any, lowest: Any, highest: Any) -> Any:
    """Find columns of YYYYMM or YYYYMMDD."""
    found = np.zeros(values.shape[1], bool)
    for below_month in (1, 100):
        is_recent = (lowest >= 1700_01 * below_month) & (highest < 2300_00 * below_month)
        months, days = values[:, is_recent] // below_month % 100, values[:, is_recent] % below_month
        is_valid = (months >= 1) & (months <= 12) & (days <= 31) & (days >= (below_month > 1))
        found[is_recent] |= is_valid.all(axis=0)
    return found & (lowest < highest)
