"""Every solver against a float64 SVD."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from helpers import SOLVERS, assert_up_to_sign, assert_variances, decaying, field, live, svd_pca
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from streampca import ConvergenceWarning, MissingDataError, _solvers, fit, plan

pytestmark = pytest.mark.usefixtures("every_cut")
every_solver = pytest.mark.parametrize("solver", SOLVERS)


def cuts(size):
    """Chunk lengths. Repeated cuts give empty chunks."""
    edges = st.lists(st.integers(0, size), max_size=5).map(sorted)
    return edges.map(lambda inner: tuple(np.diff([0, *inner, size]).tolist()))


def uneven(x):
    return da.from_array(x, [(1, n // 3, n - 1 - n // 3 - n // 5, n // 5) for n in x.shape])


@every_solver
@pytest.mark.parametrize("shape", [(400, 30), (30, 400), (150, 150)])
@pytest.mark.parametrize("dtype, tol", [("f8", 1e-12), ("f4", 1e-6)])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_solvers_agree_with_an_svd(solver, shape, dtype, tol, offset):
    x = decaying(*shape, offset=offset, dtype=dtype)
    variance, components, _ = svd_pca(x)

    model = fit(uneven(x), n_components=5, solver=solver)

    assert_variances(model, variance, 1e-6 if solver == "randomized" else tol)
    assert_allclose(model.total_variance, variance.sum(), rtol=max(tol, 1e-10))
    assert_allclose(model.mean, x.mean(axis=0, dtype=float), rtol=tol, atol=tol)
    largest = components[np.arange(5), np.abs(components[:5]).argmax(axis=1)]
    atol = 3e-3 if solver == "randomized" else 100 * tol
    assert_allclose(model.components, components[:5] * np.sign(largest)[:, None], atol=atol)


@every_solver
@given(rows=cuts(24), lat=cuts(5), lon=cuts(6), order=st.permutations(["time", "lat", "lon"]))
@pytest.mark.slow
def test_answer_depends_on_neither_chunks_nor_dim_order(solver, rows, lat, lon, order):
    data = field(24)
    data[3] = np.nan
    variance, _, _ = svd_pca(live(data), standardize=True)
    options = {"sample_dims": "time", "n_components": 3, "standardize": True}
    chunked = data.copy(data=da.from_array(data.values, (rows, lat, lon))).transpose(*order)

    model = fit(chunked, solver=solver, **options)

    assert model.n_samples == 23
    assert_variances(model, variance, 1e-11)
    assert_allclose(
        model.components.transpose("mode", "lat", "lon"), fit(data, **options).components, atol=1e-8
    )


@pytest.mark.parametrize("whole", ["rows", "columns", None])
@pytest.mark.parametrize("shape", [(700, 500), (500, 700)])
@pytest.mark.slow
def test_randomized_converges_on_every_layout(whole, shape, monkeypatch):
    x = decaying(*shape, offset=50)
    chunks = {"rows": (50, -1), "columns": (-1, 50), None: (100, 100)}[whole]
    solver = _solvers.SOLVERS["randomized"]
    only = solver._replace(
        costs=lambda b: (c for c in solver.costs(b) if c.schedule.whole == whole)
    )
    monkeypatch.setitem(_solvers.SOLVERS, "randomized", only)
    data, options = da.from_array(x, chunks), {"n_components": 10, "solver": "randomized"}
    assert plan(data, **options)._schedule.whole == whole

    model = fit(data, **options)

    assert_variances(model, svd_pca(x)[0], 1e-6)
    # The stored residual bounds the distance to a true eigenvalue.
    residual = model.to_dataset()["residual"].values
    assert (np.abs(model.explained_variance / svd_pca(x)[0][:10] - 1) <= residual + 1e-12).all()
    assert 0 < residual.max() < 1e-2


def test_randomized_warns_when_it_has_not_converged():
    noise = np.random.default_rng(0).standard_normal((600, 600))
    with pytest.warns(ConvergenceWarning, match="not converged.*max_passes"):
        model = fit(noise, n_components=10, solver="randomized", max_passes=4)
    assert "not converged" in repr(model)


def test_randomized_converges_on_noise():
    noise = np.random.default_rng(0).standard_normal((600, 600))
    assert_variances(fit(noise, n_components=10, solver="randomized"), svd_pca(noise)[0], 1e-6)


def test_svd_keeps_what_covariance_loses():
    rng = np.random.default_rng(0)
    left = rng.standard_normal((2000, 12))
    left = np.linalg.qr(left - left.mean(axis=0))[0]
    singular = np.logspace(0, -10, 12)
    x = da.from_array(left * singular @ np.linalg.qr(rng.standard_normal((12, 12)))[0], (170, 12))

    assert_allclose(np.sqrt(fit(x, solver="svd").explained_variance * 1999), singular, rtol=1e-6)
    redone = fit(x, solver="covariance")
    assert_allclose(np.sqrt(redone.explained_variance * 1999), singular, rtol=1e-6)
    assert "svd, 2 reads" in repr(redone)


@every_solver
def test_six_samples_have_five_modes(solver):
    model = fit(decaying(6, 300, offset=7), solver=solver)
    assert_array_equal(model.explained_variance > 0, [True] * 5 + [False])
    assert_allclose(model.components.values @ model.components.values.T, np.eye(6), atol=1e-9)


@every_solver
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_null_modes_whiten_to_zero(solver, dtype):
    x = decaying(90, 4, offset=3, dtype=dtype)
    x = np.column_stack([x, x[:, 0] + x[:, 1], x[:, 2] + x[:, 3]])
    scores = fit(x, solver=solver).transform(x, whiten=True).values
    assert_allclose(scores[:, :4].std(axis=0, ddof=1), 1, rtol=1e-4)
    assert_array_equal(scores[:, 4:], 0)


@every_solver
@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_constant_data_gives_zeros(solver, standardize, dtype):
    x = da.full((30, 4), 0.1, chunks=(7, 3), dtype=dtype)
    model = fit(x, solver=solver, standardize=standardize)
    assert model.total_variance == 0
    for result in (
        model.explained_variance_ratio,
        model.transform(x, whiten=True),
        model.correlation_maps(),
    ):
        assert_array_equal(result, 0)
    assert_array_equal(model.reconstruct(x), x)


@every_solver
@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "i8", "u8", "f2", ">f8"])
def test_no_type_overflows(solver, dtype):
    top = 1 if dtype == "?" else 60000 if "f" in dtype else min(np.iinfo(dtype).max, 2**52)
    x = np.random.default_rng(0).integers(0, top, (300, 5), endpoint=True).astype(dtype)
    assert_variances(
        fit(da.from_array(x, (70, 5)), solver=solver),
        svd_pca(x)[0],
        1e-6 if dtype == "f2" else 1e-12,
    )


@every_solver
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_float32_of_any_magnitude(solver, scale):
    x = (decaying(200, 8) * scale).astype("f4")
    assert_variances(fit(x, solver=solver, n_components=3), svd_pca(x)[0], 1e-6)


def test_counts_pass_the_range_of_32_bits():
    from streampca import accumulate
    from streampca._models.statistics import pooled

    x = decaying(64, 3)
    statistics = accumulate(x)
    for _ in range(28):
        statistics = pooled(statistics, statistics)
        statistics._coverage = ()
    model = fit(statistics, ddof=0)
    assert model.n_samples == 2**34
    assert_variances(model, svd_pca(x, ddof=0)[0])


def test_double_precision_for_float32():
    x = decaying(500, 20, offset=280, dtype="f4")
    assert_variances(fit(x, precision="double"), svd_pca(x)[0], 1e-12)


def test_the_textbook_layout():
    x = decaying(40, 6)
    model = fit(x.T, feature_dims=0, ddof=0)
    assert_variances(model, np.linalg.eigvalsh(np.cov(x.T, ddof=0))[::-1])
    assert_allclose(model.reconstruct(x.T), x.T, atol=1e-12)


@every_solver
def test_variance_fraction_keeps_the_fewest_modes(solver):
    x = decaying(200, 30)
    variance = svd_pca(x)[0]
    needed = np.argmax(variance.cumsum() >= 0.8 * variance.sum()) + 1
    assert fit(x, variance_fraction=0.8, solver=solver).components.shape[0] == needed
    assert fit(x, variance_fraction=0.8, n_components=3, solver=solver).components.shape[0] == 3


@every_solver
@pytest.mark.filterwarnings("ignore:Dropped")
@pytest.mark.parametrize("missing", ["drop_samples", "fill_mean"])
@given(rows=cuts(40), columns=cuts(9), seed=st.integers(0, 99))
@pytest.mark.slow
def test_gaps_do_not_depend_on_chunks(solver, missing, rows, columns, seed):
    x = decaying(40, 9, seed, offset=5) + np.linspace(0, 9, 40)[:, None]
    x[np.random.default_rng(seed).random(x.shape) < 0.03] = np.nan
    x[:10, 4] = x[:, 6] = x[20] = np.nan
    kept = live(x)
    gaps = np.isnan(kept)
    kept = (
        np.where(gaps, np.nanmean(kept, axis=0), kept)
        if missing == "fill_mean"
        else kept[~gaps.any(axis=1)]
    )

    model = fit(
        da.from_array(x, (rows, columns)),
        missing=missing,
        solver=solver,
        standardize=True,
        n_components=3,
    )

    variance, _, scores = svd_pca(kept, standardize=True)
    assert model.n_samples == len(kept)
    assert_variances(model, variance, 1e-11)
    found = model.transform(x, missing="fill_mean" if missing == "fill_mean" else None)
    assert_up_to_sign(found.dropna("sample").T, scores.T[:3], 1e-7)


@every_solver
def test_gaps_are_named_by_label(solver):
    data = field()
    data[5:7, 2, 3] = np.nan
    text = (
        r"2 gaps, in 1 of 28 features.*'sst' at lat=5, lon=180.1, present in 46 of 48.*46 complete"
    )
    with pytest.raises(MissingDataError, match=text):
        fit(data.chunk(time=6, lon=2), sample_dims="time", solver=solver)
    with pytest.warns(UserWarning, match="Dropped 2 of 48.*lat=5, lon=180.1 lacks 2"):
        fit(data, sample_dims="time", solver=solver, missing="drop_samples", n_components=2)


@every_solver
@pytest.mark.parametrize("missing", ["raise", "drop_samples", "fill_mean"])
@pytest.mark.parametrize("row", [0, 17])
def test_infinity_is_named(solver, missing, row):
    data = field(dtype="f4")
    data[row, 4, 1] = -np.inf
    with pytest.raises(MissingDataError, match="infinity.*lat=70, lon=60.1"):
        fit(data.chunk(time=10, lon=4), sample_dims="time", solver=solver, missing=missing)


@every_solver
def test_unknown_chunk_sizes(solver):
    x = decaying(200, 7)
    lazy = da.from_array(x, (30, 7))
    filtered, kept = lazy[lazy[:, 0] > 0], x[x[:, 0] > 0]
    model = fit(filtered, solver=solver, n_components=3)
    assert np.isnan(filtered.shape[0])
    assert_variances(model, svd_pca(kept)[0])
    assert_allclose(model.transform(filtered).data.compute(), model.transform(kept))
    assert_allclose(model.reconstruct(filtered).data.compute(), model.reconstruct(kept))


@every_solver
@pytest.mark.parametrize("density", [0.01, 0.3])
@pytest.mark.parametrize("in_dask", [False, True])
def test_sparse_and_dense_copies_agree(solver, density, in_dask):
    x = scipy.sparse.random_array((400, 60), density=density, rng=0).toarray()
    x[:, 3] = 1e6 + np.random.default_rng(0).standard_normal(400)
    sparse = (
        da.from_array(x, (90, 40)).map_blocks(scipy.sparse.csr_matrix)
        if in_dask
        else scipy.sparse.csr_array(x)
    )
    model = fit(sparse, solver=solver, n_components=3)
    assert_variances(model, svd_pca(x)[0], 1e-6 if solver == "randomized" else 1e-10)
    assert_allclose(model.transform(sparse), model.transform(x), atol=1e-9)


@every_solver
@pytest.mark.parametrize("has_numba", [True, False])
@pytest.mark.parametrize("fullest", [0.03, 0.7, 1])
@pytest.mark.slow
def test_large_sparse_slabs_agree_with_an_svd(solver, has_numba, fullest, monkeypatch):
    if not has_numba:
        monkeypatch.setattr("streampca._kernels.csr_scatter.find_spec", lambda name: None)
    rng = np.random.default_rng(0)
    share = np.where(np.isin(np.arange(900), [0, 7, 899]), fullest, 0.035)
    x = (rng.random((2600, 900)) < share) * rng.random((2600, 900)) * np.geomspace(1, 50, 900)
    x[:, -8:] *= np.arange(2, 10)
    x[:, 7] += 1e6 * (fullest == 1)
    x[:, 5] = 0
    # Each value is stored as two halves, in no order, as SciPy allows.
    rows, columns = np.nonzero(x)
    order = np.lexsort((rng.random(2 * len(rows)), np.tile(rows, 2)))
    halves = [np.tile(part, 2)[order] for part in (x[rows, columns] / 2, columns)]
    edges = np.append(0, 2 * np.count_nonzero(x, axis=1).cumsum())
    matrix = scipy.sparse.csr_array((*halves, edges), x.shape)
    before = matrix.indices.copy()

    model = fit(matrix, solver=solver, n_components=3)

    expected = np.linalg.eigvalsh(np.cov(x - x[0], rowvar=False))[::-1]
    assert_variances(model, expected, 1e-6 if solver == "randomized" else 1e-12)
    assert_allclose(model.mean, x.mean(axis=0), rtol=1e-12)
    assert_array_equal(matrix.indices, before)


@every_solver
@pytest.mark.slow
def test_schedulers_agree(solver, client):
    data = field(60).chunk(time=7, lon=4)
    options = {"sample_dims": "time", "n_components": 4, "solver": solver, "groupby": "time.season"}
    on_cluster = fit(data, **options)
    scores = on_cluster.transform(data).compute()
    assert_allclose(fit(data.compute(), **options).components, on_cluster.components, atol=1e-9)
    for scheduler in ("sync", "threads"):
        with dask.config.set(scheduler=scheduler):
            model = fit(data, **options)
            xr.testing.assert_allclose(model.components, on_cluster.components, atol=1e-9)
            xr.testing.assert_allclose(model.transform(data), scores, atol=1e-9)
