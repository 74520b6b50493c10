"""Iterators of batches."""

import gc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from helpers import assert_variances, calls_of, decaying, field, svd_pca, traced
from numpy.testing import assert_allclose

from streampca import LayoutError, MissingDataError, PlanError, accumulate, fit, merge, plan
from streampca._labels import repeats
from streampca._math import symmetric

X = decaying(300, 8, offset=5)
KINDS = {
    "array": lambda x: x,
    "sparse": scipy.sparse.csr_matrix,
    "table": lambda x: pd.DataFrame(x).rename(columns=str),
}


@pytest.mark.parametrize("kind", KINDS)
def test_batches_give_the_exact_answer(kind):
    batches = (KINDS[kind](part) for part in np.split(X, [1, 1, 120, 299]))
    model = fit(batches, n_components=3, standardize=True)
    assert model.n_samples == 300
    assert_variances(model, svd_pca(X, standardize=True)[0])


def test_a_loader_may_reuse_its_memory():
    class Loader:
        def __iter__(self):
            buffer = np.empty((10, 8))
            for part in np.split(X, 30):
                buffer[:] = part
                yield buffer

    assert_variances(fit(Loader()), svd_pca(X)[0])


def test_labelled_batches_keep_their_analysis_and_their_coverage():
    data = field().assign_coords(area=field()[0].drop_vars("time").fillna(1) ** 2)
    read = {"sample_dims": "time", "groupby": "time.month", "detrend": "time"}
    later = {"feature_weights": "area", "n_components": 3}
    model = fit((data[i : i + 7] for i in range(0, 48, 7)), **read, **later)
    xr.testing.assert_allclose(model.patterns, fit(data, **read, **later).patterns, atol=1e-9)
    past = accumulate((data[i : i + 6] for i in range(0, 24, 6)), **read)
    assert merge([past, accumulate(data[24:], **read)]).count == 48
    with pytest.raises(LayoutError, match="share samples"):
        merge([past, accumulate(data[23:], **read)])


@pytest.mark.slow
def test_too_many_features_need_a_sketch_which_runs_in_bounded_memory(request):
    gc.disable()  # Memory must not wait for the collector.
    request.addfinalizer(gc.enable)
    basis = decaying(20, 4000, power=2, dtype="f4")
    scores = np.random.default_rng(0).standard_normal((5000, 20), "f4")
    options = {"n_components": 3, "memory_limit": "60MB"}
    batches = iter([scores[:50] @ basis, None])
    with pytest.raises(PlanError, match='solver="sketch".*raise memory_limit'):
        fit(batches, **options)
    assert list(batches) == [None]
    with traced() as memory:
        model = fit((x @ basis for x in np.split(scores, 100)), solver="sketch", **options)
    assert memory.peak < 60e6
    expected = svd_pca(scores @ np.linalg.qr(basis.T.astype(float))[1].T)[0]
    assert_allclose(model.explained_variance, expected[:3], rtol=1e-5)
    assert "error_bound" in model.to_dataset() and "sketch" in repr(model)


@pytest.mark.parametrize(
    "batches, options, error, text",
    [
        ([], {}, MissingDataError, "no samples"),
        ([X, X[:, :7]], {}, LayoutError, "In batch 2: .*grids"),
        ([(X, X[:, 0])], {}, LayoutError, "samples alone"),
        ([X, np.where(X > 6, np.nan, X)], {}, MissingDataError, "In batches 1 to 2"),
        (X, {}, LayoutError, r"single vector.*x\[None\]"),
        (X.tolist(), {}, LayoutError, "single vector"),
        ([pd.Series(X[0])], {}, LayoutError, "single vector"),
        (X[0], {}, LayoutError, "single vector or number"),
        ([X], {"checkpoint": "state"}, PlanError, "cannot be resumed"),
        ([X], {"solver": "gram"}, PlanError, "all the data at once"),
        ([X], {"n_components": 9}, PlanError, "more modes"),
        ([X], {"groupby": np.arange(300)}, PlanError, "own labels"),
    ],
)
def test_bad_streams(batches, options, error, text):
    with pytest.raises(error, match=text):
        fit(iter(batches), **options)


def on(dim, labels, **others):
    return xr.DataArray(X, {dim: labels, **others}, (dim, "feature"))


DATES, NAMES = pd.date_range("2000", periods=300), [f"cell {i}" for i in range(300)]
LABELLED = {
    "dates": on("time", DATES),
    "steps": on("time", np.arange(300)),
    "names": on("obs", NAMES),
    "a column of dates": on("row", np.arange(300), day=("row", DATES)),
    "a column of ids": pd.DataFrame(X).rename(columns=str).assign(cell_id=NAMES),
    "an index of ids": pd.DataFrame(X, pd.RangeIndex(1, 301, name="id")),
}


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("kind", LABELLED)
def test_batches_that_repeat_a_sample_are_refused(kind):
    data = LABELLED[kind]
    assert_variances(fit(iter([data[200:], data[:90], data[90:200]])), svd_pca(X)[0])
    with pytest.raises(LayoutError, match="In batch 3: The sample at .*count twice"):
        fit(iter([data[:100], data[200:], data[99:200]]))


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize(
    "label",
    [
        lambda x, i: pd.DataFrame(x, np.arange(100) + 7 * (i % 2)),
        lambda x, i: xr.DataArray(x, {"obs": np.arange(100).astype(str)}, ("obs", "var")),
        lambda x, i: xr.DataArray(x, {"step": np.arange(100)}, ("step", "x")),
        lambda x, i: xr.DataArray(x, {"time": DATES[:100], "member": i}, ("time", "x")),
        lambda x, i: pd.DataFrame(x).rename(columns=str).assign(kind=["a", "b"] * 50),
    ],
)
def test_row_numbers_classes_and_members_repeat_no_sample(label):
    batches = (label(part, i) for i, part in enumerate(np.split(X, 3)))
    assert_variances(fit(batches), svd_pca(X)[0])


def test_labels_are_compared_jointly_and_in_bounded_memory(monkeypatch):
    data = xr.DataArray(
        X.reshape(3, 100, 8), {"member": [4, 5, 6], "time": DATES[:100]}, ("member", "time", "x")
    )
    tiles = [data[:2, :50], data[2:, 50:], data[:2, 50:], data[2:, :50]]
    assert_variances(fit(iter(tiles), feature_dims="x"), svd_pca(X)[0])
    monkeypatch.setattr(repeats, "_MOST_KEYS", 64)
    kept = calls_of(monkeypatch, repeats.SeenSamples, "_keep")
    with pytest.raises(LayoutError, match="member=5"):
        fit(iter([*tiles, data[1:2]]), feature_dims="x")
    assert sum(map(len, kept[0][0]._runs)) <= 64


def test_planning_consumes_nothing():
    batches = iter([X])
    with pytest.raises(PlanError, match="without consuming"):
        plan(batches)
    assert next(batches) is X


def test_partial_fit_solves_only_when_asked(monkeypatch):
    pytest.importorskip("sklearn")
    from streampca.sklearn import PCA

    solves, model = calls_of(monkeypatch, symmetric, "leading"), PCA(3)
    for part in np.split(X[:200], 20):
        model.partial_fit(part)
    assert not solves and model.n_samples_seen_ == 200
    assert_allclose(model.explained_variance_, svd_pca(X[:200])[0][:3])
    assert model.transform(X).shape == (300, 3) and len(solves) == 1
    assert_allclose(model.partial_fit(X[200:]).explained_variance_, svd_pca(X)[0][:3])
