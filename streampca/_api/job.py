"""One job on labelled data: lay it out, plan it, and set up its passes."""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array

from streampca._errors import listing
from streampca._labels.design import Design
from streampca._labels.grid import Grid
from streampca._labels.inputs import content_token
from streampca._labels.packing import jsonable
from streampca._labels.table import as_table
from streampca._labels.weights import feature_weights
from streampca._locations.location import Location
from streampca._locations.secrets import without_secrets
from streampca._math.digest import digest
from streampca._matrix.identity import Inputs, guarded
from streampca._matrix.matrix import Matrix, Part, cut_alike
from streampca._matrix.passes import Passes
from streampca._matrix.source import CHUNK_BYTES
from streampca._options import FitOptions
from streampca._run import scheduler
from streampca._run.plan import Plan, plan_from_json, plan_to_json
from streampca._run.planner import make_plan
from streampca._solvers.survey import require_samples
from streampca._store.checkpoint import Checkpoint
from streampca._store.draft import refuse_inputs
from streampca._store.provenance import Provenance


class Job:
    """Making one reads no data, and finds every mistake that metadata can show."""

    matrix: Matrix
    plan: Plan

    def __init__(self, data: Any, options: FitOptions, least_samples: int = 2) -> None:
        self.options, self._least_samples = options, least_samples
        self.table = table = as_table(data, options)
        grid = Grid.of(table)
        design, self._labels = Design.of(table, options.groupby, options.detrend)
        parts = [part._replace(array=guarded(part.array)) for part in table.parts()]
        self._inputs = Inputs((part.array for part in parts), table.source)
        source = without_secrets(table.source or ", ".join(self._inputs.names[:3])) or None
        summary = options.summary() | {"groupby": design.groupby}
        self.about = Provenance(grid, design, summary, source)
        self.weights = feature_weights(options.feature_weights, grid, table.holder)
        self._on_gpu = options.device == "gpu" or any(is_cupy_array(part.meta) for part in parts)
        self._resources = scheduler.resources(options.memory_limit, self._on_gpu)
        self._lay_out(parts)

    def passes(self, checkpoint: Location | None, progress: bool | None) -> Passes:
        """Make sure that the job can run, and return its passes. None has started."""
        inputs = self._inputs
        scheduler.check_workers(inputs.local_paths, needs_gpu=self.options.device == "gpu")
        if self.plan._strategy is None:
            parts = self.matrix.parts
            self._lay_out(
                [part._replace(array=part.array.copy().compute_chunk_sizes()) for part in parts]
            )
        journal = None
        if checkpoint is not None:
            refuse_inputs(checkpoint, inputs.names)
            journal = Checkpoint(checkpoint, self._identity(inputs))
            # The stored plan fixes the order of every sum, whatever cluster resumes it.
            self.plan = plan_from_json(journal.plan) if journal.plan else self.plan
            journal.begin(plan_to_json(self.plan))
        assert self.plan._strategy is not None
        to_gpu = self.options.device == "gpu"
        return Passes(
            self.matrix, self.plan._strategy, to_gpu=to_gpu, journal=journal, progress=progress
        )

    def with_facts(self) -> Provenance:
        """Return the provenance, with what the layout says of rounding and size."""
        facts = {
            "product_rounding": float(np.finfo(self.matrix.precision).eps),
            "stored_rounding": self.matrix.stored_rounding,
            "n_offered": self.plan.n_samples or 0,
        }
        return replace(self.about, facts=facts)

    def _lay_out(self, parts: list[Part]) -> None:
        options = self.options
        # A power of two, so that a slightly different limit cuts the data the same way.
        chunk_bytes = min(CHUNK_BYTES, 1 << int(math.log2(max(self._resources.memory / 16, 1))))
        # cuBLAS sums a long float32 product in one run, which loses more than 1e-6.
        is_double = options.precision == "double" or options.solver == "svd" or self._on_gpu
        by_rows = {"covariance": True, "svd": True, "gram": False}.get(options.solver)
        parts = cut_alike(parts, chunk_bytes, by_rows=by_rows)
        self.matrix = Matrix(parts, self._labels, self.about.design.n_groups, is_double)
        problem = self.matrix.problem(self._on_gpu)
        if problem.is_counted and problem.shape[0] < max(self._least_samples, 1):
            require_samples(problem.shape[0], options.ddof)
        self.plan = make_plan(problem, self._resources, options)

    def _identity(self, inputs: Inputs) -> dict[str, Any]:
        """Return all that the state of a pass depends on."""
        arrays = [part.array for part in self.matrix.parts]
        version = inputs.version()
        data = [
            (field.data.name, version)
            if field.chunks is not None and self.table.is_lazy
            else content_token(array)
            for field, array in zip(self.table.fields.values(), arrays)
        ]
        free = ("memory_limit", "max_passes", "tol")
        options = {key: value for key, value in self.about.options.items() if key not in free}
        return jsonable(
            {
                "data": digest(data),
                "shape": [array.shape for array in arrays],
                "chunks": digest([array.chunks for array in arrays]),
                "weights and labels": digest(self.weights, *self._labels),
                **options,
            }
        )


def mixed_units_warning(about: Provenance, standardize: bool) -> list[str]:
    units = {
        name: str(x.attrs["units"])
        for name, x in about.grid.templates.items()
        if "units" in x.attrs
    }
    if standardize or len(set(units.values())) < 2:
        return []
    text = (
        f"The variables have different units ({listing(f'{k}: {v}' for k, v in units.items())}), "
        "so the one with the largest numbers will dominate. Pass standardize=True, or "
        "feature_weights."
    )
    warnings.warn(text, stacklevel=4)
    return [text]
