"""Turn a fit's excerpt into what its tests of chance need. The work waits until one is run."""

from functools import partial
from typing import NamedTuple

import numpy as np

from streampca._api.job import Job
from streampca._labels.metadata import Deferred, Metadata
from streampca._labels.window import ExcerptPlan
from streampca._math import sampling
from streampca._math.arrays import Floats, Ints, divide
from streampca._math.baseline import Baseline
from streampca._math.excerpt import Pieces
from streampca._math.features import measure
from streampca._math.modes import Modes, Solution
from streampca._math.moments import Moments
from streampca._math.sampling import Evidence, Sampling
from streampca._math.slab import FITTED, Samples, Slab
from streampca._matrix.chunks import ColumnValues
from streampca._matrix.matrix import Matrix


class _Excerpt(NamedTuple):
    plan: ExcerptPlan
    pieces: Pieces
    metadata: Metadata

    def slabs(self) -> list[Slab]:
        """Return each stretch's values, which are NaN for samples that were not fitted."""
        window, slabs = self.plan.window, []
        values = window.joined(self.pieces)
        for rows, samples, _ in self.plan.stretches:
            part = values[window.rows.searchsorted(rows.ravel())]
            if samples.mask is not None:
                part[samples.mask & FITTED == 0] = np.nan
            slabs.append(Slab(part, samples=samples._replace(mask=None)))
        return slabs


def of_fit(job: Job, x: Matrix, solution: Solution, modes: Modes) -> Deferred:
    """`modes` are the solution's, in any order of features. They are held until it is measured."""
    excerpt, own = _Excerpt(job.excerpt_plan, x.passes.excerpt, job.metadata), solution.modes
    columns = job.excerpt_plan.window.columns
    near = own.baseline.take(columns), own.factor[columns], own.components[:, columns]
    count = solution.counts.equivalent_samples or float(own.n_samples)
    return Deferred(partial(_measured, excerpt, modes, *near, count, len(solution.groups)))


def of_lazy_fit(job: Job, x: Matrix, modes: Modes, scores: Floats, n_features: int) -> Deferred:
    excerpt, weights = (
        _Excerpt(job.excerpt_plan, x.passes.excerpt, job.metadata),
        job.analysis.weights,
    )
    columns, rows = job.excerpt_plan.window.columns, job.excerpt_plan.stretches[-1].rows.ravel()
    by_column = ColumnValues(x.grid, weights) if weights else None
    scores = scores[x.grid.rows.positions()[rows]]
    return Deferred(
        partial(_measured_lazily, excerpt, modes, scores, by_column, columns, n_features)
    )


def of_moments(moments: Moments, modes: Modes, metadata: Metadata) -> Deferred:
    """Moments hold no order, so can be judged only if their samples have none."""
    if metadata.is_dated:
        return Deferred(None)
    count = moments.counts.equivalent_samples or float(modes.n_samples)
    n_terms = metadata.n_terms(len(moments.regression.groups))
    return Deferred(partial(sampling.of_independent, modes, count, n_terms))


def _measured(
    excerpt: _Excerpt,
    modes: Modes,
    baseline: Baseline,
    factor: Floats,
    components: Floats,
    count: float,
    n_groups: int,
) -> Sampling | None:
    """The baseline, the factor and the components are on the excerpt's features."""
    n_features = int(np.count_nonzero(np.nan_to_num(modes.factor)))
    anomalies = [_scaled(slab, baseline, factor) for slab in excerpt.slabs()]
    evidence = _evidence(excerpt, anomalies, components, n_features, count, n_groups)
    return evidence and sampling.measure(modes, evidence)


def _measured_lazily(
    excerpt: _Excerpt,
    modes: Modes,
    scores: Floats,
    weights: ColumnValues | None,
    columns: Ints,
    n_features: int,
) -> Sampling | None:
    """The model has no maps in memory, so the excerpt's own features stand in for them."""
    metadata, slabs = excerpt.metadata, excerpt.slabs()
    moments, _ = measure(slabs[-1])  # type: ignore[misc]
    baseline, squares = moments.baseline(metadata.design.n_groups), moments.varying_squares()
    factor = divide(1, np.sqrt(squares)) if metadata.options["standardize"] else np.sign(squares)
    if weights is not None:
        factor *= np.sqrt(np.nan_to_num([weights[j : j + 1][0] for j in columns]))
    anomalies = [_scaled(slab, baseline, factor) for slab in slabs]
    if not (z := anomalies[-1]).any():
        return None
    copies = n_features / max(int(baseline.seen.sum()), 1)
    z = z * np.sqrt(modes.total_variance / copies / (z**2).sum())
    scores = np.nan_to_num(scores)
    loadings = divide(scores, np.linalg.norm(scores, axis=0)).T @ z
    modes = modes._replace(
        components=divide(loadings, np.sqrt(modes.variance)[:, None]),
        factor=np.ones(len(factor)),
        feature_variance=(z**2).sum(axis=0),
    )
    n_groups = metadata.design.n_groups
    evidence = _evidence(
        excerpt, anomalies, modes.components, n_features, modes.n_samples, n_groups
    )
    return evidence and sampling.measure(modes, evidence, copies)


def _scaled(slab: Slab, baseline: Baseline, factor: Floats) -> Floats:
    samples = slab.samples
    values = (slab.stored - baseline.at(samples, slab.stored)) * factor
    if samples.weight is not None:
        values *= np.sqrt(samples.weight)[:, None]
    return np.nan_to_num(values, copy=False)


def _terms(samples: Samples, anomalies: Floats, metadata: Metadata) -> Floats:
    """Return the constant and the covariates, weighted, if they were fitted to these samples."""
    terms = anomalies.any(axis=1, keepdims=True).astype(float)
    if not metadata.options["center"] or metadata.options["base_period"]:
        return terms[:, :0]
    if samples.covariates is not None:
        terms = terms * np.c_[terms, samples.covariates - samples.covariates.mean(axis=0)]
    return terms if samples.weight is None else terms * np.sqrt(samples.weight)[:, None]


def _evidence(
    excerpt: _Excerpt,
    anomalies: list[Floats],
    components: Floats,
    n_features: int,
    count: float,
    n_groups: int,
) -> Evidence | None:
    size = max(abs(each).max() for each in anomalies)  # Fourth powers must not overflow.
    anomalies = [divide(each, size) for each in anomalies]
    metadata, (head, *spread) = excerpt.metadata, excerpt.plan.in_order(anomalies)
    terms = _terms(excerpt.plan.stretches[0].samples, anomalies[0], metadata)
    if np.count_nonzero(head.values.any(axis=1)) < 2:
        return None
    return Evidence(
        head,
        next(iter(spread), None),
        excerpt.plan.in_order([terms])[0].values,
        np.nan_to_num(components),
        excerpt.plan.has_every_sample,
        n_features,
        count,
        metadata.n_terms(n_groups),
        metadata.design.detrend is not None,
        metadata.is_dated,
    )
