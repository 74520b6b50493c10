"""Values that one read has put in memory, for several fits of parts of them."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from streampca._labels.inputs import as_chunked
from streampca._labels.table import Table
from streampca._math.arrays import Ints
from streampca._matrix.identity import Identity
from streampca._matrix.selecting import selected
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
            held, indexers = self.fields[name], []
            for dim, size in held.sizes.items():
                ours = pd.Index(self.positions.get(dim, np.arange(size)))
                found = ours.get_indexer(positions[dim]) if dim in positions else np.arange(size)
                is_all = np.array_equal(found, np.arange(size))
                indexers.append(found[0] if dim not in field.dims else None if is_all else found)
            fields[name] = field.copy(False, selected(as_chunked(held), indexers, ()))
        return table.with_fields(fields)
