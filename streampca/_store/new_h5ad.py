"""A new AnnData file for scores: their cells and genes, and the matrix that they came of."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

from streampca._labels.cells import distinct_genes
from streampca._labels.origin import Origin
from streampca._labels.packing import storable
from streampca._math.arrays import dense, to_host
from streampca._matrix.graph import plain_source
from streampca._store.scanpy_pca import fitted_genes
from streampca._store.tables import label_texts, labels_along, plain_labels


def create(path: Path, scores: xr.DataArray, origin: Origin | None) -> None:
    import anndata
    import h5py

    cells = origin.cells if origin else None
    genes = fitted_genes(origin) if cells is None else cells
    obs = _table(scores, scores.dims[0])
    if not obs.index.is_unique and "file" in obs:  # The lanes of one run share their barcodes.
        obs.index = obs.index + "-" + obs["file"].astype(str)
    obs.index = distinct_genes(obs.index)
    anndata.AnnData(obs=obs, var=None if genes is None else _table(genes, "var")).write_h5ad(path)
    if cells is not None and names_of(cells, "obs").equals(names_of(scores, scores.dims[0])):
        with h5py.File(path, "a") as file:
            _copy_matrix(cells, file)


def names_of(array: xr.DataArray, dim: Any) -> pd.Index:
    return pd.Index(array.get_index(dim).astype(str), dtype=object).rename(None)


def _table(array: xr.DataArray, dim: Any) -> pd.DataFrame:
    columns = {}
    for name in (name for name in labels_along(array, [dim]) if name != dim):
        labels = storable(array[name].variable).set_dims({dim: array.sizes[dim]})
        values = np.asarray(plain_labels(labels))
        is_number = values.dtype.kind in "fiub"  # AnnData has no type for dates.
        columns[str(name)] = values if is_number else np.array(label_texts(labels), object)
    return pd.DataFrame(columns, names_of(array, dim))


def _copy_matrix(cells: xr.DataArray, file: Any) -> None:
    import anndata.io

    stored: Any = None
    for start, block in _runs_of_cells(cells.data):
        if scipy.sparse.issparse(block) and stored is None:
            # The values that follow may outnumber 32 bits.
            block.indptr = block.indptr.astype(np.int64)
            anndata.io.write_elem(file, "X", block, dataset_kwargs={"chunks": (1 << 16,)})
            stored = anndata.io.sparse_dataset(file["X"])
        elif scipy.sparse.issparse(block):
            stored.append(block)
        else:
            if stored is None:
                stored = file.create_dataset("X", cells.shape, block.dtype)
                stored.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
            stored[start : start + len(block)] = block


def _runs_of_cells(array: Any) -> Iterator[tuple[int, Any]]:
    """Dask would make the chunks of a sparse file dense, so its source is asked."""
    source, start = plain_source(array), 0
    is_sparse = source is not None and source.density is not None
    for i, height in enumerate(array.chunks[0]):
        box = (slice(start, start + height), slice(0, array.shape[1]))
        block = array.blocks[i].compute() if source is None else source.read(box)
        is_sparse |= start == 0 and scipy.sparse.issparse(block)
        yield start, scipy.sparse.csr_matrix(block) if is_sparse else to_host(dense(block))
        start += height
