"""Complex series and modes. Complex maps are held as rows of real parts, then imaginary ones."""

from typing import Any

import numpy as np

from streampca._math.arrays import Floats, Ints
from streampca._math.modes import Modes


def analytic_signal(series: Floats, runs: list[Ints], padding: int) -> Any:
    """Transform each run of rows by itself. Rows that are in none are zero."""
    from scipy.signal import hilbert  # Late, as it is slow to import.

    signal = np.zeros(series.shape, complex)
    for rows in (rows for rows in runs if len(rows)):
        signal[rows] = hilbert(series[rows], len(rows) + padding, axis=0)[: len(rows)]
    return signal


def as_complex(rows: Any, k: int) -> Any:
    return rows[:k] + 1j * rows[k : 2 * k]


def turned(modes: Modes, order: Ints, k: int | None = None) -> Modes:
    """Fix each mode's phase: its first near-largest entry in `order` becomes real and positive."""
    k = k or len(modes.variance) // 2
    leading = np.nan_to_num(as_complex(modes.components, k)[:, order])
    first = (abs(leading) >= abs(leading).max(axis=1, keepdims=True) * (1 - 1e-6)).argmax(axis=1)
    turn = np.exp(-1j * np.angle(leading[np.arange(k), first]))[:, None]

    def each(rows: Floats) -> Floats:
        maps = [as_complex(part, k) * turn for part in np.split(rows, len(rows) // (2 * k))]
        return np.vstack([part for x in maps for part in (x.real, x.imag)])

    return modes._replace(components=each(modes.components), patterns=each(modes.patterns))
