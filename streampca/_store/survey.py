"""What a place holds before anything is written there, asked for once and all together."""

import json
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from streampca._locations.location import Location, Stamp
from streampca._locations.threads import side_by_side

ROOT = "zarr.json"
MARKER = "streampca-unfinished.json"


def at_once(location: Location, *requests: Callable[[], Any]) -> list[Any]:
    """Return the answers to requests that do not depend on each other."""
    if location.is_distant:
        return list(side_by_side(lambda request: request(), requests))
    return [request() for request in requests]


class Survey:
    def __init__(self, location: Location) -> None:
        self.location = location
        gets = (partial(location.get, key) for key in (MARKER, ROOT))
        entries, marker, root = at_once(location, location.entries, *gets)
        self.entries: list[str] = entries
        self.job, self.root = _job_of(marker), parsed_root(root)

    @property
    def is_unfinished(self) -> bool:
        return self.job is not None and self.root is None

    @cached_property
    def listing(self) -> dict[str, Stamp]:
        return self.location.listing()


def parsed_root(text: bytes | None) -> dict[str, Any] | None:
    """Return a store's root document, which is empty if it cannot be parsed."""
    try:
        root = None if text is None else json.loads(text)
    except ValueError:
        return {}
    return root if text is None or isinstance(root, dict) else {}


def _job_of(marker: bytes | None) -> str | None:
    """Return the key of the job that left a draft, if any did."""
    try:
        return None if marker is None else str(json.loads(marker)["job"])
    except (ValueError, KeyError, TypeError):
        return ""  # It was cut short, so belongs to no job.
