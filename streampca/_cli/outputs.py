"""Where a command writes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from streampca._cli import data as inputs
from streampca._cli.settings import Settings
from streampca._errors import PlanError
from streampca._locations.locate import locate
from streampca._locations.location import Location
from streampca._locations.lock import one_writer, refuse_website
from streampca._locations.overlap import overlap
from streampca._store.checkpoint import holding
from streampca._store.files import format_of, refuse_unless_file
from streampca._store.ownership import refuse_inputs


def remote(settings: Settings) -> dict[str, Any]:
    return {"storage_options": settings.input.storage_options}


def job_options(settings: Settings) -> dict[str, Any]:
    arguments = settings.arguments
    return {"checkpoint": arguments.checkpoint, "progress": arguments.progress, **remote(settings)}


@contextmanager
def held(places: dict[str, Location]) -> Iterator[dict[str, Location]]:
    """Lock all of a command's outputs at once, so that they are never from different runs."""
    with ExitStack() as stack:
        for key, place in places.items():
            if key == "checkpoint":
                stack.enter_context(holding(place))
            else:
                stack.enter_context(one_writer(place, is_file=_is_file(key, place)))
        yield places


def _is_file(key: str, place: Location) -> bool:
    if key == "report":
        refuse_unless_file(place, "A report")
        return True
    return format_of(place, is_result=key not in ("model", "statistics")) is not None


def outputs(settings: Settings, *keys: str) -> dict[str, Location]:
    """Locate the outputs that were given, none of which may touch an input or another."""
    options = settings.input.storage_options
    taken = [locate(path, options).name for path in inputs.input_paths(settings)]
    places: dict[str, Location] = {}
    for key in (key for key in keys if getattr(settings.arguments, key)):
        place = locate(getattr(settings.arguments, key), options)
        refuse_website(place)
        if key == "model" or not place.name.lower().endswith(".h5ad"):  # That only gains scores.
            refuse_inputs(place, taken)
        for other, earlier in places.items():
            if overlap(place.name, earlier.name):
                raise PlanError(
                    f"{key} and {other} overlap at {place.name}. Give each its own path."
                )
        places[key] = place
    return places
