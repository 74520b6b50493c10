"""The algebra of the statistics, against NumPy's least squares."""

from functools import reduce

import numpy as np
import pytest
import scipy.sparse
from helpers import anomalies, calls_of, decaying, field
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from streampca import fit
from streampca._math import moments as moments_module
from streampca._math.baseline import Baseline
from streampca._math.eigen import eigh
from streampca._math.features import FeatureMoments, measure
from streampca._math.moments import Moments
from streampca._math.regression import Regression
from streampca._math.scatter import RFactor, Scatter
from streampca._math.slab import Samples, Slab

M, N = 60, 4
designs = {
    "seed": st.integers(0, 2**32 - 1),
    "cuts": st.sets(st.integers(1, M - 1), max_size=8),
    "n_groups": st.sampled_from([1, 3]),
    "p": st.integers(0, 3),
    "is_weighted": st.booleans(),
}


def make(seed, n_groups, p, is_weighted):
    rng = np.random.default_rng(seed)
    samples = Samples(
        rng.permutation(M) % n_groups if n_groups > 1 else None,
        rng.normal(100, size=(M, p)) if p else None,
        rng.uniform(0.1, 5, M) if is_weighted else None,
    )
    trend = samples.covariates @ rng.normal(size=(p, N)) * 1e3 if p else 0
    return rng.normal(1e6, size=(M, N)) + trend, samples


def slabs(x, samples, cuts):
    return [Slab(x[rows], samples=samples.take(rows)) for rows in np.split(range(M), sorted(cuts))]


def as_matrix(scatter):
    return scatter.times(np.eye(N), np.ones(N, bool))


def weighted_scatter(residuals, weight):
    return residuals.T @ (residuals if weight is None else residuals * weight[:, None])


@pytest.mark.parametrize("form", [Scatter, RFactor])
@given(**designs)
def test_moments_do_not_depend_on_slabs_or_tasks(form, seed, cuts, n_groups, p, is_weighted):
    x, samples = make(seed, n_groups, p, is_weighted)
    residuals, parts = anomalies(x, *samples[:3]), slabs(x, samples, cuts)

    in_tasks = reduce(Moments.merge, (Moments.of([slab], form) for slab in parts))

    for total in (in_tasks, Moments.of(parts, form)):
        baseline = total.baseline(n_groups)
        assert total.counts.n_complete == M
        assert_allclose(x - baseline.at(samples, x), residuals, rtol=0, atol=1e-7)
        expected = weighted_scatter(residuals, samples.weight)
        assert_allclose(as_matrix(total.about(baseline)), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("form", [Scatter, RFactor])
@given(**designs)
def test_moments_give_the_scatter_about_any_baseline(form, seed, cuts, n_groups, p, is_weighted):
    x, samples = make(seed, n_groups, p, is_weighted)
    total = Moments.of(slabs(x, samples, cuts), form)
    of_base_period = Moments.of(slabs(x, samples, [40])[:1]).baseline(n_groups)
    zero = Baseline(np.zeros((n_groups, N)), np.zeros((p, N)), np.zeros(p))
    for baseline in (of_base_period, zero):
        expected = weighted_scatter(x - baseline.at(samples, x), samples.weight)
        assert_allclose(as_matrix(total.about(baseline)), expected, atol=1e-8 * expected.max())


@given(**designs)
def test_each_feature_is_regressed_on_the_samples_it_has(seed, cuts, n_groups, p, is_weighted):
    x, samples = make(seed, n_groups, p, is_weighted)
    x[np.random.default_rng(seed).random(M) < 0.2, 1] = x[:20, 2] = np.nan

    parts = (measure(slab)[0] for slab in slabs(x, samples, cuts))
    total = reduce(FeatureMoments.merge, parts)

    found = x - total.baseline(n_groups).at(samples, x)
    for column, there in enumerate(~np.isnan(x).T):
        residuals = anomalies(x[there, column, None], *samples.take(there)[:3])
        squares = weighted_scatter(residuals, samples.take(there).weight)
        assert_allclose(found[there, column], residuals[:, 0], rtol=0, atol=1e-7)
        assert_allclose(total.squares[column], squares[0, 0], rtol=1e-8)


def test_merging_modifies_neither_side():
    x, samples = make(0, 3, 2, True)
    a, b = (Moments.of([slab]) for slab in slabs(x, samples, [2]))
    first, second = a.merge(b), a.merge(b)
    assert np.array_equal(first.scatter.matrix, second.scatter.matrix)
    assert all(map(np.array_equal, first.regression.means, second.regression.means))


def test_many_sparse_slabs_in_one_task_agree_with_numpy():
    x = scipy.sparse.random_array((1500, 40), density=0.01, rng=0).toarray()
    total = Moments.of(Slab(scipy.sparse.csr_array(rows)) for rows in np.split(x, 300))
    assert_allclose(total.scatter.matrix / 1499, np.cov(x.T), rtol=0, atol=1e-15)


def test_ordinary_float32_is_not_multiplied_twice(monkeypatch):
    redone = calls_of(monkeypatch, Slab, "in_float64")
    x = decaying(40_000, 64, offset=280, dtype="f4")
    Moments.of(Slab(rows, "float32") for rows in np.split(x, 10))
    assert redone == []


def test_tiny_slabs_reach_the_merges_within_and_between_tasks(monkeypatch):
    from helpers import cut_finely

    cut_finely(monkeypatch)
    between, within = (calls_of(monkeypatch, each, "merge") for each in (Moments, Regression))
    tasks = calls_of(monkeypatch, moments_module, "_merge_in_place")
    data = field().chunk(time=9)
    fit(data, sample_dims="time", groupby="time.season", detrend="time", solver="covariance")
    assert len(tasks) == 5 and len(between) == 4 and len(within) > 12


@given(seed=st.integers(0, 999), is_complex=st.booleans(), k=st.sampled_from([None, 2]))
def test_eigh_solves_generalised_and_complex_problems(seed, is_complex, k):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, 2, 5, 9))
    roots = real + 1j * imaginary if is_complex else real
    a, b = roots @ roots.conj().mT
    values, vectors = eigh(np.tril(a), np.tril(b), k)
    expected = np.sort(np.linalg.eigvals(np.linalg.solve(b, a)).real)[::-1]
    assert_allclose(values, expected[:k], rtol=1e-9)
    assert_allclose(a @ vectors.T, b @ vectors.T * values, atol=1e-9 * values[0])
    assert_allclose(vectors.conj() @ b @ vectors.T, np.eye(len(values)), atol=1e-9)
