"""Fit a job whose components are too large for memory."""

from dataclasses import replace

import numpy as np

from streampca._api import choosing, fit_warnings, measuring, redoing
from streampca._api.job import Job
from streampca._api.modelling import kept_diagnostics
from streampca._errors import warn
from streampca._math.arrays import Floats
from streampca._math.modes import Modes
from streampca._math.scale import Request
from streampca._models.lazy_decomposition import LazyDecomposition
from streampca._models.pca_model import PCAModel
from streampca._solvers import lazy_components


def fit_lazily(
    job: Job, request: Request, warnings: list[str], progress: bool | None
) -> tuple[PCAModel, Floats | None]:
    """Return the model; and its scores, unless the filling of gaps has shrunk them."""
    with job.running(progress, keeps_excerpt=True) as x:
        found = lazy_components.solve(x, request, job.analysis.weights)
    n_samples, k = int(np.isfinite(found.scores[:, 0]).sum()), found.stack.k
    if found.has_far_features and redoing.preprocesses_in_float32(job):
        raise redoing.Rounded
    modes = Modes.without_features(
        found.variances[:k], found.total_variance, n_samples, found.stack.origin
    )
    sampling = measuring.of_lazy_fit(job, x, modes, found.scores, found.n_seen)
    if job.chooses_modes:
        k = choosing.count_above_noise(modes, sampling(), found.n_seen)
    if found.n_resolved < k:
        raise redoing.Unresolved(found.n_resolved)
    n_filled = n_samples * found.n_seen - found.n_values
    later = list(fit_warnings.of_fills(n_filled / (n_samples * found.n_seen), job.accepted))
    later += fit_warnings.of_mode_count(modes, job.options, job.plan)
    warn(*later)
    diagnostics = {
        **kept_diagnostics(job.metadata),
        "solver": job.plan.solver,
        "reads": job.reads,
        "variances": found.variances.tolist(),
        "empty_samples": x.shape[0] - n_samples,
        "empty_features": x.shape[1] - found.n_seen,
        "dropped_samples": 0,
        "filled_values": n_filled,
        "warnings": [*warnings, *job.plan._warnings, *later],
    }
    metadata = replace(job.metadata, diagnostics=diagnostics, sampling=sampling)
    model: PCAModel = PCAModel(LazyDecomposition(modes, metadata, found.stacks, job.watch))
    model = model.truncate(k) if job.chooses_modes else model
    return model, None if n_filled else found.scores[:, :k]
