"""How often `mca` and `cca` find modes in two unrelated fields, and modes that are planted."""

from typing import Any

import numpy as np
import xarray as xr

import streampca
from bench.calibration.grid import CELLS, Cell
from bench.calibration.rates import Calibration

_N_PCS = 4


def planted(
    cell: Cell, rng: np.random.Generator, fields: list[xr.DataArray], sizes: list[float]
) -> list[xr.DataArray]:
    """Add modes of these covariances. Their scores are the cell's own kind of noise."""
    noise, k = cell.draw(rng, len(sizes)), len(sizes)
    options = {key: x for key, x in cell.options.items() if key != "feature_weights"}
    scores = streampca.fit(noise, **options).transform(noise, whiten=True).values * np.sqrt(sizes)
    size = np.sqrt(np.sum(cell.options.get("feature_weights", np.ones(cell.shape[1]))))
    return [x + scores @ rng.choice([-1, 1], (k, cell.shape[1])) / size for x in fields]


def trial(cell: Cell, rng: np.random.Generator) -> dict[str, float]:
    """Only modes 1 and 2 of the planted fields are real."""
    noises = [cell.draw(rng), cell.draw(rng)]
    null = streampca.mca(*noises, n_components=1, **cell.options)
    size = 2 * float(null.singular_values[0])
    fields = planted(cell, rng, noises, [100 * size, size])
    mca = streampca.mca(*fields, n_components=3, **cell.options)
    cca_null, cca = (streampca.cca(*x, n_pcs=_N_PCS, **cell.options) for x in (noises, fields))
    # Chance often gives a correlation above a half, and then no mode is twice as strong.
    is_twice = cca.correlations[1] >= 2 * cca_null.correlations[0]
    return {
        "mca rejects noise, alone or behind modes": (_is_found(null, 1) + _is_found(mca, 3)) / 2,
        "mca finds a mode behind a strong one": _is_found(mca, 2),
        "cca rejects noise, alone or behind modes": (_is_found(cca_null, 1) + _is_found(cca, 3))
        / 2,
        "cca finds a mode behind a strong one": _is_found(cca, 2) if is_twice else np.nan,
    }


def _is_found(model: Any, mode: int) -> float:
    p_value = float(model.p_values.sel(mode=mode))
    return p_value if np.isnan(p_value) else float(p_value < 0.05)


CALIBRATION = Calibration(
    trial,
    CELLS,
    {
        "mca rejects noise, alone or behind modes": (0, 0.08),
        "mca finds a mode behind a strong one": (0.9, 1),
        "cca rejects noise, alone or behind modes": (0, 0.08),
        "cca finds a mode behind a strong one": (0.9, 1),
    },
    screening=2,
    rechecking=20,
)
