"""What can be seen of a Dask array's graph.

Dask and xarray do not promise its form. Only `layers`, `traced` and `_wrapped` rely on it, and
`tests/test_identity.py` fails when it changes. What they do not recognise is unknown, and so is
read through Dask and trusted with nothing.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple, NoReturn

import dask.array as da
import dask.core
import numpy as np
import zarr
from array_api_compat import is_cupy_array
from dask.base import tokenize
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task

from streampca._fetch.ranges import Fetch, Range, fetch_now
from streampca._matrix.axis import Axis
from streampca._matrix.source import Box, ChunkedSource, Source, Wrapper, unpacked
from streampca._matrix.tracing import Trace, end_to_end
from streampca._matrix.zarr_reader import ZarrReader
from streampca._matrix.zarr_stand_in import ZarrStandIn

OPERAND = "streampca-operand-"  # Starts the name of our own arrays of objects.


class Layer(NamedTuple):
    parents: set[str]
    shape: tuple[float, ...] | None  # None unless it is an array.
    chunk_bytes: float
    n_bytes: float
    holds: list[Any]  # With no parents: what its chunks are read from, or made by, or are.
    origin: Any = None  # The array that it holds for another layer to cut up.
    cuts_origin: bool = False  # Whether it cuts up its parent's origin, and does nothing else.


def layers(array: da.Array) -> dict[str, Layer]:
    graph, found = array.dask, {}
    for name, layer in graph.layers.items():
        parents, notes = set(graph.dependencies[name]), layer.collection_annotations or {}
        holds: list[Any] = []
        if not parents and isinstance(layer, Blockwise):  # Its tasks are made on demand.
            inlined = [value for value, index in layer.indices if index is None]
            holds = inlined or [layer.task]
        elif not parents and not name.startswith(OPERAND):
            holds = [x.value if isinstance(x, DataNode) else x for x in layer.values()]
        holds = [x.func if isinstance(x, Task) else x for x in holds]
        size = getattr(notes.get("dtype"), "itemsize", 0)
        found[name] = Layer(
            parents,
            notes.get("shape"),
            size * math.prod(notes.get("chunksize", ())),
            size * math.prod(notes.get("shape", ())),
            [x.func if isinstance(x, partial) else x for x in holds],
            layer.get(name) if name.startswith("original-") else None,
            parents == {f"original-{name}"}
            and name.startswith(("open_dataset-", "from-zarr-", "xarray-", "streampca-"))
            and _only_slices(layer),
        )
    return found


def _only_slices(layer: Any) -> bool:
    """Whether its tasks call Dask's own getter, and with no lock that a direct read would drop."""
    task = getattr(layer, "task", None)
    is_getter = isinstance(task, Task) and getattr(task.func, "__module__", "") == "dask.array.core"
    return is_getter and not task.kwargs.get("lock")  # type: ignore[union-attr]


def _wrapped(origin: Any) -> tuple[Any, Callable[[Any], Any]] | None:
    """Return what one of xarray's lazy wrappers or ours holds, and how to wrap another like it."""

    def rewrap(array: Any) -> Any:
        wrapper = copy(origin)
        wrapper.array = array
        return wrapper

    if type(origin).__name__ == "ZarrArrayWrapper":
        return origin.get_array(), type(origin)
    if isinstance(origin, Wrapper):
        return origin.array, origin.around
    is_wrapper = isinstance(origin, Source) or type(origin).__module__.startswith("xarray.")
    return (origin.array, rewrap) if is_wrapper and hasattr(origin, "array") else None


def stored_behind(origin: Any) -> list[Any]:
    """Return the arrays, and the names of the files, that something reads from."""
    if inside := _wrapped(origin):
        return stored_behind(inside[0])
    if isinstance(origin, ZarrStandIn):
        return [origin.reader]
    if isinstance(origin, Source) and not isinstance(origin, ZarrReader):
        return [leaf for each in origin.inputs for leaf in stored_behind(each)]
    return [origin]


def plain_origin(array: da.Array) -> Any:
    """Return the array whose slices are this one's chunks, or None."""
    found = layers(array) if len(array.dask.layers) == 2 else {}
    if array.name in found and found[array.name].cuts_origin:
        [origin] = (found[parent].origin for parent in found[array.name].parents)
        # xarray's wrapper of a CuPy array cannot be read as NumPy's.
        is_readable = isinstance(origin, Source) or not is_cupy_array(
            da.utils.meta_from_array(array)
        )
        return origin if is_readable and getattr(origin, "shape", None) == array.shape else None
    return None


def plain_source(array: da.Array) -> Source | None:
    if (origin := plain_origin(array)) is None:
        return None
    return with_requests(
        origin if isinstance(origin, Source) else ChunkedSource(origin, array.chunks)
    )


def with_requests(source: Source) -> Source:
    """Return the source, able to tell its requests even if another library holds its array."""
    if isinstance(source, Wrapper) and source.location is None:
        return source.around(with_requests(source.array))
    inside: Any = source
    while source.location is None and (found := _wrapped(inside)):
        if isinstance(inside := found[0], ZarrStandIn):
            return _BehindWrappers(source, inside.reader)
    return source


