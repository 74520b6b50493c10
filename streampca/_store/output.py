"""Stream a lazy result to zarr or netCDF, and go on from where a killed run stopped.

Each task writes one whole chunk, atomically, even if it holds only fill values. So the chunks
that exist are the record of what is done. Metadata is held back until they all do.
"""

import json
import math
import uuid
from collections.abc import Hashable
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
import zarr
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef
from zarr.storage import StorePath

from streampca._errors import LayoutError, PathExistsError, PlanError, StorageError
from streampca._labels.packing import jsonable, storable
from streampca._locations.location import TEMPORARY, Folder, Location, failing_to
from streampca._math.arrays import Array, dense, to_host
from streampca._math.digest import digest
from streampca._matrix.graph import optimized_graph, with_zarr_readers
from streampca._matrix.identity import Identity
from streampca._matrix.source import grown_chunks
from streampca._run import scheduler
from streampca._run.progress import progress_bar
from streampca._store import draft as drafts
from streampca._store.bundle import encoded
from streampca._store.draft import Draft

KIND = "result"
_NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")
_SMALL_CHUNK_VALUES = 1 << 18  # Smaller chunks are joined, while enough of them remain.
_ENOUGH_CHUNKS = 256


def check_output(target: Location, overwrite: bool) -> None:
    """Raise unless a result may, and can, be written there."""
    if not _is_netcdf(target):
        return drafts.check_target(target, KIND, overwrite)
    if not isinstance(target, Folder):
        raise PlanError(f"netCDF cannot be written to {target.name}. Write zarr, or a local file.")
    if target.path.exists():
        if not _is_our_netcdf(target):
            raise drafts.foreign_error(target, KIND)
        if not overwrite:
            raise drafts.exists_error(target)
    drafts.check_draft(target)
    return target.check_writable()


def write_result(result: Any, target: Location, overwrite: bool, progress: bool | None) -> None:
    dataset = _as_dataset(result)
    lazy = {name: v.data for name, v in dataset.variables.items() if v.chunks is not None}
    inputs = Identity(list(lazy.values()))
    source = result.encoding.get("source") if lazy else None
    drafts.refuse_inputs(target, [*inputs.inputs, *drafts.input_name(source)])
    job = digest([(str(name), array.name) for name, array in lazy.items()], inputs.version())
    draft = Draft(target)
    if lazy and draft.was_published_by(job):
        return target.remove([drafts.MARKER])
    check_output(target, overwrite)
    earlier = draft.job()
    if earlier not in (None, "", job) and not overwrite:
        raise PathExistsError(
            f"{draft.work.name} holds the unfinished output of another job. Run that job again "
            "to finish it, or start this one with overwrite=True (--overwrite)."
        )
    scheduler.check_workers(inputs.local_paths)

    chunking = {
        name: {"chunks": [max(c, 1) for c in array.chunksize]} for name, array in lazy.items()
    }
    files = encoded(dataset, chunking)
    if earlier != job or not target.is_atomic or not lazy:
        draft.start(job if lazy else "")
    if lazy and isinstance(draft.work, Folder):
        scheduler.check_workers([draft.work.name])
    writers = {name: _Writer(draft.work, str(name), files) for name in lazy}
    _write_chunks(lazy, writers, draft.work, progress)
    draft.put_all(files)
    return _publish_netcdf(draft) if _is_netcdf(target) else draft.publish()


