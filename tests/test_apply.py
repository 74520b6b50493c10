"""transform, inverse_transform and reconstruct."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from helpers import CountingStore, assert_up_to_sign, decaying, field, live, svd_pca, to_zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from test_solvers import cuts
from threadpoolctl import threadpool_info, threadpool_limits

from streampca import LayoutError, MissingDataError, PlanError, fit, open_data
from streampca._math.baseline import Baseline

DATA = field()
MODEL = fit(DATA, sample_dims="time", n_components=4)


def test_scores_keep_samples_and_units():
    scores = MODEL.transform(DATA)
    assert (scores.name, scores.dims, scores.attrs["units"]) == ("scores", ("time", "mode"), "K")
    assert scores.mode.values.tolist() == [1, 2, 3, 4] and scores.time.equals(DATA.time)
    assert_up_to_sign(scores.T, svd_pca(live(DATA))[2].T[:4], 1e-10)


def test_nothing_is_read_until_computed(tmp_path):
    store = CountingStore(to_zarr(DATA, tmp_path / "data.zarr", time=10), "sst")
    data = open_data(store)
    results = [MODEL.reconstruct(data), MODEL.inverse_transform(MODEL.transform(data, whiten=True))]
    assert store.reads == []
    xr.testing.assert_allclose(results[0].compute(), MODEL.reconstruct(DATA))
    assert len(store.reads) == 5
    xr.testing.assert_allclose(results[1].compute(), MODEL.reconstruct(DATA))


@given(
    chunks=st.tuples(cuts(48), cuts(5), cuts(6)),
    order=st.permutations(["time", "lat", "lon"]),
    dtype=st.sampled_from(["f4", "f8", "i4"]),
    missing=st.sampled_from(["raise", "fill_mean"]),
)
@pytest.mark.slow
def test_lazy_results_are_what_they_declare(chunks, order, dtype, missing):
    plain = DATA.fillna(3).astype(dtype)
    model = fit(plain, sample_dims="time", n_components=2, missing=missing, groupby="time.season")
    data = plain.copy(data=da.from_array(plain.values, chunks)).transpose(*order)
    scores = model.transform(data)
    for result in (scores, model.reconstruct(data), model.inverse_transform(scores)):
        blocks = dask.compute(*result.data.blocks.ravel())
        for index, block in zip(np.ndindex(result.data.numblocks), blocks):
            assert block.shape == tuple(along[i] for along, i in zip(result.chunks, index))
            assert block.dtype == result.dtype
    assert model.reconstruct(data).dims == data.dims
    assert_allclose(scores, model.transform(plain), atol=1e-4)


def test_using_a_model_changes_neither_it_nor_its_input():
    data = DATA.copy(deep=True)
    data.values.flags.writeable = False
    model = fit(data, sample_dims="time", n_components=3, detrend="time", missing="fill_mean")
    before = model.to_dataset()
    for result in (
        model.components,
        model.mean,
        model.explained_variance,
        model.reconstruct(data),
        model.to_dataset()["patterns"],
    ):
        result.values[...] = 0
        result.attrs["note"] = "changed"
    model.components.lat.attrs["units"] = "changed"
    model.varimax(2).transform(data), model.truncate(1), model.north_errors()
    xr.testing.assert_identical(model.to_dataset(), before)
    xr.testing.assert_identical(data, DATA)
    with pytest.raises(AttributeError):
        model.mean = 0


def test_features_are_matched_by_label():
    shuffled = DATA.isel(lat=slice(None, None, -1), lon=[3, 1, 0, 2, 5, 4]).transpose(
        "lon", "time", "lat"
    )
    shuffled = shuffled.assign_coords(lon=shuffled.lon.astype("f4")).chunk(lon=2)
    xr.testing.assert_allclose(MODEL.transform(shuffled), MODEL.transform(DATA))
    assert_allclose(
        MODEL.reconstruct(shuffled).sortby(["lat", "lon"]).transpose(*DATA.dims),
        MODEL.reconstruct(DATA),
    )


@pytest.mark.parametrize(
    "other, text",
    [
        (DATA.isel(lat=slice(1, None)), "'lat' has 4 entries, not 5"),
        (DATA.assign_coords(lon=DATA.lon + 0.5), "'lon' has 0.6"),
        (DATA.rename(lat="y"), "lacks the feature dim 'lat'"),
        (DATA.to_dataset(name="other"), "needs the variable 'sst'"),
        (DATA.values[:, :, :3], "'lon' has 3 entries"),
    ],
)
def test_another_grid_is_refused(other, text):
    with pytest.raises(LayoutError, match=text):
        MODEL.transform(other)


def test_a_curvilinear_grid_is_matched_by_its_coordinates():
    data = DATA.drop_vars(["lat", "lon"]).rename(lat="y", lon="x")
    data = data.assign_coords(nav_lat=(("y", "x"), np.arange(30.0).reshape(5, 6)))
    model = fit(data, sample_dims="time", n_components=2)
    with pytest.raises(LayoutError, match="'nav_lat' has other values"):
        model.transform(data.isel(y=slice(None, None, -1)))


def test_any_sample_dims():
    ensemble = xr.concat([DATA, DATA + 1], pd.Index(["a", "b"], name="member")).chunk(
        member=1, time=20
    )
    scores = MODEL.transform(ensemble)
    assert scores.dims == ("member", "time", "mode")
    assert_allclose(scores.sel(member="a"), MODEL.transform(DATA))
    assert_allclose(MODEL.transform(DATA[7]), MODEL.transform(DATA)[7])
    assert_allclose(MODEL.reconstruct(DATA[7]), MODEL.reconstruct(DATA)[7])
    assert_allclose(MODEL.inverse_transform(scores[0, 7]), MODEL.reconstruct(DATA)[7])
    assert MODEL.transform(DATA[:0]).shape == (0, 4)
    both = fit(ensemble, sample_dims=["time", "member"], n_components=2)
    assert_allclose(both.explained_variance, svd_pca(live(np.concatenate(ensemble.values)))[0][:2])


def test_selected_scores_rebuild_those_modes():
    scores = MODEL.transform(DATA)
    for modes in ([2, 4], [3, 1], 2):
        picked = scores.sel(mode=np.atleast_1d(modes))
        expected = MODEL.mean + (picked * MODEL.patterns).sum("mode", skipna=False)
        assert_allclose(
            MODEL.inverse_transform(scores.sel(mode=modes)), expected.transpose(*DATA.dims)
        )
    xr.testing.assert_allclose(
        MODEL.truncate(2).reconstruct(DATA), MODEL.inverse_transform(scores[:, :2])
    )
    assert MODEL.inverse_transform(scores).attrs == {"units": "K"}
    with pytest.raises(LayoutError, match="model has 1 to 2"):
        MODEL.truncate(2).inverse_transform(scores)
    with pytest.raises(PlanError, match="has 4 modes"):
        MODEL.truncate(5)


def test_a_sample_with_a_gap_gets_nan_and_infinity_is_refused():
    data = DATA.copy()
    data[4, 3, 3], data[:, 1, 2] = np.nan, 5  # Values on land are not used.
    assert_array_equal(np.isnan(MODEL.transform(data)).all("mode"), np.arange(48) == 4)
    data[9, 3, 3] = np.inf
    with pytest.raises(MissingDataError, match="infinity"):
        MODEL.transform(data)


def test_float32_scores_keep_their_digits_under_an_offset():
    x = decaying(300, 8, offset=1e6, dtype="f4")
    scores = fit(x).transform(x)
    assert scores.dtype == np.float32
    assert_up_to_sign(scores.T, svd_pca(x)[2].T, 2e-5)


def test_every_kind_of_array_gives_the_same_model(tmp_path):
    import dask.dataframe as dd

    x = decaying(50, 4)
    stored = zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(8, 3))
    frame = pd.DataFrame(x, columns=list("abcd")).assign(name="text")
    kinds = [
        x.tolist(),
        stored,
        da.from_zarr(stored),
        np.ma.masked_array(x),
        frame,
        dd.from_pandas(frame, 3),
    ]
    for data in kinds:
        model = fit(data)
        assert model.components.dims == ("mode", "feature")
        assert_up_to_sign(np.asarray(model.transform(data).data).T, svd_pca(x)[2].T, 1e-10)
    assert_allclose(model.transform(frame[list("dcba")]), model.transform(x))


def test_components_are_in_the_graph_once():
    x = decaying(40, 20_000)
    model = fit(x, n_components=20)
    lazy = da.zeros((4000, 20_000), chunks=(10, 5000))
    graph = dict(model.transform(lazy).data.__dask_graph__())
    assert sum(len(pickle.dumps(task)) for task in graph.values()) < 3 * model.components.nbytes


@pytest.mark.slow
def test_blas_has_one_thread_in_tasks_and_gets_its_own_back(monkeypatch, request):
    def n_threads():
        ours = (x for x in threadpool_info() if "faiss" not in x["filepath"])  # It has its own.
        return {x["num_threads"] for x in ours if x["user_api"] == "blas"}

    x = da.from_array(decaying(4000, 30), (20, 30))
    model, remove, seen = fit(x, n_components=2), Baseline.remove, set()
    monkeypatch.setattr(
        Baseline, "remove", lambda *given: seen.update(n_threads()) or remove(*given)
    )

    def set_threads(count):
        """From a thread that ends: threadpoolctl obeys only the first live one that calls it."""
        with ThreadPoolExecutor(1) as pool:
            pool.submit(threadpool_limits, count, "blas").result()

    request.addfinalizer(partial(set_threads, max(n_threads())))
    set_threads(2)
    for apply in (model.transform, model.reconstruct) * 2:
        apply(x).compute(scheduler="threads", num_workers=4)
        assert n_threads() == {2}
    assert seen == {1}
