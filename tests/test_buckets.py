"""Reading from a bucket: the right values, in few round trips, each byte once, many in flight."""

import json
import os
import pickle
import time
import warnings
from collections import Counter
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from distributed import Client, wait
from helpers import (
    assert_variances,
    calls_of,
    cut_finely,
    decaying,
    field,
    live,
    svd_pca,
    without_cache,
)
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import streampca
from streampca import FormatError, MissingDataError, StreamPCAError, fit, open_data, plan, write
from streampca._fetch import disk_cache, read_ahead
from streampca._fetch.prefetch import Prefetch
from streampca._fetch.ranges import Range
from streampca._locations import retrying
from streampca._locations.locate import locate
from streampca._locations.retrying import stop_retrying
from streampca._matrix import long_tasks, zarr_reader
from streampca._matrix.graph import plain_source
from streampca._matrix.selecting import read_directly
from streampca._run.caching import JobCaches

X = decaying(640, 300)
EXPECTED = svd_pca(X)[0]
MANY_PASSES = {"n_components": 3, "solver": "randomized"}


@pytest.fixture(autouse=True)
def stored_chunks(monkeypatch):
    """Or all of this small data would be one chunk."""
    monkeypatch.setattr(zarr_reader, "_DISTANT_CHUNK_BYTES", 0)


def opened(server, name="x.zarr", **options):
    return open_data(f"s3://b/{name}", storage_options=server.options, **options)


@pytest.fixture
def data(server):
    xr.DataArray(X, dims=("t", "f"), name="x").chunk(t=10).to_zarr(
        server.folder / "x.zarr", consolidated=False
    )
    found = opened(server)
    server.tally()
    return found


def open_caches(client):
    def tokens():
        from streampca._fetch import cache

        return list(cache._open)

    return [token for each in client.run(tokens).values() for token in each]


def times_fetched(server):
    """Return how many chunks were fetched once, twice and so on."""
    each = Counter(x.key for x in server.log if x.verb == "GET" and "/x/c/" in x.key)
    return dict(Counter(each.values()))


class TestFetchingAhead:
    @pytest.mark.parametrize(
        "job",
        [
            lambda x, _: fit(x, n_components=3),
            lambda x, _: fit(x - 1, n_components=3),
            lambda x, _: fit(x[::-1, 5:], n_components=3),
            lambda x, _: streampca.accumulate(x),
            lambda x, _: streampca.regress(x, xr.DataArray(X[:, 0], dims="t")),
            lambda x, model: model.transform(x).compute(),
        ],
    )
    @pytest.mark.slow
    def test_one_thread_keeps_many_requests_in_flight(self, server, data, job):
        model, server.latency = fit(data.compute(), n_components=3), 0.05
        server.tally()
        with dask.config.set(scheduler="sync"):
            job(data, model)
        assert server.most_in_flight >= 12 and times_fetched(server) == {1: 64}

    @pytest.mark.parametrize("opener", [lambda x: xr.open_zarr(x, consolidated=False).x, zarr.open])
    def test_a_store_that_another_library_opened_too(self, server, data, opener):
        found = opener(locate("s3://b/x.zarr", server.options).zarr_store(read_only=True))
        server.latency = 0.05
        server.tally()
        with dask.config.set(scheduler="sync"):
            assert_variances(fit(found["x"] if isinstance(found, zarr.Group) else found), EXPECTED)
        assert server.most_in_flight >= 12 and times_fetched(server) == {1: 64}

    def test_no_more_is_fetched_ahead_than_the_budget(self, server):
        (server.folder / "a").write_bytes(np.arange(1 << 20, dtype="u4").tobytes())
        place = locate("s3://b", server.options)
        ranges = [Range(place, "a", i << 17, (i << 17) + 1000) for i in range(32)]
        with Prefetch(ranges, budget=4000) as fetch:
            for i, each in enumerate(ranges):
                assert np.frombuffer(fetch(each), "u4")[0] == i << 15
                assert len(server.log) <= i + 5

    @given(st.data())
    def test_any_range_is_right_whatever_was_forecast(self, server, monkeypatch, data):
        for name in ("LONGEST_REQUEST", "_PIECE", "_LONGEST_JOINED"):
            monkeypatch.setattr(f"streampca._fetch.ranges.{name}", 30_000)
        stored = np.random.default_rng(0).bytes(200_000)
        (server.folder / "a").write_bytes(stored)
        place = locate("s3://b", server.options)
        spans = st.tuples(st.integers(0, 99_999), st.integers(1, 100_000))
        ranges = [Range(place, "a", at, at + n) for at, n in data.draw(st.lists(spans, min_size=1))]
        forecast, asked = (data.draw(st.lists(st.sampled_from(ranges))) for _ in range(2))
        cache = data.draw(
            st.sampled_from([None, disk_cache.DiskCache(server.folder.parent, 300_000)])
        )
        with Prefetch(forecast, data.draw(st.integers(0, 300_000)), cache) as fetch:
            for each in (*asked, *forecast):
                assert fetch(each) == stored[each.start : each.stop]

    def test_a_cold_disk_is_read_ahead(self, tmp_path, monkeypatch):
        zarr.create_array(tmp_path / "x", data=X, chunks=(10, 300))
        advised = calls_of(monkeypatch, read_ahead, "_advise")
        for is_cold in (False, True):
            monkeypatch.setattr(read_ahead, "_is_cold", lambda: is_cold)  # noqa: B023
            assert_variances(fit(open_data(tmp_path / "x")), EXPECTED)
            assert bool(advised) == is_cold


