"""A mock of Google Cloud Storage's XML API, which obstore speaks and the emulators on PyPI do not.

It follows Google's documentation where GCS differs from S3: a write is conditional on the
object's generation, and deleting an absent object is an error.
"""

import hashlib
import http.server
import itertools
import threading
from contextlib import contextmanager
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

TOKEN = "dummy-token"
_PAGE = 7  # Keys in one listing, so that every listing has several pages.


def _tag(name, *content):
    return f"<{name}>{''.join(map(str, content))}</{name}>"


def _etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        url = urlsplit(self.path)
        self.key = unquote(url.path).lstrip("/").partition("/")[2]
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            action = getattr(self, self.command.lower() if self.key else "list")
            is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
            status, body, headers = action() if is_known else (401, b"", {})
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    def get(self):
        if self.key not in self.server.objects:
            return 404, b"", {}
        data, generation = self.server.objects[self.key]
        headers = {"ETag": _etag(data), "x-goog-generation": generation}
        headers["Last-Modified"] = "Thu, 01 Jan 2026 00:00:00 GMT"
        if "Range" not in self.headers:
            return 200, data, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        span = range(len(data))[
            int(first or f"-{last}") : int(last) + 1 if first and last else None
        ]
        headers["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{len(data)}"
        return 206, data[span.start : span.stop], headers

    head = get

    def put(self):
        if "partNumber" in self.query:
            self.server.parts[self.key][int(self.query["partNumber"])] = self.body
            return 200, b"", {"ETag": _etag(self.body)}
        now = str(self.server.objects.get(self.key, (b"", 0))[1])
        if self.headers.get("x-goog-if-generation-match", now) != now:
            return 412, b"", {}
        self.server.objects[self.key] = self.body, next(self.server.generations)
        return 200, b"", self.get()[2]

    def post(self):
        if "uploads" in self.query:
            self.server.parts[self.key] = {}
            return 200, _tag("InitiateMultipartUploadResult", _tag("UploadId", 1)).encode(), {}
        self.body = b"".join(part for _, part in sorted(self.server.parts.pop(self.key).items()))
        headers = self.put()[2]
        reply = _tag("CompleteMultipartUploadResult", _tag("ETag", headers["ETag"]))
        return 200, reply.encode(), headers

    def delete(self):
        return 204 if self.server.objects.pop(self.key, None) else 404, b"", {}

    def list(self):
        prefix, entries = self.query.get("prefix", ""), {}
        for key, (data, _) in self.server.objects.items():
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and "delimiter" in self.query:
                folder = f"{prefix}{name}/"
                entries[folder] = _tag("CommonPrefixes", _tag("Prefix", escape(folder)))
            elif key.startswith(prefix):
                facts = {"Key": escape(key), "Size": len(data), "ETag": _etag(data)}
                facts["LastModified"] = "2026-01-01T00:00:00Z"
                entries[key] = _tag("Contents", *itertools.starmap(_tag, facts.items()))
        names = sorted(x for x in entries if x > self.query.get("continuation-token", ""))
        more = [_tag("NextContinuationToken", escape(names[_PAGE - 1]))] if names[_PAGE:] else []
        return (
            200,
            _tag("ListBucketResult", *sorted(map(entries.get, names[:_PAGE])), *more).encode(),
            {},
        )


@contextmanager
def serving():
    """Yield the address of one empty bucket, of any name."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.parts = {}, {}
        server.lock, server.generations = threading.Lock(), itertools.count(1)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
