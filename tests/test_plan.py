"""The planner, and bad input to a fit."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from helpers import (
    SOLVERS,
    CountingStore,
    assert_variances,
    decaying,
    field,
    svd_pca,
    to_zarr,
    traced,
    without_cache,
)

from streampca import LayoutError, MissingDataError, PlanError, StreamPCAError, fit, open_data, plan


def stored(x, path, chunks):
    data = xr.DataArray(x, dims=("sample", "feature"), name="x")
    return CountingStore(to_zarr(data, path / "x.zarr", sample=chunks[0], feature=chunks[1]))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("missing", ["raise", "drop_samples", "fill_mean"])
@pytest.mark.parametrize(
    "opener", [open_data, lambda store: xr.open_zarr(store, consolidated=False)["x"] * 2]
)
@pytest.mark.parametrize("caches", [False, True])
@pytest.mark.slow
def test_reads_are_the_plans(solver, missing, opener, caches, tmp_path, monkeypatch):
    if not caches:
        without_cache(monkeypatch)
    store = stored(decaying(120, 90), tmp_path, (40, 30))
    options = {"n_components": 3, "solver": solver, "missing": missing}
    data = opener(store)
    planned = plan(data, **options)
    assert store.reads == []

    model = fit(data, **options)

    passes = len(store.reads) / 9
    assert f"{passes:.0f} read" in repr(model)
    assert passes <= planned.passes if solver == "randomized" else passes == planned.passes
    assert planned.bytes_read == planned.passes * data.nbytes
    if caches:
        assert passes == 1
    elif missing == "raise" and solver != "randomized":
        assert passes == (2 if solver == "gram" else 1)


def test_anomalies_trend_and_weights_cost_no_read(tmp_path):
    store = CountingStore(to_zarr(field(), tmp_path / "data.zarr", time=8), "sst")
    model = fit(
        open_data(store),
        sample_dims="time",
        groupby="time.month",
        detrend="time",
        feature_weights="coslat",
        n_components=3,
    )
    model.correlation_maps(), model.varimax(2)
    assert sorted(store.reads) == sorted(set(store.reads)) and len(store.reads) == 6


@pytest.mark.slow
def test_gram_gathers_columns_from_maps_in_several_reads(tmp_path):
    x = decaying(256, 30_000, dtype="f4")
    store = stored(x, tmp_path, (8, 30_000))
    options = {"n_components": 2, "solver": "gram", "memory_limit": "28MB"}
    planned = plan(open_data(store), **options)
    assert_variances(fit(open_data(store), **options), svd_pca(x)[0], 1e-6)
    assert len(store.reads) == 32 * planned.passes > 64


@pytest.mark.parametrize(
    "shape, chunks, solver",
    [
        ((10**8, 256), (10**5, 256), "covariance"),
        ((10**7, 2000), (10**4, 500), "covariance"),
        ((2000, 10**6), (2000, 10**4), "gram"),
        ((20_000, 10**6), (1, 10**6), "randomized"),
        ((10**5, 10**5), (2000, 2000), "randomized"),
    ],
)
def test_auto_chooses_by_shape_and_chunks(shape, chunks, solver):
    planned = plan(da.zeros(shape, chunks=chunks, dtype="f4"), n_components=10, memory_limit="8GB")
    assert planned.solver == solver
    assert planned.peak_bytes <= planned.memory_limit == 8 * 10**9
    assert planned.to_dict()["version"] == 1 and solver in str(planned)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.slow
def test_memory_stays_within_the_limit_and_near_the_forecast(solver, tmp_path):
    shape, chunks = (
        ((300, 40_000), (300, 1000)) if solver == "gram" else ((40_000, 300), (1000, 300))
    )
    x = (
        np.random.default_rng(0).standard_normal(shape, "f4")
        * np.linspace(1, 0, shape[1], dtype="f4") ** 99
    )
    data = open_data(
        to_zarr(xr.DataArray(x, name="x"), tmp_path / "x.zarr", dim_0=chunks[0], dim_1=chunks[1])
    )
    options = {"n_components": 3, "solver": solver, "memory_limit": "24MB"}
    with traced() as memory:
        fit(data, **options)
    assert memory.peak < min(24e6, 1.5 * plan(data, **options).peak_bytes)


@pytest.mark.parametrize("has_land", [False, True])
@pytest.mark.parametrize("solver", ["gram", "randomized"])
@pytest.mark.slow
def test_a_baseline_of_many_groups_stays_within_the_forecast(solver, has_land, tmp_path):
    x = np.random.default_rng(0).standard_normal((300, 20_000), "f4")
    x[:, :3] *= 1000
    x[:, 9:99] = np.nan if has_land else 1
    stored = to_zarr(xr.DataArray(x, name="x"), tmp_path / "x.zarr", dim_0=300, dim_1=500)
    options = {"n_components": 3, "solver": solver, "groupby": np.arange(300) % 150}
    data = open_data(stored)
    with traced() as memory:
        fit(data, **options)
    assert 3 * 8 * 150 * 20_000 < memory.peak < plan(data, **options).peak_bytes


def test_the_graph_stays_small_at_a_million_chunks(tmp_path):
    import zarr

    array = zarr.create_array(
        tmp_path / "x.zarr", shape=(10**10, 256), chunks=(10**4, 256), dtype="f4", fill_value=np.nan
    )
    assert plan(da.from_zarr(array), n_components=5).tasks < 10_000


@pytest.mark.parametrize(
    "shape, chunks, options, text",
    [
        (
            (5000, 10**6),
            (5000, 1000),
            {"solver": "covariance", "n_components": 5},
            r'needs .*TiB.*LAPACK.*solver="gram"',
        ),
        ((10**5, 10**6), (1000, 1000), {}, "all 100,000 modes.*n_components=10"),
        ((10**7, 100), (10**7, 100), {"n_components": 5}, "One chunk alone is 7.45 GiB.*chunks of"),
        (
            (10**6, 33_000),
            (1000, 33_000),
            {"solver": "covariance", "n_components": 5, "memory_limit": "9TB"},
            "LAPACK",
        ),
        ((10, 5), (5, 5), {"n_components": 6}, "more modes than exist"),
    ],
)
def test_a_job_that_cannot_run_is_refused(shape, chunks, options, text):
    def never(block):
        raise AssertionError("read")

    data = da.zeros(shape, chunks=chunks).map_blocks(never, meta=np.empty((0, 0)))
    with pytest.raises(PlanError, match=text):
        fit(data, **{"memory_limit": "2GB"} | options)


@pytest.mark.parametrize(
    "data, options, error, text",
    [
        (field(), {"sample_dims": "tme"}, LayoutError, "'time', 'lat', 'lon'. Did you mean 'time'"),
        (field(), {}, LayoutError, "sample_dims='time'"),
        (field(), {"sample_dims": "time", "feature_dims": "lat"}, PlanError, "not both"),
        (field(), {"feature_dims": ["time", "lat", "lon"]}, LayoutError, "No dim is left"),
        (field().rename(lat="mode"), {"sample_dims": "time"}, LayoutError, "named 'mode'"),
        (np.ones((3, 3)), {"sample_dims": 2}, LayoutError, "no axis 2"),
        (np.ones((1, 3)), {}, MissingDataError, "at least two"),
        (np.ones((0, 3)), {}, MissingDataError, "at least two"),
        (np.ones((3, 0)), {}, LayoutError, "no features"),
        (np.eye(3), {"ddof": 3}, MissingDataError, "ddof=3"),
        (np.full((4, 3), np.nan), {}, MissingDataError, "Every value is missing"),
        (np.full((3, 400), np.nan), {"solver": "gram"}, MissingDataError, "Every value is missing"),
        (np.array([[1, 2.0], [np.nan, np.nan]]), {}, MissingDataError, "1 sample with values"),
        (np.ones((4, 3), complex), {}, LayoutError, "complex"),
        (np.full((4, 3), "a"), {}, LayoutError, "not numbers"),
        (np.ones((4, 3), object), {}, LayoutError, "not numbers"),
        (None, {}, LayoutError, "dims"),
        ("data.zarr", {}, LayoutError, "open_data"),
        (np.eye(3), {"n_components": 0}, PlanError, "at least 1"),
        (np.eye(3), {"n_components": 0.5}, PlanError, "whole number"),
        (np.eye(3), {"variance_fraction": 95}, PlanError, "at most 1"),
        (np.eye(3), {"solver": "full"}, PlanError, "one of 'auto'"),
        (np.eye(3), {"memory_limit": "lots"}, PlanError, "8GB"),
    ],
)
def test_bad_input_names_its_cause(data, options, error, text):
    assert issubclass(error, StreamPCAError)
    with pytest.raises(error, match=text):
        fit(data, **options)


def test_bounds_and_grid_mappings_are_not_data():
    dataset = field().assign_attrs(grid_mapping="crs").to_dataset()
    dataset = dataset.assign(
        crs=0, edges=(("time", "two"), np.ones((48, 2))), lat_bnds=(("lat", "two"), np.ones((5, 2)))
    )
    dataset.time.attrs["bounds"] = "edges"
    assert list(fit(dataset, sample_dims="time", n_components=1).components) == ["sst"]


def test_a_mask_that_leaves_too_few_modes_is_reported():
    with pytest.warns(UserWarning, match="more modes than exist.*all 28"):
        fit(field(), sample_dims="time", n_components=30)
