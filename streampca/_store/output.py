"""Stream a lazy result to zarr or to a file, and go on from where a killed run stopped.

Each task writes one whole chunk, atomically, even if it holds only fill values. So the chunks
that exist are the record of what is done. Metadata is held back until they all do.
"""

import json
import uuid
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef
from zarr.codecs import ZstdCodec

from streampca._errors import LayoutError, PathExistsError, PlanError, StorageError, listing, warn
from streampca._locations.bucket import Bucket
from streampca._locations.location import Folder, Location
from streampca._locations.lock import guarded, one_writer
from streampca._locations.overlap import ignores_case
from streampca._math.arrays import Array
from streampca._math.digest import digest
from streampca._matrix.graph import optimized_graph
from streampca._matrix.identity import Identity
from streampca._matrix.vouching import Watch
from streampca._run import scheduler
from streampca._run.execution import Work, run
from streampca._run.progress import progress_bar
from streampca._store import ownership
from streampca._store.bundle import encoded
from streampca._store.chunk_writer import ChunkWriter
from streampca._store.draft import Draft, workplace
from streampca._store.file_output import publish_here, publish_in_bucket
from streampca._store.files import check_vector_column, format_of
from streampca._store.obsm import check_h5ad_target
from streampca._store.outbox import Outbox
from streampca._store.ownership import SEAL
from streampca._store.results import (
    Block,
    as_dataset,
    computed_blocks,
    holds_value,
    no_value_error,
    unproven,
)
from streampca._store.survey import MARKER, ROOT

KIND = "result"
_CODEC = ZstdCodec(level=0, checksum=True)  # zarr's default, but a flipped bit is noticed.
_FRUITLESS_ROUNDS = 2
Chunk = tuple[Hashable, tuple[int, ...]]  # A variable, and an index.


def check_output(
    target: Location,
    overwrite: bool,
    names: ownership.Names = None,
    kind: str = KIND,
    draft: Draft | None = None,
) -> bool:
    """Raise unless a result may, and can, be written there. Return whether it replaces one."""
    if (form := format_of(target, kind == KIND)) and form.name == "AnnData":
        check_h5ad_target(Path(target.name), overwrite)
        target.check_writable()
        return False  # All that it held stays.
    return ownership.check_target(target, kind, overwrite, names, form and form.name, draft)


def unfinished(target: Location) -> Location:
    """Return where a result's chunks are kept until it is whole."""
    return workplace(target, format_of(target) is not None)


def write_result(
    result: Any,
    target: Location,
    overwrite: bool,
    progress: bool | None,
    kind: str = KIND,
    vector_column: str | None = None,
) -> None:
    if (form := format_of(target, kind == KIND)) and kind != KIND:
        raise PlanError(f"A lazy {kind} is stored as zarr. Choose a name other than {target.name}.")
    dataset = as_dataset(result).assign_attrs(streampca=kind)
    check_vector_column(form, vector_column)
    dataset.encoding |= {"vector_column": vector_column, "overwrite": overwrite}
    lazy = {name: v.data for name, v in dataset.variables.items() if v.chunks is not None}
    identity = Identity(list(lazy.values()))
    source, watch = result.encoding.get("source"), Watch(identity)
    if not (form and form.name == "AnnData"):
        ownership.refuse_inputs(target, identity.inputs, lazy and source)
    # A job with no key never takes up a draft, whose chunks might be stale.
    version = identity.version() if lazy else None
    job = digest([(str(name), x.name) for name, x in lazy.items()], version) if version else ""
    with one_writer(target, is_file=form is not None):
        draft = Draft(target, form is not None)
        if job and draft.was_published_by(job):
            return guarded(target, target).remove([MARKER])
        replaces = check_output(target, overwrite, dataset.variables, kind, draft)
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
        if doubted and replaces and draft.is_in_place:  # Its start would remove the old one.
            first = _first_with_value(computed_blocks(dataset, doubted), doubted)
        if form and not lazy and isinstance(target, Bucket) and draft.found.job is None:
            return publish_in_bucket(
                draft, form, dataset, {}, source, overwrite
            )  # It needs no draft.
        is_resumed = _start(draft, job, overwrite, bool(lazy))
        if lazy and isinstance(draft.work, Folder):
            scheduler.check_workers([draft.work.name])
        files = _encoded(dataset, lazy, is_whole=form is None)
        writers = {name: ChunkWriter(draft, str(name), files) for name in lazy}
        if first:
            writers[first[0]](*first[1:])
        with watch.over_a_job():
            done = draft.whole_keys() if is_resumed or first else set()
            _write_chunks(lazy, writers, draft, done, progress)
        if doubted and not first and not any(writers[name].holds_value() for name in doubted):
            draft.clear()
            raise no_value_error(doubted)
        if isinstance(target, Folder):  # It may have changed in the meantime.
            check_output(target, overwrite, dataset.variables, kind)
        if form:
            if isinstance(target, Bucket):
                publish_in_bucket(draft, form, dataset, writers, source, overwrite)
            else:
                publish_here(draft, form, dataset, writers, source)
            return draft.discard()
        root = json.loads(files.pop(ROOT))
        draft.put_all(files)
        root["attributes"][SEAL] = ownership.store_seal(draft, root["attributes"])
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


