"""Batches of samples that come one after another, and are seen once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import xarray as xr

from streampca._api import choosing
from streampca._api.fitting import accumulate_part, fit_statistics, part_job
from streampca._errors import LayoutError, MissingDataError, PlanError, StreamPCAError, size_text
from streampca._labels.analysis import Analysis
from streampca._labels.conditions import NothingSelected
from streampca._labels.coverage import Coverage
from streampca._labels.frames import is_frame
from streampca._labels.inputs import as_labelled
from streampca._labels.lookup import period
from streampca._labels.repeats import SeenSamples
from streampca._labels.selection import Selection
from streampca._labels.steps import names_time
from streampca._labels.table import as_table
from streampca._math.arrays import Floats
from streampca._models.pca_model import PCAModel
from streampca._models.statistics import Statistics, pooled
from streampca._options import FitOptions
from streampca._run import advice, scheduler
from streampca._run.progress import batch_counter
from streampca._solvers.covariance import COVARIANCE

_GATHERED_BYTES = 32 << 20  # Small batches wait for more, since each read returns an n × n matrix.
_MATRICES_HELD = 8  # The total, a batch's, their sum, and those of its tasks.


class Stream:
    """The running statistics of batches. With no second chance, exact ones use float64."""

    def __init__(
        self, options: FitOptions, start: Statistics | None = None, is_estimator: bool = False
    ) -> None:
        for name in ("groupby", "sample_weights"):
            if not isinstance(getattr(options, name), str | None):
                raise PlanError(
                    f"Batches carry their own labels: give {name} as a coordinate's name."
                )
        self.options = (
            options if options.solver == "sketch" else replace(options, precision="double")
        )
        self.n_batches, self._total, self._is_estimator = 0, start, is_estimator
        self._seen = SeenSamples()
        self._weights: Floats | None = None
        self._waiting: list[Any] = []
        self._waiting_bytes, self._has_begun = 0, False
        self._memory = scheduler.resources(options.memory_limit).memory

    def add(self, batch: Any) -> None:
        """The caller may reuse the batch's memory afterwards."""
        if isinstance(batch, tuple):
            raise LayoutError(
                f"Batch {self.n_batches + 1:,} is a {type(batch).__name__}. Yield the samples "
                "alone, as in (x for x, y in loader)."
            )
        if is_frame(batch):
            batch = as_labelled(batch)[0]
        if _is_vector(batch, self.options):
            raise LayoutError(
                f"Batch {self.n_batches + 1:,} is a single vector or number, which could be one "
                "sample or one feature. Yield samples × features, as in (x[None] for x in vectors) "
                "for one sample at a time, or give sample_dims if each value is a sample."
            )
        if self.options.select and _is_unselected(batch, self.options):
            self.n_batches += 1
            return None
        if not self._has_begun:
            self._begin(batch)
            self._has_begun = True
        self.n_batches += 1
        if hasattr(batch, "__dlpack__") and not hasattr(batch, "__array_function__"):
            batch = np.asarray(batch)  # Such as a PyTorch tensor.
        is_bare = type(batch) is np.ndarray or scipy.sparse.issparse(batch)
        is_by_rows = self.options.feature_dims is None and self.options.sample_dims in (None, (0,))
        can_wait = is_bare and is_by_rows and batch.ndim > 1
        if self._waiting and not (can_wait and _kind(batch) == _kind(self._waiting[0])):
            self._read_waiting(self.n_batches - 1)
        if not can_wait:
            return self._read(batch, f"batch {self.n_batches:,}")
        self._waiting.append(
            batch.tocsr(copy=True) if scipy.sparse.issparse(batch) else batch.copy()
        )
        self._waiting_bytes += self._waiting[-1].data.nbytes + 200
        if self._waiting_bytes >= min(_GATHERED_BYTES, self._memory / 16):
            self._read_waiting(self.n_batches)
        return None

    def statistics(self) -> Statistics:
        if self._waiting:
            self._read_waiting(self.n_batches)
        if self._total is None:
            raise MissingDataError(
                "The iterator gave no samples. If it has been consumed already, make a new one."
            )
        return self._total

    def model(self, **wanted: Any) -> PCAModel:
        """`wanted` may give another number of modes, or share of the variance."""
        unset: dict[str, Any] = {"n_components": None, "variance_fraction": None}
        options = replace(self.options, **unset | wanted) if wanted else self.options
        options = replace(options, precision="auto")  # That of the statistics holds.
        accepted = advice.ESTIMATOR if self._is_estimator else advice.FIT_OF_STATISTICS
        model = fit_statistics(self.statistics(), options, self._weights, accepted)
        model._metadata.diagnostics["reads"] = 1
        return model

    def _begin(self, batch: Any) -> None:
        """Find what the first batch shows to be wrong."""
        options, analysis = self.options, Analysis(batch, self.options, is_part=True)
        grid = analysis.grid
        self._weights = analysis.spread_weights()
        if choosing.is_auto(options):
            dates = period(analysis.fitted.table.holder, grid.sample_dims)
            choosing.require_undated(bool(dates) or any(map(names_time, grid.sample_dims)))
        elif (options.n_components or 0) > grid.size:
            raise PlanError(
                f"n_components={options.n_components} is more modes than {grid.size:,} features "
                "give. Ask for fewer."
            )
        needed = _MATRICES_HELD * 8 * grid.size**2
        if options.solver == "auto" and (
            needed > self._memory or grid.size > COVARIANCE.largest_order
        ):
            text = (
                f"The covariance of {grid.size:,} features would need {size_text(needed)}, and the "
                f"limit is {size_text(self._memory)}."
            )
            ways = "fit a stored array, which can be read more than once"
            if grid.size <= COVARIANCE.largest_order:
                ways = f"raise memory_limit, or {ways}"
            else:
                text = f"The covariance of {grid.size:,} features is too large for LAPACK."
            raise PlanError(
                f'{text} Pass solver="sketch" for variances within a stated error bound. For exact '
                f"ones, {ways}."
            )

    def _read_waiting(self, last: int) -> None:
        batches, self._waiting, self._waiting_bytes = self._waiting, [], 0
        where = (
            f"batches {last - len(batches) + 1:,} to {last:,}" if batches[1:] else f"batch {last:,}"
        )
        join = scipy.sparse.vstack if scipy.sparse.issparse(batches[0]) else np.concatenate
        batches = [join(batches)]
        self._read(batches.pop(), where)

    def _read(self, batch: Any, where: str) -> None:
        if 0 in as_table(batch, self.options).holder.sizes.values():
            return
        # The total and the sum of the two need room beside the read.
        options = replace(self.options, memory_limit=self._memory * 5 // 8)
        accepted = advice.ESTIMATOR if self._is_estimator else advice.STATISTICS
        try:
            job = part_job(batch, options, None, accepted)
            part = accumulate_part(job, False)
            total = part if self._total is None else pooled(self._total, part)
            if part.count:  # A batch with no values counts for nothing.
                self._seen.add(job.table)
        except StreamPCAError as error:
            raise type(error)(f"In {where}: {error}") from None
        total._coverage = (Coverage.joined(total._coverage),)
        self._total = total


def consume(batches: Any, options: FitOptions, checkpoint: Any, progress: bool | None) -> Stream:
    if checkpoint is not None:
        raise PlanError(
            "An iterator cannot be resumed, so takes no checkpoint. Accumulate it in parts, save "
            "each, and merge them."
        )
    if options.base_period:
        raise PlanError(
            "Batches take no base_period, as its baseline is known only once all have passed. "
            "Fit a stored array, which finds it in the same read."
        )
    if options.resample:
        raise PlanError(
            "Batches take no resample, as they would cut its periods. Fit a stored array."
        )
    stream = Stream(options)
    for batch in batch_counter(batches, progress):
        stream.add(batch)
    return stream


def _is_unselected(batch: Any, options: FitOptions) -> bool:
    table = as_table(batch, options)
    for name in options.select:
        if name in table.sample_dims and name not in table.holder.coords:
            raise PlanError(f"Batches have no positions to select by. Give {name!r} labels.")
    try:
        Selection.of(table, options.select, "select", is_part=True)
    except NothingSelected as nothing:
        if not set(nothing.dims) <= set(table.sample_dims):
            raise
        return True
    return False


def _is_vector(batch: Any, options: FitOptions) -> bool:
    if options.sample_dims is not None or isinstance(batch, Mapping):
        return False
    if isinstance(batch, list):
        return len(batch) > 0 and np.isscalar(batch[0])
    if isinstance(batch, xr.DataArray) and batch.dims == ("time",):
        return False
    return np.isscalar(batch) or len(getattr(batch, "shape", (0, 0))) < 2


def _kind(batch: Any) -> tuple[Any, ...]:
    return scipy.sparse.issparse(batch), batch.shape[1:], batch.dtype
