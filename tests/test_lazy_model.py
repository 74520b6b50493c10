"""Components that are too large for memory."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from helpers import assert_variances, calls_of, field, live, svd_pca, to_zarr, traced

from streampca import FormatError, MissingDataError, PlanError, fit, load, open_data, plan, write
from streampca._api.planning import Planning
from streampca._matrix.zarr_reader import ZarrReader

DATA = field(30, shape=(8, 9))
DATA[4] = np.nan
OPTIONS = {"sample_dims": "time", "n_components": 3, "solver": "gram"}


def fit_lazily(data, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Planning, "_has_large_components", lambda *_: True)
        model = fit(data, **options)
    assert dask.is_dask_collection(model.components)
    return model


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "standardize": True,
            "feature_weights": "coslat",
            "groupby": "time.season",
            "detrend": "time",
        },
        {"missing": "fill_mean", "feature_weights": DATA.lon.clip(100) - 100, "ddof": 0},
    ],
)
@pytest.mark.slow
def test_it_does_what_a_model_in_memory_does(options, tmp_path):
    data = xr.Dataset({"a": DATA, "b": DATA.T.roll(lon=3) * 2}) if options else DATA.copy()
    if "missing" in options:
        data = data.copy(deep=True)
        data["a"][7, 3, 3] = np.nan
    data = data.chunk(time=12, lat=3, lon=5)
    fitted, expected = (each(data, **OPTIONS, **options) for each in (fit_lazily, fit))
    fitted.save(tmp_path / "model")
    fitted.save(tmp_path / "model", overwrite=True)
    signs = np.sign((fitted.transform(data) * expected.transform(data)).sum("time")).compute()
    moved = data.isel(lat=slice(None, None, -1)).transpose("lon", ...)
    for model in (fitted, load(tmp_path / "model")):
        results = {
            "components": lambda m: m.components,
            "patterns": lambda m: m.patterns,
            "covariances": lambda m: m.covariance_maps(),
            "correlations": lambda m: m.correlation_maps(),
            "scores": lambda m: m.transform(moved, whiten=True),
        }
        for result in results.values():
            xr.testing.assert_allclose(
                result(model) * signs, result(expected) * signs**2, atol=1e-9
            )
        for result in (
            lambda m: m.north_errors(),
            lambda m: m.explained_variance_ratio,
            lambda m: m.truncate(2).reconstruct(moved),
            lambda m: m.inverse_transform(m.transform(data, whiten=True).sel(mode=[3, 1])),
            *[lambda m: m.mean] * ("detrend" not in options),
        ):
            xr.testing.assert_allclose(result(model), result(expected), atol=1e-9)
        assert repr(model).splitlines()[0] == repr(expected).splitlines()[0]


@pytest.mark.slow
def test_the_command_streams_it_in_two_reads_within_the_limit(cli, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((20, 4)) @ rng.standard_normal((4, 400_000))).astype("f4") + 280
    to_zarr(xr.DataArray(x, name="x"), "x.zarr", dim_1=10_000)
    reads = calls_of(monkeypatch, ZarrReader, "decode")
    options = {"n_components": 3, "memory_limit": "40MB"}
    with traced() as memory:
        fit(open_data("x.zarr"), **options).save("first")
    assert memory.peak < 40e6 and len(reads) == 2 * 40
    cli(
        "fit",
        "x.zarr",
        "model",
        "--n-components",
        3,
        "--memory-limit",
        "40MB",
        "--scores",
        "scores",
    )
    cli("transform", "model", "x.zarr", "again")
    assert "400,000 features" in cli("info", "model").out
    assert_variances(load("model"), svd_pca(x)[0], 1e-6)
    xr.testing.assert_allclose(open_data("scores"), open_data("again"), atol=1e-2)
    with pytest.raises(FileExistsError, match="not just a streampca result"):
        write(open_data("scores"), "model", overwrite=True)
    next((tmp_path / "model/patterns/c/0").iterdir()).unlink()
    with pytest.raises(FormatError, match="patterns/c/0/.* is absent"):
        load("model")


@pytest.mark.slow
def test_on_workers_with_a_checkpoint(client, tmp_path):
    data = open_data(to_zarr(DATA, tmp_path / "x.zarr", lat=2))
    for _ in range(2):
        model = fit_lazily(data, **OPTIONS, feature_weights="coslat", checkpoint=tmp_path / "state")
    model.save(tmp_path / "model")
    weights = live((np.cos(np.deg2rad(DATA.lat)) + 0 * DATA).transpose("time", ...))[0]
    assert_variances(load(tmp_path / "model"), svd_pca(live(DATA), weights=weights)[0])


def test_gaps_are_named():
    data = DATA.copy()
    data[2, 5, 7] = np.nan
    with pytest.raises(MissingDataError, match="gaps; one is in 'sst' at lat=32.8571, lon=262.6"):
        fit_lazily(data.chunk(lat=3, lon=5), **OPTIONS)


@pytest.mark.parametrize("chunks", [(-1, 100, 100), (5, 1799, 3600)])
def test_the_shape_of_mur_sst(chunks):
    values = da.zeros((6443, 17_999, 36_000), dtype="f4", chunks=chunks)
    data = xr.DataArray(values, {"lat": np.linspace(-90, 90, 17_999)}, ("time", "lat", "lon"))
    options = {"n_components": 10, "feature_weights": "coslat", "memory_limit": "16GB"}
    if chunks[0] == -1:
        assert "stay lazy" in plan(data, sample_dims="time", **options).reason
    else:
        with pytest.raises(PlanError, match="store it in chunks of 6,443 samples"):
            plan(data, sample_dims="time", **options)
