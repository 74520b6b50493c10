"""Keep credentials out of models, logs and messages."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(\w://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*")
_SECRET_NAME = re.compile(
    r"key|secret|token|passw|credential|authoriz|sas|signature", re.IGNORECASE
)


def without_secrets(text: str, options: Mapping[str, Any] | None = None) -> str:
    """Remove the user and query of any URL, and the values of secret options and variables."""
    text = _QUERY.sub(r"\1", _USER.sub("", text))
    cloud = {k: v for k, v in os.environ.items() if k.startswith(("AWS_", "AZURE_", "GOOGLE_"))}
    for secret in sorted([*_secrets(options or {}), *_secrets(cloud)], key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return text


def cause_of(error: BaseException, options: Mapping[str, Any] | None = None) -> str:
    """Return the gist of a library's error. A server's reply may echo the signed request."""
    text, _, reply = str(error).partition("<?xml")
    lines = [*text.strip().splitlines()[:1], *re.findall(r"<Code>(\w+)</Code>", reply)]
    return without_secrets(" ".join(lines).rstrip(".") or type(error).__name__, options)


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and _SECRET_NAME.search(str(name)):
            yield value
