"""Every kind of request outlives a server's faults, and none waits for a mistake."""

import socket
import time
from collections import Counter

import pytest

from streampca import StreamPCAError
from streampca._locations import retrying
from streampca._locations.locate import locate
from streampca._locations.threads import side_by_side

REQUESTS = {
    "get": lambda place: place.get("x/0") == b"zero",
    "range": lambda place: place.fetch("x/0", 1, 3).data == b"er",
    "stamp": lambda place: place.stamp("x/0").size == 4,
    "listing": lambda place: list(place.listing("x")) == ["0"],
    "entries": lambda place: place.entries() == ["x"],
    "put": lambda place: place.put("y", b"new") or place.get("y") == b"new",
    "put_if": lambda place: place.put_if("x/0", b"new", b"zero"),
    "remove": lambda place: place.remove(["x/0"]) or place.get("x/0") is None,
}


@pytest.fixture
def place(server):
    found = locate("s3://b", server.options)
    found.put("x/0", b"zero")
    server.tally()
    return found


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retrying, "_FIRST_WAIT", 0.002)
    monkeypatch.setattr(retrying, "_LONGEST_WAIT", 0.02)


@pytest.mark.parametrize("fault", [408, 429, 500, 502, 503, 504, "drop", "cut"])
@pytest.mark.slow
def test_every_request_is_retried(server, place, fault):
    for name, request in REQUESTS.items():
        (server.folder / "x/0").write_bytes(b"zero")
        (server.folder / "y").unlink(missing_ok=True)
        faults = [fault] * 12  # More than a count of retries would allow.
        server.fault = lambda _: faults.pop() if faults else None  # noqa: B023
        assert request(place), name
        assert not faults or (name, fault) == ("stamp", "cut"), name


@pytest.mark.parametrize("status", [301, 400, 403, 501])
def test_a_refusal_is_not_retried(server, place, status):
    server.fault = lambda _: status
    with pytest.raises(StreamPCAError, match="Cannot read s3://b"):
        place.get("x/0")
    assert len(server.log) == 1


def test_retries_end_when_their_time_is_up(server):
    server.fault = lambda _: 500
    with pytest.raises(StreamPCAError, match="Cannot read.*500"):
        locate("s3://b", server.options | {"retry_seconds": "0.2"}).get("x")
    assert len(server.log) > 2


def test_a_server_that_never_answered_is_not_waited_for(server, monkeypatch):
    monkeypatch.setattr(retrying, "BRIEF_SECONDS", 0.1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = {"endpoint_url": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        options = server.options | address | {"retry_seconds": 1e6}
        with pytest.raises(StreamPCAError, match="Cannot read s3://b"):
            locate("s3://b", options).get("x")


def test_a_busy_server_gets_fewer_requests(server, place):
    outcomes = Counter()

    def fault(_):
        outcomes[is_busy := server.in_flight > 8] += 1
        return 503 if is_busy else None

    server.fault, server.latency = fault, 0.005
    assert set(side_by_side(place.get, ["x/0"] * 800)) == {b"zero"}
    assert 0 < outcomes[True] < outcomes[False] / 2


def test_a_listing_goes_on_from_the_page_that_failed(server, place):
    for i in range(1, 2500):
        (server.folder / f"x/{i}").write_bytes(b"0")
    server.fault = lambda _: 500 if len(server.log) == 3 else None
    assert len(place.listing("x")) == 2500 and len(server.log) == 4
    assert place.listing("x", splits=["2", "1500", "7"]) == place.listing("x")


def test_an_interruption_ends_the_retries(server, place):
    server.fault = lambda _: 500

    def interrupt(key):
        if key:
            return place.get(key)
        while len(server.log) < 2:
            time.sleep(0.01)
        return retrying.stop_retrying()

    with pytest.raises(StreamPCAError, match="500"):
        list(side_by_side(interrupt, ["x/0", ""]))


@pytest.mark.parametrize("folder", ["a b", "no#1", "100%25", "t=00%3A00", "é+[1]", "why?"])
def test_any_folder_can_be_named(server, folder):
    locate(f"s3://b/{folder}", server.options).put("x", b"1")
    assert (server.folder / folder / "x").read_bytes() == b"1"
