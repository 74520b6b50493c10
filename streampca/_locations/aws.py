"""AWS credentials, regions and endpoints, as botocore finds them for the AWS tools."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from importlib.util import find_spec
from typing import Any

from streampca._errors import StorageError, require
from streampca._options import switch

_KEYS = ("access_key_id", "secret_access_key", "token")
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
_IGNORE = "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"
_environment = threading.RLock()


def with_aws_identity(settings: dict[str, Any]) -> dict[str, Any]:
    """One provider supplies all three keys, so that those of two identities are never mixed."""
    profile = settings.pop("profile", None)
    if "access_key_id" in settings and not _needs_no_keys(settings):
        settings.setdefault("token", settings.pop("session_token", None))
        given = {key: settings.pop(key, None) for key in _KEYS}
        settings["credential_provider"] = _Provider(None, given)
    if not _needs_no_keys(settings):
        region, settings["credential_provider"] = _resolve(profile)
        if region := os.environ.get("AWS_REGION", region):
            settings.setdefault("region", region)
    return _with_endpoint(settings, profile)


def _needs_no_keys(settings: dict[str, Any]) -> bool:
    return switch(settings.get("skip_signature", False)) or "credential_provider" in settings


def _with_endpoint(settings: dict[str, Any], profile: str | None) -> dict[str, Any]:
    """The option comes first, then the variables, then the profile's services, then the profile."""
    endpoint = settings.pop("endpoint", None)
    if endpoint and not profile:  # Then botocore need not be imported.
        return settings | {"endpoint": endpoint}
    config, service = _configuration(profile)
    ignoring = os.environ.get(_IGNORE, config.get("ignore_configured_endpoint_urls"))
    is_ignored = str(ignoring).lower() == "true"
    with _environment:
        from_variables = next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), None)
    from_file = service.get("endpoint_url") or config.get("endpoint_url")
    if not is_ignored:
        endpoint = endpoint or from_variables or from_file
    # The default profile's region says nothing of a public bucket, or of another identity's.
    if "region" in config and (profile or (from_file and endpoint == from_file)):
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        settings.setdefault("region", region or config["region"])
    return settings | {"endpoint": endpoint} if endpoint else settings


@contextmanager
def keeping_endpoint(endpoint: str | None) -> Iterator[None]:
    """Hide the variables that would send a store elsewhere, while obstore opens or unpickles it.

    It reads them itself, even over a given endpoint, and has no working setting to stop that.
    """
    with _environment:
        names = _ENDPOINT_VARIABLES[:1] if endpoint else _ENDPOINT_VARIABLES
        hidden = {x: os.environ.pop(x) for x in names if os.environ.get(x, endpoint) != endpoint}
        try:
            yield
        finally:
            os.environ.update(hidden)


def _configuration(profile: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a profile's settings, and those for S3 in its section of services."""
    if not (profile or os.environ.get("AWS_PROFILE") or find_spec("botocore")):
        return {}, {}
    session = _session(profile)
    config = session.get_scoped_config()
    if "services" not in config:
        return config, {}
    services = session.full_config.get("services", {}).get(config["services"])
    if not services:
        raise StorageError(
            f"The AWS profile names the services {config['services']!r}, and its file has no such "
            "section. Add it, or choose another profile."
        )
    return config, services.get("s3") or {}


class _Provider:
    """Fixed keys travel to the workers. Those that expire are found afresh by each."""

    def __init__(self, profile: str | None, fixed: dict[str, Any] | None) -> None:
        self._profile, self._fixed = profile, fixed

    def __call__(self) -> dict[str, Any]:
        if self._fixed:
            return self._fixed | {"expires_at": None}
        keys = _session(self._profile).get_credentials().get_frozen_credentials()
        return dict(zip(_KEYS, keys)) | {"expires_at": datetime.now(UTC) + timedelta(minutes=9)}


def _session(profile: str | None) -> Any:
    return require("botocore.session", "cloud", "Finding AWS credentials").Session(profile=profile)


def _resolve(profile: str | None) -> tuple[str | None, _Provider]:
    session = _session(profile)
    region, found = session.get_config_variable("region"), session.get_credentials()
    if found is None:
        raise StorageError(
            "There are no S3 credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "the storage option anon=true for a public bucket."
        )
    keys = dict(zip(_KEYS, found.get_frozen_credentials()))  # A lapsed login fails here.
    return region, _Provider(profile, None if hasattr(found, "refresh_needed") else keys)
