"""Make a selection, ours or Dask's, part of the read, so that nothing else is fetched."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from streampca._math.arrays import Mask
from streampca._matrix.graph import plain_source
from streampca._matrix.selected import Selected, is_run, with_nan
from streampca._matrix.source import as_dask


def selected(array: da.Array, indexers: Sequence[Any], masks: Sequence[Mask]) -> da.Array:
    """Indexers and masks are those of `Selected`."""
    if all(indexer is None for indexer in indexers):
        return array
    if (source := plain_source(array)) is not None:
        token = tokenize(array.name, indexers, masks)
        return as_dask(
            Selected(source, indexers, masks), token, like=da.utils.meta_from_array(array)
        )
    for axis in reversed(range(array.ndim)):
        if (indexer := indexers[axis]) is not None:
            array = array[(slice(None),) * axis + (_as_slice(indexer),)]
    return reduce(lambda x, mask: da.where(mask, x, with_nan(x.dtype).type(np.nan)), masks, array)


def _as_slice(indexer: Any) -> Any:
    is_slice = np.ndim(indexer) and is_run(indexer)
    return slice(int(indexer[0]), int(indexer[-1]) + 1) if is_slice else indexer
