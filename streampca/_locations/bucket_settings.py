"""Turn storage options, as xarray and fsspec name them, into obstore's settings."""

from collections.abc import Mapping
from typing import Any

from streampca._locations.aws import with_aws_identity
from streampca._locations.location import expanded

_RENAMED = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "anon": "skip_signature",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "requester_pays": "request_payer",
}
# Many requests share a slow line, so each may take long. One that has fallen silent is dead.
TIMEOUTS = {"timeout": "1h", "read_timeout": "30s"}


def bucket_settings(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    given = {**options.get("client_kwargs", {}), **options}
    given.pop("client_kwargs", None)
    if url.startswith("gs") or given.get("token") == "anon":
        given |= _google_identity(given.pop("token", None))
    settings = {_RENAMED.get(key, key).removeprefix("aws_"): value for key, value in given.items()}
    client = TIMEOUTS | dict(settings.pop("client_options", {}))
    if url.startswith("s3"):
        settings = with_aws_identity(settings)
    if str(settings.get("endpoint")).startswith("http://"):
        client.setdefault("allow_http", "true")
    if url.startswith("gs") and "endpoint" in settings:
        settings["base_url"] = settings.pop("endpoint")
    return {"client_options": client, **settings}


def _google_identity(token: Any) -> dict[str, Any]:
    """Take `token` as gcsfs does: a word, a JSON key file or an access token."""
    if token in (None, "google_default", "cloud"):  # obstore looks in the same places.
        return {}
    if token == "anon":
        return {"anon": True}
    if str(token).endswith(".json"):
        return {"application_credentials": str(expanded(token))}
    return {"bearer_token": token}
