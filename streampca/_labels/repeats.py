"""Notice batches whose labels repeat those of earlier samples."""

import re

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from streampca._errors import LayoutError
from streampca._labels.coverage import codes_of
from streampca._labels.table import Table, coords_on
from streampca._labels.times import are_dates, label_values

Keys = NDArray[np.uint64]

_ID = re.compile(r"(.*[ _.])?(?i:id|uuid|key|barcode)|.*[a-z](ID|Id)")
_ANONYMOUS = re.compile(r"(sample|dim|level)(_\d+)?|samples|index|idx|rows?|obs|", re.IGNORECASE)
_TELLING_LENGTH = 64  # So many texts that all differ are names, and not classes.
_MOST_KEYS = 1 << 22  # Beyond it only a share of all keys is watched, the same in every batch.


class SeenSamples:
    """A hash of all the labels of each sample, in sorted runs that halve in length."""

    def __init__(self) -> None:
        self._runs: list[Keys] = []
        self._largest = np.iinfo(np.uint64).max  # Of the keys that are watched.
        self._counters: set[str] = set()  # Labels that were seen to start again from 0 or 1.
        self._has_begun = False

    def add(self, table: Table) -> None:
        """Refuse a batch that repeats a sample. Labels that identify none are let through."""
        coords = coords_on(table.holder, table.sample_dims).coords
        labels = {str(name): x for name, x in coords.items() if not self._is_position(str(name), x)}
        self._has_begun = True
        naming = [name for name, x in labels.items() if _names_samples(name, x)]
        if not naming:
            return
        sizes = dict(zip(table.sample_dims, table.sample_shape))
        keys = np.zeros(table.sample_shape, np.uint64)
        for _, coord in sorted(labels.items()):
            codes = codes_of(label_values(coord).ravel()).view(np.uint64).reshape(coord.shape)
            spread = xr.Variable(coord.dims, codes).set_dims(sizes).values
            keys = pd.util.hash_array((keys + spread).ravel(), categorize=False).reshape(keys.shape)
        watched = keys[keys <= self._largest]
        run = np.unique(watched)
        if len(run) < len(watched):  # They do not tell even this batch's samples apart.
            return
        for earlier in self._runs:
            for key in run[earlier.take(earlier.searchsorted(run), mode="clip") == run][:1]:
                where = dict(zip(sizes, np.argwhere(keys == key)[0]))
                found = (labels[x].isel(where, missing_dims="ignore").values for x in naming[:3])
                raise LayoutError(
                    f"The sample at {', '.join(f'{x}={v}' for x, v in zip(naming, found))} came in "
                    "an earlier batch too, and would count twice. Yield each sample once, or add "
                    "a coordinate, such as a member, that tells them apart."
                )
        self._keep(run)

    def _keep(self, run: Keys) -> None:
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            run = np.sort(np.concatenate([self._runs.pop(), run]), kind="stable")
        runs = [*self._runs, run]
        while sum(map(len, runs)) > _MOST_KEYS:
            self._largest //= 2
            runs = [each[each <= self._largest] for each in runs]
        self._runs = [each for each in runs if len(each)]

    def _is_position(self, name: str, coord: xr.DataArray) -> bool:
        """Row numbers say where a sample lay in its file, and the next file has them again."""
        if coord.dims != (name,) or _ID.fullmatch(name):
            return False
        values = label_values(coord)
        if values.dtype.kind in "OU" and all(
            str(x).isdecimal() and len(str(x)) < 10 for x in values
        ):
            values = values.astype(np.int64)
        if values.dtype.kind not in "iu":
            return False
        if (
            self._has_begun
            and values[0] in (0, 1)
            and (np.diff(values) == 1).all()
            and len(values) > 1
        ):
            self._counters.add(name)
        return name in self._counters or bool(_ANONYMOUS.fullmatch(name))


def _names_samples(name: str, coord: xr.DataArray) -> bool:
    if coord.ndim == 0:
        return False
    values = label_values(coord).ravel()
    if coord.dims == (name,) or _ID.fullmatch(name) or are_dates(values):
        return True
    return values.dtype.kind in "OU" and _TELLING_LENGTH <= len(values) == len(
        set(map(str, values))
    )