class TestFetchingOnce:
    @pytest.mark.parametrize("solver", ["randomized", "gram"])
    @pytest.mark.parametrize("where", ["memory", "disk"])
    @pytest.mark.slow
    def test_later_passes_fetch_nothing(self, server, data, solver, where, monkeypatch):
        if where == "disk":
            without_cache(monkeypatch)
        forecast = plan(data, n_components=3, solver=solver)
        assert_variances(fit(data, n_components=3, solver=solver), EXPECTED[:3], 1e-6)
        assert times_fetched(server) == {1: 64} and where in forecast.reason
        assert (forecast.passes, forecast.requests) == (1, len(server.log))
        assert forecast.bytes_fetched == pytest.approx(server.sent.total(), rel=0.02)

    @pytest.mark.parametrize("solver", ["randomized", "gram"])
    @pytest.mark.parametrize("where", ["memory", "disk"])
    @pytest.mark.slow
    def test_on_workers_too(self, server, data, solver, where, client, monkeypatch):
        if where == "disk":
            without_cache(monkeypatch)
        forecast = plan(data, n_components=3, solver=solver)
        assert_variances(fit(data, n_components=3, solver=solver), EXPECTED[:3], 1e-6)
        # One task gathers the columns, and the other worker then fetches its share of the rows.
        expected = 96 if (solver, where) == ("gram", "disk") else 64
        assert forecast.requests == expected and len(server.log) == pytest.approx(expected, abs=4)
        assert not open_caches(client)

    def test_a_worker_frees_its_cache_when_the_driver_is_gone(self, cluster, client):
        with Client(cluster, set_as_default=False) as driver, dask.config.set(scheduler=driver):
            (caches := JobCaches(memory_share=1)).open()
            wait(list(caches._guards.values()))
            assert len(open_caches(client)) == 2
        deadline = time.monotonic() + 30
        while open_caches(client):
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def test_without_a_cache_the_plan_says_how_often(self, server, data, monkeypatch):
        without_cache(monkeypatch)
        options = {"n_components": 3, "solver": "gram", "cache_dir": False}
        forecast = plan(data, **options)
        fit(data, **options)
        assert times_fetched(server) == {2: 64} and (forecast.passes, forecast.requests) == (2, 128)
        assert "in about 128 requests" in str(forecast)

    def test_the_cache_has_no_name_and_ends_with_the_job(self, server, data, tmp_path, monkeypatch):
        without_cache(monkeypatch)
        folder, seen = tmp_path / "new/cache", []

        def held():
            links = (Path(x.path) for x in os.scandir("/proc/self/fd"))
            return [x for x in links if x.exists() and str(x.readlink()).startswith(str(folder))]

        def look(_):
            if len(server.log) == 60:
                seen.extend([len(held()), list(folder.iterdir()), folder.stat().st_mode & 0o777])

        server.fault = look
        model = fit(data, cache_dir=folder, **MANY_PASSES)
        assert seen == [8, [], 0o700] and not held()
        assert "cache" not in json.dumps(model.to_dataset().attrs, default=str).replace(
            "caches", ""
        )

    @pytest.mark.parametrize("fault", ["little room", "a full disk", "a failed read"])
    @pytest.mark.slow
    def test_a_disk_that_fails_only_means_fetching_again(self, server, data, fault, monkeypatch):
        without_cache(monkeypatch)
        if fault == "little room":
            monkeypatch.setattr("streampca._run.caching.room_in", lambda *_, **__: X.nbytes // 2)
        else:
            path, mode = ("/dev/full", "r+b") if fault == "a full disk" else (os.devnull, "r+b")
            monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open(path, mode, 0))  # noqa: PTH123, SIM115
        assert_variances(fit(data, **MANY_PASSES), EXPECTED[:3], 1e-6)
        counts = times_fetched(server)
        assert max(counts) > 1 and (1 in counts) == (fault == "little room")

    def test_local_data_goes_only_to_a_folder_that_is_named(self, tmp_path, monkeypatch):
        without_cache(monkeypatch)
        zarr.create_array(tmp_path / "x", data=X, chunks=(10, 300))
        data, kept = open_data(tmp_path / "x"), calls_of(monkeypatch, disk_cache.DiskCache, "put")
        assert fit(data, **MANY_PASSES) and not kept
        model = fit(data, cache_dir=tmp_path / "cache", **MANY_PASSES)
        assert_variances(model, EXPECTED[:3], 1e-6)
        assert len(kept) == 64

    def test_a_bad_folder_is_refused_before_the_read(self, server, data, tmp_path):
        (tmp_path / "file").touch()
        for folder, text in ((tmp_path / "file/x", "Cannot keep a cache"), ("s3://b/x", "local")):
            with pytest.raises(StreamPCAError, match=text):
                fit(data, cache_dir=folder)
        assert not server.log

    def test_the_flag_and_the_scores_share_the_fit_s_read(self, server, data, cli, monkeypatch):
        without_cache(monkeypatch)
        flags = [f"--storage-options={key}={value}" for key, value in server.options.items()]
        flags += ["--n-components", 3, "--scores", "scores", "--overwrite"]
        for folder, count in (("scratch", 1), ("false", 2)):
            server.tally()
            cli("fit", "s3://b/x.zarr", "model", *flags, "--cache-dir", folder)
            assert times_fetched(server) == {count: 64}
            assert_allclose(abs(open_data("scores")), abs(svd_pca(X)[2][:, :3]), atol=1e-9)


