"""A field as its scores on all its modes, which hold it exactly, and the way back to its features.

Wide data is reduced through its Gram matrix, and mapped back in a second read. Other data is
fitted, and scored in a second read. Where the short side is too long, the leading modes stand in.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from streampca._api.fitting import as_model, fit_data, request_for
from streampca._api.job import Job
from streampca._api.streams import is_stream
from streampca._errors import MissingDataError, PlanError
from streampca._labels.analysis import Analysis
from streampca._labels.steps import Runs, even_time
from streampca._math import eigen, products
from streampca._math.arrays import EPSILON, Array, Floats, Ints, Mask
from streampca._math.counts import Counts
from streampca._math.modes import Modes, Solution
from streampca._matrix.matrix import Matrix
from streampca._models.model import PCAModel
from streampca._models.statistics import Statistics
from streampca._options import FitOptions, checked, integer
from streampca._run import scheduler
from streampca._solvers import gaps, gram

_LEADING_MODES = 100  # Where not all fit, and n_pcs does not say.
_OF_IDLE_MODES = ("From mode", "n_components=")  # How the cautions that do not apply here begin.
_SQUARES_HELD = 12  # Matrices of the short side's order, in the small problems.


class Reduction:
    """z ≈ scores @ components, with each sample's row times the root of its weight."""

    model: PCAModel  # Its baseline, scale and labels are the field's.
    scores: Array  # (m, r) in the samples' own order; zero for unused ones; lazy if large
    variance: Floats  # (r,)
    is_used: Mask  # (m,)
    divisor: float

    def __init__(
        self,
        data: Any,
        options: FitOptions,
        n_maps: int,
        n_pcs: int | None = None,
        *,
        least: int = 1,
    ) -> None:
        """Plan it; `read` does the rest. `least` modes are kept even if not all can be."""
        if isinstance(data, Statistics) or is_stream(data):
            raise PlanError("This analysis needs the samples themselves, and reads them twice.")
        if options.variance_fraction or options.missing == "iterate" or options.solver != "auto":
            raise PlanError(
                'This analysis takes no variance_fraction, solver or missing="iterate". Give '
                "n_components and n_pcs; to fill gaps, pass what reconstruct returns."
            )
        self.memory = options.memory_limit or scheduler.resources(None).driver_memory
        analysis, self.is_cut = Analysis(data, options), n_pcs is not None
        self._n_pcs = n_pcs = n_pcs and checked("n_pcs", integer(1), n_pcs)
        self.analysis, self.table = analysis, analysis.fitted.table
        m, n = math.prod(self.table.sample_shape), analysis.grid.size
        if math.isnan(m):
            raise PlanError("The number of samples is unknown. Call compute_chunk_sizes() first.")
        self.shape, short = (m, n), min(m, n)

        def job(solver: str, k: int) -> Job:
            return Job(
                analysis,
                replace(options, solver=solver, n_components=min(k, short)),
                None,
                may_be_lazy=False,
            )

        self._is_wide = False
        if _SQUARES_HELD * 8 * short**2 <= self.memory and (m <= n or n_pcs is None):
            with suppress(PlanError):
                self._job = job("gram", n_maps) if m <= n else job("covariance", n)
                self._is_wide = m <= n
                return
        self._job = job(
            "auto", n_pcs or max(min(_LEADING_MODES, self.memory // (64 * max(m, n))), least)
        )

    @property
    def kept(self) -> float:
        """The share of the field's variance that the scores hold."""
        return min(float(self.variance.sum()) / (self.model.total_variance or 1), 1)

    @contextmanager
    def read(self, progress: bool | None) -> Iterator["Reduction"]:
        with ExitStack() as stack:
            if self._is_wide:
                self._read_gram(stack.enter_context(self._job.running(progress)))
            else:
                self._read_modes(progress)
            if len(self.variance) == 0:
                raise MissingDataError(
                    "No feature varies, so there are no modes. Check the selection."
                )
            yield self

    def cut(self, r: int) -> None:
        self.scores, self.variance = self.scores[:, :r], self.variance[:r]

    def held(self, copies: int) -> Floats:
        """Return the scores in memory: of the leading modes only, if not all fit so many times."""
        self.cut(max(self.memory // (8 * copies * self.shape[0]), 1))
        self.scores = np.asarray(self.scores)
        return self.scores

    def runs(self, dim: Any) -> Runs:
        steps = self.analysis.positions(dim)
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
            totals = x.reduce("maps", partial(products.transpose_times, matrix=operand))
            order = np.argsort(x.grid.column_positions())
            patterns = totals.matrix((x.shape[1], len(rows))).T.take(order, axis=1)
            patterns *= np.sign(modes.feature_variance)
            self.model._metadata.findings["reads"] = x.passes.reads
        else:
            patterns = rows @ modes.patterns[: rows.shape[1]]
        return modes._replace(
            variance=variance, components=patterns * modes.factor, patterns=patterns, residual=None
        )

    def _read_gram(self, x: Matrix) -> None:
        job, m = self._job, x.shape[0]
        request = request_for(job, x)._replace(n_components=1)
        self._anomalies, scale, totals = gram.read_gram(x, request)
        solution = Solution.of_nothing(scale)
        self.model = as_model(job, x, solution, replace(job.options, n_components=1))
        values, vectors = eigen.of_small(totals.matrix((m, m)))
        r = min(int((values > 8 * EPSILON * values[0]).sum()), scale.rank, self._n_pcs or m)
        order = np.argsort(x.grid.rows.positions())
        squares = values[:r] * request.scaling.restoring(scale.divisor)
        self.divisor, self.variance = scale.divisor, squares / scale.divisor
        self.scores = vectors[:r, order].T * np.sqrt(squares)
        self.is_used = gaps.values_per_sample(x, totals)[order] > 0

    def _read_modes(self, progress: bool | None) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "|".join(_OF_IDLE_MODES))
            self.model = model = fit_data(self._job, progress)[0]
        notes = model._metadata.findings["warnings"]
        notes[:] = [note for note in notes if not note.startswith(_OF_IDLE_MODES)]
        model._metadata.findings["reads"] += 1
        (m, _), self.variance = self.shape, model._modes.variance[model._modes.variance > 0]
        samples, r = self.analysis.fitted.samples, len(self.variance)
        scores = model._applier.of_fitted(self.table, samples, self.analysis.design)
        scores = scores[..., : max(r, 1)]
        if 32 * m * r <= self.memory:
            scores = scores.compute()
        scores = scores.reshape(m, max(r, 1)).astype(float)
        self.is_used = np.ones(m, bool)
        if model.n_samples < m:
            self.is_used = np.asarray(~np.isnan(scores[:, 0]))
            model._metadata.findings["reads"] += isinstance(scores, da.Array)
        weight = np.ones(1) if samples.weight is None else samples.weight
        weight = np.broadcast_to(weight, self.table.sample_shape).ravel()
        counts = Counts.full(0, 0).weighing(weight[self.is_used])
        self.divisor = counts.divisor(0, self._job.options.ddof)
        self.scores = np.nan_to_num(scores) * np.sqrt(weight)[:, None]


def rows_of(scores: Array, rows: Ints) -> Array:
    """A run of rows is a slice, which copies nothing and keeps lazy scores in their chunks."""
    return scores[rows[0] : rows[-1] + 1] if (np.diff(rows) == 1).all() else scores[rows]
