"""Choose how a field is reduced for an analysis, or refuse with what it is that does not fit."""

import math
from dataclasses import replace
from typing import NamedTuple

from streampca._api.job import Job
from streampca._errors import PlanError, size_text
from streampca._labels.analysis import Analysis
from streampca._locations.location import Location
from streampca._options import FitOptions
from streampca._run import advice

_LEADING_MODES = 100  # That stand in for all, where only some of them are combined.
_MAP_COPIES = 3  # Components, patterns, and the work on them.
_SQUARES_HELD = 12  # Matrices of the short side's order, in the small problems.


class Wanted(NamedTuple):
    """What an analysis needs of a field. All its modes are kept, unless this says otherwise."""

    n_modes: int  # Of the result,
    maps_each: int  # each with this many maps for each lag.
    n_pcs: int | None = None  # The field is cut to its leading modes.
    n_combined: int | None = None  # The result combines only so many.
    n_lags: int = 1
    modes_option: str = "n_components"  # What sets `n_modes`.


class Room(NamedTuple):
    """A field's share of the memory."""

    n_bytes: int
    n_fields: int

    def require(self, n_bytes: float, purpose: str, ways: str) -> None:
        if n_bytes > self.n_bytes:
            raise self.refusal(f"{purpose} need {size_text(n_bytes)} of memory", ways)

    def refusal(self, need: str, ways: str) -> PlanError:
        share = f"each of the {self.n_fields} fields has" if self.n_fields > 1 else "the limit is"
        return PlanError(
            f"{need}, and {share} {size_text(self.n_bytes)}. To go on, {ways}, or raise "
            "memory_limit."
        )


def basis_job(
    analysis: Analysis,
    options: FitOptions,
    wanted: Wanted,
    room: Room,
    needs_components: bool,
    checkpoint: Location | None,
    stage: str,
) -> tuple[Job, bool]:
    """Return the job, and whether it stops at the Gram matrix, with no components."""
    m, n = math.prod(analysis.fitted.table.sample_shape), analysis.grid.size
    analysis.fitted.table.require_counted()
    short, needs_all = min(m, n), wanted.n_pcs is None and wanted.n_combined is None
    most = min(wanted.n_pcs or short, short)
    n_maps = min(wanted.n_modes, m, most * wanted.n_lags) * wanted.maps_each * wanted.n_lags
    maps, of_maps = 8 * n * (_MAP_COPIES * n_maps + 16), f"The result's {n_maps:,} maps"
    room.require(maps, f"{of_maps} of {n:,} features", f"lower {wanted.modes_option}")

    def job(solver: str, k: int) -> Job:
        changed = replace(options, solver=solver, n_components=min(k, short))
        return Job(
            analysis, changed, checkpoint, may_be_lazy=False, accepted=advice.ANALYSIS, stage=stage
        )

    if _SQUARES_HELD * 8 * short**2 <= room.n_bytes and (m <= n or wanted.n_pcs is None):
        is_wide = m <= n and not needs_components
        try:
            return job("gram" if m <= n else "covariance", n_maps if is_wide else most), is_wide
        except PlanError:
            job("auto", 1)  # If not even that fits, it says why.
    if needs_all:
        need = f"All {short:,} modes of {m:,} samples × {n:,} features need more memory"
        raise room.refusal(need, "pass n_pcs to analyse only the leading ones")
    leading = min(_LEADING_MODES, room.n_bytes // (64 * max(m, n)))
    k = min(wanted.n_pcs or max(leading, wanted.n_combined or 1), short)
    room.require(maps + 16 * n * k, f"{of_maps} and {k:,} modes of {n:,} features", "lower n_pcs")
    return job("auto", k), False
