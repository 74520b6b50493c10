"""An array with steps applied to each sample as it is read."""

from collections.abc import Callable, Sequence
from functools import partial

import dask.array as da
import numpy as np
from dask.base import tokenize

from streampca._math.arrays import Array
from streampca._math.preprocessing import NEEDS_WHOLE_SAMPLES, preprocessed
from streampca._matrix.graph import plain_source
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks, Source, as_dask


def with_steps(
    array: da.Array, steps: Sequence[str], features: tuple[int, ...], dtype: str
) -> da.Array:
    whole = features if NEEDS_WHOLE_SAMPLES & set(steps) else ()
    apply = partial(preprocessed, steps=steps, features=features, dtype=dtype)
    meta = da.utils.meta_from_array(array)
    if (source := plain_source(array)) is None:
        joined = array.rechunk(dict.fromkeys(whole, -1))
        return joined.map_blocks(apply, dtype=dtype, meta=meta.astype(dtype))
    token = tokenize(array.name, steps, features, dtype)
    return as_dask(_Preprocessed(source, apply, whole, dtype), token, like=meta)


class _Preprocessed(Source):
    """The `whole` axes are always read from end to end."""

    def __init__(
        self, array: Source, apply: Callable[[Array], Array], whole: tuple[int, ...], dtype: str
    ) -> None:
        unit = [array.shape[i] if i in whole else step for i, step in enumerate(array.unit)]
        super().__init__(array.shape, dtype, unit, is_fixed=array.is_fixed)
        self.array, self._apply, self._whole = array, apply, whole
        self.density, self.overread = array.density, array.overread

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        axes = range(self.ndim)[::-1] if axes is None else axes
        order = sorted(axes, key=lambda axis: axis not in self._whole)
        own = self.array.chunks(order, n_bytes * self.array.dtype.itemsize / self.dtype.itemsize)
        return tuple((self.shape[i],) if i in self._whole else x for i, x in enumerate(own))

    def read(self, box: Box) -> Array:
        wide = tuple(slice(0, self.shape[i]) if i in self._whole else x for i, x in enumerate(box))
        with np.errstate(invalid="ignore"):
            block = self._apply(self.array.read(wide))
        part = tuple(x if i in self._whole else slice(None) for i, x in enumerate(box))
        return block if wide == box else block[part]
