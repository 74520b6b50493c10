"""Steps on each sample, from raw counts to the modes that scanpy finds."""

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from climate import ALL_SOLVERS
from helpers import assert_up_to_sign, assert_variances, real_file, svd_pca
from numpy.testing import assert_allclose

from streampca import LayoutError, MissingDataError, PlanError, fit, load, open_data

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(RNG.gamma(0.3, size=(150, 3)) @ RNG.gamma(0.2, size=(3, 400)) * 0.5 + 0.03)
COUNTS[7] = 0
CELLS = {"preprocess": ["normalize_total", "log1p"], "select": {"highly_variable": True}}
CELLS |= {"standardize": True, "n_components": 3}
IS_VARIABLE = np.arange(400) % 3 == 0


def logged(counts):
    return np.log1p(counts * 1e4 / np.maximum(counts.sum(axis=1, keepdims=True), 1))


@pytest.fixture
def h5ad(tmp_path):
    obs = pd.DataFrame({"kind": pd.Categorical(list("abc") * 50), "n": 1}, map(str, range(150)))
    var = pd.DataFrame({"highly_variable": IS_VARIABLE, "n": 2}, [f"g{i}" for i in range(400)])
    anndata.AnnData(scipy.sparse.csr_matrix(COUNTS), obs, var).write_h5ad(tmp_path / "x.h5ad")
    return tmp_path / "x.h5ad"


@pytest.mark.usefixtures("every_cut")
@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_raw_counts(h5ad, solver):
    variance, _, scores = svd_pca(logged(COUNTS)[:, IS_VARIABLE], standardize=True)
    model = fit(open_data(h5ad), **CELLS, solver=solver)
    assert_variances(model, variance, 1e-6 if solver == "randomized" else 1e-12)
    found = model.transform(open_data(h5ad))
    assert_up_to_sign(found.T, scores.T[:3], 0.03 if solver == "randomized" else 1e-9)
    assert {"kind", "obs_n"} <= set(found.coords)
    assert "var_n" in model.components.coords


def test_one_command_stays_sparse_and_equals_scanpy(h5ad, cli, monkeypatch):
    for kind in (scipy.sparse.csr_array, scipy.sparse.csc_array):
        toarray = kind.toarray

        def only_slivers(self, toarray=toarray):
            assert self.shape[0] == 1 or self.shape[1] < 20
            return toarray(self)

        monkeypatch.setattr(kind, "toarray", only_slivers)
    monkeypatch.setattr("streampca._kernels.csr_scatter._DENSE_ENOUGH_FOR_SCIPY", 0.15)
    flags = "--preprocess normalize_total,log1p --select highly_variable=true --standardize"
    cli(
        "fit",
        h5ad,
        "m",
        *flags.split(),
        "--n-components",
        3,
        "--solver",
        "covariance",
        "--scores",
        "s",
    )
    monkeypatch.undo()
    scanpy = pytest.importorskip("scanpy", reason="scanpy is in the bench extra")
    cells = scanpy.read_h5ad(h5ad)
    scanpy.pp.normalize_total(cells, target_sum=1e4)
    scanpy.pp.log1p(cells)
    cells = scanpy.pp.scale(cells[:, cells.var.highly_variable], copy=True)
    scanpy.pp.pca(cells, 3)
    assert_variances(load(h5ad.parent / "m"), cells.uns["pca"]["variance"], 1e-5)
    assert_up_to_sign(open_data(h5ad.parent / "s").T, cells.obsm["X_pca"].T, 1e-3)


def test_new_cells_are_matched_by_gene_and_normalised_over_all(h5ad):
    data = open_data(h5ad)
    model, shuffled = fit(data, **CELLS), data.compute().drop_vars("highly_variable")[:, ::-1]
    assert_allclose(model.transform(shuffled), model.transform(data), atol=1e-10)
    with pytest.raises(LayoutError, match="normalised over 400 entries of 'var'"):
        model.transform(data[:, IS_VARIABLE])


@pytest.mark.parametrize(
    "form", [np.asarray, scipy.sparse.csr_array, lambda x: da.from_array(x, 70)]
)
def test_each_step_in_order(form):
    roots = np.sqrt(COUNTS)
    expected = svd_pca(roots / np.maximum(np.linalg.norm(roots, axis=1, keepdims=True), 1))[0]
    assert_variances(fit(form(COUNTS), n_components=3, preprocess=["sqrt", "l2"]), expected)
    transposed = fit(form(COUNTS.T), n_components=3, preprocess=["sqrt", "l2"], feature_dims=0)
    assert_variances(transposed, expected)


def test_what_has_no_meaning_is_refused():
    with pytest.raises(MissingDataError, match="'log1p' is for counts, and meets the value -2"):
        fit(COUNTS - 2, preprocess="log1p")
    with pytest.raises(PlanError, match="no meaning across the variables"):
        fit(xr.Dataset(dict.fromkeys("uv", (("a", "b"), COUNTS))), preprocess="l2")


def test_the_annotations_of_an_old_file():
    data = open_data(real_file("anndata/10x_pbmc68k_reduced.h5ad"))
    assert "Dendritic" in data["bulk_labels"].values
    assert data["highly_variable"].dtype == bool