class _Asked(Exception):
    """Carries the source and the box that another library's wrappers ask for."""


class _BehindWrappers(Wrapper):
    """A zarr array that another library indexes and decodes, and that we fetch."""

    def __init__(self, array: Source, reader: ZarrReader) -> None:
        super().__init__(array, array.dtype)
        self.location, self.packed_bytes = reader.location, array.packed_bytes

    def requests(self, box: Box) -> Iterable[Range]:
        def ask(*source_and_box: Any) -> NoReturn:
            raise _Asked(*source_and_box)

        try:
            _reading_by(self.array, ask).decode(box, fetch_now)
        except _Asked as asked:
            return asked.args[0].requests(asked.args[1])
        return ()

    def decode(self, box: Box, fetch: Fetch) -> Any:
        def read(source: Source, inner: Box) -> Any:
            return unpacked(source.decode(inner, fetch))

        source = self.array if fetch is fetch_now else _reading_by(self.array, read)
        return source.decode(box, fetch)


def _reading_by(origin: Any, read: Callable[[Source, Box], Any]) -> Any:
    if (inside := _wrapped(origin)) is None:
        return ZarrStandIn(origin.reader, read)
    return inside[1](_reading_by(inside[0], read))


def traced(array: da.Array) -> tuple[Any, Trace] | None:
    """Return the origin of an array that only selects from it, or changes each value by itself.

    The graph is run on a trace, for one line of chunks along each axis.
    """
    found, name = layers(array), array.name
    while not found[name].cuts_origin:
        if len(found[name].parents) != 1 or not _is_traceable(name, array.dask.layers[name]):
            return None
        [name] = found[name].parents
    [name] = found[name].parents
    origin, corner = found[name].origin, [0] * array.ndim
    lines = [
        [(array.name, *corner[:axis], i, *corner[axis + 1 :]) for i in range(count)]
        for axis, count in enumerate(array.numblocks)
    ]
    try:
        graph = dict(array.dask.cull({key for line in lines for key in line}))
        graph[name] = DataNode(name, Trace([range(size) for size in origin.shape]))
        parts = dask.core.get(graph, lines)
        whole = [end_to_end(line, axis) for axis, line in enumerate(parts)]
    except (TypeError, ValueError, AttributeError, IndexError, KeyError):
        return None
    positions = list(whole[0].positions)
    for line, axis in zip(whole, whole[0].axes):
        positions[axis] = line.positions[axis]
    trace = Trace(positions, whole[0].operations)
    return (origin, trace) if trace.shape == array.shape else None


def _is_traceable(name: str, layer: Any) -> bool:
    """No function of the user's may be run."""
    if not isinstance(layer, Blockwise):
        return name.startswith("getitem-")
    function = getattr(layer.task, "func", None)
    is_in_order = all(index in (None, layer.output_indices) for _, index in layer.indices)
    is_known = getattr(function, "__module__", None) == "_operator" or function is da.chunk.astype
    is_indexing = function is operator.getitem  # Of each chunk, and not of the whole.
    return is_in_order and not is_indexing and (is_known or isinstance(function, np.ufunc))


def with_zarr_readers(array: da.Array) -> da.Array:
    """Return the same values, read from any zarr array through a `ZarrReader`."""

    def reading(origin: Any, masks_fill: bool = False) -> Any:
        if isinstance(origin, zarr.Array):
            return ZarrStandIn(ZarrReader.of(origin, masks_fill=masks_fill))
        if (inside := _wrapped(origin)) is None:
            return None
        masks_fill |= type(origin).__module__.startswith("xarray.coding")  # It decodes lazily.
        return None if (new := reading(inside[0], masks_fill)) is None else inside[1](new)

    readers = {name: reading(layer.origin) for name, layer in layers(array).items()}
    changed = {name: {name: new} for name, new in readers.items() if new is not None}
    return with_layers(array, changed)


def with_layers(array: da.Array, changed: Mapping[str, Any]) -> da.Array:
    """Return an array with some layers replaced by others of the same values and no parents."""
    if not changed:
        return array
    parents = {**array.dask.dependencies, **{name: set() for name in changed}}
    graph = HighLevelGraph({**array.dask.layers, **changed}, parents)
    return da.Array(graph, array.name, array.chunks, meta=da.utils.meta_from_array(array))


def nodes(axis: Axis, values: list[Any]) -> da.Array:
    """Return an array that holds one object for each chunk of an axis."""
    name = OPERAND + tokenize(axis.counts, values)
    keys = [(name, *axis.index(chunk)) for chunk in range(len(axis))]
    graph = {key: DataNode(key, value) for key, value in zip(keys, values)}
    return da.Array(graph, name, tuple((1,) * count for count in axis.counts), dtype=object)


def optimized_graph(arrays: Sequence[da.Array], keys: list[Any] | None = None) -> dict[Any, Any]:
    """Return one graph that computes some keys, or else every chunk, of the arrays."""
    graph = HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays))
    keys = keys or [array.__dask_keys__() for array in arrays]
    return dict(arrays[0].__dask_optimize__(graph, keys))
