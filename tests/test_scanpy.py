"""From raw lanes to a file that scanpy takes as its own, with scanpy's own numbers."""

import gzip
import tracemalloc

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from helpers import assert_up_to_sign, assert_variances
from numpy.testing import assert_allclose, assert_array_equal

import streampca
from streampca import FormatError, LayoutError, fit, open_data, plan, write

LOGGED = ["normalize_total", "log1p"]
FLAGS = ["--preprocess", *LOGGED, "--top-features", 200, "--n-components", 5]


@pytest.fixture(scope="module")
def sc():
    return pytest.importorskip("scanpy")


@pytest.fixture(scope="module")
def pbmc(sc):
    """The counts of 700 real blood cells, from the logarithms that scanpy ships."""
    cells = sc.datasets.pbmc68k_reduced()
    x = np.expm1(cells.raw.X.toarray()) * cells.obs["n_counts"].to_numpy()[:, None] / 1e4
    assert abs(x - x.round()).max() < 0.3
    names = (pd.DataFrame(index=each.rename(None)) for each in (cells.obs_names, cells.var_names))
    return anndata.AnnData(scipy.sparse.csr_matrix(x.round().astype("f4")), *names)


def in_float64(cells):
    return anndata.AnnData(cells.X.astype(float), cells.obs.copy(), cells.var.copy())


def assert_same_pca(sc, model, data, cells):
    sc.pp.pca(cells, 5, svd_solver="arpack", dtype="float64")
    assert_variances(model, cells.uns["pca"]["variance"], 2e-6)
    assert_up_to_sign(model.transform(data).T, cells.obsm["X_pca"].T, 2e-3)


@pytest.mark.parametrize(
    ("target", "clip", "is_dense"), [(None, None, 0), ("median", 10, 0), (500, 3, 1)]
)
def test_variable_genes_and_scaling_equal_scanpy(target, clip, is_dense, sc, pbmc, tmp_path):
    anndata.AnnData(pbmc.X.toarray() if is_dense else pbmc.X, pbmc.obs, pbmc.var).write_h5ad(
        tmp_path / "x.h5ad"
    )
    data, cells = open_data(tmp_path / "x.h5ad"), in_float64(pbmc)
    options = {"target_sum": target, "clip": clip, "standardize": True, "top_features": 200}
    fit(data, preprocess=LOGGED, n_components=5, **options).save(tmp_path / "m.nc")
    model = streampca.load(tmp_path / "m.nc")

    sc.pp.normalize_total(cells, target_sum={None: 1e4, "median": None}.get(target, target))
    sc.pp.log1p(cells)
    sc.pp.highly_variable_genes(cells, n_top_genes=200, subset=True)
    cells.X = cells.X.toarray()
    sc.pp.scale(cells, max_value=clip)
    assert_array_equal(model.components["var"], cells.var_names)
    assert_same_pca(sc, model, data, cells)


def test_genes_are_chosen_among_counts_that_scanpy_has_logged(sc, pbmc):
    cells = in_float64(pbmc)
    sc.pp.normalize_total(cells)
    sc.pp.log1p(cells)
    model = fit(cells, top_features=100, n_components=2)
    sc.pp.highly_variable_genes(cells, n_top_genes=100, subset=True)
    assert_array_equal(model.components["var"], cells.var_names)


def test_pearson_residuals_equal_scanpy(sc, pbmc, tmp_path, every_cut):
    fit(pbmc, preprocess="pearson_residuals", n_components=5).save(tmp_path / "m.zarr")
    model, cells = streampca.load(tmp_path / "m.zarr"), in_float64(pbmc)
    sc.experimental.pp.normalize_pearson_residuals(cells)
    assert_same_pca(sc, model, pbmc, cells)
    assert_allclose(model.transform(pbmc[:9].copy()), model.transform(pbmc)[:9], atol=1e-4)


def counts(seed=0, shape=(50, 30)):
    x = np.random.default_rng(seed).poisson(np.linspace(0.2, 3, shape[1]), shape)
    obs = pd.DataFrame(index=[f"AC{i}-1" for i in range(shape[0])])
    var = pd.DataFrame(index=[f"G{i}" for i in range(shape[1])])
    return anndata.AnnData(scipy.sparse.csr_matrix(x.astype("f4")), obs, var)


