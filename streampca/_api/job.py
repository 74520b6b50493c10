"""One job on labelled data: what its results will record, and the setting up of its passes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from streampca._api import resuming
from streampca._api.planning import Planning
from streampca._debugging import fast_paths_are_on, log
from streampca._errors import size_text, warn
from streampca._labels.analysis import Analysis
from streampca._labels.faults import in_labels
from streampca._labels.lookup import period
from streampca._labels.metadata import Metadata
from streampca._labels.table import Table
from streampca._labels.weights import spread
from streampca._labels.window import ExcerptPlan
from streampca._locations.location import Location
from streampca._locations.secrets import without_secrets
from streampca._math.reference import ReferenceBaseline
from streampca._math.scale import Request
from streampca._matrix.chunks import ColumnPositions
from streampca._matrix.matrix import Matrix
from streampca._matrix.vouching import Watch
from streampca._options import FitOptions
from streampca._run import advice, replanning, scheduler
from streampca._run.caching import JobCaches, require_cache_folder
from streampca._run.costs import Solver
from streampca._run.passes import Passes
from streampca._run.plan import Schedule
from streampca._solvers.gaps import read_base
from streampca._store.checkpoint import Checkpoint, holding
from streampca._store.ownership import refuse_inputs


class Job:
    """Making one reads no data, and finds every mistake that metadata can show."""

    excerpt_plan: ExcerptPlan  # Once a run has kept an excerpt.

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
        accepted: advice.Accepted = advice.FIT,
        stage: str = "",
        depends_on: Mapping[str, str] | None = None,
    ) -> None:
        """A part's statistics will be merged with others, so one sample is enough.

        `solver` is a way to read that is none of the PCA's own.
        `accepted` is what messages may advise.
        `stage` names its state in a checkpoint that several jobs share.
        `depends_on` has digests of whatever else than the data and options changes that state.
        """
        if not fast_paths_are_on():
            options = replace(options, precision="double")
        self.options, self._checkpoint, self._data = options, checkpoint, data
        self._settings: dict[str, Any] = {"is_part": is_part, "wants_scores": wants_scores}
        self._settings |= {"may_be_lazy": may_be_lazy, "solver": solver, "accepted": accepted}
        self._settings |= {"stage": stage, "depends_on": depends_on}
        self._passes: list[Passes] = []  # Of each time that it has run, or the job that it redoes.
        self.analysis = analysis = (
            data if isinstance(data, Analysis) else Analysis(data, options, is_part=is_part)
        )
        table, grid, design = analysis.fitted.table, analysis.grid, analysis.design
        self.chooses_modes, self._try = False, ""
        wants_scores &= analysis.has_every_sample and options.missing != "iterate"
        self._planning = Planning(
            analysis,
            options,
            solver,
            is_part=is_part,
            has_checkpoint=checkpoint is not None,
            wants_scores=wants_scores,
            may_be_lazy=may_be_lazy,
            accepted=accepted,
        )
        self.accepted = self._planning.accepted
        self.wants_scores, self.is_lazy = wants_scores, self._planning.is_lazy
        self.weights = None if self.is_lazy else analysis.spread_weights()
        self.watch: Watch | None = None  # From its first run on.
        self.plan, self._layout = self._planning.plan()

        dtypes = [field.array.dtype for field in self.matrix.fields]
        roundings = [float(np.finfo(t).eps) if t.kind == "f" else 0 for t in dtypes]
        diagnostics: dict[str, Any] = {
            "product_rounding": float(np.finfo(self.matrix.precision).eps),
            "stored_rounding": max(roundings),
            "field_rounding": dict(zip(map(str, table.fields), roundings)),
            "has_long_integers": any(t.kind in "iu" and t.itemsize == 8 for t in dtypes),
            "input": analysis.input,
        }
        for key, part in (("period", analysis.fitted), ("base_period", analysis.base)):
            if part and (dates := period(part.table.holder, table.sample_dims)):
                diagnostics[key] = dates
        source = without_secrets(table.source or ", ".join([*self.matrix.identity.inputs][:3]))
        summary = options.summary() | {"groupby": design.groupby}
        self._metadata = Metadata(grid, design, summary, source or None, diagnostics)

    @property
    def matrix(self) -> Matrix:
        return self._layout.matrix

    @property
    def table(self) -> Table:
        return self._layout.table

    @property
    def metadata(self) -> Metadata:
        offered = {"n_offered": self.plan.n_samples or 0}
        return replace(self._metadata, diagnostics=self._metadata.diagnostics | offered)

    @property
    def reads(self) -> int:
        return sum(passes.reads for passes in self._passes)

    def redone(self, cause: str, **changes: Any) -> "Job":
        """Return the job with more precise options. A checkpoint keeps the states of both."""
        options = replace(self.options, **changes)
        data = self._data if options.preprocess else self.analysis
        job = Job(data, options, self._checkpoint, **self._settings)
        job.succeed(self, cause)
        return self._followed_by(job)

    def seeking(self, n_components: int) -> "Job":
        """Return the job that tries this many modes for n_components="auto"."""
        options = replace(self.options, n_components=n_components)
        job = Job(self.analysis, options, self._checkpoint, **self._settings)
        job._passes, job.watch = [*self._passes], self.watch
        job._metadata.diagnostics.update(self._metadata.diagnostics)
        job = self._followed_by(job)
        job._try = str(n_components)
        return job

    def follow(self, surveys: "list[Job]") -> None:
        """Count their reads, and hold the input to what they saw."""
        self._passes, self.watch = [x for job in surveys for x in job._passes], surveys[0].watch

    def choose_modes(self) -> None:
        """Its n_components are only a first try."""
        self.chooses_modes = True
        self._metadata.options["n_components"] = "auto"

    def _followed_by(self, job: "Job") -> "Job":
        job._try = self._try
        if self.chooses_modes:
            job.choose_modes()
        return job

    def succeed(self, earlier: "Job", cause: str) -> None:
        """Count the reads of an earlier try, and record why it was not enough."""
        self._passes, self.watch = [*earlier._passes], earlier.watch
        self._metadata.diagnostics["redone"] = (
            f"in float64, after the {earlier.plan.solver} solver in {earlier.matrix.precision}, "
            f"where {cause}"
        )

    @contextmanager
    def running(
        self, progress: bool | None, keeps_excerpt: bool = False, stage: str = ""
    ) -> Iterator[Matrix]:
        """Make sure that the job can run, and yield its matrix. Faults are put in its labels.

        A job that is run again, for other passes, names that `stage`.
        """
        assert not self.analysis.needs_survey
        identity, journal = self.matrix.identity, None
        scheduler.check_workers(identity.local_paths, needs_gpu=self.options.device == "gpu")
        require_cache_folder(self._planning.cache_folder)
        self.watch = self.watch or Watch(identity)
        if self.plan._schedule is None:
            self._planning.count_samples()
            self.plan, self._layout = self._planning.plan()
        with self.watch.over_a_job(), ExitStack() as stack:
            if self._checkpoint is not None:
                refuse_inputs(self._checkpoint, identity.inputs, self.table.source)
                is_redone = "redone" in self._metadata.diagnostics
                redo = (self.options.solver if is_redone else "") + self._try
                held = holding(self._checkpoint, self._settings["stage"] + stage, redo)
                journal = self._resume(stack.enter_context(held))
            warn(*self.plan._warnings)
            self._log_choices()
            assert self.plan._schedule is not None
            derived = self._layout.derived
            if keeps_excerpt:
                self.excerpt_plan = ExcerptPlan.of(self.table, self.matrix, self.plan.memory_limit)
            window = self.excerpt_plan.window if keeps_excerpt else None
            schedule, caches = self.plan._schedule, self._caches(self.plan._schedule)
            passes = Passes(schedule, journal, progress, caches, len(derived.reductions), window)
            stack.callback(passes.release)
            self._passes.append(passes)
            grid = self.matrix.grid
            numbers = ColumnPositions(grid) if self.is_lazy else grid.column_positions()
            groups, policies = self._metadata.design.groups, self.accepted.missing
            with in_labels(self._metadata.grid, numbers, groups, policies):
                yield self.matrix.run_by(passes, derived)

    def _log_choices(self) -> None:
        x, schedule = self.matrix, self.plan._schedule
        assert schedule is not None
        if cause := self._metadata.diagnostics.get("redone"):
            log.info("The fit is redone %s.", cause)
        log.info("Solver: %s (%s).", self.plan.solver, self.plan.reason)
        log.info("Kernel: %s, in %s.", x.kernel.name, x.precision)
        reader = "each task itself" if x.problem.is_direct else "Dask"
        in_memory = size_text(schedule.cached_bytes)
        text = "Chunks are read by %s. Cache: %s in memory, and %.0f%% of the data on disk."
        log.info(text, reader, in_memory, 100 * schedule.share_on_disk)

    def _caches(self, schedule: Schedule) -> JobCaches:
        problem, share = self.matrix.problem, 0.0
        if problem.is_direct and problem.cached_bytes:
            share = schedule.cached_bytes / (math.prod(problem.shape) * problem.cached_bytes)
        return JobCaches(share, self._planning.cache_folder, schedule.share_on_disk > 0)

    def with_base(self, x: Matrix, request: Request) -> Request:
        """Give a request its baseline, if that is known before the solver's own reads."""
        base, request = self.analysis.base, request._replace(constraints=self.analysis.constraints)
        if known := self.analysis.baseline:
            return request._replace(base=known.take(x.grid.column_positions()))
        if not self.options.center:
            return request._replace(base=ReferenceBaseline.zero(x.shape[1]))
        if base is None or x.samples.mask is not None:
            return request
        _, matrix, derived = self._planning.layout(base, self.plan.memory_limit)
        matrix, numbers = matrix.run_beside(x, derived), matrix.grid.column_positions()
        stored = request.stored_rounding
        if np.ndim(stored):
            stored = stored[np.argsort(x.grid.column_positions())[numbers]]
        with in_labels(self._metadata.grid, numbers, policies=self.accepted.missing):
            found = read_base(matrix, request._replace(stored_rounding=stored))
        x.passes.reads += matrix.passes.reads
        order = np.argsort(numbers)[x.grid.column_positions()]
        return request._replace(base=found._replace(baseline=found.baseline.take(order)))

    def _resume(self, checkpoint: Checkpoint) -> Checkpoint:
        """A stored plan fixes the order of every sum, whatever cluster resumes it."""
        planning, stored = self._planning, checkpoint.plan
        if stored is not None:
            self._layout = planning.layout(planning.part_for(stored.solver), stored.memory_limit)
        table, matrix, _ = self._layout
        weights: Any = self.analysis.given_weights  # No pass depends on their unit.
        if weights and not self.is_lazy:
            weights = spread(weights, self.analysis.grid)
        options = self._metadata.options | {"n_components": self.options.n_components}
        options |= self._settings["depends_on"] or {}
        key = resuming.checked_key(checkpoint, table, matrix, weights, options)
        if stored is not None:
            log.info("The job goes on from its checkpoint, by the plan that is stored there.")
            self.plan = replanning.resumed(
                stored, self.plan, planning.resources, checkpoint.location.name
            )
        checkpoint.begin(key, self.plan)
        return checkpoint
