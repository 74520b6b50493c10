"""Parquet. The numeric columns are the features, by name; so is one column of vectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import FormatError, LayoutError, listing, require, suggestion
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.files import File, FileSource


def _open(file: File) -> Any:
    return require("pyarrow.parquet", "parquet", "Reading Parquet").ParquetFile(file.handle())


class _Table(FileSource):
    """Read by row groups, which may be of any length."""

    def __init__(self, file: File, metadata: Any, widths: dict[str, int], dtype: str) -> None:
        super().__init__(file, (metadata.num_rows, sum(widths.values())), dtype)
        self._widths, self.is_fixed = widths, True
        lengths = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        self._edges = np.cumsum([0, *lengths])

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        return tuple(np.diff(self._edges).tolist() or [0]), (self.shape[1],)

    def read_file(self, box: Box) -> Any:
        rows, columns = box
        first = int(np.searchsorted(self._edges, rows.start, side="right")) - 1
        groups = range(first, int(np.searchsorted(self._edges, rows.stop)))
        with _open(self.file) as opened:
            table = opened.read_row_groups(groups, list(self._widths), use_threads=False)
        table = table.slice(rows.start - self._edges[first], rows.stop - rows.start)
        blocks = [self._values(table[name], name, width) for name, width in self._widths.items()]
        if len(blocks) == 1:
            return blocks[0][:, columns]
        return np.concatenate([block.T for block in blocks]).T[:, columns]

    def _values(self, column: Any, name: str, width: int) -> Any:
        if _is_vectors(column.type):
            column = column.combine_chunks()
            if (column.value_lengths().to_numpy(zero_copy_only=False) != width).any():
                raise FormatError(
                    f"Not every {name!r} in {self.file.name} has {width} values. Drop or pad "
                    "those rows."
                )
            column = column.flatten()
        values = column.cast(self.dtype.name, safe=False).to_numpy(zero_copy_only=False)
        return values.reshape(-1, width)


def _is_vectors(kind: Any) -> bool:
    return "list" in str(kind).partition("<")[0] and _is_number(kind.value_type)


def _is_number(kind: Any) -> bool:
    return str(kind).startswith(("int", "uint", "float", "double", "halffloat", "decimal"))


def read_parquet(file: File, wanted: Sequence[str] | None) -> Catalog:
    """`wanted` names columns here."""
    with _open(file) as opened:
        schema = opened.schema_arrow
        index = [
            c for c in (schema.pandas_metadata or {}).get("index_columns", []) if isinstance(c, str)
        ]
        kinds = {field.name: field.type for field in schema if field.name not in index}
        names = list(wanted or _features(file, kinds))
        for name in names:
            if name not in kinds or not (_is_number(kinds[name]) or _is_vectors(kinds[name])):
                raise LayoutError(
                    f"{file.name} has no numeric column {name!r}. It has {listing(kinds)}."
                    f"{suggestion(name, kinds)}"
                )
        widths, labels = dict.fromkeys(names, 1), list[str]()
        for name in names:
            if _is_vectors(kinds[name]):
                widths[name] = len(next(opened.iter_batches(1, columns=[name]))[name][0])
            labels += (
                [f"{name}[{i}]" for i in range(widths[name])]
                if _is_vectors(kinds[name])
                else [name]
            )
        leaves = (str(getattr(kinds[name], "value_type", kinds[name])) for name in names)
        dtype = "float32" if set(leaves) <= {"float", "halffloat"} else "float64"
        coords = {"feature": xr.Variable("feature", np.array(labels, object))}
        dim = "sample"
        if len(index) == 1 and not index[0].startswith("__"):  # Unnamed, it is mostly row numbers.
            dim = index[0] if index[0] != "feature" else dim
            coords[dim] = xr.Variable(dim, opened.read(index)[index[0]].to_numpy())
        source = _Table(file, opened.metadata, widths, dtype)
    return Catalog(
        file.name, {"data": Stored((dim, "feature"), {}, source)}, coords, default="data"
    )


def _features(file: File, kinds: dict[str, Any]) -> list[str]:
    numbers = [name for name, kind in kinds.items() if _is_number(kind)]
    vectors = [name for name, kind in kinds.items() if _is_vectors(kind)]
    if not numbers + vectors:
        raise LayoutError(f"{file.name} has no numeric column among {listing(kinds)}.")
    if vectors and len(numbers + vectors) > 1:
        raise LayoutError(
            f"{file.name} holds several candidates: {listing(vectors + numbers)}. Choose with "
            "variables= (--variable)."
        )
    return numbers or vectors
