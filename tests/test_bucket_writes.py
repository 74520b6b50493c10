"""Writes to a bucket are whole, take few round trips, and outlive the store's faults."""

import json
import threading
import warnings

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from streampca import StreamPCAError, fit, load, write
from streampca._locations import lock, retrying
from streampca._locations.locate import locate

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
