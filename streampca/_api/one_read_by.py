"""Fit many groups of samples or features by their covariances, in one read."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._api import redoing
from streampca._api.fitting import fit_statistics
from streampca._api.job import Job
from streampca._errors import PlanError
from streampca._labels.analysis import Analysis
from streampca._locations.location import Location
from streampca._math.arrays import Ints
from streampca._math.by_group import moments_by_group
from streampca._math.moments import Moments
from streampca._matrix.axis import Axis
from streampca._models.pca_model import PCAModel
from streampca._models.statistics import Statistics
from streampca._options import OF_THE_READ, FitOptions
from streampca._run.costs import Budget, Cost, Solver, one_pass, total_cost


def job_of_all(
    whole: Analysis, options: FitOptions, parts: Sequence[Job], checkpoint: Location | None
) -> Job:
    """It is refused if all the parts' covariances do not fit in memory at once."""
    costs = partial(_costs, [part.plan.n_features for part in parts])
    solver = Solver("covariance", moments_by_group, costs, 32_000, "rows")
    options = replace(options, n_components=1, solver="auto")
    return Job(whole, options, checkpoint, may_be_lazy=False, solver=solver, stage="groups")


def fit_all(
    job: Job, parts: Sequence[Job], dim: Hashable, groups: Ints, progress: bool | None
) -> list[PCAModel]:
    """`groups` has the number of the part at each place along a dim."""
    table, grid = job.table, job.analysis.grid
    is_of_features = dim not in table.sample_dims
    with job.running(progress) as x:
        if is_of_features:
            each = (
                xr.Variable([dim], groups).set_dims(dict(t.sizes)) for t in grid.templates.values()
            )
            columns = np.concatenate([labels.values.ravel() for labels in each])[
                x.grid.column_positions()
            ]
            groups_of = partial(np.ndarray.__getitem__, columns)
        else:
            groups_of = partial(_of_rows, x.grid.rows, table.sample_dims.index(dim), groups)
        how: dict[str, Any] = {
            "axis": int(is_of_features),
            "groups_of": groups_of,
            "k": parts[0].plan.n_components,
        }
        totals = x.reduce("covariances", partial(moments_by_group, **how), whole="rows")
    models = []
    for number, part in enumerate(parts):
        own = x.grid.column_positions()[columns == number if is_of_features else slice(None)]
        moments = totals.pop(("group", number, number)).reorder(np.argsort(own))
        if (labels := part.analysis.design.groups) is not None:
            moments = moments.regroup(
                pd.Index(labels).get_indexer(pd.Index(job.analysis.design.groups))
            )
        models.append(_model(part, moments, job.reads))
    return models


def _of_rows(rows: Axis, axis: int, groups: Ints, span: slice) -> Ints:
    return groups[rows.indices(span)[axis]]


def _model(part: Job, moments: Moments, reads: int) -> PCAModel:
    if redoing.preprocesses_in_float32(part) and redoing.has_far_features(moments):
        raise PlanError("These steps need float64.")
    said = {"warnings": [*part.analysis.whole.warnings, *part.analysis.warnings]}
    metadata = replace(part.metadata, diagnostics=part.metadata.diagnostics | said)
    unset = {name: getattr(FitOptions(), name) for name in OF_THE_READ}
    model = fit_statistics(
        Statistics(moments, metadata, ()), replace(part.options, **unset), part.weights
    )
    model._metadata.diagnostics["reads"] = reads
    return model


def _costs(widths: list[int], budget: Budget) -> Iterator[Cost]:
    n, result = max(widths), 8 * sum(width**2 for width in widths)
    work = {"flops": n, "result": result, "scratch": 24 * n * n, "slab_copies": 3}
    main = one_pass(budget, "rows", shortest_slab=min(4 * n, 4096), reads=1, **work)
    method, driver = "it builds one matrix for each group", 2 * result + 24 * n * n
    yield total_cost(budget, "rows", method, (main, 1), (main, 0), held=0, driver=driver, order=n)
