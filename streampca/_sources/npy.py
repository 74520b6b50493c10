"""NumPy's .npy files, and any other array that lies in a file as plain bytes."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import numpy as np

from streampca._errors import FormatError
from streampca._matrix.source import Box
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored, nameless_dims
from streampca._sources.files import File, FileSource

_MOST_MAPS = (
    64  # Each holds a file descriptor while any view of it lives. Further reads are copied.
)
_maps: "WeakSet[Any]" = WeakSet()


class Mapped(FileSource):
    """Mapped anew for each read, so that pages already used do not count as memory."""

    def __init__(
        self, file: File, shape: Sequence[int], dtype: Any, offset: int, order: str = "C"
    ) -> None:
        super().__init__(file, shape, dtype)
        self._offset, self._order = offset, order
        self.loaded_bytes = 0  # The system keeps its pages.

    def read_file(self, box: Box) -> Any:
        whole = np.memmap(self.file.name, self.dtype, "r", self._offset, self.shape, self._order)  # type: ignore[call-overload]
        if len(_maps) >= _MOST_MAPS:
            return np.array(whole[box])
        _maps.add(whole.base)
        return np.asarray(whole[box])


def read_npy(file: File, options: InputOptions) -> Catalog:
    try:
        array = np.load(file.local_path(".npy"), mmap_mode="r", allow_pickle=False)
    except ValueError as error:
        if "object" not in str(error).lower() and "pickle" not in str(error).lower():
            raise
        raise FormatError(
            f"{file.name} holds pickled Python objects, which are never loaded. Save a numeric "
            "array with numpy.save."
        ) from None
    order = "C" if array.flags.c_contiguous else "F"
    source = Mapped(file, array.shape, array.dtype, array.offset, order)
    return Catalog(
        file.name, {"data": Stored(nameless_dims(array.ndim), {}, source)}, default="data"
    )
