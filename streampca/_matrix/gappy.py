"""Lazy scores of samples that may have gaps: sums over chunks of features, then a small solve."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import dask.array as da
import numpy as np

from streampca._errors import size_text
from streampca._math import least_squares
from streampca._math.arrays import Array, Floats, like, to_host
from streampca._math.gap_sums import N_GAPS, N_VALUES, GapSums
from streampca._math.least_squares import Prior
from streampca._matrix.axis import Axis
from streampca._matrix.fields import Field
from streampca._matrix.graph import nodes
from streampca._matrix.projection import warn_of_lost_samples
from streampca._run import scheduler
from streampca._run.blas import in_task

_SMALL_RECORD = 64 << 20  # Bytes.
_RECORDS_HELD = 8  # By each thread, while they are added up.


class Scoring(NamedTuple):
    """All that turns the sums of whole samples into scores."""

    layout: GapSums
    missing: str  # "least_squares", "fill_mean" or "nan"
    prior: Prior
    vectors: Floats | None = None  # (n, k) components, if the layout needs them
    noise: float | None = None  # If given, the result is the ridge fit at this noise variance.

    def fitted(self, sums: Floats) -> tuple[Floats, Floats]:
        """Return the (rows, k) scores, and the sums of squares that they explain."""
        plain, totals, _ = self.layout.parts(sums)
        scores, explained = plain.copy(), np.vecdot(plain, plain)
        n_values, n_gaps = totals[:, N_VALUES], totals[:, N_GAPS]
        is_guessed = n_values < np.minimum(n_gaps, np.count_nonzero(self.prior.variance))
        for rows, equations in self.layout.equations(sums, self.vectors):
            if self.noise is None:
                scores[rows], explained[rows], is_damped = least_squares.fit(equations, self.prior)
                is_guessed[rows] |= is_damped
            else:
                penalty = self.prior.penalty(self.noise)
                scores[rows] = equations.solved(penalty, np.arange(len(rows)))[0]

        is_lost = n_values == 0
        if self.missing == "nan" and n_gaps[~is_lost].any():
            warn_of_lost_samples()
            is_lost |= n_gaps > 0
        if self.missing == "least_squares" and self.noise is None and is_guessed[~is_lost].any():
            scheduler.warn_driver(
                "Some samples have too few values to tell the modes apart, so their scores are "
                "drawn towards zero. Use fewer modes, or leave those samples out."
            )
        scores[is_lost] = explained[is_lost] = np.nan
        return scores, explained

    def scores(self, sums: Floats) -> Floats:
        return self.fitted(sums)[0]


def within_memory(layout: GapSums, field: Field) -> GapSums:
    """Return the layout; or, if its sums are too large, one that takes only complete samples."""
    height = math.prod(max(along, default=0) for along in field.chunks(field.sample_axes))
    n_bytes = 8 * height * layout.record_width
    if not n_bytes > _SMALL_RECORD:  # The height may be unknown.
        return layout
    resources = scheduler.resources(None)
    if n_bytes * _RECORDS_HELD * resources.threads <= resources.memory:
        return layout
    refusal = (
        f"The data has gaps, and least squares on {layout.k:,} modes would take "
        f"{size_text(n_bytes)} for each of its chunks of {height:,} samples. Truncate the model to "
        'fewer modes, or store the data in chunks of fewer samples, or pass missing="fill_mean", '
        "which shrinks the scores."
    )
    return GapSums(layout.k, None, has_squares=layout.has_squares, refusal=refusal)


def finished_rows(sums: da.Array, finish: Callable[[Floats], Floats], width: int) -> da.Array:
    """Apply a function of (rows, any) host arrays to (*samples, any) sums."""
    axes = tuple(range(sums.ndim))
    return da.blockwise(
        partial(_finish_chunk, width=width),
        axes,
        *(sums, axes),
        *(nodes(Axis(()), [finish]), ()),
        adjust_chunks={axes[-1]: width},
        align_arrays=False,
        meta=da.utils.meta_from_array(sums),
        token="solve",
    )


def _finish_chunk(sums: Array, finish: Callable[[Floats], Floats], width: int) -> Array:
    with in_task():
        found = finish(to_host(sums).reshape(-1, sums.shape[-1]))
    return like(found.reshape(*sums.shape[:-1], width), sums)
