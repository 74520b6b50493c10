"""AWS credentials and regions, as botocore finds them for the AWS tools."""

import os
from datetime import UTC, datetime, timedelta
from typing import Any

from streampca._errors import StorageError, require
from streampca._options import switch

_KEYS = ("access_key_id", "secret_access_key", "token")


def with_aws_identity(settings: dict[str, Any]) -> dict[str, Any]:
    """One provider supplies all three keys, so that those of two identities are never mixed."""
    if endpoint := os.environ.get("AWS_ENDPOINT_URL"):
        settings.setdefault("endpoint", endpoint)
    profile = settings.pop("profile", None)
    if switch(settings.get("skip_signature", False)) or "credential_provider" in settings:
        return settings
    if "access_key_id" in settings:
        settings.setdefault("token", settings.pop("session_token", None))
        given = {key: settings.pop(key, None) for key in _KEYS}
        return settings | {"credential_provider": _Provider(None, given)}
    region, provider = _resolve(profile)
    if region := os.environ.get("AWS_REGION", region):
        settings.setdefault("region", region)
    return settings | {"credential_provider": provider}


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
