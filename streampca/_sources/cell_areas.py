"""Keep a file's cell areas, which a DataArray could not otherwise carry, as a lazy coordinate."""

from typing import Any

import numpy as np
import xarray as xr

from streampca._fetch.ranges import Fetch
from streampca._labels.areas import are_midway, from_bounds, measure_name
from streampca._labels.geography import is_in_radians, latitudes, longitudes
from streampca._math.digest import digest
from streampca._matrix.source import Box, Source, as_dask
from streampca._sources import cf
from streampca._sources.catalog import Catalog, Stored


def cell_area(catalog: Catalog, name: str, field: xr.DataArray, token: str) -> xr.Variable | None:
    """Return None if the file gives none, or no more than its spacing does."""
    token, attrs = digest(token, "cell area"), {"standard_name": "cell_area"}
    measure = catalog.beside(name, measure_name(field.attrs))
    if measure and all(field.sizes.get(d) == n for d, n in zip(measure.dims, measure.source.shape)):
        area = cf.decoded(measure, cf.decoding_of(measure))
        return xr.Variable(area.dims, as_dask(area.source, token), area.attrs | attrs)
    axes, labels = [*latitudes(field)[:1], *longitudes(field)[:1]], catalog.labels_of(name)
    found = [
        catalog.beside(name, labels[str(x.name)].attrs.get("bounds"))
        for x in axes
        if x.name in labels
    ]
    bounds = [b for b, x in zip(found, axes) if b and b.dims[:-1] == x.dims and x.ndim]
    if len(bounds) < 2 or (
        axes[0].ndim == 1
        and axes[0].dims != axes[1].dims
        and all(
            are_midway(x.values.astype(float), cf.decoded_label(b).values)
            for x, b in zip(axes, bounds)
        )
    ):
        return None
    dims = tuple(dict.fromkeys(axes[0].dims + axes[1].dims))
    source = _Areas(bounds, [field.sizes[dim] for dim in dims], is_in_radians(axes[0]))
    return xr.Variable(dims, as_dask(source, token), attrs | {"units": "m2"})


class _Areas(Source):
    def __init__(self, bounds: list[Stored], shape: list[int], in_radians: bool) -> None:
        super().__init__(shape, float, shape)
        self._bounds, self._scale = bounds, 180 / np.pi if in_radians else 1
        self.inputs = tuple(each.source for each in bounds)

    def decode(self, box: Box, fetch: Fetch) -> Any:
        lat, lon = (cf.decoded_label(each).astype(float) * self._scale for each in self._bounds)
        return from_bounds(lat, lon).values[box]
