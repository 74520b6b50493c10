"""Fit a job whose components are too large for memory."""

import warnings
from dataclasses import replace

import numpy as np

from streampca._api import cautions
from streampca._api.job import Job
from streampca._errors import ConvergenceWarning
from streampca._math.arrays import Floats
from streampca._math.modes import Modes
from streampca._math.scale import Request
from streampca._models.lazy_model import LazyModel
from streampca._solvers import lazy_gram


def fit_lazily(
    job: Job, request: Request, notes: list[str], progress: bool | None
) -> tuple[LazyModel, Floats]:
    """Return the model and its scores."""
    with job.running(progress) as x:
        found = lazy_gram.solve(x, request, job.analysis.weights)
    n_samples, k = int(np.isfinite(found.scores[:, 0]).sum()), found.stack.k
    noisy = list(cautions.of_noise(found.first_noisy, job.plan, job.metadata))
    for text in noisy:
        warnings.warn(text, ConvergenceWarning, stacklevel=4)
    findings = {
        "period": job.metadata.findings.get("period"),
        "solver": job.plan.solver,
        "reads": x.passes.reads,
        "variances": found.variances.tolist(),
        "empty_samples": x.shape[0] - n_samples,
        "empty_features": x.shape[1] - found.n_seen,
        "dropped_samples": 0,
        "filled_values": n_samples * found.n_seen - found.n_values,
        "warnings": [*notes, *job.plan._warnings, *noisy],
    }
    modes = Modes.without_features(
        found.variances[:k], found.total_variance, n_samples, found.stack.origin
    )
    return LazyModel(modes, replace(job.metadata, findings=findings), found.stacks), found.scores