class TestSelections:
    CUBE = decaying(64, 16 * 12).reshape(64, 16, 12)

    @pytest.fixture
    def cube(self, server):
        zarr.create_array(
            server.folder / "x.zarr",
            data=self.CUBE,
            chunks=(16, 4, 4),
            shards=(32, 16, 12),
            dimension_names=("t", "y", "x"),
        )
        return opened(server)

    def test_only_the_chunks_of_a_box_are_fetched(self, server, cube, monkeypatch):
        monkeypatch.setattr("streampca._fetch.ranges.WIDEST_GAP", 0)
        cube, sent = cube.assign_coords(y=range(16), x=range(12)), []
        box = {"y": slice(4, 7), "x": slice(4, 7)}
        for data, select in ((cube, box), (cube.sel(box), None), (cube.sel(box) * 1, None)):
            server.tally()
            model = fit(data, sample_dims="t", select=select)
            assert_variances(model, svd_pca(self.CUBE[:, 4:8, 4:8].reshape(64, -1))[0])
            sent.append(server.sent.total())
        assert len(set(sent)) == 1 and sent[0] < self.CUBE.nbytes / 11

    @given(st.data())
    def test_what_dask_selects_is_read_directly(self, cube, data):
        array, expected = cube.data, self.CUBE
        for _ in range(data.draw(st.integers(1, 3))):
            axis = data.draw(st.integers(0, array.ndim - 1))
            one = st.integers(-array.shape[axis], array.shape[axis] - 1)
            choices = [st.slices(array.shape[axis]), st.lists(one, min_size=1, max_size=9)]
            part = data.draw(st.one_of(*choices, *[one] * (array.ndim > 2)))
            key = (slice(None),) * axis + (part,)
            if expected[key].size:
                change = data.draw(st.sampled_from([np.positive, lambda x: 2 - x.astype("f4")]))
                array, expected = change(array[key]), change(expected[key])
        direct = read_directly(array)
        assert plain_source(direct) is not None and direct.chunks == array.chunks
        assert direct.dtype == expected.dtype
        assert_array_equal(direct.compute(), expected)

    def test_anything_else_is_left_to_dask(self, cube):
        calls, array = [], cube.data
        others = [
            array.map_blocks(lambda x: calls.append(x) or x, meta=self.CUBE, name="getitem-x"),
            array - array[:1],
            array + np.arange(12),
            array[:, None],
            array.transpose(0, 2, 1),
            array.cumsum(0),
            da.map_blocks(np.flip, array, meta=self.CUBE),
            array.vindex[[0, 1], [2, 3]],
        ]
        assert all(read_directly(each) is each for each in others) and not calls


