"""Keep credentials out of names, models and messages."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

BUCKET_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss")
_AZURE_SCHEMES = ("az", "abfs", "abfss", "adl", "wasb", "wasbs")
# A Path makes one slash of the two, and on Windows a backslash.
_URL = re.compile(r"(?<![A-Za-z0-9+])([A-Za-z][A-Za-z0-9+]+)(:[/\\]{1,2})(\S+)")
_PASSWORD = re.compile(r"(?!\[|[A-Za-z]:[/\\])[^/\\:'\",]*:(?!:)")  # Not IPv6, nor a drive.
_PORT = re.compile(r"[^/\\:]*:\d{1,5}(?:[/\\?]|[.,:;'\")]*$)")
_DOTTED_HOST = re.compile(r"([^/\\:@]+@)?(localhost|[\w-]+(\.[\w-]+)+):")
_QUERY = re.compile(r"\?[\w.%&-]*=[^'\"]*|&(?=[\w-]+=)[^'\"/]*(?i:sig|token|key)[^'\"]*")
_SECRET_NAME = re.compile(
    r"key|secret|token|passw|credential|authoriz|sas|signature|connection_string", re.IGNORECASE
)
# For words in free text, where "monkey" and "n_tokens" are no secrets.
_SECRET_WORD = re.compile(
    r"(.*([^a-z]|access|account|api|secret|private))?(key([_-]?id)?|sas|sig)"
    r"|.*(secret|token|passw(or)?d|credentials?|authorization|signature|connection[_-]?string)",
    re.IGNORECASE,
)
_PAIR = re.compile(
    r"(?<![\w./\\-])(?P<key>[\w.-]+)(?P<sign>=|['\"]: ?(?=['\"]))"
    r"(?=(?P<value>'[^']*'|\"[^\"]*\"|[^\s'\"]+))"
)
_NO_SECRET = re.compile(r"\W*(true|false|none|anon|value|)\W*", re.IGNORECASE)


def without_secrets(text: str, options: Mapping[str, Any] | None = None) -> str:
    """Remove the user and query of any URL, and the values of secret options and variables."""
    cloud = {k: os.environ[k] for k in os.environ if k.startswith(("AWS_", "AZURE_", "GOOGLE_"))}
    text = _URL.sub(_bare_url, text)
    return without_values(text, [*_secrets(options or {}), *_secrets(cloud)])


def without_values(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted((x for x in secrets if len(x) > 3), key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return text


def scrubbed(message: str) -> str:
    """A message may echo whatever was typed, so it also loses the value of a secret=VALUE."""
    message = without_secrets(message)
    for pair in reversed(list(_PAIR.finditer(message))):
        if is_secret(pair["key"], pair["value"]):
            message = message[: pair.end()] + message[pair.end() :].replace(pair["value"], "***", 1)
    return message


def is_secret(key: str, value: str) -> bool:
    return bool(_SECRET_WORD.fullmatch(key)) and not _NO_SECRET.fullmatch(value)


def _bare_url(url: re.Match[str]) -> str:
    scheme, slashes, rest = url.groups()
    kind = scheme.lower()
    if kind == "file":
        return url[0]
    if _PASSWORD.match(rest) and not (_PORT.match(rest) and _DOTTED_HOST.match(rest)):
        # Any character may be in a secret, so it ends at the last @ or was cut short.
        if "@" in rest:
            rest = rest.rpartition("@")[2]
        elif kind in BUCKET_SCHEMES and not _PORT.match(rest) and rest.partition(":")[2]:
            rest = "***"
    elif kind not in _AZURE_SCHEMES:  # Theirs is container@account.
        rest = re.sub(r"^[^/\\?]*@", "", rest)
    # URLs may be chained, or listed with no space between them.
    return scheme + slashes + _URL.sub(_bare_url, _QUERY.sub("", rest))


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and _SECRET_NAME.search(str(name)):
            yield value
