"""A model for each month, member or level, without reading the archive again for each."""

import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pandas as pd
import xarray as xr

from streampca._api import one_read_by
from streampca._api.choosing import job_for
from streampca._api.fitting import fit_data
from streampca._api.job import Job
from streampca._api.resuming import checkpoint_of
from streampca._api.surveying import surveyed_job
from streampca._debugging import log
from streampca._errors import LayoutError, MissingDataError, PlanError, StreamPCAError, warn
from streampca._labels.analysis import Analysis
from streampca._labels.inputs import Labelled
from streampca._labels.keywords import Data, PCAOptions
from streampca._labels.lookup import look_up
from streampca._labels.selection import Selection
from streampca._labels.table import Table, as_table
from streampca._matrix.graph import plain_source
from streampca._methods.common import options_of, require_stored
from streampca._models.comparing import signs_like
from streampca._models.pca_model import PCAModel
from streampca._options import FitOptions, checked, text
from streampca._run import scheduler

_MOST_GROUPS = 10_000
_SMALL_BYTES = 256 << 20


def fit_by(
    data: Data, by: str, **options: Unpack[PCAOptions]
) -> dict[Hashable, PCAModel[Labelled]]:
    """Fit a model to each group of samples, or of features.

    Parameters
    ----------
    data
        As `fit` takes it whole.
    by
        A date part such as "time.month", or a coordinate of the samples or of the features.
    **options
        Those of `fit`. Each model is what that gives with its label added to `select`. A
        `base_period` is cut to the group too, if it holds every group.

    Returns
    -------
    dict of PCAModel
        By label, in order. Each mode has the sign that makes it like the first model's.

    Examples
    --------
    >>> import numpy as np, streampca, xarray as xr
    >>> values = np.random.default_rng(0).random((40, 2, 5))
    >>> data = xr.DataArray(values, {"level": [500, 850]}, ("time", "level", "x"))
    >>> list(streampca.fit_by(data, "level", sample_dims="time", n_components=2))
    [500, 850]
    """
    study = _Study(require_stored(data), checked("by", text, by), options)
    first, *others = study.models()
    aligned = [
        first,
        *(each._signed(signs_like(first._decomposition, each._decomposition)) for each in others),
    ]
    return dict(zip(study.labels, aligned))


def labels_of(data: Any, by: str, options: FitOptions) -> list[Any]:
    table = _table(require_stored(data), by, options)
    return _labels(table, _coordinate(table, by), options.select or {}, "select")