def _start(draft: Draft, job: str, overwrite: bool, is_lazy: bool) -> bool:
    """Return whether an earlier run's chunks are kept."""
    earlier = draft.found.job
    if earlier not in (None, "", job) and not overwrite:
        raise PathExistsError(
            f"{draft.work.name} holds the unfinished output of another job. Run that job again "
            "to finish it, or start this one with overwrite=True (--overwrite)."
        )
    if is_lazy and earlier == "" == job:
        text = f"{draft.work.name} is written afresh: nothing shows that its input is unchanged."
        warn(text)
    if job and earlier == job and draft.work.is_atomic:
        draft.protect()
        return True
    draft.start(job)
    return False


def _write_block(
    writer: ChunkWriter, index: tuple[int, ...], block: Array, outbox: Outbox | None
) -> None:
    writer(index, block, outbox)


def _write_chunks(
    lazy: dict[Hashable, da.Array],
    writers: dict[Hashable, ChunkWriter],
    draft: Draft,
    done: set[str],
    progress: bool | None,
) -> None:
    every = [(name, index) for name, x in lazy.items() for index in np.ndindex(x.numblocks)]

    def pending(done: set[str]) -> list[Chunk]:
        return [(name, index) for name, index in every if writers[name].key(index) not in done]

    chunks, work, n_fruitless = pending(done), draft.work, 0
    while chunks:
        outbox = Outbox() if work.is_distant else None
        with outbox.emptied() if outbox else nullcontext(dict[str, int]()) as stored_from_here:
            _compute_chunks(lazy, writers, chunks, outbox, progress)
        if len(stored_from_here) == len(chunks):  # The store has answered for each.
            draft.note(stored_from_here)
            return
        lost = pending(draft.whole_keys())
        n_fruitless += len(lost) >= len(chunks)
        # A worker that ends takes with it the chunks that it had yet to send.
        if lost and (not work.is_distant or n_fruitless == _FRUITLESS_ROUNDS):
            raise StorageError(
                f"{len(lost):,} chunks that the workers wrote are not in {work.name}. Write to a "
                "path that all workers share, or to an object store."
            )
        chunks = lost


def _compute_chunks(
    lazy: dict[Hashable, da.Array],
    writers: dict[Hashable, ChunkWriter],
    chunks: list[Chunk],
    outbox: Outbox | None,
    progress: bool | None,
) -> None:
    token = uuid.uuid4().hex
    needed = [(lazy[name].name, *index) for name, index in chunks]
    graph = cull(optimized_graph(list(lazy.values())), needed)[0]
    graph |= {
        f"{name}-{token}": DataNode(f"{name}-{token}", each) for name, each in writers.items()
    }
    keys = [(f"write-{token}", i) for i in range(len(chunks))]
    for key, (name, index), block in zip(keys, chunks, needed):
        graph[key] = Task(
            key, _write_block, TaskRef(f"{name}-{token}"), index, TaskRef(block), outbox
        )
    n_chunks = sum(array.npartitions for array in lazy.values())
    share = sum(array.nbytes for array in lazy.values()) // n_chunks
    bytes_done = share * (n_chunks - len(chunks))
    with progress_bar("writing", share * n_chunks, bytes_done, progress) as bar:
        run(Work(graph, writes=keys, on_done=lambda _: bar.update(share)))
