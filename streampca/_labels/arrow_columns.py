"""The columns of an Arrow table, in memory or in a file."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from streampca._errors import FormatError
from streampca._labels import doubts
from streampca._labels.columns import Columns, Kind, Layout

_LISTS = (types.is_list, types.is_large_list, types.is_fixed_size_list)
_LISTS += (types.is_list_view, types.is_large_list_view)  # type: ignore[assignment]


class ArrowColumns(Columns):
    """Subclasses read."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema, self.kinds = schema, {each.name: _kind(each.type) for each in schema}
        if len(self.kinds) < len(schema):
            raise FormatError(f"{self.name} repeats the name of a column. Rename one.")
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        self.levels = [name for name in index if isinstance(name, str) and name in self.kinds]
        if len(self.levels) == 1:
            [name] = self.levels
            is_row_number = name.startswith("__") and self.kinds[name].dtype is not None
            self.key = None if is_row_number else name

    def read(self, names: list[str], is_head: bool) -> Any:
        """Return some columns as a table: whole, or at least their first rows."""
        raise NotImplementedError

    def width(self, name: str) -> int:
        if types.is_fixed_size_list(kind := _storage(self.schema.field(name).type)):
            return int(kind.list_size)
        lengths = _plain(self.read([name], True)[name]).value_lengths().drop_null()
        return int(lengths[0].as_py()) if len(lengths) else 1

    def head(self, names: list[str]) -> pd.DataFrame:
        return self.read(names, True)[: doubts.LOOKED_AT].to_pandas(ignore_metadata=True)

    def labels(self, names: list[str]) -> dict[str, Any]:
        table = self.read(names, False) if names else None
        return {name: _as_labels(table[name]) for name in names}  # type: ignore[index]


def values_of(table: Any, layout: Layout, subject: str) -> NDArray[Any]:
    """Return the features of some rows, with NaN for what is null."""
    blocks = []
    for name, width in layout.widths.items():
        column = _plain(table[name])
        is_there: Any = None
        if _is_list(column.type):
            is_there = np.asarray(column.is_valid()) if column.null_count else None
            if (np.asarray(column.value_lengths().drop_null()) != width).any():
                raise FormatError(
                    f"Not every {name!r} in {subject} has {width} values. Drop or pad those "
                    "vectors of unequal length."
                )
            column = column.flatten()
        values = np.asarray(column.cast(layout.dtype, safe=False)).reshape(-1, width)
        if is_there is not None:
            values, present = np.full((len(is_there), width), np.nan, layout.dtype), values
            values[is_there] = present
        blocks.append(values)
    return blocks[0] if len(blocks) == 1 else np.concatenate([x.T for x in blocks]).T


def _as_labels(column: Any) -> NDArray[Any]:
    """A null must not make floats of long integers."""
    return column.to_pandas(integer_object_nulls=True, date_as_object=False).to_numpy()


def _plain(column: Any) -> Any:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return getattr(column, "storage", column)


def _storage(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def _is_list(kind: Any) -> bool:
    return any(test(kind) for test in _LISTS)


def _kind(kind: Any) -> Kind:
    kind = _storage(kind)
    if _is_list(kind):
        inner = _kind(kind.value_type)
        if inner.is_vectors:
            return Kind(flaw="lists of vectors. Flatten or pool them")
        return Kind(inner.dtype, inner.dtype is not None)
    if types.is_struct(kind) and any(_kind(each.type).is_vectors for each in kind):
        return Kind(
            flaw="vectors inside a struct, as Spark writes them. Convert them there with "
            "vector_to_array"
        )
    if types.is_decimal(kind):
        return Kind(np.dtype(float))
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    return Kind(np.dtype(kind.to_pandas_dtype()) if is_number else None)
