"""Chunks of HDF5 and netCDF 4 that were never written, which are missing."""

from collections.abc import Sequence

import numpy as np

from streampca._errors import MissingDataError
from streampca._fetch.ranges import Fetch
from streampca._math.arrays import Array
from streampca._matrix.source import Box, Source, Wrapper, overlaps_in, unpacked
from streampca._matrix.unwritten import Holes


def warning_of(holes: Holes, subject: str, dims: Sequence[str], absent_chunks: str) -> str:
    """Return what to say of them, unless they are refused."""
    text = f"{holes.absence.describe(subject, dims)} They were never written"
    if holes.absence.is_total:
        raise MissingDataError(f"{text}, so it holds no value. Check the job that wrote it.")
    if absent_chunks == "raise":
        raise MissingDataError(f"{text}. To take them as missing, leave absent_chunks out.")
    return f'{text}, and are taken as missing. If the fill is meant, pass absent_chunks="ignore".'


class WithHoles(Wrapper):
    """It wraps the decoded values, as NaN has no place among packed or unsigned integers."""

    def __init__(self, array: Source, holes: Holes) -> None:
        dtype = np.result_type(array.dtype, np.float32) if array.dtype.kind == "f" else float
        super().__init__(array, dtype)
        self._holes = holes

    def decode(self, box: Box, fetch: Fetch) -> Array:
        values = unpacked(self.array.decode(box, fetch)).astype(self.dtype)
        for index, _, in_box in overlaps_in(box, self._holes.absence.chunk_shape):
            if self._holes.is_absent[index]:
                values[in_box] = np.nan
        return values
