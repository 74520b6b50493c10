"""Values that one read has put in memory, for several fits of parts of them."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from streampca._labels.inputs import as_chunked
from streampca._labels.table import Table
from streampca._math.arrays import Ints
from streampca._matrix.identity import Identity
from streampca._matrix.selected import is_run
from streampca._matrix.vouching import Watch


class Loaded(NamedTuple):
    fields: dict[Hashable, xr.DataArray]
    positions: Mapping[Hashable, Ints]  # In the input, along each dim that was cut.

    @classmethod
    def of(cls, table: Table, positions: Mapping[Hashable, Ints]) -> "Loaded":
        arrays = [field.array for field in table.chunked()]
        values = [np.empty(each.shape, each.dtype) for each in arrays]
        with Watch(Identity(arrays)).over_a_job():
            da.store(arrays, values, lock=False, scheduler="threads")
        pairs = zip(table.fields.items(), values)
        return cls(
            {name: xr.DataArray(x, dims=field.dims) for (name, field), x in pairs}, positions
        )

    def serving(self, table: Table, positions: Mapping[Hashable, Ints]) -> Table:
        """Return a table of some of these places, with its values taken from memory."""
        fields = {}
        for name, field in table.fields.items():
            held, indexers = self.fields[name], dict[Hashable, Any]()
            for dim in (dim for dim in held.dims if dim in positions):
                ours = pd.Index(self.positions.get(dim, np.arange(held.sizes[dim])))
                found = ours.get_indexer(positions[dim])
                span = slice(found[0], found[-1] + 1) if is_run(found) else found
                indexers[dim] = span if dim in field.dims else found[0]
            fields[name] = field.copy(False, as_chunked(held.isel(indexers)))
        return table.with_fields(fields)
