"""A folder served on loopback as an S3 bucket and a web site, as slow and as faulty as asked.

    python scripts/bench/bucket.py FOLDER PORT [--latency S] [--rate MB/S] [--faults SHARE]

The bucket may have any name, and any credentials pass. `GET /tally` returns the counts since it
was last asked. Waiting takes no processor time, so the server can share cores with a benchmark.
"""

import argparse
import asyncio
import json
import os
import random
import re
import threading
import uuid
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape, unescape


class Request(NamedTuple):
    verb: str  # The method, or LIST.
    key: str  # For a listing, the prefix.
    query: dict[str, str]
    headers: dict[str, str]
    body: bytes


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: dict[str, str] | None = None
    span: tuple[Path, int, int] | None = None  # A file, a start and a length, for the body.


@dataclass
class Bucket:
    folder: Path
    latency: float = 0  # Seconds to the first byte.
    rate: float = float("inf")  # Bytes a second, for each request.
    # Returns a status to refuse with, "drop" for no reply, "cut" for half of one, or None.
    fault: Callable[[Request], int | str | None] = lambda _: None
    may_list: bool = True
    has_conditional_put: bool = True
    has_ranges: bool = True
    owns_folder: bool = False  # Whether files change only through it, so that one walk is enough.
    page: int = 1000
    endpoint: str = ""
    log: list[Request] = field(default_factory=list)
    sent: Counter[str] = field(default_factory=Counter)  # Bytes of each key.
    in_flight: int = 0
    most_in_flight: int = 0
    _keys: list[str] | None = None
    _parts: dict[str, dict[int, bytes]] = field(default_factory=dict)

    @property
    def options(self) -> dict[str, Any]:
        return options_for(self.endpoint)

    def tally(self) -> dict[str, int]:
        """Return the counts, and start them afresh."""
        found = {"requests": len(self.log), "bytes": self.sent.total()}
        found["most_at_once"] = self.most_in_flight
        self.log, self.sent, self.most_in_flight = [], Counter(), 0
        return found

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, OSError):
                while await self._exchange(await _next_request(reader), writer):
                    await writer.drain()
        finally:
            writer.close()

    async def _exchange(self, request: Request, writer: asyncio.StreamWriter) -> bool:
        """Return whether the connection stays open."""
        if request.verb == "TALLY":
            return await _send(writer, Reply(200, json.dumps(self.tally()).encode()))
        self.log.append(request._replace(body=b""))
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            fault = self.fault(request)
            if fault == "drop":
                return False
            reply = _error(fault) if isinstance(fault, int) else self._answer(request)
            size = reply.span[2] if reply.span and request.verb == "GET" else 0
            await asyncio.sleep(self.latency + (size + len(request.body)) / self.rate)
            self.sent[request.key] += size
        finally:
            self.in_flight -= 1
        return await _send(writer, reply, request.verb == "HEAD", fault == "cut")

    def _answer(self, request: Request) -> Reply:
        if request.verb == "LIST":
            return self._listing(request.query) if self.may_list else _error(403)
        if request.verb in ("GET", "HEAD"):
            return self._object(request)
        if "uploads" in request.query or "uploadId" in request.query:
            return self._multipart(request)
        if request.verb == "PUT":
            return self._put(request)
        named = map(unescape, re.findall("<Key>(.*?)</Key>", request.body.decode()))
        gone = [request.key] if request.verb == "DELETE" else list(named)
        for key in gone:
            (self.folder / key).unlink(missing_ok=True)
        self._keys = None
        rows = (_tag("Deleted", _tag("Key", escape(key))) for key in gone)
        return Reply(200, _tag("DeleteResult", *rows).encode())

    def _object(self, request: Request) -> Reply:
        path = self.folder / request.key
        if not path.is_file():
            return _error(404 if self.may_list else 403)
        status = path.stat()
        size, modified = status.st_size, formatdate(status.st_mtime, usegmt=True)
        headers = {"ETag": _etag(status), "Last-Modified": modified}
        if not (self.has_ranges and "range" in request.headers):
            return Reply(200, headers=headers, span=(path, 0, size))
        first, _, last = request.headers["range"].removeprefix("bytes=").partition("-")
        start = int(first) if first else max(size - int(last), 0)
        stop = min(int(last) + 1, size) if first and last else size
        if start >= stop:
            return _error(416)
        headers |= {"Content-Range": f"bytes {start}-{stop - 1}/{size}", "Accept-Ranges": "bytes"}
        return Reply(206, headers=headers, span=(path, start, stop - start))

    def _put(self, request: Request) -> Reply:
        path, headers = self.folder / request.key, request.headers
        if "if-match" in headers or "if-none-match" in headers:
            if not self.has_conditional_put:
                return _error(501)
            found = _etag(path.stat()) if path.exists() else ""
            if headers.get("if-match", "").strip('"') != found.strip('"'):
                return _error(412)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = self.folder / uuid.uuid4().hex
        temporary.write_bytes(request.body)
        temporary.replace(path)
        self._keys = None
        return Reply(200, headers={"ETag": _etag(path.stat())})

    def _multipart(self, request: Request) -> Reply:
        upload = request.query.get("uploadId") or uuid.uuid4().hex
        parts = self._parts.setdefault(upload, {})
        if "uploads" in request.query:
            result = _tag("InitiateMultipartUploadResult", _tag("UploadId", upload))
            return Reply(200, result.encode())
        if request.verb == "PUT":
            parts[int(request.query["partNumber"])] = request.body
            return Reply(200, headers={"ETag": f'"{len(parts)}"'})
        del self._parts[upload]
        if request.verb == "DELETE":
            return Reply(200)
        whole = b"".join(part for _, part in sorted(parts.items()))
        headers = self._put(request._replace(body=whole)).headers or {}
        result = _tag("CompleteMultipartUploadResult", _tag("ETag", headers["ETag"]))
        return Reply(200, result.encode(), headers)

    def _listing(self, query: dict[str, str]) -> Reply:
        after = query.get("continuation-token") or query.get("start-after", "")
        names = self._names(query.get("prefix", ""), after, "delimiter" in query)
        page, rows = list(islice(names, self.page)), []
        for name in sorted(page, key=lambda name: name.endswith("/")):
            if name.endswith("/"):
                rows.append(_tag("CommonPrefixes", _tag("Prefix", escape(name))))
                continue
            status = (self.folder / name).stat()
            facts = {"Key": escape(name), "Size": status.st_size, "ETag": _etag(status)}
            facts["LastModified"] = "2026-01-01T00:00:00Z"
            rows.append(_tag("Contents", *(_tag(*fact) for fact in facts.items())))
        if next(names, None):
            rows.append(_tag("NextContinuationToken", escape(page[-1])))
        return Reply(200, _tag("ListBucketResult", *rows).encode())

    def _names(self, prefix: str, after: str, is_delimited: bool) -> Iterator[str]:
        if self._keys is None or not self.owns_folder:
            files = (Path(top, x) for top, _, names in os.walk(self.folder) for x in names)
            self._keys = sorted(file.relative_to(self.folder).as_posix() for file in files)
        keys = self._keys
        for key in islice(keys, max(bisect_right(keys, max(after, prefix)) - 1, 0), None):
            head, slash, _ = key.removeprefix(prefix).partition("/")
            name = prefix + head + slash if is_delimited else key
            if key.startswith(prefix) and name > after:
                yield (after := name)
            elif key > prefix and not key.startswith(prefix):
                return