@pytest.mark.parametrize("chunks", [{"time": 3}, {"time": 7, "lat": 2, "lon": 4}, {"lon": 1}])
@pytest.mark.parametrize("order", [("time", "lat", "lon"), ("lon", "time", "lat")])
@pytest.mark.slow
def test_scores_from_long_tasks(server, chunks, order, monkeypatch):
    sst = field().transpose(*order)
    sst.chunk(chunks).to_zarr(server.folder / "x.zarr", consolidated=False)
    data, groups = opened(server), calls_of(monkeypatch, long_tasks, "_members")
    for options in ({"sample_dims": "time", "groupby": "time.month"}, {"feature_dims": "time"}):
        model = fit(sst, n_components=3, **options)
        xr.testing.assert_allclose(model.transform(data), model.transform(sst))
        xr.testing.assert_allclose(model.reconstruct(data), model.reconstruct(sst))
    with pytest.raises(FileExistsError, match="the input"):
        write(
            model.transform(data), "s3://b/x.zarr", overwrite=True, storage_options=server.options
        )
    assert groups


class TestOpening:
    @pytest.mark.parametrize("version", [2, 3])
    @pytest.mark.parametrize("consolidated", [False, True])
    @pytest.mark.slow
    def test_one_variable_of_forty_takes_few_requests(self, server, version, consolidated):
        with warnings.catch_warnings(action="ignore"):
            xr.Dataset({f"v{i}": field(12) + i for i in range(40)}).to_zarr(
                server.folder / "x.zarr", zarr_format=version, consolidated=consolidated
            )
        found = opened(server, variables="v7")
        assert len(server.log) <= 25
        xr.testing.assert_equal(found, field(12) + 7)
        with pytest.raises(StreamPCAError, match="no variable 'v77'.*Did you mean"):
            opened(server, variables="v77")

    @pytest.mark.parametrize("version", [2, 3])
    @pytest.mark.parametrize("consolidated", [False, True])
    def test_a_bucket_that_cannot_be_listed(self, server, version, consolidated):
        with warnings.catch_warnings(action="ignore"):
            field().chunk(time=10).to_zarr(
                server.folder / "x.zarr", zarr_format=version, consolidated=consolidated
            )
        server.may_list, expected = False, svd_pca(live(field()))[0]
        assert_variances(fit(opened(server, variables="sst"), sample_dims="time"), expected)
        if consolidated:
            xr.testing.assert_equal(opened(server), field())
        else:
            with pytest.raises(StreamPCAError, match="Cannot list.*Name the arrays"):
                opened(server)

    def test_a_long_listing_is_made_in_parts(self, server, monkeypatch):
        monkeypatch.setattr("streampca._matrix.manifest._KEYS_IN_A_PART", 100)
        zarr.create_array(server.folder / "x.zarr", data=X[:400], chunks=(1, 300))
        assert_array_equal(opened(server), X[:400])
        assert sum("start-after" in each.query for each in server.log) == 3

    @pytest.mark.parametrize(
        "pattern", ["**/*.npy", "*/*.npy", "*/**/b*.npy", "**/0?/*", "a[1].npy", "2001/**/*.npy"]
    )
    def test_a_pattern_matches_as_on_a_disk(self, server, pattern):
        names = ["a[1].npy", "2001/b.npy", "2002/01/c.npy", "2002/01/b.npy", "2002/.old/b.npy"]
        for i, name in enumerate([*names, "2001/.b.npy"]):
            (server.folder / name).parent.mkdir(parents=True, exist_ok=True)
            np.save(server.folder / name, X[: i + 1] + i)
        assert_array_equal(opened(server, pattern), open_data(f"{server.folder}/{pattern}"))


