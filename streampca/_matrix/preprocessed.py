"""An array with steps applied to each sample as it is read."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import dask.array as da
import numpy as np
from dask.base import tokenize

from streampca._fetch.ranges import Fetch, Range
from streampca._math.arrays import Array
from streampca._math.preprocessing import NEEDS_WHOLE_SAMPLES, preprocessed
from streampca._matrix.graph import plain_source
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks, Source, Wrapper, as_dask, unpacked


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


class _Preprocessed(Wrapper):
    """The `whole` axes are always read from end to end."""

    def __init__(
        self, array: Source, apply: Callable[[Array], Array], whole: tuple[int, ...], dtype: str
    ) -> None:
        super().__init__(array, dtype)
        self.unit = tuple(self.shape[i] if i in whole else n for i, n in enumerate(array.unit))
        self._apply, self._whole = apply, whole

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        axes = range(self.ndim)[::-1] if axes is None else axes
        order = sorted(axes, key=lambda axis: axis not in self._whole)
        own = super().chunks(order, n_bytes)
        return tuple((self.shape[i],) if i in self._whole else x for i, x in enumerate(own))

    def requests(self, box: Box) -> Iterable[Range]:
        return self.array.requests(self._widened(box))

    def _widened(self, box: Box) -> Box:
        return tuple(slice(0, self.shape[i]) if i in self._whole else x for i, x in enumerate(box))

    def decode(self, box: Box, fetch: Fetch) -> Array:
        wide = self._widened(box)
        with np.errstate(invalid="ignore"):
            block = self._apply(unpacked(self.array.decode(wide, fetch)))
        part = tuple(x if i in self._whole else slice(None) for i, x in enumerate(box))
        return block if wide == box else block[part]
