"""safetensors: a header in JSON, and then each tensor's plain bytes."""

import json
import math

import numpy as np

from streampca._errors import FormatError
from streampca._fetch.ranges import Fetch
from streampca._math.arrays import Array
from streampca._matrix.source import Box, Packed, Source, Wrapper, unpacked
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored, nameless_dims
from streampca._sources.files import File
from streampca._sources.strided import Strided, c_strides
from streampca._store.arrays import TENSOR_TYPES

_LONGEST_HEADER = 100_000_000  # The format's own limit.


def read_safetensors(file: File, options: InputOptions) -> Catalog:
    length = int.from_bytes(file.head(8), "little")
    if length > min(_LONGEST_HEADER, file.size - 8):
        raise FormatError(
            f"{file.name} is cut short, or is no safetensors file. Download it again."
        )
    arrays, warnings = {}, []
    for name, tensor in json.loads(file.head(8 + length)[8:]).items():
        if name == "__metadata__":
            continue
        if (code := {**TENSOR_TYPES, "BF16": "<u2"}.get(tensor["dtype"])) is None:
            warnings.append(f"Left out {name!r}, as NumPy has no type for {tensor['dtype']}.")
            continue
        shape, (start, stop), dtype = tensor["shape"], tensor["data_offsets"], np.dtype(code)
        if not 0 <= start <= stop == start + math.prod(shape) * dtype.itemsize:
            raise FormatError(
                f"The header of {file.name} is damaged at {name!r}. Download it again."
            )
        source: Source = Strided(
            file, shape, dtype, 8 + length + start, c_strides(shape, dtype.itemsize)
        )
        source = _BFloat16(source) if tensor["dtype"] == "BF16" else source
        arrays[name] = Stored(nameless_dims(len(shape)), {}, source)
    return Catalog(file.name, arrays, warnings=warnings)


class _BFloat16(Wrapper):
    """Each value is the upper half of a float32."""

    def __init__(self, bits: Source) -> None:
        super().__init__(bits, np.float32)
        self.inputs, self.packed_bytes = (bits,), bits.packed_bytes

    def decode(self, box: Box, fetch: Fetch) -> Packed:
        return Packed((self.array.decode(box, fetch),), _widened)


def _widened(parts: tuple[Array], within: Box) -> Array:
    return np.left_shift(unpacked(parts[0], within), 16, dtype=np.uint32).view(np.float32)