def _as_dataset(result: Any) -> xr.Dataset:
    """Return the result with fresh encoding, and lazy variables in even chunks."""
    if isinstance(result, xr.DataArray):
        name = "data" if result.name is None or result.name in result.coords else result.name
        result = result.to_dataset(name=name)
    if not isinstance(result, xr.Dataset):
        raise LayoutError(f"write takes a DataArray or a Dataset, not a {type(result).__name__}.")
    stacked = [
        dim for dim in result.dims if dim in result.indexes and result.indexes[dim].nlevels > 1
    ]
    result = result.reset_index(stacked)
    variables = {}
    for name, variable in result.variables.items():
        if variable.chunks is not None and variable.dtype.kind in "fiu" and variable.ndim:
            array: Any = with_zarr_readers(variable.data)
            array = array.copy().compute_chunk_sizes() if math.isnan(array.size) else array
            values = min(_SMALL_CHUNK_VALUES, array.size // _ENOUGH_CHUNKS)
            even = array.rechunk(grown_chunks(array.shape, array.chunksize, values))
            data = even if array.size else np.empty(array.shape, array.dtype)
            variable = xr.Variable(variable.dims, data, variable.attrs)
        else:
            variable = variable.as_numpy()
        variables[name] = storable(variable)
    names = {name: str(name).replace("/", "_") for name in (*variables, *result.dims)}
    dataset = xr.Dataset(variables, attrs={**jsonable(result.attrs), "streampca": KIND})
    dataset = dataset.set_coords(list(result.coords))
    return dataset.rename({old: new for old, new in names.items() if old != new})


class _Writer:
    """Writes the chunks of one array whose metadata is not yet in the store."""

    def __init__(self, work: Location, name: str, files: dict[str, bytes]) -> None:
        metadata = json.loads(files[f"{name}/zarr.json"])
        path = StorePath(work.zarr_store(read_only=False), name)
        self.array = zarr.Array(zarr.AsyncArray(metadata, path, {"write_empty_chunks": True}))
        self._failing_to = partial(failing_to, "write", work.name, work.advice)

    def __call__(self, index: tuple[int, ...], block: Array) -> None:
        box = tuple(
            slice(i * n, i * n + size) for i, n, size in zip(index, self.array.chunks, block.shape)
        )
        values = to_host(dense(block))
        with self._failing_to():
            self.array[box] = values


def _write_block(writer: _Writer, index: tuple[int, ...], block: Array) -> None:
    writer(index, block)


def _write_chunks(
    lazy: dict[Hashable, da.Array],
    writers: dict[Hashable, _Writer],
    work: Location,
    progress: bool | None,
) -> None:
    def pending() -> list[tuple[Hashable, tuple[int, ...]]]:
        stored = work.listing()
        work.remove(key for key in stored if key.endswith(TEMPORARY))
        done = {key for key, stamp in stored.items() if stamp.size != 0}
        return [
            (name, index)
            for name, array in lazy.items()
            for index in np.ndindex(array.numblocks)
            if f"{name}/{writers[name].array.metadata.encode_chunk_key(index)}" not in done
        ]

    chunks = pending()
    if not chunks:
        return
    token = uuid.uuid4().hex
    needed = [(lazy[name].name, *index) for name, index in chunks]
    graph = cull(optimized_graph(list(lazy.values())), needed)[0]
    graph |= {
        f"{name}-{token}": DataNode(f"{name}-{token}", each) for name, each in writers.items()
    }
    keys = [(f"write-{token}", i) for i in range(len(chunks))]
    for key, (name, index), block in zip(keys, chunks, needed):
        graph[key] = Task(key, _write_block, TaskRef(f"{name}-{token}"), index, TaskRef(block))
    n_chunks = sum(array.npartitions for array in lazy.values())
    share = sum(array.nbytes for array in lazy.values()) // n_chunks
    with progress_bar(
        "writing", share * n_chunks, share * (n_chunks - len(chunks)), progress
    ) as bar:
        scheduler.run(graph, keys, [] if bar.disable else keys, lambda _: bar.update(share))
    if lost := pending():
        raise StorageError(
            f"{len(lost):,} chunks that the workers wrote are not in {work.name}. Write to a "
            "path that all workers share, or to an object store."
        )


def _is_netcdf(target: Location) -> bool:
    return target.name.lower().endswith(_NETCDF_SUFFIXES)


def _is_our_netcdf(target: Folder) -> bool:
    try:
        with xr.open_dataset(target.path, engine="netcdf4", decode_cf=False) as existing:
            return existing.attrs.get("streampca") == KIND
    except OSError:
        return False


def _publish_netcdf(draft: Draft) -> None:
    """One process must write a netCDF file, so it is copied from the finished zarr draft."""
    assert isinstance(draft.work, Folder) and isinstance(draft.target, Folder)
    dataset = xr.open_zarr(draft.work.path).drop_encoding()
    for holder in (dataset, *dataset.variables.values()):
        holder.attrs = {key: _netcdf_attribute(value) for key, value in holder.attrs.items()}
    for variable in dataset.variables.values():
        if variable.dtype.kind not in "fiub":  # netCDF's type for text depends on the values.
            variable.load()
    temporary = draft.work.path / f"netcdf{TEMPORARY}"
    with draft.target.failing_to("write"), dask.config.set(scheduler="sync"):
        dataset.to_netcdf(temporary, engine="netcdf4")
        temporary.replace(draft.target.path)
    draft.discard()


def _netcdf_attribute(value: Any) -> Any:
    items = value if isinstance(value, list) else [value]
    is_plain = isinstance(value, str) or all(type(item) in (int, float) for item in items)
    return value if is_plain else json.dumps(value)
