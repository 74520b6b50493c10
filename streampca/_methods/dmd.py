"""Exact dynamic mode decomposition (Tu and others, 2014), on the scores of all a field's modes."""

from dataclasses import replace
from functools import partial
from typing import Unpack

import dask
import numpy as np

from streampca._api.basis_planning import Wanted
from streampca._api.pc_basis import PCBasis
from streampca._errors import PlanError
from streampca._labels.keywords import AnalysisOptions, Data
from streampca._labels.timeline import Timeline, as_trajectories
from streampca._math import eigen
from streampca._math.arrays import Ints, rows_of
from streampca._methods.common import options_of, precisely, shares_kept
from streampca._models.spectral import DMDModel
from streampca._options import checked, integer


def dmd(
    data: Data, *, rank: int, n_pcs: int | None = None, **options: Unpack[AnalysisOptions]
) -> DMDModel:
    """Find patterns that each oscillate at one frequency, and grow or decay at one rate.

    Parameters
    ----------
    data
        Samples at even steps of time, in one trajectory or in many, as for `tica`.
    rank
        How many singular vectors carry the step from each sample to the next. The result has as
        many modes.
    n_pcs
        Analyse only this many of the field's own modes; by default, all.
    **options
        Those of `fit`, but for `solver`, `variance_fraction` and missing="iterate".

    Returns
    -------
    DMDModel
        The complex modes, with the slowest to decay first.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> wave = np.cos(np.subtract.outer(np.arange(120), np.arange(6)) * np.pi / 5)
    >>> streampca.dmd(wave, rank=2).frequencies.values.round(6).tolist()
    [0.1, -0.1]
    """
    rank, settings = checked("rank", integer(1), rank), options_of(options)
    if settings.n_components or settings.sample_weights is not None:
        raise PlanError("dmd has one mode for each of its rank, and pairs samples of one weight.")
    wanted = Wanted(rank, 4, n_pcs, modes_option="rank")
    field = PCBasis(as_trajectories(data), replace(settings, precision="double"), wanted, options)
    time, field.is_used = Timeline.of(field.analysis.whole, "dmd"), np.ones(field.shape[0], bool)
    _pairs(field, time, rank, field.most_modes)
    return precisely(partial(_dmd, time, rank), field)


def _pairs(field: PCBasis, time: Timeline, rank: int, n_modes: int) -> list[Ints]:
    pairs = field.runs(time.dim, time.steps).windows([0, 1])
    if rank > min(len(pairs[0]), n_modes):
        raise PlanError(
            f"rank={rank} is more than {len(pairs[0]):,} pairs of neighbours along {time.dim!r} "
            f"can give, on {n_modes:,} modes. Lower it."
        )
    return pairs


def _dmd(time: Timeline, rank: int, field: PCBasis) -> DMDModel:
    with field.read():
        pairs = _pairs(field, time, rank, len(field.variance))
        now, then = (rows_of(field.scores, rows) for rows in pairs)
        scatter, lagged, first = dask.compute(now.T @ now, now.T @ then, now[0])
        squares, axes = eigen.eigh(scatter, k=rank)
        if n_null := int((squares <= field.smallest_squared * squares[0]).sum()):
            raise PlanError(
                f"Only {rank - n_null:,} modes stand above rounding. Lower rank to that."
            )
        images = axes @ lagged / squares[:, None]  # Where one step takes each axis.
        values, vectors = np.linalg.eig(axes @ images.T)
        order = np.lexsort((-values.imag, -abs(values).round(12)))
        values, patterns = values[order].astype(complex), vectors.T[order] @ images + 0j
        adjoints = np.linalg.pinv(patterns).conj().T  # scores = z @ adjoints.conj().T
        amplitudes = adjoints.conj() @ first
        turn = np.exp(1j * np.angle(amplitudes))[:, None]  # It makes the amplitudes positive.
        patterns, adjoints = patterns * turn, adjoints * turn
        for maps in (patterns, adjoints):
            maps.imag[values.imag == 0] = 0
        rows = np.vstack([patterns.real, patterns.imag, adjoints.real, adjoints.imag])
        modes = field.mapped(rows, np.tile(abs(adjoints) ** 2 @ field.variance, 4))
    with np.errstate(divide="ignore"):
        found = {
            "frequencies": np.angle(values) / (2 * np.pi * time.step),
            "growth_rates": np.log(abs(values)) / time.step,
            "amplitudes": abs(amplitudes),
            "eigenvalues_real": values.real,
            "eigenvalues_imag": values.imag,
        }
    facts = shares_kept([field.kept]) | time.described() | {"pairs": len(pairs[0])}
    return DMDModel("dmd", [(modes, field.model._metadata)], found, facts)
