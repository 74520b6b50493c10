"""GRIB, through cfgrib."""

import warnings
from collections import Counter

from streampca._errors import FormatError, require
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.files import File
from streampca._sources.netcdf import LazyVariable

# Messages that agree in all of these get the same place in an array, where cfgrib keeps the first.
_PLACE = ("paramId", "typeOfLevel", "stepType", "level:float", "dataDate", "dataTime", "endStep")
_PLACE += ("number", "directionNumber", "frequencyNumber")  # type: ignore[assignment]


class _Field(LazyVariable):
    n_hidden = 0  # Messages that have the place of another.

    def check(self, subject: str, absent_chunks: str) -> None:
        if self.n_hidden:
            raise FormatError(
                f"{self.n_hidden:,} messages of {subject} have the parameter, level, time and "
                "member of another, so only one of each could be read. Split the file by the key "
                "in which they differ, as with grib_copy, or remove the repeats."
            )


def read_grib(file: File, options: InputOptions) -> Catalog:
    """A variable that occurs on several kinds of level is named for each, as in "t/surface"."""
    cfgrib, path = require("cfgrib", "grib", "Reading GRIB"), file.local_path("GRIB")
    settings = {"indexpath": "", "errors": "raise"}  # Leave no index beside it; skip no message.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        datasets = cfgrib.open_datasets(path, backend_kwargs=settings, cache=False)
    fields = [field for dataset in datasets for field in dataset.data_vars.values()]
    places = Counter(
        tuple(message.get(key) for key in _PLACE) for _, message in cfgrib.FileStream(path).items()
    )
    arrays: dict[str, Stored] = {}
    for field in fields:
        is_repeated = sum(other.name == field.name for other in fields) > 1
        name = f"{field.name}/{field.attrs['GRIB_typeOfLevel']}" if is_repeated else field.name
        name += f"/{field.attrs['GRIB_stepType']}" * (name in arrays)
        attrs = {key: value for key, value in field.attrs.items() if not key.startswith("GRIB_")}
        coords = {key: x.variable.to_base_variable().compute() for key, x in field.coords.items()}
        name += f"/{len(arrays)}" * (name in arrays)
        source = _Field(file, name, field.variable)
        own = tuple(field.attrs.get(f"GRIB_{key}") for key in _PLACE[:3])
        source.n_hidden = sum(count - 1 for place, count in places.items() if place[:3] == own)
        source.unit = tuple(
            1 if dim in coords and dim not in ("latitude", "longitude") else n
            for dim, n in field.sizes.items()
        )
        arrays[name] = Stored(field.dims, attrs, source, (), coords)
    return Catalog(file.name, arrays)
