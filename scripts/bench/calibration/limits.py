"""How many independent normal samples exceed `limits(0.99)`."""

from itertools import product
from typing import NamedTuple

import numpy as np
import scipy.fft
import xarray as xr

import streampca
from bench.calibration.grid import CELLS, Cell
from bench.calibration.rates import Calibration

_REAL = np.array([100, 30, 10])  # Variances, over the largest that the noise gives.
_NEW_SAMPLES = 1200


class Case(NamedTuple):
    """Three real modes over a white cell's noise, of which a model keeps k."""

    cell: Cell
    decays: bool  # Whether the noise's eigenvalues fall as 1/j, or are all equal.
    k: int
    solver: str = "auto"

    def __str__(self) -> str:
        return f"{self.cell}, {'1/j' if self.decays else 'flat'}, k = {self.k}"

    def spectrum(self) -> np.ndarray:
        """Return the variance along each of n orthogonal directions."""
        m, n = self.cell.shape
        variance = 1 / np.arange(1.0, n + 1) if self.decays else np.ones(n)
        largest = (1 + np.sqrt(variance.sum() / m)) ** 2
        return np.concatenate([_REAL * largest, variance[: -len(_REAL)]])

    def draw(self, rng: np.random.Generator) -> xr.DataArray:
        noise = self.cell.draw(rng)
        # Cosines spread each direction over all the features.
        values = scipy.fft.idct(noise.values * np.sqrt(self.spectrum()), norm="ortho")
        return noise.copy(data=values)


def trial(case: Case, rng: np.random.Generator) -> dict[str, float]:
    fitted = case.draw(rng)
    model = streampca.fit(fitted, n_components=case.k, solver=case.solver, **case.cell.options)
    return exceeding(model, case, fitted, rng)


def exceeding(
    model: streampca.PCAModel, case: Case, fitted: xr.DataArray, rng: np.random.Generator
) -> dict[str, float]:
    draws = [case.draw(rng) for _ in range(-(-_NEW_SAMPLES // case.cell.shape[0]))]
    found = model.diagnostics(xr.concat([fitted, *draws], "draw"))
    is_over = (found > model.limits(0.99)).astype(float)
    old, new = is_over.isel(draw=0).mean(), is_over.isel(draw=slice(1, None)).mean()
    # New samples hardly vary along modes of noise, so there the fitted ones set the limit.
    of_t2 = "t2, new" if case.k <= len(_REAL) else "t2, new, with modes of noise"
    return {
        "spe, new": float(new["spe"]),
        of_t2: float(new["t2"]),
        "spe, fitted": float(old["spe"]),
        "t2, fitted": float(old["t2"]),
    }


WHITE = [cell for cell in CELLS if cell.noise == "white"]
CALIBRATION = Calibration(
    trial,
    [Case(*each) for each in product(WHITE, (False, True), (1, 3, 8))],
    {
        "spe, new": (0.005, 0.02),
        "t2, new": (0.005, 0.02),
        "t2, new, with modes of noise": (0, 0.02),
        "spe, fitted": (0, 0.02),
        "t2, fitted": (0, 0.02),
    },
    screening=6,
    rechecking=20,
)
