"""The stored arrays that a Dask array starts from.

`dask.array.from_array`, which xarray and `from_zarr` use, keeps its array in a layer of its
own. Where a graph is not of that form these functions find nothing, and Dask does the reading.
"""

from collections.abc import Callable
from typing import Any

import dask.array as da
from dask.highlevelgraph import HighLevelGraph

_ORIGINAL = "original-"
# Arrays of these names slice their origin and do nothing else.
_PLAIN = ("open_dataset-", "from-zarr-", "xarray-", "streampca-")


def origins(array: da.Array) -> dict[str, Any]:
    layers = array.dask.layers
    return {
        name: layer[name]
        for name, layer in layers.items()
        if name.startswith(_ORIGINAL) and name in layer
    }


def plain_origin(array: da.Array) -> Any:
    """Return the array whose slices are this one's chunks, or None."""
    if array.name.startswith(_PLAIN) and len(array.dask.layers) == 2:
        origin = origins(array).get(_ORIGINAL + array.name)
        if getattr(origin, "shape", None) == array.shape:
            return origin
    return None


def with_origins(array: da.Array, replace: Callable[[Any], Any]) -> da.Array:
    """Return the array reading from `replace(origin)`, which must hold the same values."""
    replaced = {name: (old, replace(old)) for name, old in origins(array).items()}
    changed: dict[str, Any] = {
        name: {name: new} for name, (old, new) in replaced.items() if new is not old
    }
    if not changed:
        return array
    graph = array.dask
    graph = HighLevelGraph({**graph.layers, **changed}, graph.dependencies)
    return da.Array(graph, array.name, array.chunks, meta=da.utils.meta_from_array(array))
