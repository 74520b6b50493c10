"""Writes to a bucket are whole, take few round trips, and outlive the store's faults."""

import json
import os
import re
import signal
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from streampca import StreamPCAError, fit, load, write
from streampca._locations import lock, retrying
from streampca._locations.locate import locate
from streampca._store import outbox

pytestmark = pytest.mark.slow

X = xr.DataArray(np.random.default_rng(0).normal(size=(40, 3)), dims=("t", "mode"), name="scores")
MODEL = fit(X.values)


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retrying, "_FIRST_WAIT", 0.002)
    monkeypatch.setattr(retrying, "_LONGEST_WAIT", 0.02)
    monkeypatch.setattr(retrying, "_servers", {})


def stored(server, name="out"):
    return xr.open_zarr(server.folder / name, chunks=None)["scores"].values


def keys(server):
    files = (path for path in server.folder.rglob("*") if path.is_file())
    return {path.relative_to(server.folder).as_posix() for path in files}


def is_conditional(request):
    return bool({"if-match", "if-none-match"} & request.headers.keys())


@pytest.mark.parametrize("refusal", [501, 400, "disabled"])
def test_a_store_without_conditional_put_is_written_with_a_warning(server, refusal):
    options = server.options
    if refusal == "disabled":
        options, refusal = options | {"conditional_put": "disabled"}, 403
    server.fault = lambda request: refusal if is_conditional(request) else None
    with pytest.warns(UserWarning, match="s3://b/out has no conditional PUT.*not atomic"):
        write(X.chunk(t=10), "s3://b/out", storage_options=options)
    assert_array_equal(stored(server), X)
    with warnings.catch_warnings(action="ignore"):
        fit(X.values, checkpoint="s3://b/state", storage_options=options)
        MODEL.save("s3://b/m", storage_options=options)
        assert load("s3://b/m", storage_options=options).n_samples == 40
        assert not any(lock.LOCK in key for key in keys(server))
        place = locate("s3://b/m", options)
        with lock.one_writer(place):
            assert not place.put_if(lock.LOCK, b"another writer", None)


def test_a_400_for_another_reason_is_an_error(server):
    server.fault = lambda request: 400 if request.verb == "PUT" else None
    with warnings.catch_warnings(action="error"), pytest.raises(StreamPCAError, match="400"):
        MODEL.save("s3://b/m", storage_options=server.options)


def test_a_write_that_is_retried_until_the_lease_is_lost_never_lands(server, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.02)
    place = locate("s3://b/out", server.options)

    def overtaken(request):
        if request.verb == "PUT":
            (server.folder / "out" / lock.LOCK).write_bytes(b"another writer")
            return 500
        return None

    with pytest.raises(FileExistsError, match="published nothing"), lock.one_writer(place):
        server.fault = overtaken
        lock.guarded(place, place).put("key", b"late")
    assert (server.folder / "out" / lock.LOCK).read_bytes() == b"another writer"


def test_a_lease_is_renewed_while_other_requests_queue(server, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.02)
    place, was_renewed = locate("s3://b/out", server.options), threading.Event()
    with lock.one_writer(place):
        [busy] = [x for name, x in retrying._servers.items() if server.endpoint in name]
        with busy._room:  # No request of the job's own can start.
            server.fault = lambda request: was_renewed.set() if request.verb == "PUT" else None
            assert was_renewed.wait(30)


def test_an_outage_does_not_count_as_a_writers_silence(server, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.02)
    theirs = {"token": "t", "host": "node17", "scope": "", "pid": 1, "started": 0}
    (server.folder / "m").mkdir()
    (server.folder / "m" / lock.LOCK).write_text(json.dumps(theirs))

    def down_and_then_renewed(_):
        if len(server.log) == 40:
            (server.folder / "m" / lock.LOCK).write_text(json.dumps(theirs | {"renewals": 2}))
        return 500 if 1 < len(server.log) < 35 else None

    server.fault = down_and_then_renewed
    with pytest.raises(FileExistsError, match="on node17"):
        MODEL.save("s3://b/m", storage_options=server.options)
    server.fault = lambda _: None
    MODEL.save("s3://b/m", storage_options=server.options)  # Now it is silent indeed.


def round_trips(server, action):
    """Count the waits: a request that arrives while another is unanswered costs none."""
    waits = []
    server.latency = 0.1
    server.fault = lambda request: waits.append(request) if server.in_flight == 1 else None
    action()
    server.latency, server.fault = 0, lambda _: None
    return len(waits)


def test_a_write_and_a_save_take_few_round_trips(server, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 600)
    remote, lazy = {"storage_options": server.options}, X.assign_coords(t=range(40)).chunk(t=2)
    with dask.config.set(scheduler="sync"):  # Two more are allowed for a machine that is busy.
        assert round_trips(server, lambda: write(lazy, "s3://b/out", **remote)) <= 9 + 2
    assert server.most_in_flight > 4  # One thread made them all.
    assert Counter(request.verb for request in server.log)["GET"] == 4
    assert_array_equal(stored(server), X)
    assert round_trips(server, lambda: MODEL.save("s3://b/m", **remote)) <= 8 + 2
    write(-lazy, "s3://b/out", overwrite=True, **remote)  # Its seal is that of what is there.
    write(lazy[:4], "s3://b/out", overwrite=True, **remote)
    assert_array_equal(stored(server), X[:4])
    MODEL.truncate(1).save("s3://b/m", overwrite=True, **remote)
    assert not any("streampca" in key or "partial" in key for key in keys(server))


