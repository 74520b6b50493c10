"""Stream a lazy result to zarr or to a file, and go on from where a killed run stopped.

Each task writes one whole chunk, atomically, even if it holds only fill values. So the chunks
that exist are the record of what is done. Metadata is held back until they all do.
"""

import json
import math
import uuid
import warnings
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from pathlib import Path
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
from streampca._locations.lock import lock_check, one_writer
from streampca._locations.secrets import without_secrets
from streampca._math.arrays import Array, dense, to_host
from streampca._math.digest import digest
from streampca._matrix.graph import optimized_graph, with_zarr_readers
from streampca._matrix.identity import Identity
from streampca._matrix.source import grown_chunks
from streampca._run import scheduler
from streampca._run.execution import Work, run
from streampca._run.progress import progress_bar
from streampca._store import ownership
from streampca._store.bundle import encoded
from streampca._store.draft import MARKER, ROOT, Draft
from streampca._store.files import NETCDF, Format, format_of
from streampca._store.obsm import has_scores, refuse_taken
from streampca._store.ownership import SEAL

KIND = "result"
_SMALL_CHUNK_VALUES = 1 << 18  # Smaller chunks are joined, while enough of them remain.
_ENOUGH_CHUNKS = 256


def check_output(
    target: Location, overwrite: bool, names: ownership.Names = None, kind: str = KIND
) -> bool:
    """Raise unless a result may, and can, be written there. Return whether it replaces one."""
    if (form := format_of(target, kind == KIND)) and form.name == "AnnData":
        refuse_taken(has_scores(Path(target.name)), overwrite, target.name)
        target.check_writable()
        return False  # All that it held stays.
    return ownership.check_target(target, kind, overwrite, names, form and form.name)


def write_result(
    result: Any, target: Location, overwrite: bool, progress: bool | None, kind: str = KIND
) -> None:
    if (form := format_of(target, kind == KIND)) and kind != KIND:
        raise PlanError(f"A lazy {kind} is stored as zarr. Choose a name other than {target.name}.")
    dataset = _as_dataset(result).assign_attrs(streampca=kind)
    lazy = {name: v.data for name, v in dataset.variables.items() if v.chunks is not None}
    identity, draft = Identity(list(lazy.values())), Draft(target)
    source = result.encoding.get("source")
    if not (form and form.name == "AnnData"):
        ownership.refuse_inputs(target, identity.inputs, lazy and source)
    # A job with no key never takes up a draft, whose chunks might be stale.
    version = identity.version() if lazy else None
    job = digest([(str(name), x.name) for name, x in lazy.items()], version) if version else ""
    with one_writer(target):
        if job and draft.was_published_by(job):
            return target.remove([MARKER])
        if check_output(target, overwrite, dataset.variables, kind) and not identity.is_known:
            raise PathExistsError(
                f"Nothing shows what this result reads, and it could be {target.name} itself, so "
                "that is not replaced. Open the input with open_data, or write to a new path, or "
                "remove the old output yourself."
            )
        if form:
            form.check(dataset, Path(target.name))
        scheduler.check_workers(identity.local_paths)
        _start(draft, job, overwrite, bool(lazy))
        if lazy and isinstance(draft.work, Folder):
            scheduler.check_workers([draft.work.name])
        chunks = {name: {"chunks": [max(c, 1) for c in x.chunksize]} for name, x in lazy.items()}
        files = encoded(dataset, chunks)
        writers = {name: _Writer(draft, str(name), files) for name in lazy}
        _write_chunks(lazy, writers, draft.work, progress)
        if isinstance(target, Folder):  # It may have changed in the meantime.
            check_output(target, overwrite, dataset.variables, kind)
        root = json.loads(files.pop(ROOT))
        draft.put_all(files)
        root["attributes"][SEAL] = ownership.store_seal(target, draft.work, root["attributes"])
        draft.put_all({ROOT: json.dumps(root, indent=1).encode()})
        return (
            _publish_file(draft, form, source and without_secrets(str(source)))
            if form
            else draft.publish()
        )


def _start(draft: Draft, job: str, overwrite: bool, is_lazy: bool) -> None:
    earlier = draft.job()
    if earlier not in (None, "", job) and not overwrite:
        raise PathExistsError(
            f"{draft.work.name} holds the unfinished output of another job. Run that job again "
            "to finish it, or start this one with overwrite=True (--overwrite)."
        )
    if is_lazy and earlier == "" == job:
        text = f"{draft.work.name} is written afresh: nothing shows that its input is unchanged."
        warnings.warn(text, stacklevel=4)
    if job and earlier == job and draft.target.is_atomic:
        draft.protect()
    else:
        draft.start(job)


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
    dataset = xr.Dataset(variables, attrs=jsonable(result.attrs))
    dataset = dataset.set_coords(list(result.coords))
    return dataset.rename({old: new for old, new in names.items() if old != new})


class _Writer:
    """Writes the chunks of one array whose metadata is not yet in the store."""

    def __init__(self, draft: Draft, name: str, files: dict[str, bytes]) -> None:
        work, self._check_lock = draft.work, lock_check(draft.target)
        metadata = json.loads(files[f"{name}/zarr.json"])
        path = StorePath(work.zarr_store(read_only=False), name)
        self.array = zarr.Array(zarr.AsyncArray(metadata, path, {"write_empty_chunks": True}))
        self._failing_to = partial(failing_to, "write", work.name, work.advice)

    def __call__(self, index: tuple[int, ...], block: Array) -> None:
        box = tuple(
            slice(i * n, i * n + size) for i, n, size in zip(index, self.array.chunks, block.shape)
        )
        values = to_host(dense(block))
        self._check_lock()  # Or this chunk could end up in the output of the job that took over.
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
        run(Work(graph, writes=keys, on_done=lambda _: bar.update(share)))
    if lost := pending():
        raise StorageError(
            f"{len(lost):,} chunks that the workers wrote are not in {work.name}. Write to a "
            "path that all workers share, or to an object store."
        )


def _publish_file(draft: Draft, form: Format, source: str | None) -> None:
    assert isinstance(draft.work, Folder) and isinstance(draft.target, Folder)
    dataset = xr.open_zarr(
        draft.work.path, decode_times=False, decode_timedelta=False
    ).drop_encoding()
    for name, coord in dataset.coords.items() if form is not NETCDF else ():
        with suppress(ValueError, OverflowError):
            dataset = dataset.assign_coords(
                {
                    name: xr.decode_cf(xr.Dataset({"x": coord.variable.to_base_variable()}))[
                        "x"
                    ].variable
                }
            )
    dataset = dataset.assign_attrs(input=source) if source and form is not NETCDF else dataset
    temporary = draft.work.path / f"file{TEMPORARY}"
    with draft.target.failing_to("write"), dask.config.set(scheduler="sync"):
        form.write(dataset, temporary, draft.target.path)
        ownership.publish_file(temporary, draft.target, form.name)
    draft.discard()
