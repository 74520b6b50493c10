"""Scores go to the cells that they are of, and leave one PCA there."""

import anndata
import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr

from streampca._labels.cells import fingerprint


def counts(seed, shape=(30, 8)):
    return np.random.default_rng(seed).poisson(0.8, shape).astype("f4")


@pytest.mark.filterwarnings("ignore:Writing zarr v2", "ignore:Consolidated metadata")
@pytest.mark.parametrize("shape", [(30, 8), (300, 270)])
def test_a_fingerprint_is_of_the_values_however_they_are_kept(shape, tmp_path):
    X = counts(0, shape)
    found = {fingerprint(x) for x in (X.astype(int), scipy.sparse.coo_array(X), da.from_array(X))}
    for i, matrix in enumerate([X, scipy.sparse.csr_matrix(X), scipy.sparse.csc_array(X)]):
        anndata.AnnData(matrix).write_h5ad(path := tmp_path / f"{i}.h5ad")
        anndata.io.write_elem(group := zarr.group(), "X", matrix)
        backed = anndata.read_h5ad(path, backed="r")
        with h5py.File(path) as file:
            found |= {fingerprint(x) for x in (matrix, backed.X, file["X"], group["X"])}
        backed.file.close()
    assert found == {fingerprint(X)}
    assert not found & {fingerprint(x) for x in (X[::-1], X[:-1], X * 2, counts(1, shape))}
