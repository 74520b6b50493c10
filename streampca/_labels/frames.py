"""Tables that are in memory already, or that Dask holds, as labelled arrays."""

import sys
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels import doubts, provenance
from streampca._labels.arrow_columns import ArrowColumns, values_of
from streampca._labels.columns import Columns, Kind, Layout, layout_of
from streampca._options import InputOptions

_INDEX = "__index_level_0__"


def is_frame(data: Any) -> bool:
    """pandas, polars, Arrow or Dask; a record array; or a dict of columns."""
    if isinstance(data, Mapping) and not isinstance(data, xr.Dataset):
        return not any(isinstance(item, xr.DataArray) for item in data.values())
    if isinstance(data, np.ndarray):
        return bool(data.dtype.names) and data.ndim == 1
    is_arrow = hasattr(data, "to_pandas") and hasattr(data, "schema")
    return is_arrow or isinstance(data, pd.DataFrame) or _is_dask(data)


def from_frame(data: Any, options: InputOptions, is_strict: bool) -> xr.DataArray:
    """Unless it `is_strict`, the options may name columns that the table lacks."""
    columns = _columns_of(data)
    if not is_strict:
        known = set(map(str, columns.kinds))
        options = InputOptions(
            id_column=options.id_column if options.id_column in known else None,
            exclude=[name for name in options.exclude or () if str(name) in known] or None,
        )
    layout = layout_of(columns, options, is_strict)
    coords = {name: (layout.dim, values) for name, values in layout.labels.items()}
    array = xr.DataArray(
        columns.values(layout), coords | {"feature": layout.features}, (layout.dim, "feature")
    )
    array.encoding = {"notes": layout.warnings, provenance.OTHER_COLUMNS: layout.others}
    if given := options.remembered():
        array.encoding[provenance.OPTIONS] = given
    return array


def _is_dask(data: Any) -> bool:
    module = sys.modules.get("dask.dataframe")
    return module is not None and isinstance(data, module.DataFrame)


def _columns_of(data: Any) -> "_Frame | _DaskFrame | _ArrowTable":
    if _is_dask(data):
        return _DaskFrame(data)
    if isinstance(data, Mapping):
        return _Frame(_of_dict(data))
    if isinstance(data, pd.DataFrame | np.ndarray):
        return _Frame(pd.DataFrame(data))
    return _ArrowTable(pa.table(data))


def _of_dict(data: Mapping[Any, Any]) -> pd.DataFrame:
    """An array of more dims than one is a column of vectors."""
    columns = {}
    for name, item in data.items():
        values = item if isinstance(item, list | tuple) else np.asarray(item)
        if isinstance(values, np.ndarray) and values.ndim > 1:
            values = list(values.reshape(len(values), -1))
        columns[name] = values
    try:
        return pd.DataFrame(columns)
    except ValueError as error:
        raise LayoutError(
            f"A dict must hold DataArrays, or columns of one length: {error}."
        ) from None


class _ArrowTable(ArrowColumns):
    def __init__(self, table: pa.Table) -> None:
        super().__init__(table.schema)
        self._table = table

    def read(self, names: list[str], is_head: bool) -> pa.Table:
        return self._table.select(names)[: doubts.LOOKED_AT if is_head else None]

    def values(self, layout: Layout) -> Any:
        return values_of(self._table, layout, "the table")


