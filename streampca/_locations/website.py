"""Files behind http:// and https://, which can be read but neither listed nor written."""

import base64
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn
from urllib.parse import unquote, urlsplit

from streampca._errors import StorageError, size_text
from streampca._locations.bucket import Bucket
from streampca._locations.bucket_settings import TIMEOUTS
from streampca._locations.location import Fetched, Stamp

WEB_SCHEMES = ("http", "https")
WEB_OPTIONS = {"headers", "client_options", "retry_config", "retry_seconds"}
_LARGEST_WHOLE = 1 << 30
_fetching_whole = threading.Lock()
_last_whole: dict[tuple[str, str], Fetched | None] = {}


class Website(Bucket):
    advice = "Check the address, and any headers in storage_options."
    _has_ranges = True

    def _address(self, url: str, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        parts, settings = urlsplit(url), dict(options)
        headers = dict(settings.pop("headers", {}))
        user, _, host = parts.netloc.rpartition("@")
        if user:
            headers["Authorization"] = f"Basic {base64.b64encode(unquote(user).encode()).decode()}"
        client = {**TIMEOUTS, "allow_http": parts.scheme == "http", "default_headers": headers}
        settings["client_options"] = client | settings.get("client_options", {})
        return parts._replace(netloc=host, path=parts.path.rstrip("/")).geturl(), settings

    def _opened(self, retries: Mapping[str, Any]) -> Any:
        from obstore.store import HTTPStore

        return HTTPStore(self._url, **{"retry_config": retries, **self._settings})

    def fetch(self, key: str, start: int = 0, stop: int | None = None) -> Fetched | None:
        if self._has_ranges or stop is None:
            try:
                return super().fetch(key, start, stop)
            except StorageError as error:
                if "Range request not supported" not in str(error):
                    raise
                self._has_ranges = False
        whole = self._whole(key)
        return whole and Fetched(memoryview(bytes(whole.data[start:stop])), whole.stamp)

    def _whole(self, key: str) -> Fetched | None:
        """Simple servers, such as Python's own, send only whole files. The last one is kept."""
        with _fetching_whole:
            stamp = self.stamp(key) or Stamp()
            if (stamp.size or 0) > _LARGEST_WHOLE:
                raise StorageError(
                    f"The server of {self.name} sends no parts of files, and this one is over "
                    f"{size_text(_LARGEST_WHOLE)}. Download it first."
                )
            name = (f"{self.name}/{key}", stamp.version)
            if name not in _last_whole:
                _last_whole.clear()
                _last_whole[name] = super().fetch(key)
            return _last_whole[name]

    def stamp(self, key: str) -> Stamp | None:
        """A signed address allows GET, but not HEAD."""
        if not self._has_ranges:
            return super().stamp(key)
        found = self.fetch(key, 0, 1)
        return found and found.stamp

    def listing(self, prefix: str = "", splits: Sequence[str] = ()) -> NoReturn:
        raise StorageError(f"Cannot list {self.name}: a web server has no way to. Name each file.")

    def level(self, prefix: str = "") -> NoReturn:
        self.listing(prefix)
