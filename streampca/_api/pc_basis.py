"""A field as its scores on all its modes, which hold it exactly, and the way back to its features.

Wide data is reduced through its Gram matrix, and mapped back in a second read. Other data is
fitted, and scored in a second read. With n_pcs, the leading modes stand in for all.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from streampca._api import redoing
from streampca._api.basis_planning import Room, Wanted, basis_job
from streampca._api.fitting import as_model, fit_data, request_for, solved
from streampca._api.resuming import checkpoint_of
from streampca._api.surveying import surveyed
from streampca._errors import MissingDataError, PlanError
from streampca._labels.analysis import Analysis
from streampca._labels.inputs import is_stream
from streampca._labels.steps import Runs, even_time
from streampca._math import eigen, products, symmetric
from streampca._math.arrays import EPSILON, Array, Floats, Ints, Mask
from streampca._math.counts import Counts
from streampca._math.eigen import Eigenpairs
from streampca._math.modes import Modes, Solution
from streampca._math.steps import RemoveBaseline, Weigh
from streampca._matrix.matrix import Matrix
from streampca._models.pca_model import PCAModel
from streampca._models.statistics import Statistics
from streampca._options import FitOptions, checked, integer
from streampca._run import scheduler
from streampca._solvers import gaps, gram


class PCBasis:
    """z ≈ scores @ components, with each sample's row times the root of its weight.

    At first its small modes may be spoiled by rounding, which is no loss while they are idle.
    """

    model: PCAModel  # Its baseline, scale and labels are the field's.
    scores: Array  # (m, r) in the samples' own order; zero for unused ones; lazy if large
    variance: Floats  # (r,)
    is_used: Mask  # (m,)
    divisor: float

    def __init__(
        self,
        data: Any,
        options: FitOptions,
        wanted: Wanted,
        running: Mapping[str, Any],
        side: str = "",
    ) -> None:
        """Plan it; `read` does the rest.

        `running` has any checkpoint and progress. `side` names one of two fields, which share
        the memory.
        """
        if isinstance(data, Statistics) or is_stream(data):
            raise PlanError("This analysis needs the samples themselves, and reads them twice.")
        if options.variance_fraction or options.missing == "iterate" or options.solver != "auto":
            raise PlanError(
                'This analysis takes no variance_fraction, solver or missing="iterate". Give '
                "n_components and n_pcs; to fill gaps, pass what reconstruct returns."
            )
        self.room = Room(
            options.memory_limit or scheduler.resources(None).driver_memory, 2 if side else 1
        )
        if wanted.n_pcs is not None:
            wanted = wanted._replace(n_pcs=checked("n_pcs", integer(1), wanted.n_pcs))
        self._checkpoint, self._progress = checkpoint_of(running), running.get("progress")
        self._data = surveyed(data, options, self._checkpoint, self._progress, side)
        self._wanted, self._side = wanted, side
        self._is_strict = False  # Whether every mode is made right or null.
        self.noise = 0.0  # How far rounding may have moved the variance along any direction.
        self.falls_short = False  # Whether a result has turned out to need more.
        self._narrowings: list[tuple[xr.Variable, bool]] = []
        self.earlier_reads = 0  # Of other samples than it has now.
        self._plan(options)

    @property
    def most_modes(self) -> int:
        return min(*self.shape, self._wanted.n_pcs or self.shape[0])

    @property
    def smallest_squared(self) -> float:
        """The least share of the first mode that products of the scores can be trusted with."""
        return max(1e-10, (1e3 * self._rounding) ** 2)

    def modes_of_root(self, root: Floats, k: int, each: int = 1) -> Eigenpairs:
        """Solve for smaller modes than that. `each` of those found make one mode of the result."""
        pairs = eigen.of_root(root, k, self._rounding).padded(k)
        if pairs.n_resolved < k:
            self._fall_short(pairs.n_resolved // each)
        return pairs

    def variance_up_to(self, count: int) -> Floats:
        """Return the leading variances, and a zero for the next if it exists but was dropped."""
        return np.append(self.variance, 0)[: min(count, self._rank)]

    def require(self, variances: Floats, hidden: Floats | None = None) -> None:
        """Make sure of the modes of a result, which have these variances in this field.

        No direction that rounding has hidden may have more variance than `hidden`.
        """
        is_right = variances >= eigen.MARGIN * self.noise
        if hidden is not None:
            is_right &= hidden >= self.noise
        if not is_right.all():
            self._fall_short(int(is_right.argmin()))

    def _fall_short(self, n_resolved: int) -> None:
        self.falls_short = True
        raise redoing.Unresolved(n_resolved)

    def redone(self, found: redoing.Imprecise) -> "PCBasis":
        """Return one in float64, with every mode right or null if there is room for that."""
        better, earlier = copy(self), self._job
        better.falls_short, better.noise = False, 0.0
        is_double = earlier.options.precision == "double" or (
            earlier.matrix.precision == "float64" and not earlier.options.preprocess
        )
        for is_strict in (True, False) if isinstance(found, redoing.Unresolved) else (False,):
            if is_double and (self._is_strict or not is_strict):
                continue
            better._is_strict = is_strict
            with suppress(PlanError):
                better._plan(replace(earlier.options, precision="double"))
                better._job.succeed(earlier, str(found))
                return better
        raise PlanError(
            f"The analysis falls short, as {found}. To go on, lower n_components or n_pcs, or "
            "pass standardize=True if the features are in different units, or raise memory_limit."
        )

    def narrowed(self, kept: xr.Variable, *, in_base_too: bool = False) -> "PCBasis":
        """Return one, yet to be read, of the samples that a mask on some sample dims keeps."""
        narrow = copy(self)
        narrow._narrowings = [*self._narrowings, (kept, in_base_too)]
        narrow._plan_for(self.analysis.narrowed(kept, in_base_too=in_base_too), self.options)
        if hasattr(self, "model"):
            narrow.earlier_reads += self.model._metadata.diagnostics["reads"]
            del narrow.model, narrow.scores
        return narrow

    @property
    def weight(self) -> Floats:
        """(m,) of each sample."""
        weight = self.analysis.fitted.samples.weight
        return np.broadcast_to(1.0 if weight is None else weight, self.table.sample_shape).ravel()

    @property
    def n_baseline_terms(self) -> int:
        return self.analysis.design.n_groups + len(self.analysis.design.terms)

    @property
    def _rounding(self) -> float:
        return float(np.finfo(self._job.matrix.precision).eps)

    def _plan(self, options: FitOptions) -> None:
        analysis = Analysis(self._data, options)
        for kept, in_base_too in self._narrowings:
            analysis = analysis.narrowed(kept, in_base_too=in_base_too)
        self._plan_for(analysis, options)

    def _plan_for(self, analysis: Analysis, options: FitOptions) -> None:
        self.analysis, self.options = analysis, options
        stage = f"{self._side}{len(self._narrowings)}{'strict' if self._is_strict else ''}"
        self._job, self._is_wide = basis_job(
            analysis, options, self._wanted, self.room, self._is_strict, self._checkpoint, stage
        )
        self.table = analysis.fitted.table
        self.shape = (math.prod(self.table.sample_shape), analysis.grid.size)

    @property
    def kept(self) -> float:
        """The share of the field's variance that the scores hold."""
        return min(float(self.variance.sum()) / (self.model.total_variance or 1), 1)

    @contextmanager
    def read(self) -> Iterator["PCBasis"]:
        with ExitStack() as stack:
            if self._is_wide:
                self._read_gram(stack.enter_context(self._job.running(self._progress)))
            else:
                self._read_modes()
            if len(self.variance) == 0:
                raise MissingDataError(
                    "No feature varies, so there are no modes. Check the selection."
                )
            assert self._job.watch is not None
            with self._job.watch.over_a_job():  # Lazy scores are read from here on.
                yield self

    def runs(self, dim: Any, numbered: Callable[[Ints], Ints] = np.asarray) -> Runs:
        steps = numbered(self.analysis.positions(dim))
        return Runs.of(
            self.table.sample_shape, self.table.sample_dims.index(dim), steps, self.is_used
        )

    def time_dim(self, method: str) -> Any:
        if self._job.options.sample_weights is not None:
            raise PlanError(f"{method} pairs samples, so takes no sample_weights.")
        return even_time(self.analysis.whole.holder, self.table.sample_dims, method)

    def mapped(self, rows: Floats, variance: Floats) -> Modes:
        """Return modes whose components are (q, r) combinations of the reduction's."""
        modes = self.model._modes
        if self._is_wide:
            x = self._anomalies
            operand = self.scores @ (rows / (self.variance * self.divisor)).T
            operand = operand[x.grid.rows.positions()]
            x.passes.confirm(operand)
            totals = x.reduce("maps", partial(products.transpose_times, matrix=operand))
            order = np.argsort(x.grid.column_positions())
            patterns = totals.matrix((x.shape[1], len(rows))).T.take(order, axis=1)
            patterns *= np.sign(modes.feature_variance)
            self.model._metadata.diagnostics["reads"] = self._job.reads
        else:
            patterns = rows @ modes.patterns[: rows.shape[1]]
        return modes._replace(
            variance=variance, components=patterns * modes.factor, patterns=patterns, residual=None
        )

    @property
    def is_whole(self) -> bool:
        return self._is_wide or self._rank == min(self.shape) or self.kept > 1 - 1e-12

    def covariances(self, series: Floats) -> Floats:
        """Read the field, for the (q, n) covariances of its anomalies with (m, q) scores."""
        modes, groups = self.model._modes, self.model._metadata.design.groups
        baseline = modes.baseline
        if groups is not None:  # The model lacks any group that had no values.
            numbers = pd.Index(groups).get_indexer(pd.Index(self.analysis.design.groups))
            baseline = baseline._replace(mean=baseline.mean[numbers.clip(0)])
        with self._job.running(self._progress, stage="maps") as x:
            features = x.grid.column_positions()
            anomalies = x.map(RemoveBaseline(baseline.take(features), fills=True)).map(Weigh())
            x.passes.confirm(series)
            statistic = partial(products.transpose_times, matrix=series[x.grid.rows.positions()])
            sums = anomalies.reduce("maps", statistic).matrix((len(features), series.shape[1]))
        self.model._metadata.diagnostics["reads"] += x.passes.reads
        return sums[np.argsort(features)].T * np.sign(modes.feature_variance) / self.divisor

    def _read_gram(self, x: Matrix) -> None:
        job, m = self._job, x.shape[0]
        request = request_for(job, x)._replace(n_components=1)
        self._anomalies, scale, totals = gram.read_gram(x, request)
        solution = Solution.of_nothing(scale)
        values, vectors, noise, _ = symmetric.every(totals.matrix((m, m)), request.product_rounding)
        to_variance = request.scaling.restoring(scale.divisor) / scale.divisor
        self._rank = min(scale.rank, self.most_modes)
        self.noise = float(noise[0]) * to_variance
        self._require_precise_steps(solution.modes._replace(variance=values[:1] * to_variance))
        self.model = as_model(job, x, solution, replace(job.options, n_components=1))
        r = min(int((values > 8 * EPSILON * values[0]).sum()), self._rank)
        order = np.argsort(x.grid.rows.positions())
        self.divisor, self.variance = scale.divisor, values[:r] * to_variance
        self.scores = vectors[:r, order].T * np.sqrt(self.variance * self.divisor)
        self.is_used = gaps.values_per_sample(x, totals)[order] > 0

    def _require_precise_steps(self, modes: Modes) -> None:
        try:
            redoing.require_precise_steps(self._job, modes)
        except redoing.Rounded:
            self.falls_short = True
            raise

    def _read_modes(self) -> None:
        if self._is_strict:
            model = fit_data(self._job, self._progress)[0]
        else:
            with solved(self._job, self._progress) as (x, solution):
                self._require_precise_steps(solution.modes)
                model = as_model(self._job, x, solution, self._job.options)
            self.noise = solution.noise
        self.model, variance = model, model._modes.variance
        self._rank = len(variance)
        model._metadata.diagnostics["reads"] += 1
        self.variance, m = variance[variance > 0], self.shape[0]
        samples, r = self.analysis.fitted.samples, len(self.variance)
        scores = model._decomposition.scores_of_fitted(self.table, samples, self.analysis.design)
        scores = scores[..., : max(r, 1)]
        if 32 * m * r <= self.room.n_bytes:
            scores = scores.compute()
        scores = scores.reshape(m, max(r, 1)).astype(float)
        self.is_used = np.ones(m, bool)
        if model.n_samples < m:
            self.is_used = np.asarray(~np.isnan(scores[:, 0]))
            model._metadata.diagnostics["reads"] += isinstance(scores, da.Array)
        weight = self.weight
        counts = Counts.full(0, 0).weighing(weight[self.is_used])
        self.divisor = counts.divisor(0, self._job.options.ddof)
        self.scores = np.nan_to_num(scores) * np.sqrt(weight)[:, None]
