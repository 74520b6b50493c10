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
    def is_found(model: Any) -> list[float]:
        return np.where(model.p_values.isnull(), np.nan, model.p_values < 0.05).tolist()

    fields = [cell.draw(rng), cell.draw(rng)]
    null = streampca.mca(*fields, n_components=1, **cell.options)
    size = 2 * float(null.singular_values[0])
    one, two = (planted(cell, rng, fields, sizes) for sizes in ([size], [100 * size, size]))
    alone = is_found(streampca.mca(*one, n_components=1, **cell.options))
    behind = is_found(streampca.mca(*two, n_components=3, **cell.options))
    canonical = [is_found(streampca.cca(*x, n_pcs=_N_PCS, **cell.options)) for x in (fields, two)]
    return {
        "mca rejects noise": is_found(null)[0],
        "mca rejects noise behind two modes": behind[2],
        "mca finds a mode": alone[0],
        "mca finds a mode behind a strong one": behind[1],
        "cca rejects noise": canonical[0][0],
        "cca rejects noise behind two modes": canonical[1][2],
        "cca finds a mode behind a strong one": canonical[1][1],
    }
