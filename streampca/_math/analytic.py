"""Complex series and modes. Complex maps are held as rows of real parts, then imaginary ones."""

from typing import Any

import numpy as np

from streampca._math.arrays import Floats, Ints, spans
from streampca._math.modes import Modes

_PANEL_VALUES = 1 << 16


def analytic_signal(series: Floats, runs: list[Ints], padding: int) -> Any:
    """Transform each run of rows by itself. Rows that are in none are zero."""
    from scipy.signal import hilbert  # Late, as it is slow to import.

    signal = np.zeros(series.shape, complex)
    for rows in (rows for rows in runs if len(rows)):
        length = len(rows) + padding
        for columns in spans(series.shape[1], max(_PANEL_VALUES // length, 1)):
            signal[rows, columns] = hilbert(series[rows, columns], length, axis=0)[: len(rows)]
    return signal


def as_complex(rows: Any, k: int) -> Any:
    return rows[:k] + 1j * rows[k : 2 * k]


def with_fixed_phase(modes: Modes, order: Ints, k: int | None = None) -> Modes:
    """Fix each mode's phase: its first near-largest entry in `order` becomes real and positive."""
    k = k or len(modes.variance) // 2
    for mode in range(k):  # One at a time and in place, as the maps may fill the memory.
        leading = np.nan_to_num(modes.components[mode] + 1j * modes.components[k + mode])[order]
        first = (abs(leading) >= abs(leading).max() * (1 - 1e-6)).argmax()
        turn = np.exp(-1j * np.angle(leading[first]))
        for maps in (modes.components, modes.patterns):
            for real in range(mode, len(maps), 2 * k):
                values = (maps[real] + 1j * maps[real + k]) * turn
                maps[real], maps[real + k] = values.real, values.imag
    return modes
