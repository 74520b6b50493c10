"""Which columns of a table are features, and what to say of the rest."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, listing, suggestion
from streampca._labels import doubts

_WAYS_FOR_A_FRAME = (
    "If it only labels samples, drop it or make it the index. If it is a feature, name the "
    'features with select={"feature": [...]}.'
)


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


def left_out_warnings(others: Iterable[Any]) -> list[str]:
    if others := list(others):
        return [f"Left out the columns {listing(others)}, which do not hold plain numbers."]
    return []


def vector_labels(name: object, width: int) -> list[str]:
    return [f"{name}[{i}]" for i in range(width)]


def spoiled(column: pd.Series) -> str | None:
    """Return a value that keeps a column of numbers from being read as such."""
    text = column.dropna().head(10_000).astype(str).str.strip()
    is_numeric = text.str.fullmatch(
        r"[<>]? ?[-+−(]?[$€£]?[\d.,'’ \u00a0\u202f]*\d[.,]?([eE][-+]?\d+)? ?[%)€]?"
    )
    if len(text) == 0 or is_numeric.mean() < 0.5:
        return None
    bad = column.dropna()[pd.to_numeric(column.dropna(), errors="coerce").isna()]
    return str(bad.iloc[0]) if len(bad) else None


def from_frame(frame: pd.DataFrame, way_out: str = _WAYS_FOR_A_FRAME) -> xr.DataArray:
    """The encoding's "notes" say what was left out, and the features carry any doubts."""
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()]
        raise LayoutError(f"The table repeats the column {listing(repeated)}. Rename one.")
    frame = frame.set_axis(frame.columns.to_flat_index(), axis=1).infer_objects()
    if swapped := [x for x, dtype in frame.dtypes.items() if not getattr(dtype, "isnative", True)]:
        frame = frame.astype({name: frame.dtypes[name].newbyteorder() for name in swapped})
    frame, found = _with_plain_numbers(frame)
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
    found += doubts.of_labels(frame.head(doubts.LOOKED_AT)[columns], way_out)
    coords["feature"] = ("feature", columns.to_numpy(), doubts.as_attrs(found))
    array = xr.DataArray(values, coords, (dim, "feature"))
    array.encoding["notes"] = left_out_warnings(others)
    return array


def from_dask_frame(frame: Any) -> xr.DataArray:
    """Only its first rows are looked at, and only if their types leave something open."""
    columns, dtype = numeric_columns(frame.dtypes)
    is_plain = all(getattr(each, "kind", "O") in "fbM" for each in frame.dtypes)
    head = frame.dtypes.to_frame().T[:0] if is_plain else frame.partitions[0].compute()
    head = head.head(doubts.LOOKED_AT)
    plain, found = _with_plain_numbers(head)
    if lazy_only := [
        name
        for name in head
        if name not in columns and (name not in plain or plain[name].dtype.kind == "f")
    ]:
        raise LayoutError(
            f"The column {listing(lazy_only)} holds vectors or decimals, which a Dask table cannot "
            "give. Open its files with open_data, or drop the column."
        )
    found += doubts.of_labels(head[list(columns)], _WAYS_FOR_A_FRAME)
    values = frame[list(columns)].astype(dtype).to_dask_array()
    features = {"feature": ("feature", columns.to_numpy(), doubts.as_attrs(found))}
    array = xr.DataArray(values, features, ("sample", "feature"))
    array.encoding["notes"] = left_out_warnings(frame.columns.difference(columns))
    return array


def _with_plain_numbers(frame: pd.DataFrame) -> tuple[pd.DataFrame, list[doubts.Doubt]]:
    """Spread vectors over columns, and convert decimals. Doubt numbers that would be left out."""
    found, vectors = list[doubts.Doubt](), {}
    kinds = {name: getattr(dtype, "kind", "O") for name, dtype in frame.dtypes.items()}
    numbers = [name for name, kind in kinds.items() if kind in "fiub"]
    for name in (name for name, kind in kinds.items() if kind in "OU"):
        column = frame[name]
        first = next(iter(column.dropna()), None)
        if isinstance(first, Decimal):
            frame = frame.copy(deep=False)
            frame[name] = column.astype(float)
        elif isinstance(first, list | tuple | np.ndarray):
            if (block := _stacked(column)) is not None:
                vectors[name] = pd.DataFrame(
                    block, frame.index, vector_labels(name, block.shape[1])
                )
            elif np.asarray(first[:1]).dtype.kind == "f":
                found.append(doubts.left_out(name, "vectors of unequal length", "Pad or drop them"))
        elif isinstance(first, str) and doubts.VECTOR_AS_TEXT.match(first):
            way_out = "Parse them into lists, or save the table as Parquet"
            found.append(doubts.left_out(name, "vectors saved as text", way_out))
        elif value := spoiled(column):
            way_out = 'Convert it, as with pandas.to_numeric(errors="coerce")'
            found.append(doubts.left_out(name, f"numbers among text such as {value!r}", way_out))
    if vectors and len(candidates := [*vectors, *numbers]) > 1:
        found.append(
            doubts.Doubt(
                None,
                f"The table holds vectors and other numbers: {listing(candidates)}. Keep the "
                "column of vectors or the others, and make any ids the index.",
            )
        )
    if vectors:
        frame = pd.concat([frame.drop(columns=list(vectors)), *vectors.values()], axis=1)
    return frame, found


def _stacked(column: pd.Series) -> Any:
    """Return vectors of one length as rows, with NaN for an absent one; or else None."""
    is_there = column.notna().to_numpy()
    try:
        rows = np.stack(column[is_there].tolist())
    except (ValueError, TypeError):
        return None
    if rows.ndim != 2 or rows.dtype.kind not in "fiub":
        return None
    block = np.full((len(column), rows.shape[1]), np.nan, np.result_type(rows.dtype, np.float32))
    block[is_there] = rows
    return block
