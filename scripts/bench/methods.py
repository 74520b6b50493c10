"""The other analyses beside xeofs."""

from functools import partial
from pathlib import Path
from typing import Any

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
