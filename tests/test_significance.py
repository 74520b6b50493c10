"""Rule N, North's rule and the bootstrap: against dense simulations, and on seeded noise."""

import json
import pickle

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from bench.calibration import grid, modes, rates
from bench.calibration.grid import Cell
from helpers import decaying
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import streampca
from streampca import PlanError, fit

FIT = {"sample_dims": "time", "n_components": 3}


def dated(values):
    time = xr.date_range("1900", periods=len(values))
    return xr.DataArray(values, {"time": time, "x": range(values.shape[1])}, ("time", "x"), "v")


def red(m, n, r, seed=0):
    return dated(grid.red(r)(np.random.default_rng(seed), m, n))


def planted(noise, variances, seed=1):
    rng, (m, n) = np.random.default_rng(seed), noise.shape
    patterns = np.linalg.qr(rng.standard_normal((n, len(variances))))[0].T
    return noise + (rng.standard_normal((m, len(variances))) * np.sqrt(variances)) @ patterns


def n_significant(model, *count):
    return int(model.rule_n(*count)["significant"].sum())


@pytest.mark.parametrize(("m", "n", "r"), [(30, 12, 0), (40, 300, 0), (40, 300, 0.8)])
@pytest.mark.slow
def test_rule_n_lies_just_above_the_quantile_of_dense_noise(m, n, r):
    noise = grid.red(r)(np.random.default_rng(0), m, 400 * n).reshape(m, 400, n).swapaxes(0, 1)
    noise = noise - noise.mean(axis=1, keepdims=True)
    values = np.linalg.eigvalsh(noise @ noise.mT)
    expected = np.quantile(values[:, -1] / values.sum(axis=1), 0.95)
    found = np.mean([fit(dated(x), **FIT).rule_n()[0] for x in noise[:5]])
    assert expected < found < 1.35 * expected


