"""Scores go to the cells that they are of, and leave one PCA there."""

import anndata
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

from streampca import LayoutError, write
from streampca._labels.cells import fingerprint


def counts(seed, shape=(30, 8)):
    return np.random.default_rng(seed).poisson(0.8, shape).astype("f4")


@pytest.mark.filterwarnings("ignore:Writing zarr v2", "ignore:zarr v3 autosharding")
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


def scores_of(cells, has_fingerprint=True):
    """Any two columns will do for scores."""
    scores = xr.DataArray(cells.X[:, :2] + 0.5, {"obs": cells.obs_names}, ("obs", "mode"), "scores")
    scores.encoding["cells"] = fingerprint(cells.X) if has_fingerprint else None
    return scores


@pytest.fixture(params=["in memory", "in a file"])
def put(request, tmp_path):
    """Write scores to some cells, and return the cells as they then are."""

    def run(scores, cells, **options):
        if request.param == "in memory":
            write(scores, cells, **options)
            return cells
        cells.write_h5ad(tmp_path / "a.h5ad")
        write(scores, tmp_path / "a.h5ad", **options)
        return anndata.read_h5ad(tmp_path / "a.h5ad")

    return run


def test_new_scores_leave_one_pca(put):
    varm, uns = (
        {"PCs": np.ones((8, 3)), "mine": np.ones((8, 1))},
        {"pca": {"variance": [1.0]}, "a": 1},
    )
    cells = anndata.AnnData(counts(0), varm=varm, uns=uns)
    with pytest.raises(FileExistsError, match=r"varm\['PCs'\] and uns\['pca'\].*overwrite"):
        put(scores_of(cells), cells)
    after = put(scores_of(cells), cells, overwrite=True)
    assert (list(after.varm), list(after.uns)) == (["mine"], ["a"])
    assert_array_equal(after.obsm["X_pca"], counts(0)[:, :2] + 0.5)


def test_default_names_match_only_the_same_cells(put):
    cells = anndata.AnnData(counts(0))
    for scores, others in [
        (scores_of(cells), anndata.AnnData(counts(1))),
        (scores_of(cells).to_dataset(), anndata.AnnData(counts(1))),
        (scores_of(cells, False), anndata.AnnData(counts(1)[:20])),
        (scores_of(cells, False)[:20], cells),
    ]:
        with pytest.raises(LayoutError, match="not of these.*give the cells names"):
            put(scores, others)
    after = put(scores_of(cells)[::-1], anndata.AnnData(scipy.sparse.csc_matrix(counts(0))))
    assert_array_equal(after.obsm["X_pca"], counts(0)[:, :2] + 0.5)


def test_real_names_match_any_subset_of_the_cells(put):
    cells = anndata.AnnData(counts(0), pd.DataFrame(index=[str(i + 100) for i in range(30)]))
    after = put(scores_of(cells), cells[[7, 3], :4].copy())
    assert_array_equal(after.obsm["X_pca"], counts(0)[[7, 3], :2] + 0.5)


def test_a_new_file_has_the_labels_of_its_cells(tmp_path):
    labels = {"cell type": ["T", "B", "T"], "n": [5, 6, 7], "day": pd.date_range("2001", periods=3)}
    scores = scores_of(anndata.AnnData(counts(0)[:3])).assign_coords(
        {name: ("obs", x) for name, x in labels.items()} | {"donor": "d1", "whitened": True}
    )
    for overwrite in (False, True):  # It has no X to compare.
        write(scores.chunk(obs=2), tmp_path / "new.h5ad", overwrite=overwrite)
    assert anndata.read_h5ad(tmp_path / "new.h5ad").obs.to_dict("list") == labels | {
        "day": ["2001-01-01", "2001-01-02", "2001-01-03"],
        "donor": ["d1"] * 3,
    }
