"""Cross-spectra by Welch's method: between the windows, or between the features."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.fft

from streampca._math.arrays import Floats, Ints, spans, to_host
from streampca._math.partial_sums import PartialSums
from streampca._math.slab import Slab

_PANEL_VALUES = 1 << 18
_ALL = slice(0, 0)


def fourier(windows: Floats) -> Any:
    """Taper and transform along the first axis, in place. A unit cosine gives a half."""
    taper = np.hamming(len(windows))
    windows *= (taper / taper.sum()).reshape(-1, *[1] * (windows.ndim - 1))
    return scipy.fft.rfft(windows, axis=0)


def between_windows(slabs: Iterable[Slab], *, windows: Ints, factor: Floats) -> PartialSums:
    """QQᴴ at each frequency, from whole columns. `windows` has the rows of each in a column."""
    total = np.zeros((len(windows) // 2 + 1, windows.shape[1], windows.shape[1]), complex)
    for slab in slabs:
        values, own = to_host(slab.values()), factor[slab.columns]
        for columns in spans(len(own), max(_PANEL_VALUES // windows.size, 64)):
            q = fourier((values[:, columns] * own[columns])[windows])
            total += q @ q.conj().mT
    totals = PartialSums()
    totals.put("spectra", _ALL, total)
    return totals


def between_features(slabs: Iterable[Slab], *, windows: Ints) -> PartialSums:
    """QᵀQ̄ at each frequency, from whole rows. The parts of a window that was cut add up to it."""
    totals, ends = PartialSums(), (windows.min(axis=0), windows.max(axis=0))
    filled: dict[int, int] = {}
    for slab in slabs:
        values, (start, stop) = to_host(slab.values()), (slab.rows.start, slab.rows.stop)
        is_met, is_inside = (
            (ends[0] < stop) & (ends[1] >= start),
            (ends[0] >= start) & (ends[1] < stop),
        )
        inside = windows[:, is_inside] - start
        for span in spans(
            inside.shape[1], max(_PANEL_VALUES // values[0].size // len(windows), 16)
        ):
            totals.put("spectra", _ALL, cross_spectra(values[inside[:, span]]))
        for number in np.flatnonzero(is_met & ~is_inside).tolist():
            rows, part = windows[:, number], np.zeros((len(windows), values.shape[1]))
            is_here = (rows >= start) & (rows < stop)
            part[is_here] = values[rows[is_here] - start]
            totals.put("window", slice(number, number), part)
            filled[number] = filled.get(number, 0) + int(is_here.sum())
            if filled[number] == len(windows):
                whole = totals.pop(("window", number, number))
                totals.put("spectra", _ALL, cross_spectra(whole[:, None]))
    return totals


def cross_spectra(windows: Floats) -> Any:
    """Of (steps, windows, features) values, which it overwrites."""
    q = fourier(windows)
    return q.mT @ q.conj()
