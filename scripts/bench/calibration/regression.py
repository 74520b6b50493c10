"""How often `regress` calls a feature significant that has nothing to do with the index."""

import numpy as np
import scipy.ndimage

import streampca
from bench.calibration.grid import CELLS, Cell
from bench.calibration.rates import Calibration

_SERIES = 8  # Of the index. Rates differ more between its series than between features.
_FEATURES = 150  # Each is tested by itself, so more would only cost time.
_SMOOTHING = 3  # Features.


def trial(cell: Cell, rng: np.random.Generator) -> dict[str, float]:
    n = min(cell.shape[1], _FEATURES)
    field, index = cell.draw(rng, 3 * n), cell.draw(rng, _SERIES).rename(x="series")
    field[..., n : 2 * n] = scipy.ndimage.gaussian_filter1d(field[..., n : 2 * n], _SMOOTHING)
    field[..., 2 * n :] += index.isel(series=0, drop=True).variable
    maps = streampca.regress(field, index, **cell.options)
    is_rejected = (maps["p_value"] < 0.05).where(maps["p_value"].notnull())
    related = maps.isel(series=0, x=slice(2 * n, None))
    is_covered = abs(related["slope"] - 1) < 2 * related["standard_error"]
    return {
        "regress rejects noise": float(is_rejected[:, :n].mean()),
        "regress rejects noise that is smooth in space": float(is_rejected[:, n : 2 * n].mean()),
        "two standard errors cover a slope": float(is_covered.mean()),
    }


CALIBRATION = Calibration(
    trial,
    # regress takes each feature by itself, so refuses the options that scale them.
    [cell for cell in CELLS if cell.option not in ("feature_weights", "standardize")],
    {
        "regress rejects noise": (0.025, 0.08),
        "regress rejects noise that is smooth in space": (0.025, 0.08),
        "two standard errors cover a slope": (0.85, 1),
    },
    screening=25,
    rechecking=120,
)
