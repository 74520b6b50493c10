"""baseline="own": fit the terms of a model's baseline to new data, in one read."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, MissingDataError, PlanError, listing, size_text, warn
from streampca._labels.analysis import Analysis
from streampca._labels.design import Design
from streampca._labels.faults import in_labels
from streampca._labels.metadata import Metadata
from streampca._labels.table import Table
from streampca._math.baseline import Baseline
from streampca._math.counts import Counts
from streampca._math.features import FeatureMoments, Features
from streampca._math.gaps import FILL_MEAN
from streampca._math.products import feature_moments
from streampca._matrix.derived import Derived
from streampca._matrix.fields import cut_alike
from streampca._matrix.matrix import Matrix
from streampca._matrix.vouching import Watch
from streampca._options import FitOptions, recorded_conditions
from streampca._run import scheduler
from streampca._run.costs import Budget, feature_bytes, free_pass
from streampca._run.passes import Passes
from streampca._run.plan import Schedule
from streampca._solvers.gaps import values_per_sample

_WAY_OUT = 'Pass more data, or make its anomalies yourself and pass baseline="none".'
_COPIES = 4  # Of the features' moments, while they are merged and finished.


class Own(NamedTuple):
    table: Table  # A feature that has no baseline is all gaps.
    design: Design  # It has the data's own groups and calendar.
    baseline: Baseline  # Over the table's features, with each field ravelled in its own order.


def own_baseline(table: Table, metadata: Metadata, groupby: Any) -> Own:
    if not table.sample_dims:
        raise LayoutError(f'baseline="own" needs more than one sample. {_WAY_OUT}')
    options = _options(table, metadata, groupby)
    try:
        analysis = Analysis(_with_labels(table, options.label_names), options)
    except LayoutError as error:
        raise LayoutError(
            f'baseline="own" cannot fit the model\'s terms to this data. {error} Or make its '
            'anomalies yourself, and pass baseline="none".'
        ) from None
    design, (part, samples) = analysis.design, analysis.base or analysis.fitted
    x = _planned(Matrix(cut_alike(part.chunked()), samples, is_double=True, to_gpu=False))
    numbers = x.grid.column_positions()
    with Watch(x.identity).over_a_job(), in_labels(analysis.grid, numbers):
        totals = x.reduce("baseline", partial(feature_moments, refuses_gaps=False))

    parts: list[FeatureMoments] = [each for _, each in totals.parts("features")]
    n_rows = int(np.count_nonzero(values_per_sample(x, totals)))
    if n_rows <= design.n_groups + len(design.terms):
        raise MissingDataError(
            f'baseline="own" fits {design.n_groups + len(design.terms):,} terms, and the data has '
            f"{n_rows:,} samples for them, which would leave no anomalies. {_WAY_OUT}"
        )
    counts = Counts(np.concatenate([each.present for each in parts]), n_rows, n_rows)
    found = Features.of(parts, counts, design.n_groups)
    baseline = found.baseline.take(np.argsort(numbers))
    if analysis.base is None:
        return Own(table, design, baseline)
    if design.groups is not None and len(found.groups) < design.n_groups:
        raise MissingDataError(
            f"The base period of this data has no values with {design.groupby} = "
            f"{listing(np.delete(design.groups, found.groups).tolist())}. {_WAY_OUT}"
        )
    return Own(_without_unseen(table, analysis, baseline), design, baseline)


def _options(table: Table, metadata: Metadata, groupby: Any) -> FitOptions:
    design, fitted = metadata.design, metadata.options
    if design.groups is None and groupby is not None:
        raise LayoutError("The model was fitted with no groups, so takes no groupby.")
    weights = fitted["sample_weights"]
    if weights and weights not in {*table.holder.coords, *getattr(table.holder, "data_vars", ())}:
        warn(
            f"The model's samples were weighted by {weights}, which this data does not carry, so "
            "its own baseline weighs them equally."
        )
        weights = None
    return FitOptions(
        sample_dims=table.sample_dims,
        groupby=design.groupby if groupby is None else groupby,
        detrend=design.detrend,
        harmonics=design.harmonics,
        covariates=design.covariates,
        sample_weights=weights,
        base_period=recorded_conditions(fitted["base_period"]),
    )


def _with_labels(table: Table, names: list[str]) -> xr.DataArray | xr.Dataset:
    """Return the fields alone. Those of a Dataset's other variables that label them are kept."""
    others = table.holder.data_vars if isinstance(table.holder, xr.Dataset) else {}
    wanted = {name.partition(".")[0] for name in names}
    labels = {name: x.variable for name, x in others.items() if name in wanted}
    if len(table.fields) == 1:
        return next(iter(table.fields.values())).assign_coords(labels)
    return xr.Dataset(table.fields).assign_coords(labels)


def _planned(x: Matrix) -> Matrix:
    if not x.problem.is_counted:
        raise PlanError("The number of samples is unknown. Call compute_chunk_sizes() first.")
    resources = scheduler.resources(None)
    budget = Budget(x.problem, resources, 0, FILL_MEAN, 1, threads=resources.threads)
    if (needed := _COPIES * feature_bytes(budget, x.shape[1])) > resources.driver_memory:
        raise PlanError(
            f'baseline="own" needs {size_text(needed)} of memory for {x.shape[1]:,} features, and '
            f"there is {size_text(resources.driver_memory)}. Write the data's anomalies out, and "
            'pass baseline="none".'
        )
    scheduler.check_workers(x.identity.local_paths)
    partition = free_pass(budget, 0).partition
    schedule = Schedule(
        None, partition, partition, resources.threads, False, ahead_bytes=budget.ahead_bytes
    )
    passes = Passes(schedule, None, None)
    arrays = [field.array for field in x.fields]
    return x.run_by(passes, Derived(arrays, resources.memory, is_in_segments=False))


def _without_unseen(table: Table, analysis: Analysis, baseline: Baseline) -> Table:
    """A feature may have values outside the base period only. They have no anomalies."""
    fields = {}
    for (name, field), seen in zip(table.fields.items(), analysis.grid.shaped(baseline.seen)):
        has_base = xr.Variable(table.feature_dims(name), seen)
        fields[name] = field if seen.all() else field.where(has_base)
    return table.with_fields(fields)