class _Frame(Columns):
    def __init__(self, frame: pd.DataFrame) -> None:
        if not frame.columns.is_unique:
            repeated = frame.columns[frame.columns.duplicated()]
            raise LayoutError(f"The table repeats the column {listing(repeated)}. Rename one.")
        frame = frame.set_axis(frame.columns.to_flat_index(), axis=1).infer_objects()
        if swapped := [
            x for x, kind in frame.dtypes.items() if not getattr(kind, "isnative", True)
        ]:
            frame = frame.astype({name: frame.dtypes[name].newbyteorder() for name in swapped})
        self._frame, self._vectors, self._index = frame, dict[Any, Any](), dict[Any, Any]()
        if frame.index.name is not None or not frame.index.equals(pd.RangeIndex(len(frame))):
            name = frame.index.name
            self.key = name if isinstance(name, str) and name not in frame.columns else _INDEX
            self._index[self.key] = frame.index.to_flat_index()
        for level in frame.index.names if frame.index.nlevels > 1 else ():
            if isinstance(level, str) and level not in frame.columns:
                self._index[level] = frame.index.get_level_values(level)
        self.levels = list(self._index)
        self.kinds = dict.fromkeys(self._index, Kind())
        self.kinds |= {name: self._kind(name, dtype) for name, dtype in frame.dtypes.items()}

    def width(self, name: Any) -> int:
        return int(self._vectors[name].shape[1])

    def head(self, names: list[Any]) -> pd.DataFrame:
        return self._frame.head(doubts.LOOKED_AT)[names]

    def labels(self, names: list[Any]) -> dict[Any, Any]:
        columns = {x: self._index[x] if x in self._index else self._frame[x] for x in names}
        # pandas would make floats of integers that have a null among them.
        return {
            name: x.astype(object).where(x.notna(), None).to_numpy()
            if x.dtype.kind in "iu" and x.hasnans
            else x.to_numpy()
            for name, x in columns.items()
        }

    def may_hold(self, name: Any, is_named: bool) -> bool:
        return name not in self._vectors

    def values(self, layout: Layout) -> Any:
        def numbers(names: list[Any]) -> Any:
            return self._frame[names].to_numpy(layout.dtype, na_value=np.nan)

        if self._vectors.keys().isdisjoint(layout.widths):
            return numbers(list(layout.widths))
        blocks = [self._vectors[x] if x in self._vectors else numbers([x]) for x in layout.widths]
        return np.hstack(blocks, dtype=layout.dtype)

    def _kind(self, name: Any, dtype: Any) -> Kind:
        if (letter := getattr(dtype, "kind", "O")) in "fiub":
            return Kind(np.dtype(getattr(dtype, "numpy_dtype", f"{letter}{dtype.itemsize}")))
        column = self._frame[name].dropna()
        first = column.iloc[0] if len(column) else None
        if isinstance(first, Decimal):
            return Kind(np.dtype(float))
        if not isinstance(first, list | tuple | np.ndarray):
            return Kind()
        try:
            rows = np.stack(column.tolist())
        except (ValueError, TypeError):
            is_float = np.asarray(first[:1]).dtype.kind == "f"
            return Kind(flaw="vectors of unequal length. Pad or drop them" if is_float else "")
        if rows.ndim != 2 or rows.dtype.kind not in "fiub":
            return Kind()
        dtype = np.result_type(rows.dtype, np.float32)
        self._vectors[name] = np.full((len(self._frame), rows.shape[1]), np.nan, dtype)
        self._vectors[name][self._frame[name].notna().to_numpy()] = rows
        return Kind(dtype, True)


class _DaskFrame(_Frame):
    """Only its first rows are looked at, and only if their types leave something open."""

    def __init__(self, frame: Any) -> None:
        is_plain = all(getattr(each, "kind", "O") in "fbM" for each in frame.dtypes)
        if is_plain:
            head = pd.DataFrame(columns=frame.columns).astype(frame.dtypes)
        else:
            head = frame.partitions[0].compute().head(doubts.LOOKED_AT)
        super().__init__(head.reset_index(drop=True))
        self._lazy = frame

    def labels(self, names: list[Any]) -> dict[Any, Any]:
        return (
            _Frame(self._lazy[names].compute().reset_index(drop=True)).labels(names)
            if names
            else {}
        )

    def may_hold(self, name: Any, is_named: bool) -> bool:
        return is_named

    def flaws(self, names: list[Any]) -> dict[Any, str]:
        return _Frame(self._frame).flaws(names)

    def values(self, layout: Layout) -> Any:
        if vectors := [name for name in layout.widths if name in self._vectors]:
            raise LayoutError(
                f"The column {listing(vectors)} holds vectors, which a Dask table cannot give. "
                "Open its files with open_data, or drop the column."
            )
        numbers = self._lazy[list(layout.widths)].astype(layout.dtype)
        return numbers.to_dask_array(lengths=True if layout.labels else None)
