"""What some Dask arrays read: so that it is never overwritten, and a change to it is noticed."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask.array as da
import h5py
import netCDF4
import numpy as np
import scipy.sparse
import zarr
from array_api_compat import is_cupy_array
from dask.task_spec import Task, TaskRef

from streampca._locations.locate import locate_input
from streampca._locations.location import Folder, Input, Location
from streampca._locations.other_store import OtherStore
from streampca._math.arrays import Array, dense, to_host
from streampca._math.digest import digest
from streampca._matrix.graph import layers, optimized_graph, stored_behind
from streampca._matrix.zarr_reader import ZarrReader
from streampca._run.execution import Work, run

_FILLERS = ("dask.array.wrap", "dask.array.chunk", "dask.array.creation")  # zeros, arange, ...


class Identity:
    """Functions in a graph are taken to depend on their arguments alone, as Dask takes them."""

    def __init__(self, arrays: Sequence[da.Array]) -> None:
        self.inputs: dict[str, Input] = {}
        self.zarr_arrays: dict[str, Any] = {}
        self.sources: list[Any] = []  # The objects through which `inputs` are read.
        self.is_known = True  # Whether `inputs` is all that is read.
        self._in_memory: list[Array] = []
        self._has_stamps = True
        for array in arrays:
            every = layers(array).values()
            found = [
                self._add(each, layer.shape, array.ndim)
                for layer in every
                for held in layer.holds
                for each in stored_behind(held)
            ]
            # Dask names an array at random if it cannot hash the source, which hides its recipe.
            held = (each for layer in every for each in layer.holds)
            self._has_stamps &= not any(isinstance(x, h5py.Dataset) for x in held)
            # With no values to start from, some function must be loading them.
            self.is_known &= any(found) or len(array.dask.layers) == 1

    @property
    def is_in_memory(self) -> bool:
        return self.is_known and bool(self._in_memory) and not self.inputs

    @property
    def local_paths(self) -> list[str]:
        """What every worker must be able to see."""
        local = [(name, x.location) for name, x in self.inputs.items()]
        return [x.name if x.path.is_file() else name for name, x in local if isinstance(x, Folder)]

    def version(self) -> str | None:
        """Return a token that changes when any value does, or None if a change might not show."""
        if not (self.is_known and self._has_stamps):
            return None
        listings = [each.stamps() for _, each in sorted(self.inputs.items())]
        if None in listings:
            return None
        checksums = [
            zlib.crc32(_plain(values).ravel().view(np.uint8)) for values in self._in_memory
        ]
        return digest([sorted((each or {}).items()) for each in listings], sorted(checksums))

    def _add(self, source: Any, shape: tuple[float, ...] | None, ndim: int) -> bool:
        """Record one thing that a graph starts from. Return whether it supplies data."""
        module = getattr(source, "__module__", None) or ""
        if found := _input_of(source):
            self.inputs[found.name] = found
            self.sources.append(source)
            if isinstance(source, zarr.Array | ZarrReader):
                self.zarr_arrays[found.name] = source
            elif isinstance(source, netCDF4.Variable):  # It may be open for writing.
                self._has_stamps = False
            elif isinstance(source, h5py.Dataset):
                self._has_stamps &= is_settled_hdf5(source)
        elif _is_in_memory(source):
            self._in_memory.append(source)
            return len(shape or source.shape) >= min(ndim, 2)  # Not mere numbers of chunks.
        elif isinstance(source, TaskRef):  # Persisted on a cluster.
            self._has_stamps = False
        elif module in _FILLERS:
            return False
        elif module != "dask.array.random":  # Whose values follow from the array's name.
            self.is_known = False
        return True


def is_settled_hdf5(dataset: Any) -> bool:
    """Whether an h5py dataset's values cannot change unless its file's stamp does."""
    return dataset.file.mode == "r" and not (dataset.is_virtual or dataset.external)


def content_token(array: da.Array) -> str:
    """Read an array, and return a hash of its values."""
    chunks = [(array.name, *index) for index in np.ndindex(array.numblocks)]
    keys = [(f"digest-{array.name}", *chunk[1:]) for chunk in chunks]
    tasks = {key: Task(key, _digest_chunk, TaskRef(chunk)) for key, chunk in zip(keys, chunks)}
    return digest(list(run(Work(optimized_graph([array]) | tasks, keys))[0]))


def _digest_chunk(chunk: Array) -> str:
    return digest(_plain(chunk))


def _plain(chunk: Array) -> Any:
    return np.asarray(np.ma.filled(to_host(dense(chunk))))


def _is_in_memory(source: Any) -> bool:
    is_array = isinstance(source, np.ndarray) and source.dtype.kind != "O"
    if is_array and getattr(source, "filename", None):
        return False
    return is_array or scipy.sparse.issparse(source) or is_cupy_array(source)


def _input_of(source: Any) -> Input | None:
    if isinstance(source, Input):
        return source
    if isinstance(source, ZarrReader):
        location: Location | None = source.location
        if isinstance(location, OtherStore):
            location = locate_input(location.zarr_store(read_only=True))
        return None if location is None else Input(location, source.zarr_array.path)
    if isinstance(source, zarr.Array):
        location = locate_input(source.store)
        return None if location is None else Input(location, source.path)
    with suppress(AttributeError, TypeError, OSError):
        path = source.file.filename if isinstance(source, h5py.Dataset) else netcdf_of(source)[0]
        return Input(Folder(path)) if Path(path).is_file() else None
    return None


def netcdf_of(source: Any) -> tuple[str, str]:
    """Return the file and the path of a variable of netCDF4, or of xarray's netCDF engines."""
    if isinstance(source, netCDF4.Variable):
        group, name = source.group(), source.name
    else:
        group, name = source.datastore.ds, source.variable_name
    if hasattr(group, "filepath"):
        return group.filepath(), f"{group.path}/{name}"
    is_nested = hasattr(group, "groups")  # h5netcdf has groups, and SciPy has none.
    root = group
    while is_nested and root.parent is not None:
        root = root.parent
    return root.filename, f"{group.name}/{name}" if is_nested else name
