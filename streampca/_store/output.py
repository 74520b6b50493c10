"""Stream a lazy result to zarr or to a file, and go on from where a killed run stopped.

Each task writes one whole chunk, atomically, even if it holds only fill values. So the chunks
that exist are the record of what is done. Metadata is held back until they all do.
"""

import json
import uuid
import warnings
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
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
from zarr.codecs import ZstdCodec
from zarr.storage import StorePath

from streampca._errors import LayoutError, PathExistsError, PlanError, StorageError, listing
from streampca._locations.location import TEMPORARY, Folder, Location, failing_to
from streampca._locations.lock import lock_check, one_writer
from streampca._locations.overlap import ignores_case
from streampca._locations.secrets import without_secrets
from streampca._math.arrays import Array, dense, to_host
from streampca._math.digest import digest
from streampca._matrix.changes import keeping_values
from streampca._matrix.graph import optimized_graph
from streampca._matrix.identity import Identity
from streampca._matrix.vouching import Watch
from streampca._run import scheduler
from streampca._run.execution import Work, run
from streampca._run.progress import progress_bar
from streampca._store import ownership
from streampca._store.bundle import encoded
from streampca._store.draft import MARKER, ROOT, Draft
from streampca._store.files import NETCDF, Format, format_of
from streampca._store.obsm import check_h5ad_target
from streampca._store.ownership import SEAL
from streampca._store.results import (
    Block,
    as_dataset,
    computed_blocks,
    holds_value,
    no_value_error,
    unproven,
)

KIND = "result"
_CODEC = ZstdCodec(level=0, checksum=True)  # zarr's default, but a flipped bit is noticed.


def check_output(
    target: Location, overwrite: bool, names: ownership.Names = None, kind: str = KIND
) -> bool:
    """Raise unless a result may, and can, be written there. Return whether it replaces one."""
    if (form := format_of(target, kind == KIND)) and form.name == "AnnData":
        check_h5ad_target(Path(target.name), overwrite)
        target.check_writable()
        return False  # All that it held stays.
    return ownership.check_target(target, kind, overwrite, names, form and form.name)


def write_result(
    result: Any, target: Location, overwrite: bool, progress: bool | None, kind: str = KIND
) -> None:
    if (form := format_of(target, kind == KIND)) and kind != KIND:
        raise PlanError(f"A lazy {kind} is stored as zarr. Choose a name other than {target.name}.")
    dataset = as_dataset(result).assign_attrs(streampca=kind)
    lazy = {name: v.data for name, v in dataset.variables.items() if v.chunks is not None}
    identity, draft = Identity(list(lazy.values())), Draft(target)
    source, watch = result.encoding.get("source"), Watch(identity)
    if not (form and form.name == "AnnData"):
        ownership.refuse_inputs(target, identity.inputs, lazy and source)
    # A job with no key never takes up a draft, whose chunks might be stale.
    version = identity.version() if lazy else None
    job = digest([(str(name), x.name) for name, x in lazy.items()], version) if version else ""
    with one_writer(target):
        if job and draft.was_published_by(job):
            return target.remove([MARKER])
        replaces = check_output(target, overwrite, dataset.variables, kind)
        if replaces and not identity.is_known:
            raise PathExistsError(
                f"Nothing shows what this result reads, and it could be {target.name} itself, so "
                "that is not replaced. Open the input with open_data, or write to a new path, or "
                "remove the old output yourself."
            )
        if form:
            form.check(dataset, Path(target.name))
        _check_names(target, lazy if form else dataset.variables)
        scheduler.check_workers(identity.local_paths)
        doubted = unproven(dataset) if kind == KIND else []
        first = None
        if (
            doubted and replaces and not isinstance(target, Folder)
        ):  # Its start would remove the old one.
            first = _first_with_value(computed_blocks(dataset, doubted), doubted)
        _start(draft, job, overwrite, bool(lazy))
        if lazy and isinstance(draft.work, Folder):
            scheduler.check_workers([draft.work.name])
        files = _encoded(dataset, lazy, is_whole=form is None)
        writers = {name: _Writer(draft, str(name), files) for name in lazy}
        if first:
            writers[first[0]](*first[1:])
        with watch.over_a_job():
            _write_chunks(lazy, writers, draft.work, progress)
        if doubted and not first:
            _refuse_empty(draft, {name: writers[name].array for name in doubted})
        if isinstance(target, Folder):  # It may have changed in the meantime.
            check_output(target, overwrite, dataset.variables, kind)
        if form:
            return _publish_file(draft, form, dataset, writers, source)
        root = json.loads(files.pop(ROOT))
        draft.put_all(files)
        root["attributes"][SEAL] = ownership.store_seal(target, draft.work, root["attributes"])
        draft.put_all({ROOT: json.dumps(root, indent=1).encode()})
        return draft.publish()


def _check_names(target: Location, names: Collection[Hashable]) -> None:
    """Each variable is a folder."""
    counts = Counter(str(name).casefold() for name in names)
    alike = [name for name in names if counts[str(name).casefold()] > 1]
    if alike and isinstance(target, Folder) and ignores_case(target.path):
        raise LayoutError(
            f"The file system of {target.name} cannot tell {listing(alike)} apart. Rename one."
        )


def _encoded(
    dataset: xr.Dataset, lazy: dict[Hashable, da.Array], is_whole: bool
) -> dict[str, bytes]:
    """The draft of a file holds only the lazy variables."""
    if not is_whole:
        dataset = xr.Dataset({name: (dataset[name].dims, x) for name, x in lazy.items()})
    encoding: dict[Hashable, Any] = {name: {"compressors": [_CODEC]} for name in dataset.variables}
    for name, array in lazy.items():
        encoding[name]["chunks"] = [max(size, 1) for size in array.chunksize]
    return encoded(dataset, encoding)


def _first_with_value(blocks: Iterable[Block], names: Iterable[Hashable]) -> Block:
    for block in blocks:
        if holds_value(block[2]):
            return block
    raise no_value_error(names)


def _refuse_empty(draft: Draft, arrays: dict[Hashable, zarr.Array]) -> None:
    for array in arrays.values():
        for index in np.ndindex(array.cdata_shape):
            with draft.work.failing_to("read"):
                if holds_value(np.asarray(array.blocks[index])):
                    return
    draft.clear()
    raise no_value_error(arrays)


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

    def written(self) -> da.Array:
        meta = np.empty((0,) * self.array.ndim, self.array.dtype.name)  # netCDF minds zarr's "<".
        array = da.from_array(self.array, self.array.chunks, name=False, meta=meta)
        return da.Array(array.dask, array.name, array.chunks, meta=meta)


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


def _publish_file(
    draft: Draft, form: Format, dataset: xr.Dataset, writers: dict[Hashable, _Writer], source: Any
) -> None:
    assert isinstance(draft.target, Folder)
    dataset, temporary = dataset.copy(), draft.new_file()
    for name, writer in writers.items():
        dataset.variables[name].data = writer.written()
    if source and form is not NETCDF:
        dataset.attrs["input"] = without_secrets(str(source))
    with draft.target.failing_to("write"), dask.config.set(scheduler="sync"):
        form.write(dataset, temporary, draft.target.path)
        with keeping_values(draft.target.name):  # Only an h5ad may be an input too.
            ownership.publish_file(temporary, draft.target, form.name, form.sidecars)
    draft.discard()
