"""Refuse credentials where they do not belong, and keep them out of other libraries' errors."""

import re
from collections.abc import Mapping
from typing import Any

from streampca._errors import PlanError
from streampca._secrets import BUCKET_SCHEMES, is_secret, without_secrets

__all__ = ["cause_of", "refuse_credentials", "without_secrets"]

_AS_PATH = re.compile(rf"(?:^|[/\\])({'|'.join(BUCKET_SCHEMES)}|https?):[/\\]")
_PASSWORD = re.compile(r"(?!\[|[A-Za-z]:$)[^:]*:(?!:|\d+$).*")  # Not IPv6, a drive or a port.


def refuse_credentials(address: str) -> None:
    """Raise if a library would take part of a secret for a host, a bucket or a folder.

    The messages quote nothing of the address, since nobody can say where such a secret ends.
    """
    scheme, is_url, rest = address.partition("://")
    place = re.split(r"[/?#]", rest)[0]
    if not is_url:
        if found := _AS_PATH.search(address):
            raise PlanError(
                f"A path holds '{found[1]}:/', as when a URL is made a Path. Give the URL as text "
                "with both its slashes, and any credentials in storage_options."
            )
    elif scheme.lower() in BUCKET_SCHEMES:
        has_user = "@" in place and scheme.lower() in ("s3", "s3a", "gs")
        pairs = re.findall(r"[?&]([\w-]+)=([^&]*)", rest)
        if ":" in place or has_user or any(is_secret(*pair) for pair in pairs):
            raise PlanError(
                f"A URL of the scheme {scheme} names a bucket and a key, and takes no credentials, "
                "signature or port. Give those in storage_options (--storage-options), such as "
                "key, secret, sas_key and endpoint_url, or in the cloud's environment variables."
            )
    elif "@" in rest[len(place) :] and _PASSWORD.fullmatch(place):
        raise PlanError(
            f"A URL of the scheme {scheme} does not show where its password ends. In it, write / "
            "as %2F, ? as %3F, # as %23 and @ as %40, or give the credentials in storage_options "
            "(--storage-options)."
        )


def cause_of(error: BaseException, options: Mapping[str, Any] | None = None) -> str:
    """Return the gist of a library's error. A server's reply may echo the signed request."""
    text, _, reply = str(error).partition("<?xml")
    lines = [*text.strip().splitlines()[:1], *re.findall(r"<Code>(\w+)</Code>", reply)]
    return without_secrets(" ".join(lines).rstrip(".") or type(error).__name__, options)