class _Study:
    def __init__(self, data: Any, by: str, given: Mapping[str, Any]) -> None:
        self._data, self._by, self._options = data, by, options_of(given)
        self._checkpoint, self._progress = checkpoint_of(given), given.get("progress")
        select = self._options.select or {}
        table = _table(data, by, self._options)
        self._coord = _coordinate(table, by)
        self.labels = _labels(table, self._coord, select, "select")
        if not 0 < len(self.labels) <= _MOST_GROUPS:
            raise LayoutError(
                f"by={by!r} has {len(self.labels):,} labels. Give 1 to {_MOST_GROUPS:,}."
            )
        if n_lacking := int(pd.isna(self._coord.values).sum()):
            warn(f"Left out the {n_lacking:,} entries that have no {by}.")
        self._is_of_samples = set(self._coord.dims) <= set(table.sample_dims)
        base = self._options.base_period
        in_base = (
            _labels(table, self._coord, base, "base_period") if base and self._is_of_samples else []
        )
        self._cuts_base = set(self.labels) <= set(in_base)
        self._sharing = _sharing(table, self._coord)

    def models(self) -> list[PCAModel]:
        parts = [self._job(number) for number in range(len(self.labels))]  # Mistakes show at once.
        whole = Analysis(self._data, self._of(self.labels))
        matrix, [dim, *other_dims] = parts[0].matrix, self._coord.dims
        n_bytes = sum(field.nbytes for field in whole.to_read.table.fields.values())
        reads = max(self._sharing, matrix.problem.overread / _overread(whole))
        if reads < 1.15 or matrix.identity.is_in_memory:
            return self._one_by_one(parts)
        is_divisible = not (other_dims or whole.needs_survey or parts[0].is_lazy)
        is_divisible &= all(dim in field.dims for field in whole.fitted.table.fields.values())
        is_divisible &= not (self._options.resample and self._is_of_samples)
        resources = scheduler.resources(self._options.memory_limit)
        may_load = not (resources.workers or matrix.problem.is_sparse or matrix.problem.on_gpu)
        room = resources.memory // 2 * may_load
        if (
            is_divisible
            and n_bytes > min(room, _SMALL_BYTES)
            and all(map(_needs_only_moments, parts))
        ):
            with suppress(
                MissingDataError, PlanError
            ):  # The other ways name the cause, or mend it.
                job = one_read_by.job_of_all(whole, self._of(self.labels), parts, self._checkpoint)
                groups = pd.Index(self.labels).get_indexer(self._coord.values[whole.positions(dim)])
                return one_read_by.fit_all(job, parts, dim, groups, self._progress)
        sizes = [
            sum(x.nbytes for x in part.analysis.to_read.table.fields.values()) for part in parts
        ]
        if is_divisible and max(sizes) <= room / 2:
            with suppress(PlanError):
                return [
                    x
                    for batch in _batches(sizes, room)
                    for x in self._from_memory(batch, sizes, resources.memory)
                ]
        warn(
            f"Fitting by {self._by} reads each chunk about {reads:.0f} times, as groups share them."
        )
        return self._one_by_one(parts)

    def _of(self, labels: Any, **changes: Any) -> FitOptions:
        options = self._options
        base = options.base_period | {self._by: labels} if self._cuts_base else options.base_period
        select = (options.select or {}) | {self._by: labels}
        return replace(options, select=select, base_period=base, **changes)

    def _job(self, number: int) -> Job:
        options = self._of(self.labels[number])
        return self._named(
            number, job_for, self._data, options, self._checkpoint, stage=f"by{number}"
        )

    def _one_by_one(self, parts: list[Job]) -> list[PCAModel]:
        models = []
        for number, job in enumerate(parts):
            if job.analysis.needs_survey:
                how = (self._data, self._of(self.labels[number]), self._checkpoint, self._progress)
                job = surveyed_job(*how, stage=f"by{number}")
            models.append(self._named(number, fit_data, job, self._progress)[0])
        return models

    def _from_memory(self, batch: list[int], sizes: list[int], memory: int) -> Iterator[PCAModel]:
        log.info("One read puts %d of the groups in memory.", len(batch))
        loaded = Analysis(self._data, self._of([self.labels[number] for number in batch])).loaded()
        left = memory - sum(field.nbytes for field in loaded.fields.values())
        for number in batch:
            options = self._of(self.labels[number], memory_limit=left - sizes[number])
            analysis = Analysis(self._data, options, loaded=loaded)
            job = job_for(
                analysis, options, self._checkpoint, stage=f"held{number}", may_be_lazy=False
            )
            yield self._named(number, fit_data, job, self._progress)[0]

    def _named(self, number: int, call: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return call(*arguments, **keywords)
        except StreamPCAError as error:
            error.args = (f"For {self._by}={self.labels[number]}: {error}",)
            raise


def _table(data: Any, by: str, options: FitOptions) -> Table:
    """A variable that `select` names is a label, and no data."""
    return as_table(data, replace(options, select={by: slice(None)} | (options.select or {})))


def _coordinate(table: Table, by: str) -> xr.DataArray:
    holder = table.holder
    coord = (
        holder[by] if by in holder.dims and by not in holder.coords else look_up(by, holder, "by")
    )
    if coord.ndim == 0:
        raise LayoutError(f"by={by!r} has one value for all the data. Use fit.")
    return coord


def _labels(
    table: Table, coord: xr.DataArray, conditions: Mapping[str, Any], option: str
) -> list[Any]:
    values = coord.variable.to_base_variable()
    is_met = xr.ones_like(values, bool)
    for mask in Selection.of(table, conditions, option).masks:
        is_met &= mask.any([dim for dim in mask.dims if dim not in coord.dims])
    return pd.Index(values.values[is_met.values]).dropna().unique().sort_values().tolist()


def _sharing(table: Table, coord: xr.DataArray) -> float:
    """Return how many groups the usual stored chunk holds."""
    field = next(iter(table.fields.values()))
    array, chunks = table.chunked()[0].array, []
    for dim in (dim for dim in coord.dims if dim in field.dims):
        axis, source = field.get_axis_num(dim), plain_source(array)
        lengths = array.chunks[axis]
        along = np.arange(len(lengths)).repeat(lengths)
        chunks.append(
            xr.Variable([dim], np.arange(len(along)) // source.unit[axis] if source else along)
        )
    columns = [each.set_dims(dict(coord.sizes)).values.ravel() for each in chunks]
    places = pd.DataFrame(dict(enumerate([*columns, coord.values.ravel()]))).drop_duplicates()
    return len(places) / math.prod(places[i].nunique() for i in range(len(columns)))


def _overread(analysis: Analysis) -> float:
    source = plain_source(analysis.fitted.table.chunked()[0].array)
    return source.overread if source else 1


def _needs_only_moments(part: Job) -> bool:
    is_plain = not (part.analysis.base or part.chooses_modes)
    is_dropping = part.options.missing in ("raise", "drop_samples", "drop_features")
    return is_plain and is_dropping and part.plan.solver == "covariance"


def _batches(sizes: list[int], room: int) -> Iterator[list[int]]:
    batch: list[int] = []
    for number in range(len(sizes)):
        if sum(sizes[i] for i in [*batch, number]) > room:
            yield batch
            batch = []
        batch.append(number)
    yield batch
