"""Rule N, North's rule and the bootstrap."""

from functools import cache
from typing import Any

import numpy as np
import xarray as xr

import streampca
from bench.calibration.grid import CELLS, Cell
from bench.calibration.rates import Calibration


def _fit(cell: Cell, data: xr.DataArray, k: Any) -> streampca.PCAModel:
    return streampca.fit(data, n_components=k, **cell.options)


def _weights(cell: Cell) -> np.ndarray:
    return cell.options.get("feature_weights", np.ones(cell.shape[1]))


def _patterns(cell: Cell, rng: np.random.Generator, count: int) -> np.ndarray:
    """They are orthonormal once they are weighted, and even where they are standardised."""
    n = cell.shape[1]
    if cell.option == "standardize":
        signs = np.cumprod(np.vstack([rng.choice([-1, 1], n), np.resize([1, -1], n)]), axis=0)
        return signs[:count] / np.sqrt(n)
    return np.linalg.qr(rng.standard_normal((n, count)))[0].T / np.sqrt(_weights(cell))


@cache
def _largest_of_noise(cell: Cell) -> float:
    rng = np.random.default_rng(0)
    return float(np.mean([_fit(cell, cell.draw(rng), 1).explained_variance for _ in range(3)]))


def _significant(model: streampca.PCAModel) -> np.ndarray:
    found = model.rule_n()
    return np.where(found.notnull(), found["significant"], np.nan)


def rule_n_trial(cell: Cell, rng: np.random.Generator) -> dict[str, float]:
    """The planted scores are of the same kind as the noise, and have exactly their variances."""
    noise, scores = cell.draw(rng), cell.draw(rng, 2)
    scores = scores - scores.mean(scores.dims[:-1])
    scores = scores / scores.std(scores.dims[:-1])
    modes = scores.values * np.sqrt(2 * _largest_of_noise(cell) * np.array([1, 100]))
    patterns = _patterns(cell, rng, 2)
    alone = _significant(_fit(cell, noise + modes[..., :1] @ patterns[:1], 1))
    behind = _significant(_fit(cell, noise + modes @ patterns, 3))
    return {
        "rule_n finds a mode in noise": _significant(_fit(cell, noise, 1))[0],
        "rule_n finds a third mode behind two": behind[2],
        "rule_n finds a mode of twice the noise": alone[0] == 1,
        "rule_n finds it behind a far stronger one": behind[1] == 1,
    }


def errors_trial(cell: Cell, rng: np.random.Generator) -> dict[str, float]:
    """The planted scores are draws of the noise, so their variances have sampling error."""
    noise, scores = cell.draw(rng), cell.draw(rng, 2).values
    variance, patterns = 10 * _largest_of_noise(cell), _patterns(cell, rng, 2)
    pair = _fit(cell, noise + np.sqrt(variance) * scores @ patterns, 2)
    data = noise + np.sqrt(variance) * scores[..., :1] @ patterns[:1]
    model, truth = _fit(cell, data, 2), variance + _weights(cell).mean()
    if cell.option == "standardize":
        truth /= 1 + variance / cell.shape[1]
    draws = model.bootstrap(model.transform(data), seed=rng.integers(2**32))["explained_variance"]
    low, high = np.quantile(draws[:, 0], [0.05, 0.95])
    return {
        "two equal modes are separated": pair.north_errors()["separated"][0],
        "the bootstrap covers the variance": np.nan if np.isnan(low) else low <= truth <= high,
    }


RULE_N = Calibration(
    rule_n_trial,
    CELLS,
    {
        "rule_n finds a mode in noise": (0, 0.08),
        "rule_n finds a third mode behind two": (0, 0.08),
        "rule_n finds a mode of twice the noise": (0.9, 1),
        "rule_n finds it behind a far stronger one": (0.9, 1),
    },
    screening=8,
    rechecking=80,
    hardest=[
        Cell("slow plus weather", (600, 30), "feature_weights"),
        Cell("red 0.9", (2000, 300), "standardize"),
    ],
)
ERRORS = Calibration(
    errors_trial,
    CELLS,
    # For independent samples, North's rule separates an equal pair with a chance of 1/e.
    {
        "two equal modes are separated": (0, 0.368),
        "the bootstrap covers the variance": (0.85, 0.95),
    },
    screening=16,
    rechecking=200,
    hardest=[
        Cell(noise, (120, 2000), option)
        for noise in ("red 0.9", "slow plus weather")
        for option in ("detrend", "members")
    ],
)
