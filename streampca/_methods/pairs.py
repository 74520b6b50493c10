"""Two fields, cut to the samples that both have."""

from typing import NamedTuple

import numpy as np
import xarray as xr

from streampca._api.pc_basis import PCBasis
from streampca._errors import LayoutError, MissingDataError
from streampca._labels.pairing import Side, paired
from streampca._labels.table import Table
from streampca._math.arrays import Ints


class Pair(NamedTuple):
    a: PCBasis
    b: PCBasis
    match: str | None
    warnings: tuple[str, ...] = ()  # What has been left out.

    def on_overlap(self) -> "Pair":
        """Leave out the periods that only one field has. That takes no read."""
        if not self.match:
            return self
        sides, fields, warnings = sides_of(self.a.table, self.b.table), [], list(self.warnings)
        for field, (ours, theirs) in zip((self.a, self.b), (sides, sides[::-1])):
            for dim, (_, positions) in paired(ours, theirs, self.match).items():
                if n_lacking := np.count_nonzero(positions < 0):
                    field = field.narrowed(xr.Variable([dim], positions >= 0))
                    warnings.append(
                        f"Left out {n_lacking:,} of the {len(positions):,} samples of {ours.name} "
                        f"along {dim!r}, as {theirs.name} has none in their {self.match}."
                    )
            fields.append(field)
        return Pair(fields[0], fields[1], self.match, tuple(warnings))

    def rows(self) -> Ints:
        """Return the row of the second field for each of the first's."""
        places = paired(*sides_of(self.a.table, self.b.table), self.match).values()
        table = self.b.table
        rows = xr.Variable(
            table.sample_dims, np.arange(self.b.shape[0]).reshape(table.sample_shape)
        )
        return rows.isel(dict(places)).transpose(*(each.dim for each in places)).values.ravel()

    def without_gaps(self, rows: Ints) -> "Pair | None":
        """Once both are read, return them cut to the samples with values in both; or None, if
        they have the same already.
        """
        a, b = self.a, self.b
        in_both = a.is_used & b.is_used[rows]
        only = [np.count_nonzero(x.is_used) - np.count_nonzero(in_both) for x in (a, b)]
        if not any(only):
            return None
        if np.count_nonzero(in_both) < 2:
            raise MissingDataError(
                f"The fields have {a.is_used.sum():,} and {b.is_used.sum():,} usable samples, and "
                f"{in_both.sum()} in common. Fill their gaps, or choose data that overlap."
            )
        masks = (in_both, in_both[np.argsort(rows)])
        a, b = (
            x.narrowed(
                xr.Variable(x.table.sample_dims, mask.reshape(x.table.sample_shape)),
                in_base_too=True,
            )
            for x, mask in zip((a, b), masks)
        )
        warning = (
            f"The fields have different gaps, so both were read again on the {in_both.sum():,} "
            f"samples that they share. That left out {only[0]:,} that only the first has, and "
            f"{only[1]:,} that only the second has."
        )
        return Pair(a, b, self.match, (*self.warnings, warning))


def sides_of(a: Table, b: Table) -> tuple[Side, Side]:
    if len(a.sample_dims) != len(b.sample_dims):
        raise LayoutError(
            f"The fields' sample dims are {a.sample_dims} and {b.sample_dims}. Give both the same."
        )
    return Side(a.holder, a.sample_dims, "the first field"), Side(
        b.holder, b.sample_dims, "the second field"
    )
