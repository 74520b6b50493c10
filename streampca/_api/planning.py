"""Lay labelled data out as a matrix, and plan every read that its options need."""

import math
from dataclasses import replace
from typing import NamedTuple

from array_api_compat import is_cupy_array

from streampca._errors import PlanError
from streampca._labels.analysis import Analysis, Part
from streampca._labels.table import Table
from streampca._locations.location import expanded
from streampca._math.gaps import POLICIES
from streampca._math.steps import DropGappyFeatures
from streampca._matrix.derived import Derived
from streampca._matrix.fields import cut_alike
from streampca._matrix.matrix import Matrix
from streampca._matrix.source import CHUNK_BYTES
from streampca._options import FitOptions
from streampca._run import advice, replanning, scheduler
from streampca._run.caching import disk_room
from streampca._run.costs import Solver
from streampca._run.plan import Plan, Traffic
from streampca._run.planner import make_plan
from streampca._solvers import SOLVERS, iterate
from streampca._solvers.gaps import require_samples
from streampca._solvers.gram import LARGEST_QR
from streampca._solvers.lazy_components import LAZY_GRAM


class Layout(NamedTuple):
    table: Table
    matrix: Matrix
    derived: Derived


class Planning:
    """What does not change between the plans that a job considers."""

    def __init__(
        self,
        analysis: Analysis,
        options: FitOptions,
        solver: Solver | None,
        *,
        is_part: bool,
        has_checkpoint: bool,
        wants_scores: bool,
        may_be_lazy: bool,
        accepted: advice.Accepted,
    ) -> None:
        self._analysis, self._options, self._is_part = analysis, options, is_part
        self._has_checkpoint, self._wants_scores = has_checkpoint, wants_scores
        self._fields = analysis.fitted.table.chunked()
        self._n_fields = len(self._fields)
        if options.field_dims:
            self._n_fields = int(analysis.grid.field_numbers(options.field_dims).max()) + 1
        self._on_gpu = options.device == "gpu" or any(is_cupy_array(x.meta) for x in self._fields)
        self.resources = scheduler.resources(options.memory_limit, self._on_gpu)
        self.cache_folder = (
            str(expanded(options.cache_dir).absolute()) if options.cache_dir else None
        )
        self.is_lazy = may_be_lazy and not is_part and self._has_large_components()
        self._only = LAZY_GRAM if self.is_lazy else solver
        is_plain_lazy = self.is_lazy and not accepted.is_estimator
        self.accepted = advice.LAZY_FIT if is_plain_lazy else accepted
        if self.is_lazy:
            _refuse_for_lazy(options)

    def count_samples(self) -> None:
        """Read the data, to learn the lengths of its chunks."""
        fields = self._fields
        self._fields = [x._replace(array=x.array.copy().compute_chunk_sizes()) for x in fields]

    def plan(self) -> tuple[Plan, Layout]:
        analysis = self._analysis
        layout = self.layout(analysis.fitted, self.resources.memory)
        plan = self._planned(layout, [self._only] if self._only else list(SOLVERS.values()))
        if self._options.missing == "iterate" and plan._schedule is not None:
            plan = self._in_rounds(layout, plan.n_components)
        if analysis.base is None:
            return plan, layout
        if (part := self.part_for(plan.solver)) is not analysis.fitted:
            layout = self.layout(part, self.resources.memory)
            joint = self._planned(layout, [SOLVERS[plan.solver]])
            return replanning.with_more_samples(plan, joint), layout
        n_bytes = sum(x.nbytes for x in analysis.base.table.fields.values())
        return replanning.after_a_read(plan, n_bytes, "the base period is read first"), layout

    def part_for(self, solver: str) -> Part:
        """A solver of one read finds the base period's moments in that read."""
        is_one_read = solver in SOLVERS and SOLVERS[solver].form is not None
        is_one_read &= not POLICIES[self._options.missing].fills
        analysis = self._analysis
        return analysis.with_base if analysis.base and is_one_read else analysis.fitted

    def layout(self, part: Part, memory: int) -> Layout:
        options = self._options
        solver = LAZY_GRAM if self.is_lazy else SOLVERS.get(options.solver)
        # A power of two, so that a slightly different limit cuts the data the same way.
        chunk_bytes = min(CHUNK_BYTES, 1 << int(math.log2(max(memory / 16, 1))))
        by_rows = solver.whole == "rows" if solver and solver.whole else None
        fields = self._fields if part is self._analysis.fitted else part.table.chunked()
        fields = cut_alike(fields, chunk_bytes, by_rows=by_rows)
        # cuBLAS sums a long float32 product in one run, which loses more than 1e-6.
        is_double = options.precision == "double" or self._on_gpu
        is_double |= bool(solver and solver.is_double)
        matrix = Matrix(fields, part.samples, is_double=is_double, to_gpu=options.device == "gpu")
        if options.missing == "drop_features":
            matrix = matrix.map(DropGappyFeatures())
        derived = Derived([x.array for x in fields], memory, is_in_segments=self._has_checkpoint)
        return Layout(part.table, matrix, derived)

    def _has_large_components(self) -> bool:
        """Whether the modes' maps cannot be held, though the problem between samples is small."""
        field, options, n = self._fields[0], self._options, self._analysis.grid.size
        m = math.prod(field.array.shape[axis] for axis in field.sample_axes)
        k = options.n_components or (1 if options.variance_fraction else m)
        is_large = n * (32 * k + 88) > self.resources.driver_memory or n * k > LARGEST_QR
        is_wide = m < n and m <= LAZY_GRAM.largest_order and options.solver in ("auto", "gram")
        if is_large and is_wide and (options.missing == "drop_samples" or self._on_gpu):
            raise PlanError(
                f"{k:,} components of {n:,} features are too large for memory, and lazy ones take "
                'neither missing="drop_samples" nor a GPU. Select the complete samples first, use '
                "the CPU, or raise memory_limit."
            )
        return is_large and is_wide

    def _in_rounds(self, layout: Layout, k: int) -> Plan:
        """A round may seek as many modes as can fill gaps, whatever number is kept."""
        m, n = layout.matrix.shape
        most = iterate.most_modes(m, n, self.resources.memory)
        for has_whole_samples in (True, False):
            held = iterate.held_bytes(m, n, most, has_whole_samples)
            one = self._planned(layout, list(SOLVERS.values()), held, max(k, most))
            assert one._schedule is not None
            if has_rows := one._schedule.whole == "rows":
                break
        limit = self._options.most_rounds
        purpose = (
            f"it is repeated to cross-validate up to {most} modes, and then until the fills "
            f"settle, at most {limit} times"
        )
        longest = iterate.fits_and_reads(iterate.MOST_TRIALS, limit, has_rows)
        usual = iterate.fits_and_reads(
            iterate.USUAL_TRIALS, min(iterate.USUAL_ROUNDS, limit), has_rows
        )
        return replanning.repeated(one, longest, usual, k, purpose)

    def _disk_room(self, traffic: Traffic) -> int:
        """Local data goes to another disk only if the user names one."""
        is_wanted = self.cache_folder or (traffic.is_distant and self._options.cache_dir is None)
        return disk_room(self.cache_folder) if is_wanted and traffic.may_be_kept else 0

    def _planned(
        self, layout: Layout, solvers: list[Solver], held: int = 0, k_of_rounds: int = 0
    ) -> Plan:
        """`k_of_rounds` is the most modes that a round of filling seeks, if there are rounds."""
        rounds = iterate.USUAL_ROUNDS if k_of_rounds else 0
        options = replace(self._options, n_components=k_of_rounds) if rounds else self._options
        _, matrix, derived = layout
        labels = sum(values.nbytes for values in matrix.samples if values is not None)
        problem = matrix.problem
        # A step works on a copy of its chunk, and one that sums squares on two more in float64.
        steps = self._options.preprocess or ()
        copies = (problem.overread > 1 or bool(steps)) + bool(steps) + 2 * ("l2" in steps)
        decoded = problem.chunk_bytes * problem.overread * copies
        labels *= 1 if self._analysis.base is None else 3  # The fitted, the base, and both.
        problem = replace(
            problem,
            source_bytes=max(derived.source_bytes, decoded),
            held_bytes=derived.held_bytes + labels + held,
            step_copies=3 * bool(rounds) + (matrix.samples.mask is not None),
            n_fields=self._n_fields,
            reads_before=len(derived.reductions),
            disk_bytes=self._disk_room(problem.traffic),
            is_part=self._is_part,
            has_checkpoint=self._has_checkpoint,
            reads_after=int(self._wants_scores and not self.is_lazy) + rounds,
        )
        if problem.is_counted and problem.shape[0] < 2 - self._is_part:
            require_samples(problem.shape[0], self._options.ddof)
        # A checkpoint holds the state of one solver.
        may_switch = not self._has_checkpoint and self._options.max_passes is None and not rounds
        return make_plan(problem, self.resources, options, solvers, may_switch, self.accepted)


def _refuse_for_lazy(options: FitOptions) -> None:
    given = {
        "base_period": options.base_period is not None,
        'standardize="field"': options.standardize == "field",
        f'missing="{options.missing}"': options.missing in ("drop_features", "iterate"),
        "band": options.band is not None,
        "center=False": not options.center,
        "sample_weights": options.sample_weights is not None,
    }
    if refused := [name for name, is_given in given.items() if is_given]:
        raise PlanError(
            f"The components are too large for memory, and lazy ones take no {refused[0]}. Select "
            "fewer features, ask for fewer modes, or raise memory_limit."
        )
