"""What the first read learns about each feature, and what is done about gaps."""

from functools import partial
from typing import NamedTuple

import numpy as np

from streampca._errors import MissingDataError
from streampca._math import kernels
from streampca._math.arrays import Ints
from streampca._math.baseline import Summary
from streampca._math.census import Census
from streampca._math.faults import GapsFound
from streampca._math.modes import Modes
from streampca._math.state import State, parts
from streampca._matrix.passes import Passes

# Up to this size a pass runs on past a gap, so that the error can count them all.
_COUNTED_BYTES = 256 << 20


class Tally(NamedTuple):
    """How much of the data is there."""

    present: Ints  # (n,) samples with a value
    n_rows: int  # samples with any value
    n_complete: int  # samples with every feature that any sample has

    def n_samples(self, missing: str, ddof: int) -> int:
        """Return how many samples the fit uses, unless gaps or their number forbid it."""
        used = self.n_rows if missing == "fill_mean" else self.n_complete
        if used < self.n_rows and (missing == "raise" or used < max(2, ddof + 1)):
            raise GapsFound(*self, True)
        if used == 0:
            raise MissingDataError(
                "Every value is missing (NaN). Check the variable, the selection and nodata."
            )
        require_samples(used, ddof)
        return used


class Solution(NamedTuple):
    """A solver's answer, and what to tell the user about it."""

    modes: Modes
    first_blurred: int  # The first mode that rounding blurs, or 0.
    tally: Tally
    unconverged: tuple[int, ...] = ()


class Survey(NamedTuple):
    """A finished census."""

    summary: Summary
    tally: Tally
    gappy_rows: Ints
    has_holes: bool

    @property
    def anomalies(self) -> kernels.Anomalies:
        return kernels.Anomalies(self.summary.baseline, self.has_holes)


def require_samples(count: int, ddof: int) -> None:
    if count < max(2, ddof + 1):
        need = f"ddof={ddof} needs more than {ddof}" if count >= 2 else "PCA needs at least two"
        raise MissingDataError(
            f"The data has {count} sample{'s' * (count != 1)} with values, and {need}. "
            "Check sample_dims, or add samples."
        )


def stops_at_gaps(passes: Passes, missing: str) -> bool:
    return missing == "raise" and passes.n_bytes > _COUNTED_BYTES


def take_survey(passes: Passes, missing: str) -> Survey:
    kernel = partial(
        kernels.census, n_groups=passes.matrix.n_groups, refuse_gaps=stops_at_gaps(passes, missing)
    )
    return read_survey(passes.tiles("means", kernel), passes.matrix.shape[0])


def read_survey(state: State, n_rows: int) -> Survey:
    census = Census.side_by_side([part for _, part in parts(state, "census")])
    present = census.counts.sum(axis=0)
    n_live = np.count_nonzero(present)
    n_seen, gappy = 0, [np.zeros(0, np.int64)]
    for rows, n_values in parts(state, "values"):
        n_values = np.broadcast_to(n_values, rows.stop - rows.start)
        n_seen += int(np.count_nonzero(n_values))
        gappy.append(rows.start + np.flatnonzero((n_values > 0) & (n_values < n_live)))
    gappy_rows = np.concatenate(gappy)
    tally = Tally(present, n_seen, n_seen - len(gappy_rows))
    return Survey(census.summary(), tally, gappy_rows, bool((present < n_rows).any()))


def drop_gappy_samples(passes: Passes, ddof: int) -> Survey:
    """Find the samples with gaps, and make later passes read them as empty."""
    survey = take_survey(passes, "drop_samples")
    survey.tally.n_samples("drop_samples", ddof)
    passes.dropped = survey.gappy_rows
    return survey
