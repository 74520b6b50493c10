"""Classic netCDF: CDF-1, CDF-2 and CDF-5. No library tells where a variable's bytes lie."""

from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from streampca._fetch.ranges import cut_short
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.cf import default_fills
from streampca._sources.files import File, open_bytes
from streampca._sources.strided import Strided, c_strides

Item = TypeVar("Item")
_TYPES = dict(
    enumerate(["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"], 1)
)


class _Variable(NamedTuple):
    name: str
    dims: list[int]
    attrs: dict[str, Any]
    dtype: np.dtype[Any]
    offset: int


class _Header:
    """Reads the grammar of the netCDF Classic Format Specification, in its order."""

    def __init__(self, file: File, opened: BinaryIO) -> None:
        self._file, self._opened = file, opened
        version = self._bytes(4)[3]
        if version not in (1, 2, 5):
            raise ValueError(f"there is no version {version} of classic netCDF")
        self._count_size, self._offset_size = (8 if version == 5 else 4), (4 if version == 1 else 8)
        self.n_records = self._count()
        self.is_streamed = self.n_records == (1 << 8 * self._count_size) - 1
        self.dims = self._list(lambda: (self._name(), self._count()))
        self._list(self._attribute)
        self.variables = self._list(self._variable)

    def _bytes(self, size: int) -> bytes:
        padded = size + -size % 4
        if padded > self._file.size - self._opened.tell():
            raise cut_short(self._file.name)
        return self._opened.read(padded)[:size]

    def _count(self, size: int | None = None) -> int:
        return int.from_bytes(self._bytes(size or self._count_size), "big")

    def _name(self) -> str:
        return self._bytes(self._count()).decode()

    def _list(self, item: Callable[[], Item]) -> list[Item]:
        self._count(4)  # A tag for the kind of list.
        return [item() for _ in range(self._count())]

    def _attribute(self) -> tuple[str, Any]:
        name, dtype = self._name(), np.dtype(_TYPES[self._count(4)])
        data = self._bytes(self._count() * dtype.itemsize)
        if dtype.kind == "S":
            return name, data.decode(errors="replace").replace("\0", "")
        values = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
        return name, values[0] if len(values) == 1 else values

    def _variable(self) -> _Variable:
        name, dims = self._name(), [self._count() for _ in range(self._count())]
        attrs, dtype = dict(self._list(self._attribute)), np.dtype(_TYPES[self._count(4)])
        self._count()  # Its size, which overflows for a large one.
        return _Variable(name, dims, attrs, dtype, self._count(self._offset_size))


def read_classic(file: File) -> Catalog:
    with file.handle() as handle, open_bytes(handle) as opened:
        header = _Header(file, opened)
    names, sizes = [name for name, _ in header.dims], [size for _, size in header.dims]
    strides = {
        x.name: c_strides([sizes[i] for i in x.dims], x.dtype.itemsize) for x in header.variables
    }
    # The unlimited dim has size 0. A record holds one step of each variable on it, padded unless
    # there is only one.
    on_records = [x for x in header.variables if x.dims and sizes[x.dims[0]] == 0]
    steps = [strides[x.name][0] for x in on_records]
    record = sum(step + -step % 4 for step in steps) if len(steps) > 1 else sum(steps)
    strides |= {x.name: (record, *strides[x.name][1:]) for x in on_records}
    n_records = header.n_records
    if header.is_streamed and on_records:
        n_records = (file.size - min(x.offset for x in on_records)) // record
    arrays = {}
    for name, dims, attrs, dtype, offset in header.variables:
        source = Strided(file, [sizes[i] or n_records for i in dims], dtype, offset, strides[name])
        attrs = {key: x for key, x in attrs.items() if (key, dtype.kind) != ("_FillValue", "S")}
        fills = default_fills(dtype, attrs)
        arrays[name] = Stored(tuple(names[i] for i in dims), attrs, source, fills)
    return Catalog(file.name, arrays)