def test_choosing_genes_costs_one_more_read():
    options = {"preprocess": LOGGED, "n_components": 2, "solver": "covariance"}
    chosen = options | {"top_features": 10, "target_sum": "median"}
    assert "2 reads" in str(fit(counts(), **chosen)) and "1 read" in str(fit(counts(), **options))
    assert plan(counts(), **chosen).passes == plan(counts(), **options).passes + 1


def test_counts_stay_sparse(tmp_path):
    x = scipy.sparse.random(4000, 20_000, 0.005, "csr", "f4", np.random.default_rng(0))
    anndata.AnnData((5 * x).ceil()).write_h5ad(tmp_path / "x.h5ad")
    data, options = open_data(tmp_path / "x.h5ad"), {"preprocess": LOGGED, "n_components": 2}
    fit(data[:50], top_features=50, **options)  # Compiling takes memory too.
    tracemalloc.start()
    model = fit(data, top_features=50, **options)
    write(model.transform(data), tmp_path / "new.h5ad")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 4000 * 20_000 / 5


def test_a_survey_resumes_from_its_checkpoint(tmp_path):
    counts().write_h5ad(tmp_path / "x.h5ad")
    options = {"preprocess": LOGGED, "top_features": 10, "clip": 2, "standardize": True}
    data, kept = open_data(tmp_path / "x.h5ad"), {"checkpoint": tmp_path / "ck"}
    expected = fit(data, **options).explained_variance
    for _ in range(2):
        assert_allclose(fit(data, **options, **kept).explained_variance, expected, rtol=1e-6)


def to_10x_h5(path, cells, kinds):
    with h5py.File(path, "w") as file:
        group = file.create_group("matrix")
        group["data"], group["indices"] = cells.X.data.astype("i4"), cells.X.indices.astype("i8")
        group["indptr"], group["shape"] = cells.X.indptr.astype("i8"), cells.shape[::-1]
        group["barcodes"] = cells.obs_names.to_numpy("S")
        group["features/name"] = cells.var_names.to_numpy("S")
        group["features/id"] = ("EN" + cells.var_names).to_numpy("S")
        group["features/feature_type"] = np.array(kinds, "S")
        group["features/genome"] = np.array(["h"] * len(kinds), "S")


