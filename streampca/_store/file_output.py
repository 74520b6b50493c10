"""Turn a result whose chunks are all in its draft into a file, here or in a bucket."""

import math
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import dask
import numpy as np
import xarray as xr

from streampca._locations.bucket import Bucket
from streampca._locations.location import Folder, Location
from streampca._locations.secrets import without_secrets
from streampca._matrix.changes import keeping_values
from streampca._store import ownership
from streampca._store.chunk_writer import ChunkWriter
from streampca._store.draft import Draft
from streampca._store.files import NETCDF, Format
from streampca._store.uploads import copy_of_draft, staging, upload


def publish_here(
    draft: Draft,
    form: Format,
    dataset: xr.Dataset,
    writers: dict[Hashable, ChunkWriter],
    source: Any,
) -> None:
    assert isinstance(draft.target, Folder)
    temporary = draft.new_file()
    with draft.target.failing_to("write"), dask.config.set(scheduler="sync"):
        form.write(_from(draft.work, form, dataset, writers, source), temporary, draft.target.path)
        with keeping_values(draft.target.name):  # Only an h5ad may be an input too.
            ownership.publish_file(temporary, draft.target, form.name, form.sidecars)


def publish_in_bucket(
    draft: Draft,
    form: Format,
    dataset: xr.Dataset,
    writers: dict[Hashable, ChunkWriter],
    source: Any,
    overwrite: bool,
) -> None:
    assert isinstance(draft.target, Bucket)
    arrays = {name: dataset[name].data for name in writers}
    keys = [writers[name].key(i) for name, x in arrays.items() for i in np.ndindex(x.numblocks)]
    largest = max((math.prod(x.chunksize) * x.itemsize for x in arrays.values()), default=0)
    with staging(draft.target) as folder:
        chunks, path = copy_of_draft(draft.work, keys, largest, folder / "chunks"), folder / "file"
        with dask.config.set(scheduler="sync"):
            form.write(_from(chunks, form, dataset, writers, source), path, Path(draft.target.name))
        if form is NETCDF:
            ownership.seal_netcdf(path, draft.target)
        upload(path, draft.target, dataset.attrs["streampca"], overwrite, form.sidecars)


def _from(
    chunks: Location,
    form: Format,
    dataset: xr.Dataset,
    writers: dict[Hashable, ChunkWriter],
    source: Any,
) -> xr.Dataset:
    """Return the result as it is read from its written chunks."""
    dataset = dataset.copy()
    for name, writer in writers.items():
        dataset.variables[name].data = writer.written(chunks)
    if source and form is not NETCDF:
        dataset.attrs["input"] = without_secrets(str(source))
    return dataset
