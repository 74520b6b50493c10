"""One job on labelled data: lay it out as a matrix, plan it, and set up its passes."""

import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array

from streampca._api import resuming
from streampca._errors import PlanError
from streampca._labels.analysis import Analysis, Part
from streampca._labels.faults import in_labels
from streampca._labels.lookup import period
from streampca._labels.metadata import Metadata
from streampca._labels.weights import spread
from streampca._locations.location import Location
from streampca._locations.secrets import without_secrets
from streampca._math import filling
from streampca._math.base import Base
from streampca._math.scale import Request
from streampca._math.slab import Samples
from streampca._math.steps import DropGappyFeatures
from streampca._matrix.chunks import ColumnPositions
from streampca._matrix.derived import Derived
from streampca._matrix.fields import Field, cut_alike
from streampca._matrix.matrix import Matrix
from streampca._matrix.source import CHUNK_BYTES
from streampca._options import FitOptions
from streampca._run import scheduler
from streampca._run.costs import Solver
from streampca._run.passes import Passes
from streampca._run.plan import Plan
from streampca._run.planner import make_plan
from streampca._solvers import SOLVERS, iterate
from streampca._solvers.gaps import read_base, require_samples
from streampca._solvers.gram import LARGEST_QR
from streampca._solvers.lazy_gram import LAZY_GRAM
from streampca._store.checkpoint import Checkpoint, holding
from streampca._store.ownership import refuse_inputs


