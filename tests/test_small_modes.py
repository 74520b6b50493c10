"""Every kept mode is right to 1% of itself, or is null, or the fit is refused."""

import json
from decimal import Decimal, localcontext

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from helpers import SOLVERS, calls_of, cut_finely, decaying, svd_pca, without_cache
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from test_lazy_model import fit_lazily

from streampca import PlanError, accumulate, fit, load, merge
from streampca._locations.locate import locate
from streampca._math import moments, probes
from streampca._store.checkpoint import Checkpoint, discard_checkpoint

pytestmark = pytest.mark.filterwarnings("error")
every_solver = pytest.mark.parametrize("solver", SOLVERS)
every_float = pytest.mark.parametrize("dtype", ["f4", "f8"])


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def exact_variances(x):
    """Jacobi's eigenvalue method on the covariance, in 80 digits. For a few features only."""
    with localcontext(prec=80):
        z = np.vectorize(lambda value: Decimal(float(value)), "O")(x)
        z -= z.sum(axis=0) / len(z)
        a = z.T @ z / (len(z) - 1)
        for p, q in [*zip(*np.triu_indices(len(a), 1))] * 8:
            if a[p, q]:
                theta = (a[q, q] - a[p, p]) / (2 * a[p, q])
                t = Decimal(1).copy_sign(theta) / (abs(theta) + (theta**2 + 1).sqrt())
                turn = np.array([[1, t], [-t, 1]]) / (t**2 + 1).sqrt()
                a[:, [p, q]] = a[:, [p, q]] @ turn
                a[[p, q]] = turn.T @ a[[p, q]]
                a[p, q] = a[q, p] = 0
    return np.sort(a.diagonal().astype(float))[::-1]


def graded(m, n, decades, dtype="f8", seed=0):
    rotation = np.linalg.qr(noise(n, min(m, n), seed=seed + 1))[0].T
    sizes = np.logspace(0, -decades, min(m, n))
    return (noise(m, len(sizes), seed=seed) * sizes @ rotation).astype(dtype)


def found(model):
    return model._metadata.diagnostics


def assert_modes(model, expected, rank=None, rtol=1e-2):
    variance = model.explained_variance.values
    rank = min(rank or len(variance), len(variance))
    assert_allclose(variance[:rank], expected[:rank], rtol=rtol)
    assert_array_equal(variance[rank:], 0)


@every_solver
@every_float
@pytest.mark.parametrize("largest", [1e9, 1e18])
@pytest.mark.parametrize("has_copy", [False, True])
def test_mixed_units(solver, dtype, largest, has_copy):
    x = (noise(100, 4) @ (np.eye(4) + 0.5) * [10, largest, 1, 0.01]).astype(dtype)
    if has_copy and solver != "covariance" and largest > 1e9:
        x[:, 1] /= 1e7  # To the SVD, the difference of the copies is a mode of rounding.
    x = np.c_[x, x[:, 1]] if has_copy else x
    model = fit(x, solver=solver)
    assert_modes(model, exact_variances(x), 4, rtol=1e-4)
    if solver in ("covariance", "svd"):
        assert found(model)["reads"] == 1
    if not has_copy:
        assert_allclose(np.cov(model.transform(x, whiten=True).T), np.eye(4), atol=1e-3)


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_mixed_units_with_few_modes_cost_no_read(solver):
    x = decaying(60, 200) * np.repeat([1e9, 1], [2, 198])
    x = x if solver == "gram" else np.tile(x, (5, 1)) + noise(300, 200)
    model = fit(x, n_components=5, solver=solver)
    assert_modes(model, svd_pca(x)[0], rtol=1e-4)
    assert found(model)["reads"] == 1 + (solver == "gram")


def test_copies_so_large_that_their_rounding_hides_a_mode_are_refused():
    x = noise(40, 3) * [1e18, 1, 1]
    with pytest.raises(PlanError, match="n_components=1 .*standardize=True"):
        fit(np.c_[x, x[:, 0]], solver="svd")


def test_a_mode_hidden_between_two_large_features_is_found():
    x = noise(200, 4) * [1e6, 1, 1, 1]
    x = np.c_[x, x[:, 0] + 30 * noise(200, seed=1)].astype("f4")
    assert_modes(fit(x, n_components=2), svd_pca(x)[0])


def test_each_variable_has_its_own_rounding():
    clock = 1_700_000_000 + np.random.default_rng(0).integers(0, 9, 50)
    large = (1e5 * noise(50)).astype("f4")
    model = fit(xr.Dataset({"large": ("t", large), "clock": ("t", clock)}))
    assert_modes(model, svd_pca(np.c_[large, clock])[0])


