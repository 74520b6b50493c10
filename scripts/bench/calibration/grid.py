"""The grid: each cell is a kind of noise, a shape and one option of `fit`."""

from collections.abc import Callable
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import scipy.signal
import xarray as xr

_SPIN_UP = 400  # Steps, after which a filter has forgotten its start.
_MEMBERS = 4

Noise = Callable[[np.random.Generator, int, int], np.ndarray]  # (m, n), of unit variance


def filtered(b: Any, a: Any) -> Noise:
    gain = np.linalg.norm(scipy.signal.lfilter(b, a, np.eye(1, 5000)[0]))
    spin_up = _SPIN_UP if len(a) > 1 else 0

    def draw(rng: np.random.Generator, m: int, n: int) -> np.ndarray:
        shocks = rng.standard_normal((n, m + spin_up), np.float32)
        return scipy.signal.lfilter(np.divide(b, gain), a, shocks)[:, spin_up:].T

    return draw


def red(r: float) -> Noise:
    return filtered([1], [1, -r])


def slow_plus_weather(rng: np.random.Generator, m: int, n: int) -> np.ndarray:
    return (red(0.97)(rng, m, n) + rng.standard_normal((m, n))) / np.sqrt(2)


NOISES: dict[str, Noise] = {
    "white": lambda rng, m, n: rng.standard_normal((m, n)),
    "red 0.5": red(0.5),
    "red 0.9": red(0.9),
    "oscillating": filtered([1], [1, -2 * 0.95 * np.cos(2 * np.pi / 16), 0.95**2]),
    "band-passed": filtered(*scipy.signal.butter(4, [1 / 6, 1 / 4], "band", fs=1)),
    "slow plus weather": slow_plus_weather,
}
SHAPES = [(120, 2000), (600, 30), (2000, 300)]
OPTIONS = [
    *("none", "groupby", "detrend", "feature_weights"),
    *("sample_weights", "standardize", "members"),
]


class Cell(NamedTuple):
    noise: str
    shape: tuple[int, int]  # Samples and features. Members share out the samples.
    option: str

    def __str__(self) -> str:
        return f"{self.noise}, {self.shape[0]:,} × {self.shape[1]:,}, {self.option}"

    def draw(self, rng: np.random.Generator, n: int | None = None) -> xr.DataArray:
        """Return monthly noise of unit variance, in n independent features along x."""
        m, n = self.shape[0], n or self.shape[1]
        if self.option != "members":
            values, dims = NOISES[self.noise](rng, m, n), ("time", "x")
        else:
            m //= _MEMBERS
            values = np.stack([NOISES[self.noise](rng, m, n) for _ in range(_MEMBERS)])
            dims = ("member", "time", "x")
        coords: dict[str, Any] = {"time": _months(m), "x": np.arange(n)}
        if self.option == "sample_weights":
            coords["weight"] = ("time", np.random.default_rng(0).uniform(0.2, 2, m))
        return xr.DataArray(np.ascontiguousarray(values), coords, dims, "noise")

    @property
    def options(self) -> dict[str, Any]:
        each: dict[str, dict[str, Any]] = {
            "none": {},
            "groupby": {"groupby": "time.month"},
            "detrend": {"detrend": "time"},
            "feature_weights": {"feature_weights": np.cos(np.linspace(0, 1.5, self.shape[1]))},
            "sample_weights": {"sample_weights": "weight"},
            "standardize": {"standardize": True},
            "members": {"sample_dims": ["member", "time"]},
        }
        return {"sample_dims": "time"} | each[self.option]


CELLS = [Cell(*each) for each in product(NOISES, SHAPES, OPTIONS)]


@cache
def _months(count: int) -> Any:
    return xr.date_range("1850", periods=count, freq="MS")