class Job:
    """Making one reads no data, and finds every mistake that metadata can show."""

    matrix: Matrix
    plan: Plan
    _fields: list[Field]
    _derived: Derived

    def __init__(
        self,
        data: object,
        options: FitOptions,
        checkpoint: Location | None,
        *,
        is_part: bool = False,
        wants_scores: bool = False,
        may_be_lazy: bool = True,
        solver: Solver | None = None,
    ) -> None:
        """A part's statistics will be merged with others, so one sample is enough.

        `solver` is a way to read that is none of the PCA's own.
        """
        self._solver = solver
        self.options, self._checkpoint, self._is_part = options, checkpoint, is_part
        self.analysis = analysis = (
            data if isinstance(data, Analysis) else Analysis(data, options, is_part=is_part)
        )
        table, grid, design = analysis.fitted.table, analysis.grid, analysis.design
        self.wants_scores = (
            wants_scores and analysis.has_every_sample and options.missing != "iterate"
        )
        self._use(analysis.fitted)
        is_on_gpu = any(is_cupy_array(field.meta) for field in self._fields)
        self._on_gpu = options.device == "gpu" or is_on_gpu
        self._resources = scheduler.resources(options.memory_limit, self._on_gpu)
        self.is_lazy = may_be_lazy and not is_part and self._has_large_components(grid.size)
        self.weights = (
            spread(analysis.weights, grid) if analysis.weights and not self.is_lazy else None
        )
        if self.is_lazy:
            _refuse_for_lazy(options)
        self._make_plan()

        dtypes = [field.array.dtype for field in self._fields]
        findings: dict[str, Any] = {
            "product_rounding": float(np.finfo(self.matrix.precision).eps),
            "stored_rounding": max(float(np.finfo(t).eps) if t.kind == "f" else 0 for t in dtypes),
            "has_long_integers": any(t.kind in "iu" and t.itemsize == 8 for t in dtypes),
        }
        for key, part in (("period", analysis.fitted), ("base_period", analysis.base)):
            if part and (dates := period(part.table.holder, table.sample_dims)):
                findings[key] = dates
        source = without_secrets(table.source or ", ".join([*self.matrix.identity.inputs][:3]))
        summary = options.summary() | {"groupby": design.groupby}
        self._metadata = Metadata(grid, design, summary, source or None, findings)

    @property
    def metadata(self) -> Metadata:
        offered = {"n_offered": self.plan.n_samples or 0}
        return replace(self._metadata, findings=self._metadata.findings | offered)

    @contextmanager
    def running(self, progress: bool | None) -> Iterator[Matrix]:
        """Make sure that the job can run, and yield its matrix. Faults are put in its labels."""
        identity, journal = self.matrix.identity, None
        scheduler.check_workers(identity.local_paths, needs_gpu=self.options.device == "gpu")
        if self.plan._schedule is None:
            counted = (x._replace(array=x.array.copy().compute_chunk_sizes()) for x in self._fields)
            self._fields = list(counted)
            self._make_plan()
        with ExitStack() as stack:
            if self._checkpoint is not None:
                refuse_inputs(self._checkpoint, identity.inputs, self.table.source)
                journal = self._resume(stack.enter_context(holding(self._checkpoint)))
            for text in self.plan._warnings:
                warnings.warn(text, stacklevel=5)
            assert self.plan._schedule is not None
            passes = Passes(self.plan._schedule, journal, progress, len(self._derived.reductions))
            stack.callback(passes.release)
            grid = self.matrix.grid
            numbers = ColumnPositions(grid) if self.is_lazy else grid.column_positions()
            with in_labels(self._metadata.grid, numbers, self._metadata.design.groups):
                yield self.matrix.run_by(passes, self._derived)

    def with_base(self, x: Matrix, request: Request) -> Request:
        """Give a request its baseline, if that is known before the solver's own reads."""
        base, request = self.analysis.base, request._replace(constraints=self.analysis.constraints)
        if not self.options.center:
            return request._replace(base=Base.zero(x.shape[1]))
        if base is None or x.samples.role is not None:
            return request
        matrix, derived = self._laid_out(base.table.chunked(), base.samples, self.plan.memory_limit)
        matrix, numbers = matrix.run_beside(x, derived), matrix.grid.column_positions()
        with in_labels(self._metadata.grid, numbers):
            baseline, groups = read_base(matrix, request)
        x.passes.reads += matrix.passes.reads
        order = np.argsort(numbers)[x.grid.column_positions()]
        return request._replace(base=Base(baseline.take(order), groups))

    def _use(self, part: Part) -> None:
        self.table, self._samples, self._fields = part.table, part.samples, part.table.chunked()

    def _reads_base_too(self, solver: str) -> bool:
        """A solver of one read finds the base period's moments in that read."""
        is_one_read = (
            solver in SOLVERS
            and SOLVERS[solver].form is not None
            and self.options.first_missing != "fill_mean"
        )
        return self.analysis.base is not None and is_one_read

    def _has_large_components(self, n: int) -> bool:
        """Whether the modes' maps cannot be held, though the problem between samples is small."""
        field, options = self._fields[0], self.options
        m = math.prod(field.array.shape[axis] for axis in field.sample_axes)
        k = options.n_components or (1 if options.variance_fraction else m)
        is_large = n * (32 * k + 88) > self._resources.driver_memory or n * k > LARGEST_QR
        is_wide = m < n and m <= LAZY_GRAM.largest_order and options.solver in ("auto", "gram")
        if is_large and is_wide and (options.missing == "drop_samples" or self._on_gpu):
            raise PlanError(
                f"{k:,} components of {n:,} features are too large for memory, and lazy ones take "
                'neither missing="drop_samples" nor a GPU. Select the complete samples first, use '
                "the CPU, or raise memory_limit."
            )
        return is_large and is_wide

    def _resume(self, checkpoint: Checkpoint) -> Checkpoint:
        """A stored plan fixes the order of every sum, whatever cluster resumes it."""
        if checkpoint.plan is not None:
            if self.analysis.base is not None:
                is_joint = self._reads_base_too(checkpoint.plan.solver)
                self._use(self.analysis.with_base if is_joint else self.analysis.fitted)
            self._lay_out(checkpoint.plan.memory_limit)
        key = resuming.checked_key(
            checkpoint,
            self.table,
            self.matrix,
            self.analysis.weights if self.is_lazy else self.weights,
            self._metadata.options,
        )
        if checkpoint.plan is not None:
            plan = resuming.within_memory(checkpoint, self._resources)
            self.plan = replace(plan, _warnings=self.plan._warnings)
        checkpoint.begin(key, self.plan)
        return checkpoint

    def _lay_out(self, memory: int) -> None:
        self.matrix, self._derived = self._laid_out(self._fields, self._samples, memory)

    def _laid_out(
        self, fields: list[Field], samples: Samples, memory: int
    ) -> tuple[Matrix, Derived]:
        options, solver = (
            self.options,
            LAZY_GRAM if self.is_lazy else SOLVERS.get(self.options.solver),
        )
        # A power of two, so that a slightly different limit cuts the data the same way.
        chunk_bytes = min(CHUNK_BYTES, 1 << int(math.log2(max(memory / 16, 1))))
        by_rows = solver.whole == "rows" if solver and solver.whole else None
        fields = cut_alike(fields, chunk_bytes, by_rows=by_rows)
        # cuBLAS sums a long float32 product in one run, which loses more than 1e-6.
        is_double = (
            options.precision == "double" or self._on_gpu or bool(solver and solver.is_double)
        )
        to_gpu = options.device == "gpu"
        arrays = [field.array for field in fields]
        derived = Derived(arrays, memory, is_in_segments=self._checkpoint is not None)
        matrix = Matrix(fields, samples, is_double=is_double, to_gpu=to_gpu)
        return matrix.map(
            DropGappyFeatures()
        ) if options.missing == "drop_features" else matrix, derived

    def _make_plan(self) -> None:
        only = LAZY_GRAM if self.is_lazy else self._solver
        self.plan = plan = self._planned([only] if only else list(SOLVERS.values()))
        if self.options.missing == "iterate" and plan._schedule is not None:
            self.plan = plan = self._in_rounds(plan)
        if (base := self.analysis.base) is None:
            return
        if self._reads_base_too(plan.solver):
            self._use(self.analysis.with_base)
            joint = self._planned([SOLVERS[plan.solver]])
            self.plan = replace(
                joint, reason=plan.reason, n_samples=plan.n_samples, n_components=plan.n_components
            )
            return
        self.plan = replace(
            plan,
            reason=f"{plan.reason}; the base period is read first",
            passes=plan.passes + 1,
            likely_passes=plan.likely_passes + 1,
            bytes_read=plan.bytes_read + sum(x.nbytes for x in base.table.fields.values()),
        )

    def _in_rounds(self, one: Plan) -> Plan:
        """Each round holds the last one's modes, and its scores unless slabs are whole samples."""
        (m, n), k = self.matrix.shape, one.n_components
        if k >= min(m, n):
            raise PlanError(
                f'{k} modes reproduce any fills, so missing="iterate" would change none. Ask for '
                f"fewer than {min(m, n)}."
            )
        most = self.options.max_passes or iterate.MOST_ROUNDS
        for held in (64 * n * k, 64 * n * k + 24 * m * filling.width(k)):
            one = self._planned(list(SOLVERS.values()), held, rounds=most)
            assert one._schedule is not None
            if has_rows := one._schedule.whole == "rows":
                break
        usual, more = min(iterate.USUAL_ROUNDS, most), not has_rows
        is_cached = one._schedule is not None and one._schedule.cached_bytes > 0
        passes = one.passes if is_cached else most * (one.passes + more)
        return replace(
            one,
            reason=f"{one.reason}; it is repeated until the fills settle, at most {most} times",
            passes=passes,
            likely_passes=one.likely_passes if is_cached else usual * (one.likely_passes + more),
            bytes_read=one.bytes_read * passes // one.passes,
            tasks=most * one.tasks,
            seconds=usual * one.seconds,
        )

    def _planned(self, solvers: list[Solver], held: int = 0, rounds: int = 0) -> Plan:
        self._lay_out(self._resources.memory)
        labels = sum(values.nbytes for values in self._samples if values is not None)
        problem = self.matrix.problem
        # A step works on a copy of its chunk, and one that sums squares on two more in float64.
        steps = self.options.preprocess or ()
        copies = (problem.overread > 1 or bool(steps)) + bool(steps) + 2 * ("l2" in steps)
        decoded = problem.chunk_bytes * problem.overread * copies
        labels *= 1 if self.analysis.base is None else 3  # The fitted, the base, and both.
        problem = replace(
            problem,
            source_bytes=max(self._derived.source_bytes, decoded),
            held_bytes=self._derived.held_bytes + labels + held,
            step_copies=3 * bool(rounds) + (self._samples.role is not None),
            reads_before=len(self._derived.reductions),
            is_part=self._is_part,
            has_checkpoint=self._checkpoint is not None,
            reads_after=int(self.wants_scores and not self.is_lazy)
            + min(rounds, iterate.USUAL_ROUNDS),
        )
        if problem.is_counted and problem.shape[0] < 2 - self._is_part:
            require_samples(problem.shape[0], self.options.ddof)
        # A checkpoint holds the state of one solver.
        may_switch = self._checkpoint is None and self.options.max_passes is None and not rounds
        return make_plan(problem, self._resources, self.options, solvers, may_switch)


def _refuse_for_lazy(options: FitOptions) -> None:
    given = {
        "base_period": options.base_period is not None,
        'standardize="field"': options.standardize == "field",
        f'missing="{options.missing}"': options.missing in ("drop_features", "iterate"),
        "center=False": not options.center,
        "sample_weights": options.sample_weights is not None,
    }
    if refused := [name for name, is_given in given.items() if is_given]:
        raise PlanError(
            f"The components are too large for memory, and lazy ones take no {refused[0]}. Select "
            "fewer features, ask for fewer modes, or raise memory_limit."
        )