async def _next_request(reader: asyncio.StreamReader) -> Request:
    start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    verb, target, _ = start.split()
    headers = {name.lower(): x.strip() for name, _, x in (line.partition(":") for line in lines)}
    body, url = await reader.readexactly(int(headers.get("content-length", 0))), urlsplit(target)
    key = unquote(url.path).lstrip("/").partition("/")[2]
    query = dict(parse_qsl(url.query, keep_blank_values=True))
    if target == "/tally":
        verb = "TALLY"
    elif verb == "GET" and not key:
        verb, key = "LIST", query.get("prefix", "")
    return Request(verb, key, query, headers, body)


async def _send(
    writer: asyncio.StreamWriter, reply: Reply, is_head: bool = False, is_cut: bool = False
) -> bool:
    size = reply.span[2] if reply.span else len(reply.body)
    headers = {"Content-Length": size, **(reply.headers or {})}
    lines = [f"HTTP/1.1 {reply.status} Reply", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
    size = 0 if is_head else size // (1 + is_cut)
    writer.write("\r\n".join(lines).encode() + reply.body[:size])
    if reply.span and size:
        with reply.span[0].open("rb") as file, suppress(RuntimeError):  # The client has gone.
            await asyncio.get_running_loop().sendfile(writer.transport, file, reply.span[1], size)
    return not is_cut


def _tag(name: str, *content: object) -> str:
    return f"<{name}>{''.join(map(str, content))}</{name}>"


def _etag(status: os.stat_result) -> str:
    return f'"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}"'


def _error(status: int) -> Reply:
    codes = {403: "AccessDenied", 404: "NoSuchKey", 501: "NotImplemented", 503: "SlowDown"}
    return Reply(status, _tag("Error", _tag("Code", codes.get(status, "Refused"))).encode())


def options_for(endpoint: str) -> dict[str, Any]:
    return {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy", "region": "us-east-1"}


@contextmanager
def serving(folder: Path, port: int = 0, **settings: Any) -> Iterator[Bucket]:
    """Run the server in a thread of this process."""
    bucket, has_started = Bucket(Path(folder), **settings), threading.Event()
    stoppers: list[Callable[[], object]] = []

    async def serve() -> None:
        server = await asyncio.start_server(bucket.converse, "127.0.0.1", port, backlog=1024)
        bucket.endpoint = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        stoppers.append(lambda: loop.call_soon_threadsafe(stop.set))
        has_started.set()
        await stop.wait()
        server.close()

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    if not has_started.wait(30):
        raise OSError(f"The bucket did not start on port {port}.")
    try:
        yield bucket
    finally:
        stoppers[0]()
        thread.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("port", type=int, help="0 for any; the address is printed")
    parser.add_argument("--latency", type=float, default=0.05)
    parser.add_argument("--rate", type=float, default=60)
    parser.add_argument("--faults", type=float, default=0, help="the share of requests that fail")
    given, chance = parser.parse_args(), random.Random(0)

    def fault(_: Request) -> int | str | None:
        return chance.choice([500, 503, "drop", "cut"]) if chance.random() < given.faults else None

    settings = {"latency": given.latency, "rate": given.rate * 1e6, "fault": fault}
    with serving(given.folder, given.port, owns_folder=True, **settings) as bucket:
        print(bucket.endpoint, flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
