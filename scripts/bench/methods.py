"""The other analyses beside xeofs, and how well the tests of chance are calibrated."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.signal
import xarray as xr

from bench import fits
from bench.measure import Bench, Run
from bench.workloads import K, prepared, stored_bytes

_LAGS = [0, 1, 2]


def _field(store: Path) -> xr.DataArray:
    data = fits.opened(store)
    return data.assign_coords({dim: data[dim].values for dim in data.dims})


def _halves(store: Path) -> list[xr.DataArray]:
    data = _field(store)
    return [data[:, : data.shape[1] // 2], data[:, data.shape[1] // 2 :]]


def _ours(method: str, store: Path) -> Run:
    from streampca import extended, hilbert, mca

    return {
        "mca": lambda: mca(*_halves(store), n_components=K).singular_values.values,
        "extended": lambda: (
            extended(_field(store), lags=_LAGS, n_components=K).explained_variance.values
        ),
        "hilbert": lambda: hilbert(_field(store), n_components=K).explained_variance.values,
    }[method]


def _xeofs(method: str, store: Path) -> Run:
    from xeofs.cross import MCA
    from xeofs.single import ExtendedEOF, HilbertEOF

    def run() -> Any:
        if method == "mca":  # On Dask it needs a count of modes for its own reduction.
            return (
                MCA(K, n_pca_modes=100, random_state=0)
                .fit(*_halves(store), "sample")
                .data["singular_values"]
                .values
            )
        if method == "extended":
            return (
                ExtendedEOF(K, 1, len(_LAGS), random_state=0)
                .fit(_field(store), "sample")
                .explained_variance()
                .values
            )
        model = HilbertEOF(K, padding=None, random_state=0)  # It takes no Dask array.
        return model.fit(_field(store).load(), "sample").explained_variance().values

    return run


def methods_suite(bench: Bench) -> None:
    store, _ = prepared(bench.folder, "wide")
    for method in ("mca", "extended", "hilbert"):
        cases = {
            "streampca": partial(_ours, method, store),
            "xeofs": partial(_xeofs, method, store),
        }
        bench.compare(f"{method} on wide", cases, stored_bytes=stored_bytes(store))


def _red(rng: np.random.Generator, m: int, n: int, r: float) -> xr.DataArray:
    noise = rng.standard_normal((m + 100, n))
    return xr.DataArray(
        scipy.signal.lfilter([(1 - r * r) ** 0.5], [1, -r], noise, 0)[100:], dims=("time", "x")
    )


def calibration_suite(bench: Bench) -> None:
    """Each trial has 300 samples of 30 features, with one autocorrelation throughout."""
    from streampca import fit, regress

    trials, sizes = 200 // bench.shrink, np.sqrt([8, 4, *[1] * 28])
    for r in (0, 0.5, 0.8):
        rng, rates = np.random.default_rng(0), dict[str, list[Any]]()
        for trial in range(trials):
            noise, planted = _red(rng, 300, 30, r), _red(rng, 300, 30, r) * sizes
            null, model = fit(noise, n_components=2), fit(planted)
            scores, leading = model.transform(planted), model.truncate(2)
            spread = model.bootstrap(scores, 100, block=20 if r else 1, seed=trial)
            low, high = np.quantile(spread["explained_variance"][:, 0], [0.05, 0.95])
            found = {
                "rule_n rejects noise": null.rule_n(null.transform(noise))["significant"][0],
                "rule_n finds the planted mode": leading.rule_n(scores[:, :2])["significant"][0],
                "the bootstrap covers it": low <= 8 <= high,
                "regress rejects noise": (regress(noise, planted[:, 0])["p_value"] < 0.05).mean(),
            }
            for name, value in found.items():
                rates.setdefault(name, []).append(float(value))
        print(f"\nautocorrelation {r}, {trials} trials")
        for name, values in rates.items():
            print(f"  {name:32}{np.mean(values):.1%}", flush=True)
