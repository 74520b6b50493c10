"""The scikit-learn estimator."""

import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import assert_up_to_sign, decaying, traced
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import decomposition
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from streampca.sklearn import PCA, TruncatedSVD

X = decaying(120, 9, offset=4)


def unmet(estimator):
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    reason = "its data is wide, so all modes include null ones, whose directions are arbitrary"
    return dict.fromkeys(names if estimator.n_components is None else [], reason)


@parametrize_with_checks(
    [PCA(), PCA(1), PCA(1, whiten=True), TruncatedSVD(1)], expected_failed_checks=unmet
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("n_components", [None, 3, 0.95])
@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("solver", ["auto", "full", "tsqr", "randomized"])
def test_it_matches_scikit_learn(n_components, whiten, solver):
    ours = PCA(n_components, whiten=whiten, svd_solver=solver, random_state=0).fit(X)
    theirs = decomposition.PCA(n_components, whiten=whiten, svd_solver="full").fit(X)
    for name in (
        "components_",
        "mean_",
        "explained_variance_ratio_",
        "singular_values_",
        "noise_variance_",
        "n_components_",
    ):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9)
    assert_allclose(ours.transform(X), theirs.transform(X), atol=1e-9)
    assert_allclose(
        ours.inverse_transform(ours.transform(X)), theirs.inverse_transform(theirs.transform(X))
    )
    if not whiten:
        assert_allclose(ours.score_samples(X), theirs.score_samples(X))


@given(edges=st.sets(st.integers(1, 119), max_size=6))
def test_partial_fit_is_exact_for_any_batches(edges):
    model = PCA(4)
    for batch in np.split(X, sorted({1, 2} | edges)):
        model.partial_fit(batch)
    assert model.n_samples_seen_ == 120
    assert_allclose(model.components_, decomposition.PCA(4).fit(X).components_, atol=1e-9)


@pytest.mark.parametrize("solver", ["auto", "full", "tsqr"])
@pytest.mark.parametrize("first, dtype", [(5, "f8"), (80, "f8"), (80, "f4")])
def test_partial_fit_goes_on_after_fit(solver, first, dtype):
    x = X.astype(dtype)
    model = PCA(4, svd_solver=solver).fit(x[:first])
    model = pickle.loads(pickle.dumps(model)).partial_fit(x[first:100]).partial_fit(x[100:])
    expected = decomposition.PCA(4).fit(x.astype(float))
    assert model.n_samples_ == model.n_samples_seen_ == 120
    assert_allclose(model.components_, expected.components_, atol=1e-9 if dtype == "f8" else 1e-5)
    assert model.fit(x[:50]).partial_fit(x[50:60]).n_samples_ == 60


def test_partial_fit_never_starts_afresh():
    weighted = PCA(2).fit(X, sample_weight=np.ones(120))
    for model in (PCA(2, svd_solver="randomized").fit(X), weighted):
        with pytest.raises(ValueError, match="cannot go on"):
            model.partial_fit(X)
        assert model.n_samples_ == 120


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_the_noise_of_mixed_units_is_that_of_the_other_modes(method):
    x = np.random.default_rng(0).standard_normal((200, 4)) * [1e9, 10, 1, 0.1]
    small = x[:, 1:] - x[:, 1:].mean(axis=0)
    big = x[:, :1] - x[:, :1].mean()
    left = small - big @ np.linalg.lstsq(big, small)[0]
    found = getattr(PCA(n_components=1), method)(x).noise_variance_
    assert_allclose(found, (left**2).sum() / 199 / 3, rtol=1e-6)


def test_in_a_grid_search_with_pandas_output():
    x, y = load_digits(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(PCA(), RidgeClassifier()).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"pca__n_components": [2, 0.95]}, cv=2).fit(x, y)
    assert search.best_params_ == {"pca__n_components": 0.95} and search.best_score_ > 0.8
    assert list(search.best_estimator_[0].transform(x).columns[:2]) == ["pca0", "pca1"]


