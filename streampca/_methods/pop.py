"""Principal oscillation patterns: the eigenvectors of a linear step in time (Hasselmann, 1988)."""

from functools import partial
from typing import Any, Unpack

import dask
import numpy as np

from streampca._api.basis_planning import Wanted
from streampca._api.pc_basis import PCBasis
from streampca._errors import PlanError
from streampca._labels.keywords import (
    AnalysisOptions,
    Data,
)
from streampca._math.analytic import with_fixed_phase
from streampca._math.arrays import rows_of
from streampca._methods.common import options_of, precisely, shares_kept
from streampca._models.evolving import POPModel
from streampca._options import checked, integer


def pop(data: Data, *, n_pcs: int, **options: Unpack[AnalysisOptions]) -> POPModel:
    """Find damped oscillations: the modes of A, where scores[t + 1] ≈ scores[t] @ A.

    Parameters
    ----------
    data
        Samples at even steps of time, as `fit` takes them whole.
    n_pcs
        How many of the field's own modes have scores. The result has as many.
    **options
        Those of `fit`, but for `solver`, `variance_fraction` and missing="iterate".

    Returns
    -------
    POPModel
        The complex modes, with the slowest to decay first.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> wave = np.cos(np.subtract.outer(np.arange(120), np.arange(6)) * np.pi / 6)
    >>> streampca.pop(wave, n_pcs=2).periods.values.round(6).tolist()
    [12.0, 12.0]
    """
    n_pcs, settings = checked("n_pcs", integer(1), n_pcs), options_of(options)
    if settings.n_components:
        raise PlanError("pop has one mode for each of its n_pcs, so takes no n_components.")
    field = PCBasis(data, settings, Wanted(n_pcs, 4, n_pcs, modes_option="n_pcs"), options)
    return precisely(partial(_pop, field.time_dim("pop")), field)


def _pop(dim: Any, field: PCBasis) -> POPModel:
    with field.read():
        field.require(field.variance_up_to(field.most_modes))
        pairs = field.runs(dim).windows([0, 1])
        if len(pairs[0]) <= len(field.variance) + 1:
            raise PlanError(
                f"{len(pairs[0]):,} pairs of neighbours along {dim!r} are too few for "
                f"{len(field.variance):,} modes. Lower n_pcs."
            )
        # On scores of unit variance, so that the small modes keep their digits.
        deviation = np.sqrt(field.variance)
        now, then = (rows_of(field.scores, rows) for rows in pairs)
        sums = dask.compute(now.T @ now, now.T @ then)
        step = np.linalg.solve(*(x / np.outer(deviation, deviation) for x in sums))
        values, vectors = np.linalg.eig(step.T)
        order = np.lexsort((-values.imag, -abs(values).round(12)))
        values, patterns = values[order], vectors.T[order].astype(complex)
        patterns /= np.linalg.norm(patterns * deviation, axis=1, keepdims=True)
        adjoints = np.linalg.inv(patterns).conj().T  # scores = z @ adjoints.conj().T
        variance = (abs(adjoints) ** 2).sum(axis=1)
        patterns, adjoints = patterns * deviation, adjoints / deviation
        rows = np.vstack([patterns.real, patterns.imag, adjoints.real, adjoints.imag])
        modes = field.mapped(rows, np.tile(variance, 4))
    with np.errstate(divide="ignore"):
        found = {
            "periods": 2 * np.pi / abs(np.angle(values)),
            "damping_times": -1 / np.log(abs(values)),
        }
    metadata = field.model._metadata
    modes = with_fixed_phase(modes, metadata.grid.canonical_order(), len(values))
    return POPModel("pop", [(modes, metadata)], found, shares_kept([field.kept]))