def to_10x_folder(folder, cells, kinds):
    folder.mkdir()
    with gzip.open(folder / "matrix.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, cells.X.T.astype(int))
    genes = pd.DataFrame({"id": "EN" + cells.var_names, "name": cells.var_names, "kind": kinds})
    for name, table in (("features", genes), ("barcodes", cells.obs_names.to_frame())):
        table.to_csv(folder / f"{name}.tsv.gz", sep="\t", header=False, index=False)


@pytest.mark.parametrize("name", ["x.h5", "lane"])
def test_cell_ranger_files_read_as_in_scanpy(name, sc, tmp_path):
    save, read = (to_10x_h5, sc.read_10x_h5) if "." in name else (to_10x_folder, sc.read_10x_mtx)
    save(tmp_path / name, counts(), ["Gene Expression"] * 27 + ["Antibody Capture"] * 3)
    with pytest.warns(UserWarning, match="Left out the features of 'Antibody Capture'"):
        data = open_data(tmp_path / name)
    expected = read(tmp_path / name)
    assert_array_equal(data, expected.X.toarray())
    assert_array_equal(data["obs"], expected.obs_names)
    assert_array_equal(data["var"], expected.var_names)


def test_a_cut_matrix_is_refused(tmp_path):
    to_10x_folder(tmp_path / "lane", counts(), "Gene Expression")
    path = tmp_path / "lane" / "matrix.mtx.gz"
    path.write_bytes(
        gzip.compress(b"".join(gzip.decompress(path.read_bytes()).splitlines(True)[:-5]))
    )
    with pytest.raises(FormatError, match="cut short"):
        open_data(tmp_path / "lane")


def test_lanes_join_by_the_names_of_their_genes(tmp_path):
    a, b = counts(0), counts(1)
    a.write_h5ad(tmp_path / "a.h5ad")
    b[:, ::-1].copy().write_h5ad(tmp_path / "b.h5ad")
    data = open_data(tmp_path / "*.h5ad")
    assert_array_equal(data, scipy.sparse.vstack([a.X, b.X]).toarray())
    assert data["file"].values[[0, -1]].tolist() == ["a.h5ad", "b.h5ad"]

    b[:, 4:].copy().write_h5ad(tmp_path / "b.h5ad")
    with pytest.raises(LayoutError, match="inner"):
        open_data(tmp_path / "*.h5ad")
    with pytest.warns(UserWarning, match="left out 4"):
        data = open_data(tmp_path / "*.h5ad", join="inner")
    assert_array_equal(data, scipy.sparse.vstack([a.X, b.X]).toarray()[:, 4:])


def test_a_query_with_other_genes_projects_rightly_or_is_refused():
    query = counts(1, (20, 33))
    model = fit(counts(), preprocess=LOGGED, top_features=10, n_components=2)
    expected = model.transform(query[:, :30].copy())
    with pytest.warns(UserWarning, match="Left out 'G32'"):
        assert_allclose(model.transform(query[:, ::-1].copy()), expected, atol=1e-5)
    with pytest.raises(LayoutError, match="lacks 2"):
        model.transform(query[:, 2:30].copy())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_one_command_from_lanes_to_a_file_for_scanpy(sc, pbmc, cli, tmp_path):
    for name, lane in (("a", pbmc[:350].copy()), ("b", pbmc[350:].copy())):
        lane.obs_names = pbmc.obs_names[:350]  # The lanes of one run share their barcodes.
        to_10x_folder(tmp_path / f"lane_{name}", lane, "Gene Expression")
    cli("fit", "lane_*", "m.nc", *FLAGS, "--scores", "atlas.h5ad")
    atlas, cells = anndata.read_h5ad("atlas.h5ad"), in_float64(pbmc)
    assert (atlas.X != pbmc.X).nnz == 0 and atlas.obs_names.is_unique
    assert atlas.obs["file"].value_counts().to_dict() == {"lane_a": 350, "lane_b": 350}
    for each in (atlas, cells):
        sc.pp.normalize_total(each, target_sum=1e4)
        sc.pp.log1p(each)
    sc.pp.highly_variable_genes(cells, n_top_genes=200)
    sc.pp.pca(cells, 5, svd_solver="arpack")
    assert_array_equal(atlas.var["highly_variable"], cells.var["highly_variable"])
    assert_up_to_sign(atlas.varm["PCs"].T, cells.varm["PCs"].T, 1e-4)
    for key in ("variance", "variance_ratio"):
        assert_allclose(atlas.uns["pca"][key], cells.uns["pca"][key], rtol=1e-5)

    sc.pl.pca_loadings(atlas, show=False)
    sc.pl.pca_variance_ratio(atlas, n_pcs=5, show=False)
    sc.pp.neighbors(atlas, method="gauss")  # UMAP's method, and ingest, take minutes to compile.
    assert atlas.uns["pca"]["params"]["use_highly_variable"]
    x = atlas.X.toarray()
    assert_allclose((x - x.mean(axis=0)) @ atlas.varm["PCs"], atlas.obsm["X_pca"], atol=1e-3)


def test_the_users_own_variable_genes_are_not_replaced_unasked(cli, tmp_path):
    cells = counts(shape=(50, 300))
    cells.var["highly_variable"], cells.var["note"] = np.arange(300) < 9, "mine"
    cells.write_h5ad("x.h5ad")
    before = (tmp_path / "x.h5ad").read_bytes()
    said = cli("fit", "x.h5ad", "m.nc", *FLAGS, "--scores", "x.h5ad", status=2)
    assert "highly_variable" in said.err and (tmp_path / "x.h5ad").read_bytes() == before
    with pytest.raises(FileExistsError, match="highly_variable"):
        write(fit(cells, top_features=20, n_components=2).transform(cells), cells)

    cli("fit", "x.h5ad", "m.nc", *FLAGS, "--scores", "x.h5ad", "--overwrite")
    after = anndata.read_h5ad("x.h5ad")
    assert after.var["highly_variable"].sum() == 200 and (after.var["note"] == "mine").all()
    assert_array_equal(after.varm["PCs"].any(axis=1), after.var["highly_variable"])
    assert (after.X != cells.X).nnz == 0
