"""GRIB, through cfgrib. A file has no index, so opening it reads all of it."""

import tempfile
import threading
import warnings
from collections import Counter
from copy import copy
from itertools import pairwise, product
from pathlib import Path
from typing import Any

from streampca._errors import FormatError, require
from streampca._fetch.ranges import Fetch, Range
from streampca._matrix.source import Box
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.files import File, FileSource
from streampca._sources.parts import present

# Messages that agree in all of these get the same place in an array, where cfgrib keeps the first.
_PLACE = ("paramId", "typeOfLevel", "stepType", "level:float", "dataDate", "dataTime", "endStep")
_PLACE += ("number", "directionNumber", "frequencyNumber")  # type: ignore[assignment]
# cfgrib makes one array of the messages that agree in these.
_KIND = ("paramId", "typeOfLevel", "stepType", "dataType", "gridType", "numberOfPoints")
_KIND += ("stepUnits", "uvRelativeToGrid")  # type: ignore[assignment]
_ECCODES = threading.Lock()


def _cfgrib() -> Any:
    return require("cfgrib", "grib", "Reading GRIB")


class _Field(FileSource):
    def __init__(self, file: File, field: Any, stored: Any, ends: dict[int, int]) -> None:
        """`stored` is cfgrib's own lazy array, and `ends` tells where each message ends."""
        is_grid = [
            dim not in field.coords or dim in ("latitude", "longitude") for dim in field.dims
        ]
        unit = [n if whole else 1 for n, whole in zip(field.shape, is_grid)]
        super().__init__(file, field.shape, field.dtype, unit)
        self._stored, self._ends = stored, ends
        self.n_hidden = 0  # Messages that have the place of another.

    def check(self, subject: str, absent_chunks: str) -> None:
        if self.n_hidden:
            raise FormatError(
                f"{self.n_hidden:,} messages of {subject} have the parameter, level, time and "
                "member of another, so only one of each could be read. Split the file by the key "
                "in which they differ, as with grib_copy, or remove the repeats."
            )

    def requests(self, box: Box) -> list[Range]:
        starts = {_start(ids[0]) for ids in self._messages_in(box).values()}
        return [self.file.range(start, self._ends[start]) for start in sorted(starts)]

    def decode_file(self, box: Box, fetch: Fetch) -> Any:
        stored = copy(self._stored)
        stored.index, stored.field_id_index = copy(stored.index), self._messages_in(box)
        # ecCodes finds the fields within a message only as it reads a file.
        with tempfile.TemporaryDirectory(prefix="streampca-") as folder:
            path, moved = Path(folder, "messages.grib"), {}
            with path.open("wb") as messages:
                for each in self.requests(box):
                    moved[each.start] = messages.tell()
                    messages.write(present(fetch(each), each))
            stored.index.fieldset = _cfgrib().FileStream(str(path))
            for place, (first, *_) in stored.field_id_index.items():
                start = moved[_start(first)]
                stored.field_id_index[place] = [
                    (start, first[1]) if isinstance(first, tuple) else start
                ]
            with _ECCODES:
                values = stored[self._unsqueezed(box)]
        return values.reshape([span.stop - span.start for span in box])

    def _unsqueezed(self, box: Box) -> Box:
        spans = iter(box)
        return tuple(slice(0, 1) if size == 1 else next(spans) for size in self._stored.shape)

    def _messages_in(self, box: Box) -> dict[tuple[int, ...], Any]:
        header, index = self._unsqueezed(box)[: -self._stored.geo_ndim], self._stored.field_id_index
        places = product(*(range(span.start, span.stop) for span in header))
        return {place: index[place] for place in places if place in index}


def _start(message: Any) -> int:
    """One of several fields in a message is known by the message's offset and its own number."""
    return int(message[0] if isinstance(message, tuple) else message)


def read_grib(file: File, options: InputOptions) -> Catalog:
    with file.local_copy() as path, _ECCODES:
        # Leave no index beside the file, and skip no message.
        return _catalog(file, path, {"indexpath": "", "errors": "raise"})


def _catalog(file: File, path: str, settings: dict[str, str]) -> Catalog:
    """A variable that occurs on several kinds of level is named for each, as in "t/surface"."""
    cfgrib = _cfgrib()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        datasets = cfgrib.open_datasets(path, backend_kwargs=settings, cache=False)
    fields = [field for dataset in datasets for field in dataset.data_vars.values()]
    messages = {
        place: tuple(message.get(key) for key in _PLACE)
        for place, message in cfgrib.FileStream(path).items()
    }
    ends = dict(pairwise([*sorted(set(map(_start, messages))), file.size]))
    places, arrays = Counter(messages.values()), dict[str, Stored]()
    for field in fields:
        is_repeated = sum(other.name == field.name for other in fields) > 1
        name = f"{field.name}/{field.attrs['GRIB_typeOfLevel']}" if is_repeated else field.name
        name += f"/{field.attrs['GRIB_stepType']}" if name in arrays else ""
        attrs = {key: value for key, value in field.attrs.items() if not key.startswith("GRIB_")}
        coords = {key: x.variable.to_base_variable().compute() for key, x in field.coords.items()}
        name += f"/{len(arrays)}" if name in arrays else ""
        kind = {key: field.attrs[f"GRIB_{key}"] for key in _KIND if f"GRIB_{key}" in field.attrs}
        stored = cfgrib.open_file(path, filter_by_keys=kind, **settings).variables[field.name].data
        source = _Field(file, field, stored, ends)
        own = tuple(field.attrs.get(f"GRIB_{key}") for key in _PLACE[:3])
        source.n_hidden = sum(count - 1 for place, count in places.items() if place[:3] == own)
        arrays[name] = Stored(field.dims, attrs, source, (), coords)
    return Catalog(file.name, arrays)
