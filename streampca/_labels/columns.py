"""Which columns of a table are features, and what to say of the rest."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, listing, suggestion

_ID = re.compile(r"(.*[ _.])?(id|idx|index)|unnamed: 0", re.IGNORECASE)


def numeric_columns(dtypes: pd.Series) -> tuple[pd.Index, str]:
    """Return the columns of a table that are features, and a type that holds them all."""
    numeric = dtypes[[getattr(dtype, "kind", "O") in "fiub" for dtype in dtypes]]
    if numeric.empty:
        raise LayoutError(
            f"The table has no numeric column among {listing(dtypes.index)}. "
            "Convert the features, as with pandas.to_numeric."
        )
    is_short = all(dtype == np.float32 for dtype in numeric)
    return numeric.index.to_flat_index().rename(None), "float32" if is_short else "float64"


def require_columns(names: Iterable[Any], known: Iterable[Any], table: str) -> None:
    known = list(known)
    for name in (name for name in names if name not in known):
        raise LayoutError(
            f"{table} has no column {name!r}. It has {listing(known)}.{suggestion(name, known)}"
        )


def notes_on(features: Iterable[Any], others: Iterable[Any], way_out: str) -> list[str]:
    notes, ids = [], [name for name in features if _ID.fullmatch(str(name))]
    if others := list(others):
        notes.append(f"Left out the columns {listing(others)}, which do not hold plain numbers.")
    if ids:
        notes.append(
            f"The column {listing(ids)} is a feature. If it only names samples, {way_out}."
        )
    return notes


def spoiled(column: pd.Series) -> str | None:
    """Return a value that keeps a column of numbers from being read as such."""
    text = column.dropna().head(10_000).astype(str).str.strip()
    is_numeric = text.str.fullmatch(
        r"[-+−(]?[$€£]?[\d.,'’ \u00a0\u202f]*\d[.,]?([eE][-+]?\d+)? ?[%)€]?"
    )
    if len(text) == 0 or is_numeric.mean() < 0.5:
        return None
    bad = column.dropna()[pd.to_numeric(column.dropna(), errors="coerce").isna()]
    return str(bad.iloc[0]) if len(bad) else None


def from_frame(frame: pd.DataFrame, way_out: str = "make it the index") -> xr.DataArray:
    """The encoding's "notes" say what was left out."""
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()]
        raise LayoutError(f"The table repeats the column {listing(repeated)}. Rename one.")
    frame = frame.set_axis(frame.columns.to_flat_index(), axis=1).infer_objects()
    columns, dtype = numeric_columns(frame.dtypes)
    name, others = frame.index.name, [label for label in frame.columns if label not in columns]
    dim = name if isinstance(name, str) and name not in ("feature", "mode") else "sample"
    coords: dict[Any, Any] = {
        label: (dim, frame[label].to_numpy())
        for label in others
        if isinstance(label, str) and label not in (dim, "feature", "mode")
    }
    if not frame.index.equals(pd.RangeIndex(len(frame))):  # Row numbers label nothing.
        coords[dim] = (dim, frame.index.to_flat_index().to_numpy())
    for level in frame.index.names if frame.index.nlevels > 1 else ():
        if isinstance(level, str) and level not in (*coords, "feature", "mode"):
            coords[level] = (dim, frame.index.get_level_values(level).to_numpy())
    values = frame[columns].to_numpy(dtype, na_value=np.nan)
    array = xr.DataArray(values, {**coords, "feature": columns.to_numpy()}, (dim, "feature"))
    array.encoding["notes"] = notes_on(columns, others, way_out) + [
        f"The column {label!r} would be numeric but for values such as {value!r}. Convert it, as "
        'with pandas.to_numeric(errors="coerce").'
        for label in others
        if frame[label].dtype.kind == "O" and (value := spoiled(frame[label]))
    ]
    return array