@given(
    seed=st.integers(0, 999),
    solver=st.sampled_from(SOLVERS),
    shape=st.sampled_from([(200, 12), (12, 200), (30, 25)]),
    dtype=st.sampled_from(["f4", "f8"]),
    share=st.floats(0, 1),
    k=st.sampled_from([None, 5, 10]),
)
def test_any_spectrum(seed, solver, shape, dtype, share, k):
    x = graded(*shape, share * (4.5 if dtype == "f4" else 11), dtype, seed)
    model = fit(da.from_array(x, (70, 70)), solver=solver, n_components=k)
    assert_modes(model, svd_pca(x)[0], shape[0] - 1)


def deficient(kind, m, n, dtype):
    """Return the data and its rank."""
    x = noise(m, n).astype(dtype)
    if kind == "copies and sums":
        x[:, 0], x[:, 1], x[:, 2] = x[:, 3], x[:, 4] + x[:, 5], 7
        return x + 280, min(n - 3, m - 1)
    if kind == "product":
        return x[:, :3] @ noise(3, n, seed=1).astype(dtype), 3
    if kind == "repeated samples":
        return x[np.arange(m) % 5] + 10, 4
    return np.eye(n, dtype=dtype)[np.arange(m) ** 2 % 11], 5


@every_solver
@every_float
@pytest.mark.parametrize("kind", ["copies and sums", "product", "repeated samples", "indicators"])
@pytest.mark.slow
def test_null_modes_are_zero_and_cost_no_second_fit(solver, dtype, kind, monkeypatch):
    cut_finely(monkeypatch)
    x, rank = deficient(kind, *((30, 90) if solver == "gram" else (600, 12)), dtype)
    for k in (None, 11):
        model = fit(x, solver=solver, n_components=k)
        assert_modes(model, svd_pca(x)[0], rank, rtol=1e-4)
        assert "redone" not in found(model)
        assert found(model)["reads"] <= {"gram": 2, "randomized": 3}.get(solver, 1)


@pytest.mark.parametrize("kind", ["copies and sums", "product"])
@pytest.mark.parametrize("shape", [(3000, 300), (60, 20_000)])
def test_nor_in_larger_data(kind, shape):
    x, rank = deficient(kind, *shape, "f4")
    model = fit(x)
    assert np.count_nonzero(model.explained_variance) == rank
    assert found(model)["reads"] == 1 + (shape[0] < shape[1])


@pytest.mark.parametrize("form", ["sparse", "integers", "stored", "batches", "lazy"])
def test_nor_by_other_routes(form, tmp_path):
    x = np.eye(40, dtype="f4")[np.random.default_rng(0).integers(40, size=900)]
    if form == "stored":
        accumulate(x[:400]).save(tmp_path / "first.nc")
        model = fit(merge([load(tmp_path / "first.nc"), accumulate(x[400:], solver="svd")]))
    elif form == "lazy":
        x = np.tile(x.T, (2, 1))
        model = fit_lazily(x, n_components=45, solver="gram")
    else:
        forms = {"sparse": scipy.sparse.csr_array(x), "integers": x.astype("i1")}
        model = fit(forms.get(form, iter(np.split(x, 3))))
    assert_modes(model, svd_pca(x)[0], 39, rtol=1e-5)
    assert found(model)["reads"] <= 1


@pytest.mark.parametrize("solver", [*SOLVERS, "lazy"])
def test_a_small_mode_is_not_called_null(solver):
    x = noise(300, 6)
    x = np.c_[x, x[:, 0] + 1e-5 * noise(300, seed=1)].astype("f4")
    model = fit_lazily(x, solver="gram") if solver == "lazy" else fit(x, solver=solver)
    assert_modes(model, svd_pca(x)[0])
    assert ("redone" in found(model)) == (solver != "svd")
    assert_allclose(model.transform(x, whiten=True).std("sample", ddof=1), 1, rtol=1e-2)


@pytest.mark.parametrize("dtype, decades, reads", [("f4", 45, 4), ("f8", 110, 3)])
def test_few_small_modes_of_wide_data(dtype, decades, reads):
    x = graded(100, 300, decades, dtype)
    model = fit(x, n_components=10, solver="gram", standardize=True)
    assert_modes(model, svd_pca(x, standardize=True)[0])
    assert found(model)["reads"] == reads