@pytest.mark.parametrize(
    "cell",
    [
        Cell("white", (120, 400), "groupby"),
        Cell("red 0.9", (120, 400), "sample_weights"),
        Cell("slow plus weather", (120, 400), "detrend"),
        Cell("slow plus weather", (120, 400), "members"),
        Cell("oscillating", (600, 30), "feature_weights"),
        Cell("band-passed", (600, 30), "standardize"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_rule_n_holds_its_level_and_has_power(cell):
    found = rates.rates(modes.rule_n_trial, cell, 4)
    for name, (low, high) in modes.RULE_N.targets.items():
        assert found[name].answered == 1 and low <= found[name].value <= high, name


@pytest.mark.slow
def test_north_and_the_bootstrap_hold_their_levels_on_red_noise():
    """Taken as independent, such samples are separated 83% of the time, and covered 40%."""
    found = rates.rates(modes.errors_trial, Cell("red 0.9", (240, 20), "detrend"), 30)
    assert found["two equal modes are separated"].value < 0.5
    assert found["the bootstrap covers the variance"].value >= 0.8


NOISES = {
    "heavy tails": lambda rng, m, n: rng.standard_t(3, (m, n)),
    "unequal features": lambda rng, m, n: rng.normal(0, rng.lognormal(0, 0.7, n), (m, n)),
    "stormy winters": lambda rng, m, n: rng.normal(0, 2 + np.cos(np.arange(m))[:, None], (m, n)),
    "random walks": lambda rng, m, n: rng.standard_normal((m, n)).cumsum(axis=0),
    "mixed persistence": lambda rng, m, n: np.hstack(
        [grid.red(r)(rng, m, n // 3) for r in (-0.5, 0.3, 0.9)]
    ),
    "tides": lambda rng, m, n: np.sin(np.arange(m)[:, None] / 2 + rng.uniform(0, 7, n)),
}


@pytest.mark.parametrize("name", NOISES)
def test_rule_n_finds_nothing_in_other_noises(name):
    rng = np.random.default_rng(0)
    for shape in [(90, 600), (400, 24)]:
        assert n_significant(fit(dated(NOISES[name](rng, *shape)), **FIT)) == 0


def test_groups_that_keep_no_time_leave_no_modes():
    noise = red(240, 40, 0.7)
    labels = ("time", np.random.default_rng(0).integers(100, size=240))
    assert n_significant(fit(noise.assign_coords(batch=labels), groupby="batch", **FIT)) == 0


@pytest.mark.parametrize("unit", [1e-120, 1e120])
def test_the_verdict_does_not_depend_on_the_unit(unit):
    data = planted(red(100, 20, 0.7), [50])
    assert_allclose(fit(data * unit, **FIT).rule_n(), fit(data, **FIT).rule_n(), rtol=1e-3)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(2, 14), st.integers(1, 12)),
    rank=st.integers(0, 12),
    options=st.sampled_from([{}, {"groupby": "time.season"}, {"detrend": "time"}]),
)
def test_any_tiny_fit_can_be_judged_and_saved(shape, rank, options):
    rng, time = np.random.default_rng(rank), xr.date_range("2000", periods=shape[1], freq="MS")
    values = rng.standard_normal((*shape[:2], rank)) @ rng.standard_normal((rank, shape[2]))
    data = xr.DataArray(values, {"time": time}, ("member", "time", "x"))
    model = fit(data, sample_dims=["member", "time"], **options)
    assert "NaN" not in model.to_dataset().attrs.get("sampling", "")
    assert n_significant(model) <= min(rank, shape[2] - 1)


def test_chunks_of_unknown_length_are_judged_too():
    x = da.from_array(planted(red(400, 20, 0.8), [200]).values, (200, 20))
    model = fit(x[x[:, 0] > -99], n_components=3)
    assert n_significant(model) == 1
    assert model.bootstrap(model.transform(x[x[:, 0] > -99]), n=2).attrs["block"] > 1


def test_a_season_is_on_its_own_clock():
    cycles = grid.NOISES["oscillating"](np.random.default_rng(0), 480, 500)
    data = dated(cycles).assign_coords(time=xr.date_range("1900", periods=480, freq="MS"))
    winter = {"select": {"time.month": [12, 1, 2]}, **FIT}
    assert n_significant(fit(data, **winter)) == 0
    assert n_significant(fit(planted(data, [200]), **winter)) == 1


def test_persistence_beyond_the_first_samples_is_seen():
    rng = np.random.default_rng(0)
    drift = np.repeat(grid.red(0.5)(rng, 10, 40), 2000, axis=0)
    noise = dated((drift + rng.standard_normal(drift.shape)).astype("f4"))
    assert n_significant(fit(noise, **FIT)) == 0
    assert n_significant(fit(planted(noise, [100]), **FIT)) == 1


def test_a_trend_does_not_hide_behind_its_own_persistence():
    trend = np.outer(np.linspace(-30, 30, 300), np.random.default_rng(0).standard_normal(12))
    assert n_significant(fit(red(300, 12, 0) + trend, **FIT)) == 1


def test_sorted_rows_are_no_series_and_unlabelled_red_noise_is_one():
    rng = np.random.default_rng(0)
    species = np.repeat(rng.standard_normal((3, 20)), 100, axis=0) + rng.standard_normal((300, 20))
    model = fit(species)
    assert n_significant(model) == 2 and "if the samples are independent" in repr(model)
    assert model.bootstrap(model.transform(species), n=2).attrs["block"] == 1
    assert n_significant(fit(red(300, 20, 0.9).values)) == 0


@pytest.mark.parametrize("solver", ["covariance", "gram", "svd", "randomized"])
def test_the_verdict_is_the_same_whatever_the_solver_and_the_chunks(solver, every_cut):
    members = [planted(red(60, 40, 0.7, seed), [400, 90]) for seed in range(3)]
    data = xr.concat(members, "member").where(lambda x: x["x"] != 7)
    options = {"n_components": 2, "groupby": "time.month"}
    whole = fit(data, sample_dims=["member", "time"], **options)
    cut = data.transpose("x", "time", "member").chunk(member=2, time=25, x=15)
    model = fit(cut, sample_dims=["time", "member"], solver=solver, **options)
    assert_allclose(model.rule_n(), whole.rule_n(), rtol=0.01)
    assert_allclose(*(x.north_errors()["effective_samples"] for x in (model, whole)), rtol=0.01)


def test_sparse_data_is_judged_as_dense_data_is():
    x = scipy.sparse.random(300, 40, 0.1, "csr", rng=0)
    sparse, dense = (fit(each, n_components=3).rule_n() for each in (x, x.toarray()))
    assert_allclose(sparse, dense, rtol=0.01)


def test_a_model_keeps_its_verdict_and_no_samples(tmp_path):
    data = planted(red(2000, 30, 0.8), [300, 40])
    model = fit(data, **FIT)
    assert len(pickle.dumps(model)) < data.nbytes / 20
    model.save(tmp_path / "m.nc")
    for kept in (streampca.load(tmp_path / "m.nc"), pickle.loads(pickle.dumps(model))):
        xr.testing.assert_identical(kept.rule_n(level=0.99), model.rule_n(level=0.99))
        xr.testing.assert_identical(kept.north_errors(), model.north_errors())
    assert (model.rule_n(level=0.99) > model.rule_n()).all()
    xr.testing.assert_identical(model.truncate(2).rule_n(), model.rule_n()[:2])


def test_dated_statistics_cannot_tell_until_they_are_given_scores():
    data = planted(red(600, 30, 0.9), [300])
    statistics = streampca.accumulate(data, sample_dims="time")
    model = fit(statistics, n_components=3)
    with pytest.warns(UserWarning, match="Give its scores"):
        assert model.rule_n().isnull().all()
    assert not model.north_errors()["separated"].any()
    assert n_significant(model, model.transform(data)) == 1
    assert n_significant(model, 600) == 3  # What taking them as independent would claim.
    with pytest.raises(PlanError, match="Fit the data itself"):
        fit(statistics, n_components="auto")


def test_a_record_that_is_too_short_gives_nan_and_says_why():
    model = fit(red(4, 3, 0.9), sample_dims="time", n_components=2)
    with pytest.warns(UserWarning, match="so few independent samples"):
        assert model.rule_n().isnull().all()
    trend = red(60, 3, 0) + np.arange(60)[:, None]
    model = fit(trend, sample_dims="time")
    with pytest.warns(UserWarning, match="scores persist so long"):
        found = model.bootstrap(model.transform(trend), n=5)["explained_variance"]
    assert list(found.isnull().all("member")) == [True, False, False]


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: da.from_array(x.astype("f4"), (500, 20)),
        lambda x: iter(np.split(x, 4)),
        streampca.accumulate,
    ],
    ids=["array", "chunks", "batches", "statistics"],
)
def test_auto_keeps_the_modes_behind_a_strong_one(form):
    x = planted(np.random.default_rng(0).standard_normal((2000, 50)), [1000, 10, 5])
    model, expected = fit(form(x), n_components="auto"), np.linalg.eigvalsh(np.cov(x.T))[::-1]
    assert_allclose(model.explained_variance, expected[:3], rtol=1e-5)
    assert model.north_errors()["separated"].all() and "suggested k     3:" in repr(model)


def test_auto_tries_more_modes_while_all_stand_above_noise(tmp_path):
    x = planted(np.random.default_rng(0).standard_normal((150, 400)), np.geomspace(4e4, 200, 40))
    assert streampca.plan(x, n_components="auto").n_components == 32
    for _ in range(2):  # The second goes through both tries' checkpoints.
        model = fit(x, n_components="auto", checkpoint=tmp_path / "state")
        assert_allclose(model.explained_variance, np.linalg.eigvalsh(np.cov(x.T))[:-41:-1])


def test_auto_chooses_among_lazy_modes():
    data = planted(red(24, 60_000, 0.8), [2e6, 2e5]).astype("f4").chunk(x=3000)
    model = fit(data, sample_dims="time", n_components="auto", memory_limit="24MB")
    assert model.components.chunks and model.components.sizes["mode"] == 2


def test_auto_refuses_noise_and_options_that_it_cannot_serve():
    noise = red(200, 20, 0.9)
    with pytest.raises(PlanError, match="no mode above noise: the first has a variance"):
        fit(noise, sample_dims="time", n_components="auto")
    for more in ({"variance_fraction": 0.9}, {"missing": "iterate"}):
        with pytest.raises(PlanError, match="n_components"):
            fit(noise, sample_dims="time", n_components="auto", **more)
    with pytest.raises(PlanError, match="n_components"):
        streampca.mca(noise, noise, sample_dims="time", n_components="auto")


@pytest.mark.slow
def test_commands_choose_k_and_suggest_it(cli, tmp_path):
    planted(red(400, 30, 0.8), [300, 60]).to_netcdf("x.nc")
    flags = ["--sample-dims", "time", "--n-components"]
    assert "2 modes of 400" in cli("fit", "x.nc", "a", *flags, "auto", "--scores", "s").out
    assert "at least 1" in cli("fit", "x.nc", "b", *flags, 1).out
    cli("fit", "x.nc", "c", *flags, 6, "--report", "c.html")
    assert json.loads(cli("info", "c", "--json").out)["suggested_k"] == 2
    assert "2: the modes that stand above noise" in (tmp_path / "c.html").read_text()


def test_a_bootstrap_of_all_the_scores_is_that_of_the_data():
    x = decaying(50, 4)
    model, rng = fit(x), np.random.default_rng(7)
    found = model.bootstrap(model.transform(x, whiten=True), n=3, seed=7)
    for member in range(3):
        values, vectors = np.linalg.eigh(np.cov(x[rng.integers(50, size=50)].T))
        assert_allclose(found["explained_variance"][member], values[::-1])
        assert_allclose(
            found["congruence"][member], abs(np.vecdot(vectors.T[::-1], model.components.values))
        )


def test_the_bootstrap_allows_for_a_scale_that_errs_with_the_variance():
    rng, options = np.random.default_rng(0), {"standardize": True, "n_components": 2}
    draws = rng.standard_normal((300, 400, 1)) + rng.standard_normal((300, 400, 6))
    expected = np.std([np.linalg.eigvalsh(np.corrcoef(x.T))[-1] for x in draws])
    model = fit(draws[0], **options)
    found = model.bootstrap(model.transform(draws[0]))["explained_variance"][:, 0].std()
    assert_allclose(found, expected, rtol=0.2)


def test_persistence_is_known_with_the_scores_and_without():
    data = red(2000, 5, 0.8)
    model = fit(data, **FIT)
    with_scores, without = model.north_errors(model.transform(data)), model.north_errors()
    for found in (with_scores, without):
        assert_allclose(found["effective_samples"], 2000 * 0.36 / 1.64, rtol=0.3)
    assert_allclose(without, model.explained_variance * np.sqrt(2 / 2000))
    assert_allclose(with_scores / without, np.sqrt(2000 / without["effective_samples"]))