class TestFaults:
    @pytest.mark.parametrize("fault", [500, 503, "drop", "cut"])
    @pytest.mark.slow
    def test_a_fit_outlives_an_outage(self, server, data, fault, monkeypatch):
        monkeypatch.setattr(retrying, "_LONGEST_WAIT", 0.05)
        server.fault = lambda _: fault if 20 < len(server.log) < 400 else None
        assert_variances(fit(data), EXPECTED)
        assert len(server.log) > 400

    def test_an_interrupt_ends_the_retries_of_requests_yet_to_start(self, server):
        (server.folder / "key").write_bytes(b"0123")
        wanted = Range(locate("s3://b", server.options), "key", 0, 4)
        refusals, made_before = iter([503]), Prefetch([wanted])
        server.fault = lambda _: next(refusals, None)
        stop_retrying()
        with pytest.raises(StreamPCAError, match="Cannot read"), made_before as fetch:
            fetch(wanted)
        refusals = iter([503])
        with Prefetch([wanted]) as fetch:
            assert bytes(fetch(wanted)) == b"0123"

    def test_an_outage_that_lasts_is_no_corruption(self, server, data):
        options = server.options | {"retry_seconds": 0.1}
        data = open_data("s3://b/x.zarr", storage_options=options)
        server.fault = lambda _: 500
        with pytest.raises(OSError, match="Cannot read s3://b/x.zarr.*500"):
            fit(data)

    @pytest.mark.parametrize("job", [fit, lambda x: x.compute()])
    def test_a_chunk_that_changed_or_went_is_refused(self, server, data, job):
        chunks = server.folder / "x.zarr/x/c"
        (chunks / "5/0").write_bytes((chunks / "6/0").read_bytes())
        with pytest.raises(FormatError, match="c/5/0 has changed"):
            job(data)
        (chunks / "5/0").unlink()
        with pytest.raises(MissingDataError, match="c/5/0 .* was there when it was opened"):
            job(data)

    @pytest.mark.parametrize("place", [-10, 100])
    def test_a_damaged_shard_is_named(self, server, place):
        settings = {"chunks": (10, 300), "shards": (320, 300)}
        codec = zarr.codecs.ZstdCodec(checksum=True)
        zarr.create_array(server.folder / "x.zarr", data=X, compressors=codec, **settings)
        stored = bytearray((shard := server.folder / "x.zarr/c/1/0").read_bytes())
        stored[place] ^= 1
        shard.write_bytes(stored)
        with pytest.raises(FormatError, match="c/1/0 of s3://b/x.zarr is corrupt"):
            fit(opened(server))

    def test_a_checkpoint_resumes_with_fewer_requests(
        self, server, data, tmp_path, short_segments, monkeypatch
    ):
        cut_finely(monkeypatch)
        clean = fit(data, checkpoint=tmp_path / "clean")
        server.fault = lambda request: 400 if request.key.endswith("c/63/0") else None
        with pytest.raises(OSError, match="400"), dask.config.set(num_workers=2):
            fit(data, checkpoint=tmp_path / "state")
        server.fault = lambda _: None
        server.tally()
        assert_variances(fit(data, checkpoint=tmp_path / "state"), clean.explained_variance.values)
        assert sum(times_fetched(server).values()) <= 32


def test_the_plan_s_time_follows_the_latency_and_its_choices_do_not(server, data):
    server.latency = 0.1
    near, far = plan(data, n_components=3), plan(opened(server), n_components=3)
    assert far.seconds > near.seconds + 0.09 and far._schedule == near._schedule
    assert plan(X).requests == 0 and "fetched" not in str(plan(X))


def test_a_source_travels_to_a_worker(data):
    assert_array_equal(pickle.loads(pickle.dumps(data)), X)
