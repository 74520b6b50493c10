"""GRIB, through cfgrib."""

import warnings

from streampca._errors import require
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.files import File
from streampca._sources.netcdf import LazyVariable


def read_grib(file: File, options: InputOptions) -> Catalog:
    """A variable that occurs on several kinds of level is named for each, as in "t/surface"."""
    cfgrib, path = require("cfgrib", "grib", "Reading GRIB"), file.local_path("GRIB")
    settings = {"indexpath": "", "errors": "raise"}  # Leave no index beside it; skip no message.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        datasets = cfgrib.open_datasets(path, backend_kwargs=settings, cache=False)
    fields = [field for dataset in datasets for field in dataset.data_vars.values()]
    arrays = {}
    for field in fields:
        is_repeated = sum(other.name == field.name for other in fields) > 1
        name = f"{field.name}/{field.attrs['GRIB_typeOfLevel']}" if is_repeated else field.name
        name += f"/{field.attrs['GRIB_stepType']}" * (name in arrays)
        attrs = {key: value for key, value in field.attrs.items() if not key.startswith("GRIB_")}
        coords = {key: x.variable.to_base_variable().compute() for key, x in field.coords.items()}
        source = LazyVariable(file, name, field.variable)
        source.unit = tuple(
            1 if dim in coords and dim not in ("latitude", "longitude") else n
            for dim, n in field.sizes.items()
        )
        arrays[name] = Stored(field.dims, attrs, source, (), coords)
    return Catalog(file.name, arrays)