def test_dask_input_stays_lazy():
    expected = decomposition.PCA(2, whiten=True).fit_transform(X)
    frame = dd.from_pandas(pd.DataFrame(X, columns=list("abcdefghi")), 3)
    for data in (da.from_array(X, (50, 9)), frame):
        model = PCA(2, whiten=True)
        scores = model.fit_transform(data)
        assert isinstance(scores, da.Array) and isinstance(
            model.inverse_transform(scores), da.Array
        )
        assert_up_to_sign(scores.compute().T, expected.T, 1e-9)
    with pytest.raises(ValueError, match="feature names"):
        model.transform(frame[list("bacdefghi")])


ATTRIBUTES = (
    "components_",
    "mean_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
)


@given(seed=st.integers(0, 999), k=st.sampled_from([3, 0.9, "mle"]))
def test_a_weight_is_a_repeat(seed, k):
    w = np.random.default_rng(seed).integers(0, 4, len(X))
    ours = PCA(k, whiten=True).fit(X, sample_weight=w)
    theirs = decomposition.PCA(k, whiten=True, svd_solver="full").fit(X.repeat(w, axis=0))
    for name in (*ATTRIBUTES, "noise_variance_", "n_samples_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9)
    assert_allclose(ours.transform(X), theirs.transform(X), atol=1e-8)
    assert_allclose(ours.model_.explained_variance, theirs.explained_variance_)
    with pytest.raises(ValueError, match="counts repeats"):
        PCA().fit(X, sample_weight=w / w.sum() / 2)


@given(seed=st.integers(0, 999), rank=st.integers(1, 7))
def test_minkas_estimate_is_scikit_learns(seed, rank):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((40, rank)) @ rng.standard_normal((rank, 9)) + rng.random((40, 9)) * 3
    assert PCA("mle").fit(x).n_components_ == decomposition.PCA("mle").fit(x).n_components_


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_it_takes_every_argument_and_keeps_float32(method):
    x = decaying(120, 9, offset=1e4, dtype="f4")
    model = getattr(PCA(**decomposition.PCA(3).get_params()), method)(x)
    assert {getattr(model, name).dtype for name in ATTRIBUTES} == {np.dtype("f4")}
    assert_allclose(
        model.transform(x), decomposition.PCA(3).fit_transform(x.astype(float)), atol=1e-5
    )


@pytest.mark.parametrize(
    "form", [np.asarray, scipy.sparse.csr_array, lambda x: da.from_array(x, 40)]
)
def test_truncated_svd_matches_scikit_learn(form):
    ours, theirs = (
        TruncatedSVD(3).fit(form(X)),
        decomposition.TruncatedSVD(3, algorithm="arpack").fit(X),
    )
    for name in (
        "components_",
        "singular_values_",
        "explained_variance_",
        "explained_variance_ratio_",
    ):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9)
    assert_allclose(ours.transform(form(X)), theirs.transform(X), atol=1e-9)


@pytest.mark.parametrize("offset, dtype", [(1e3, "f4"), (1e8, "f8")])
def test_truncated_svd_far_from_zero(offset, dtype):
    x = (X + offset).astype(dtype)
    ours = TruncatedSVD(1).fit(x)
    expected = (x.astype(float) @ np.linalg.svd(x.astype(float))[2][0]).var()
    assert_allclose(ours.explained_variance_, expected, rtol=1e-4)
    assert_allclose(ours.explained_variance_ratio_, expected / x.var(0, float).sum(), rtol=1e-4)


def test_transform_uses_the_attributes():
    model = PCA(2).fit(X)
    model.components_, model.mean_ = -model.components_[:1], model.mean_ + 1
    assert_allclose(model.transform(X), (X - model.mean_) @ model.components_.T)


def test_a_memory_map_is_never_copied_whole(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f2", (400_000, 50))
    x[:] = np.tile(decaying(4000, 50), (100, 1))
    with traced() as memory:
        PCA(2).fit_transform(x)
    assert memory.peak < x.nbytes * 0.75