def test_a_fit_of_few_modes_keeps_no_probes(monkeypatch):
    made, x = calls_of(monkeypatch, probes, "of"), decaying(3000, 40, dtype="f4")
    assert found(fit(x, n_components=10))["reads"] == 1 and not made
    assert found(fit(np.c_[x, x[:, 0]]))["reads"] == 1 and made


def test_a_second_fit_resumes_from_its_checkpoint(tmp_path, monkeypatch, short_segments):
    cut_finely(monkeypatch)
    without_cache(monkeypatch)
    x, record = graded(500, 8, 4, "f4"), Checkpoint.record

    def record_then_stop(checkpoint, *entry):
        record(checkpoint, *entry)
        if (tmp_path / "redo-auto.checkpoint.json").exists():
            raise KeyboardInterrupt

    data = xr.DataArray(x).chunk(dim_0=100)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "record", record_then_stop)
        fit(data, checkpoint=tmp_path)
    done = json.loads((tmp_path / "redo-auto.checkpoint.json").read_text())["done"]
    slabs = calls_of(monkeypatch, moments, "centre")
    model = fit(data, checkpoint=tmp_path)
    assert done == {"pass-1": 2}
    assert {slab.precision for (slab,) in slabs} == {"float64"}
    assert sum(len(slab.stored) for (slab,) in slabs) == 300
    assert_modes(model, svd_pca(x)[0], rtol=1e-6)
    discard_checkpoint(locate(tmp_path))
    assert not tmp_path.exists()


def test_a_second_fit_runs_on_a_cluster(client):
    x = graded(300, 8, 4, "f4")
    model = fit(da.from_array(x, (100, 8)))
    assert_modes(model, svd_pca(x)[0], rtol=1e-6)
    assert found(model)["reads"] == 2 and "float32" in found(model)["redone"]


def test_what_cannot_be_fitted_again_is_refused_with_a_way_out():
    x = graded(300, 8, 4, "f4")
    with pytest.raises(PlanError, match='n_components=4 .*standardize=True.*precision="double"'):
        fit(accumulate(x))
    assert_modes(fit(accumulate(x), n_components=4), svd_pca(x)[0])
    assert_modes(fit(accumulate(x, precision="double")), svd_pca(x)[0])
    assert_modes(fit(iter(np.split(x, 3))), svd_pca(x)[0])

    x = graded(300, 8, 10)
    with pytest.raises(PlanError, match='read the data again with solver="svd"'):
        fit(iter(np.split(x, 3)))
    assert_modes(fit(iter(np.split(x, 3)), solver="svd"), svd_pca(x)[0])

    x = noise(20, 300) * np.repeat([1e9, 1], [2, 298])
    with pytest.raises(PlanError, match="n_components=2 .*standardize=True"):
        fit_lazily(x, n_components=3, solver="gram")


@pytest.mark.parametrize("route", ["covariance", "gram", "lazy", "statistics", "batches"])
def test_float32_steps_far_from_zero_keep_their_accuracy(route):
    x, options = (3e4 + noise(60, 10)).astype("f4"), {"preprocess": "log1p"}
    model = {
        "lazy": lambda: fit_lazily(x, solver="gram", **options),
        "statistics": lambda: fit(accumulate(x, **options)),
        "batches": lambda: fit(iter(np.split(x, 3)), **options),
    }.get(route, lambda: fit(x, solver=route, **options))()
    variance, _, scores = svd_pca(np.log1p(x.astype(float)))
    assert_modes(model, variance, rtol=1e-6)
    assert_allclose(abs(model.transform(x)), abs(scores), atol=1e-10)


def test_steps_on_ordinary_counts_are_done_once():
    counts = np.random.default_rng(0).poisson(np.geomspace(0.1, 50, 30), (400, 30)).astype("f4")
    model = fit(counts, preprocess="log1p", n_components=5)
    assert_modes(model, svd_pca(np.log1p(counts.astype(float)))[0], rtol=1e-6)
    assert found(model)["reads"] == 1


@every_solver
@pytest.mark.parametrize(
    "options", [{"missing": "fill_mean"}, {"detrend": "t"}, {"base_period": {"t": slice(0, 20)}}]
)
def test_integers_far_from_zero_keep_their_accuracy(solver, options):
    x = xr.DataArray(np.random.default_rng(0).integers(0, 8, (60, 5)), {"t": range(60)}, ("t", "x"))
    near, far = (fit(x + offset, solver=solver, **options) for offset in (0, 10**15))
    assert_modes(far, near.explained_variance.values, rtol=1e-11)
