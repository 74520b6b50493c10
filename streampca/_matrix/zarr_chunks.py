"""How one chunk of a zarr array is decoded: by us if we know its codecs, or else by zarr."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.buffer import default_buffer_prototype
from zarr.storage import MemoryStore, StorePath

from streampca._debugging import fast_paths_are_on
from streampca._matrix.codecs import CODECS, decode_into

_COMPRESSORS = CODECS - {"shuffle", "crc32c", "fletcher32"}


class ChunkDecoder:
    def __init__(self, metadata: Mapping[str, Any], shape: Sequence[int], dtype: Any) -> None:
        """`metadata` is that of an array whose chunks are encoded alike."""
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self._metadata: Any = {**metadata, "shape": self.shape, "attributes": {}}
        if metadata["zarr_format"] == 3:
            grid = {"name": "regular", "configuration": {"chunk_shape": self.shape}}
            self._metadata |= {"chunk_grid": grid, "dimension_names": None}
        # None if zarr must decode it.
        self.codecs = _known_codecs(metadata, self.dtype) if fast_paths_are_on() else None

    def __call__(self, chunk: NDArray[Any], stored: memoryview) -> None:
        """Fill a contiguous chunk. Damage is a ValueError."""
        if self.codecs is not None:
            return decode_into(chunk, stored, self.codecs)
        if not len(stored):
            raise ValueError("it is empty")
        buffer = default_buffer_prototype().buffer.from_bytes(stored)  # type: ignore[arg-type]
        store = MemoryStore({self._parsed.encode_chunk_key((0,) * len(self.shape)): buffer})
        array = zarr.Array(zarr.AsyncArray(self._parsed, StorePath(store)))
        try:
            chunk[...] = array[...]
        except MemoryError:
            raise
        except Exception as error:  # Each codec has its own kinds.
            raise ValueError(str(error)) from None
        return None

    @cached_property
    def _parsed(self) -> Any:
        return zarr.AsyncArray(self._metadata, StorePath(MemoryStore())).metadata


def _known_codecs(metadata: Mapping[str, Any], dtype: np.dtype[Any]) -> list[str] | None:
    """Return the codecs of chunks that are numbers in C order, as they lie in memory."""
    if metadata["zarr_format"] == 2:
        given = [*(metadata["filters"] or ()), *filter(None, [metadata["compressor"]])]
        steps, is_plain = [(each["id"], each) for each in given], metadata["order"] == "C"
    else:
        (name, layout), *steps = (
            (x["name"], x.get("configuration", {})) for x in metadata["codecs"]
        )
        is_plain = name == "bytes" and layout.get("endian") != "big"
        is_plain &= np.little_endian and dtype.isnative
    codecs = [name.removeprefix("numcodecs.") for name, _ in steps]
    for codec, (_, settings) in zip(codecs, steps):
        is_plain &= codec in CODECS and settings.get("location") in (None, "end")
        is_plain &= codec != "shuffle" or settings.get("elementsize", 4) == dtype.itemsize
    is_plain &= sum(codec in _COMPRESSORS for codec in codecs) <= 1
    return codecs if is_plain and dtype.kind in "fiu" else None
