"""New data on a model: about another baseline, and with gaps."""

import warnings

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from climate import design_of, globe
from helpers import CountingStore, decaying, to_zarr, traced
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from test_lazy_model import fit_lazily

import streampca
from streampca import LayoutError, MissingDataError, PlanError, fit, load, mca, open_data
from streampca._matrix import gappy
from streampca._run import scheduler

DATA, FIT = globe(), {"sample_dims": "time", "n_components": 3}
pytestmark = pytest.mark.filterwarnings("ignore:.*filled with the mean")


def with_gaps(x, share, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def by_lstsq(model, anomalies):
    """Regress each sample's values in z on the components."""
    k, factor = len(model.explained_variance), model._modes.factor
    vectors = model.components.values.reshape(k, -1).T
    z = np.reshape(np.asarray(anomalies), (len(anomalies), -1)) * factor
    return np.array([np.linalg.lstsq(vectors[ok], x[ok])[0] for x, ok in zip(z, ~np.isnan(z))])


@settings(max_examples=16)
@given(
    seed=st.integers(0, 99),
    k=st.sampled_from([1, 2, 12]),  # Few modes are summed as triangles, and more as bits.
    share=st.sampled_from([0.01, 0.3]),  # Fewer gaps than modes, or more.
    chunks=st.tuples(st.integers(20, 40), st.integers(45, 150)),
    standardize=st.booleans(),
)
def test_scores_are_those_of_lstsq(seed, k, share, chunks, standardize):
    x = decaying(40, 150, seed, offset=280)
    x[:, 7], x[:, 40] = np.nan, 3
    model = fit(x, n_components=k, standardize=standardize, feature_weights=np.arange(150.0))
    new = with_gaps(x, share, seed)
    found = model.transform(da.from_array(new, chunks), missing="least_squares")
    assert_allclose(found, by_lstsq(model, new - model.mean.values), atol=1e-6)


@pytest.mark.parametrize("method", [fit, fit_lazily])
def test_a_model_that_filled_gaps_does_not_shrink_scores(method):
    data = DATA.copy(data=with_gaps(DATA.values, 0.1)).chunk(lat=2)
    model = method(data, **FIT, missing="fill_mean", solver="gram")
    anomalies = (data - model.mean).compute()
    vectors = model.components.values.reshape(3, -1)
    z = anomalies.values.reshape(len(data), -1)
    expected = [np.linalg.lstsq(vectors.T[ok], x[ok])[0] for x, ok in zip(z, ~np.isnan(z))]
    assert_allclose(model.transform(data), expected, atol=1e-7)
    filled = np.nan_to_num(z) @ np.nan_to_num(vectors).T
    assert_allclose(model.transform(data, missing="fill_mean"), filled, atol=1e-9)
    with pytest.warns(UserWarning, match='missing="least_squares"'):
        is_lost = model.transform(data, missing="nan").isnull().values[:, 0]
    assert_array_equal(is_lost, np.isnan(z).sum(axis=1) > 2)
    smooth = model.inverse_transform(model.transform(data))
    assert_allclose(model.reconstruct(data), smooth, atol=1e-9)


def test_rotated_modes_and_sparse_data():
    x = np.maximum(decaying(60, 200), 0.05) - 0.05
    rotated, new = fit(x, n_components=3).promax(3).flip(2), with_gaps(x, 0.01)
    expected = by_lstsq(rotated, new - rotated.mean.values)
    for data in (new, scipy.sparse.csr_array(new)):
        assert_allclose(rotated.transform(data, missing="least_squares"), expected, atol=1e-8)


def test_with_all_modes_a_gap_takes_its_conditional_mean():
    x = decaying(500, 12)
    model, new = fit(x), with_gaps(x[:30], 0.2)
    covariance, expected = np.cov(x.T), new - x.mean(axis=0)
    for row, gap in zip(expected, np.isnan(new)):
        row[gap] = covariance[gap][:, ~gap] @ np.linalg.solve(covariance[~gap][:, ~gap], row[~gap])
    found = model.reconstruct(new, missing="least_squares") - x.mean(axis=0)
    assert_allclose(found, expected, atol=1e-3 * x.std())


@pytest.mark.parametrize("k", [10, None])
def test_few_values_give_no_wild_scores_and_an_outlier_keeps_its_own(k):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((90, 200)).cumsum(axis=1).astype("f4")  # Neighbours are alike.
    model, new = fit(x[:40], n_components=k), x[40:].copy()
    new[np.arange(200) > np.arange(50)[:, None]] = np.nan
    with pytest.warns(UserWarning, match="too few values"):
        found = model.transform(new, missing="least_squares", whiten=True)
    assert abs(found[:, :10]).max() < 6
    assert abs(by_lstsq(model.truncate(10), new - model.mean.values)).max() > 1e3

    outliers = with_gaps(30 * x[40:], 0.1)
    with warnings.catch_warnings(action="ignore"):
        found = model.truncate(10).transform(outliers, missing="least_squares")
    assert_allclose(found, by_lstsq(model.truncate(10), outliers - model.mean.values), atol=1e-2)


def test_hundreds_of_modes_take_little_memory():
    x = decaying(600, 300, power=0.5)
    model, new = fit(x), da.from_array(with_gaps(x, 0.01), (600, 100))
    with traced() as memory:
        model.transform(new, missing="least_squares").compute()
    assert memory.peak < 30e6  # Each chunk's normal equations would take 216 MB.


def test_sums_that_have_no_room_refuse_only_gaps(monkeypatch):
    monkeypatch.setattr(gappy, "_SMALL_RECORD", 0)
    model = fit(DATA, **FIT)
    monkeypatch.setattr(scheduler, "MEMORY_LIMIT", 1000)
    assert_allclose(model.transform(DATA, missing="least_squares"), model.transform(DATA))
    with pytest.raises(PlanError, match="Truncate the model"):
        model.transform(DATA.where(DATA.lon > 0), missing="least_squares")


def test_other_analyses_keep_to_plain_products():
    data = DATA.copy(data=with_gaps(DATA.values, 0.1))
    left = mca(data, DATA**2, **FIT, missing="fill_mean").left
    expected = ((data - data.mean("time")) * left.components).sum(["lat", "lon"])
    assert_allclose(left.transform(data), expected, atol=1e-9)


def own_anomalies(data, base=None, sample_weights=None, **terms):
    x, design = data.values.reshape(len(data), -1).copy(), design_of(data, **terms)
    root = np.sqrt(data[sample_weights].values if sample_weights else np.ones(len(x)))
    for column in x.T:
        used = ~np.isnan(column) & (True if base is None else base)
        fitted = np.linalg.lstsq((design * root[:, None])[used], (column * root)[used])[0]
        column -= design @ fitted if used.any() else np.nan
    return x


@settings(max_examples=8)
@given(
    terms=st.fixed_dictionaries(
        {
            "groupby": st.sampled_from([None, "time.season"]),
            "detrend": st.sampled_from([None, "time"]),
            "harmonics": st.sampled_from([0, 1]),
            "covariates": st.sampled_from([(), ("gmst",)]),
            "sample_weights": st.sampled_from([None, "trust"]),
        }
    ),
    has_base=st.booleans(),
)
def test_its_own_baseline_is_the_same_regression_on_the_new_data(terms, has_base):
    period = {"time": slice("1999", "2000")} if has_base else None
    model = fit(DATA, **FIT, **terms, base_period=period, standardize=True)
    new = DATA + 0.1 * globe(seed=1).values
    new[:, 4, 4] = new[:70, 0, 3] = new[5, 3, 3] = np.nan
    expected = own_anomalies(new, new.time.dt.year.values < 2001 if has_base else None, **terms)
    moved = new.isel(lat=slice(None, None, -1)).transpose("lon", ...).chunk(time=70, lat=3)
    found = model.transform(moved, baseline="own", missing="least_squares")
    assert_allclose(found, by_lstsq(model, expected), atol=1e-6)


@pytest.mark.parametrize("method", [fit, fit_lazily])
def test_a_shift_and_new_groups_vanish_and_anomalies_need_no_labels(method):
    data = DATA.assign_coords(batch=("time", np.arange(120) % 3))
    data = xr.Dataset({"a": data, "b": data[:, 0].drop_vars("lat") ** 2})
    model = method(data, **FIT, groupby="batch", detrend="time", solver="gram")
    expected, shift = model.transform(data), 7.0 * data.batch
    new = (data + shift).assign_coords(batch=data.batch + 10)
    assert_allclose(model.transform(new, baseline="own"), expected, atol=1e-7)
    rebuilt = model.reconstruct(new, baseline="own") - shift.drop_vars("batch")
    assert_allclose(rebuilt["a"], model.reconstruct(data)["a"], atol=1e-7)

    baseline = model.inverse_transform(0 * expected)
    anomalies = (data - baseline).drop_vars(["time", "batch"])
    assert_allclose(model.transform(anomalies, baseline="none"), expected, atol=1e-7)
    smooth = model.reconstruct(anomalies, baseline="none")["a"]
    assert_allclose(smooth, (model.reconstruct(data) - baseline)["a"], atol=1e-7)


def test_its_own_baseline_takes_one_more_read(tmp_path):
    store = CountingStore(to_zarr(DATA, tmp_path / "z.zarr", time=40, lat=3), "z")
    data = xr.open_zarr(store, consolidated=False)["z"]
    scores = fit(DATA, **FIT, groupby="time.month").transform(data, baseline="own")
    assert len(store.reads) == 6
    scores.compute()
    assert len(store.reads) == 12


def test_the_guard_allows_what_another_baseline_makes_right():
    data = DATA.assign_attrs(units="K", long_name="SST")
    model = fit(data, **FIT)
    celsius = (data - 273.15).assign_attrs(units="degC")
    anomalies = (data - data.mean("time")).assign_attrs(units="degC", long_name="SST anomaly")
    for new, baseline in ((celsius, "own"), (anomalies, "own"), (anomalies, "none")):
        assert_allclose(model.transform(new, baseline=baseline), model.transform(data), atol=1e-9)
        with pytest.raises(LayoutError, match='baseline="own"'):
            model.transform(new)
    with pytest.raises(LayoutError, match='baseline="none"'):
        model.transform(anomalies.assign_attrs(units="K"))
    with pytest.raises(LayoutError, match="'degF', but was fitted in 'K'"):
        model.transform(data.assign_attrs(units="degF"), baseline="own")
    with pytest.raises(LayoutError, match=r"Convert it\.$"):
        fit(data, **FIT, preprocess="sqrt").transform(celsius, baseline="own")


def test_baselines_that_cannot_be_had():
    monthly = fit(DATA, **FIT, groupby="time.month", base_period={"time": slice("1999", "2000")})
    with pytest.raises(LayoutError, match="cannot fit the model's terms.*base_period"):
        monthly.transform(DATA[70:], baseline="own")
    with pytest.raises(MissingDataError, match="would leave no anomalies"):
        fit(DATA, **FIT, groupby="time.month").transform(DATA[:30:3], baseline="own")
    with pytest.raises(LayoutError, match="more than one sample"):
        monthly.transform(DATA[0], baseline="own")
    with pytest.raises(PlanError, match="would preprocess them"):
        fit(DATA, **FIT, preprocess="sqrt").transform(DATA, baseline="none")
    with pytest.raises(PlanError, match="missing must be one of 'least_squares'"):
        monthly.transform(DATA, missing="iterate")
    with pytest.warns(UserWarning, match="weighs them equally"):
        fit(DATA, **FIT, sample_weights=DATA.trust.values).transform(DATA, baseline="own")


def test_the_commands_agree_with_python(cli, tmp_path):
    data = DATA.copy(data=with_gaps(DATA.values, 0.05))
    to_zarr(data, "x.zarr", time=50)
    options = ("--sample-dims", "time", "--n-components", 3, "--solver", "gram")
    cli("fit", "x.zarr", "m.nc", *options, "--missing", "fill_mean", "--scores", "s.nc")
    model = load("m.nc")
    assert_allclose(open_data("s.nc"), by_lstsq(model, data - model.mean), atol=1e-7)

    to_zarr(data + 5, "warm.zarr", time=50)
    job = "command: transform\nmodel: m.nc\ninput: warm.zarr\noutput: own.nc\n"
    (tmp_path / "job.yaml").write_text(job + "baseline: own\nmissing: fill_mean\n")
    cli("run", "job.yaml")
    assert_allclose(open_data("own.nc"), model.transform(data, missing="fill_mean"), atol=1e-9)
    said = cli("reconstruct", "m.nc", "x.zarr", "r.nc", "--missing", "iterate", status=2).err
    assert "one of 'least_squares'" in said


@pytest.mark.parametrize("name", ["mca", "extended", "hilbert", "pop"])
def test_other_analyses_take_a_baseline_and_gaps(name):
    x = decaying(60, 8, offset=280)
    model = {
        "mca": lambda: streampca.mca(x, x[:, :4], n_components=2).left,
        "extended": lambda: streampca.extended(x, lags=[0, 1], n_components=2),
        "hilbert": lambda: streampca.hilbert(x, n_components=2),
        "pop": lambda: streampca.pop(x, n_pcs=2),
    }[name]()
    scores = model.transform(x)
    assert_allclose(model.transform(x + 5, baseline="own"), scores, atol=1e-9)
    assert_allclose(model.transform(x - x.mean(axis=0), baseline="none"), scores, atol=1e-9)
    gappy, filled = x.copy(), x.copy()
    gappy[3, 2], filled[3, 2] = np.nan, x[:, 2].mean()
    assert_allclose(model.transform(gappy, missing="fill_mean"), model.transform(filled), atol=1e-9)
    with pytest.raises(streampca.PlanError, match="'fill_mean', 'nan'"):
        model.transform(gappy, missing="least_squares")
