"""Which samples a set of statistics covers, so that none is merged twice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca._labels.table import Table, coords_on
from streampca._labels.times import calendar_of, label_values, microseconds
from streampca._math.arrays import Ints
from streampca._math.digest import digest


class Coverage(NamedTuple):
    """The labels of the samples in one read of data."""

    runs: dict[str, Ints]  # For each coordinate, sorted (first, last) runs of its values' codes.
    distinct: tuple[str, ...]  # Coordinates that repeat no value, and so identify samples.
    fingerprint: str  # Of the values, for samples that have no labels.
    extent: str  # For messages.

    @classmethod
    def of(cls, table: Table, fingerprint: str) -> "Coverage":
        runs, distinct, extents = {}, [], []
        for name, coord in coords_on(table.holder, table.sample_dims).coords.items():
            values = label_values(coord).ravel()
            codes = np.unique(codes_of(values))
            runs[str(name)] = _runs(codes)
            if coord.ndim and len(codes) == len(values) > 0:
                distinct.append(str(name))
                extents.append(f"{name} {values[0]} to {values[-1]}")
        return cls(runs, tuple(distinct), fingerprint, ", ".join(extents[:2]) or "no labels")

    @classmethod
    def joined(cls, parts: "Sequence[Coverage]") -> "Coverage":
        """Return the coverage of batches, as one part."""
        first, last = parts[0], parts[-1]
        names = [name for name in first.runs if all(name in part.runs for part in parts)]
        runs = {name: _union(np.vstack([part.runs[name] for part in parts])) for name in names}
        distinct = tuple(name for name in names if all(name in part.distinct for part in parts))
        extent = first.extent.partition(" to ")[0] + "".join(
            last.extent.partition(", ")[0].partition(" to ")[1:]
        )
        return cls(runs, distinct, digest([part.fingerprint for part in parts]), extent)

    def holds(self, table: Table) -> xr.Variable:
        """Return which samples of a table have their labels here. Their files' names may differ."""
        found = xr.Variable((), True)
        for name, coord in coords_on(table.holder, table.sample_dims).coords.items():
            is_label = (
                name in table.sample_dims or not coord.ndim or calendar_of(label_values(coord))
            )
            if is_label and name in self.runs:
                runs, codes = self.runs[str(name)], codes_of(label_values(coord).ravel())
                is_in = runs[:, 0].searchsorted(codes, "right") > runs[:, 1].searchsorted(codes)
                found = found & xr.Variable(coord.dims, is_in.reshape(coord.shape))
        return found

    def overlaps(self, other: "Coverage") -> bool:
        """Any coordinate with no value in common, such as an ensemble member, tells them apart."""
        if self.fingerprint == other.fingerprint and self.extent == other.extent == "no labels":
            return True
        shared = self.runs.keys() & other.runs.keys()
        if not all(_meet(self.runs[name], other.runs[name]) for name in shared):
            return False
        return bool({*self.distinct} & {*other.distinct}) or self.fingerprint == other.fingerprint


def codes_of(values: NDArray[Any]) -> Ints:
    """Return a number for each label, the same for equal labels of any type."""
    if calendar_of(values):
        is_fine = values.dtype.kind in "Mm" and np.datetime_data(values.dtype)[0] == "ns"
        finer = values.astype(np.int64) % 1000 if is_fine else 0
        return microseconds(values) + (finer << 53)
    if values.dtype.kind in "iub":
        return values.astype(np.int64)
    if values.dtype.kind == "f":  # Whole numbers get the codes of integers.
        wide = values.astype(float)
        is_whole = (wide == np.round(wide)) & (np.abs(wide) < 2**62)
        return np.where(is_whole, np.where(is_whole, wide, 0).astype(np.int64), wide.view(np.int64))
    return pd.util.hash_array(np.array([str(value) for value in values], object)).view(np.int64)


def _runs(codes: Ints) -> Ints:
    if len(codes) == 0:
        return np.zeros((0, 2), np.int64)
    breaks = np.flatnonzero(np.diff(codes) != 1)
    return np.column_stack([codes[np.append(0, breaks + 1)], codes[np.append(breaks, -1)]])


def _union(runs: Ints) -> Ints:
    first, last = np.sort(runs, axis=0).T
    breaks = np.flatnonzero(first[1:] - 1 > last[:-1])
    return np.column_stack([first[np.append(0, breaks + 1)], last[np.append(breaks, -1)]])


def _meet(a: Ints, b: Ints) -> bool:
    after = np.searchsorted(a[:, 1], b[:, 0])  # The first run of a that ends in or after each of b.
    inside = after < len(a)
    return bool((a[after[inside], 0] <= b[inside, 1]).any())