def test_chunks_that_wait_for_the_store_are_bounded(server, monkeypatch):
    monkeypatch.setattr(outbox, "_MOST_BYTES", 3 * outbox._LEAST_CHARGE)
    in_flight, server.latency = [], 0.05
    server.fault = lambda request: in_flight.append(server.in_flight) if is_chunk(request) else None
    with dask.config.set(scheduler="sync"):
        write(X.chunk(t=2), "s3://b/out", storage_options=server.options)
    assert 1 < max(in_flight) <= 3 + 1 + 1  # The task's own, and a renewal.
    assert_array_equal(stored(server), X)
    assert outbox._held_bytes == 0


def is_chunk(request):
    return request.verb == "PUT" and "scores/c/" in request.key


@pytest.mark.parametrize("where", ["threads", "cluster"])
def test_a_refused_chunk_is_an_error_and_the_rest_are_kept(server, request, where):
    if where == "cluster":
        request.getfixturevalue("client")
    server.fault = lambda asked: 403 if is_chunk(asked) and "c/7/" in asked.key else None
    with pytest.raises(StreamPCAError, match="Cannot write s3://b/out.*403|lacked the necessary"):
        write(X.chunk(t=4), "s3://b/out", storage_options=server.options)
    assert not any(key.endswith(("zarr.json", lock.LOCK)) for key in keys(server))
    n_kept = sum("/c/" in key for key in keys(server))
    server.fault, server.log = lambda _: None, []
    write(X.chunk(t=4), "s3://b/out", storage_options=server.options)
    assert sum(map(is_chunk, server.log)) == 10 - n_kept
    assert_array_equal(stored(server), X)


def test_what_a_worker_died_without_sending_is_made_again(server, client):
    workers = client.run(os.getpid)

    def kill_a_worker(request):
        if not (is_chunk(request) and len(workers) == 2):
            return None
        # Its tasks end meanwhile, since none of them waits for the store.
        if sum(map(is_chunk, server.log)) > 25:
            os.kill(workers.popitem()[1], signal.SIGKILL)
        return 500

    server.fault = kill_a_worker
    write(X.chunk(t=4), "s3://b/out", storage_options=server.options)
    assert len(workers) == 1
    assert_array_equal(stored(server), X)
    write(X, "s3://b/out", overwrite=True, storage_options=server.options)


@pytest.mark.parametrize("fault", [503, "drop"])
def test_writers_outlive_outages_longer_than_a_lease(server, monkeypatch, fault):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.01)
    seen, down_until = set(), [0]

    def at_every_step(request):
        # Each kind of request, to each output, brings the store down for the next few.
        step = (request.verb, re.sub(r"\d|/.*(?=/)", "", request.key)[:20].rstrip("abcdef.prtil"))
        if step not in seen and len(server.log) > down_until[0] and len(seen) < 30:
            seen.add(step)
            down_until[0] = len(server.log) + 15
        return fault if len(server.log) < down_until[0] else None

    server.fault, remote = at_every_step, {"storage_options": server.options}
    write(X.chunk(t=10), "s3://b/out", **remote)
    fit(X.values, checkpoint="s3://b/state", **remote).save("s3://b/m", **remote)
    assert_array_equal(stored(server), X)
    assert_array_equal(load(server.folder / "m").components, MODEL.components)
    assert not any(lock.LOCK in key for key in keys(server))


def test_a_writer_that_lost_its_lease_sends_no_more_chunks(server, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.02)
    remote = {"storage_options": server.options}

    def overtaken(block):
        if (server.folder / "out" / lock.LOCK).exists() and not taken:
            taken.append((server.folder / "out" / lock.LOCK).unlink())
            with ThreadPoolExecutor(1) as pool:
                pool.submit(write, X, "s3://b/out", overwrite=True, **remote).result()
            time.sleep(2 * lock._RENEWAL_SECONDS)  # As a real takeover waits.
        return -block

    lazy, taken = X.copy(data=X.chunk().data.map_blocks(overtaken, meta=X.values)), []
    with pytest.raises(FileExistsError, match="published nothing"):
        write(lazy, "s3://b/out", **remote)
    assert_array_equal(stored(server), X)


def test_a_bucket_holds_the_bytes_that_zarr_writes_to_a_disk(server, tmp_path):
    values = abs(X * 30).T  # Its rows are not contiguous.
    types = ["f2", "f4", ">f8", "i1", "u2", "i8"]
    lazy = xr.Dataset({f"v{i}": values.astype(x) for i, x in enumerate(types)}).chunk(t=9, mode=2)
    write(lazy, tmp_path / "out")
    write(lazy, "s3://b/out", storage_options=server.options)
    assert len(keys(server)) == 6 * (5 * 2 + 1) + 1
    for key in keys(server) - {"out/zarr.json"}:
        assert (server.folder / key).read_bytes() == (tmp_path / key).read_bytes(), key
