"""MNF, TICA, DMD and SPOD beside their own tools, and fits by group beside one fit."""

import contextlib
import io
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from bench.archives import made, whole
from bench.measure import Bench, Run

K, LAG, N_FFT = 10, 10, 64
SHAPES = {
    "mnf": (1024, 1024, 256),
    "tica": (2**20, 256),
    "dmd": (1024, 2**18),
    "spod": (4096, 2**16),
}
OPTIONS: dict[str, dict[str, Any]] = {
    "mnf": {"feature_dims": 2},
    "tica": {"lag": LAG},
    "dmd": {"rank": K},
    "spod": {"n_fft": N_FFT, "n_components": 1},
}


def _make(shape: tuple[int, ...], folder: Path, shrink: int) -> None:
    values = whole(int(np.prod(shape[:-1])) // shrink, shape[-1]) + 280
    np.save(folder / "x.npy", values.reshape(-1, *shape[1:]))


def streampca(name: str, path: Path, **options: Any) -> Run:
    import streampca

    method, open_data = getattr(streampca, name), streampca.open_data
    return lambda: abs(
        method(open_data(path), **OPTIONS[name] | options).eigenvalues.values.ravel()
    )


def spectral_python(path: Path) -> Run:
    import spectral

    def run() -> Any:
        cube = np.load(path)
        found = spectral.mnf(spectral.calc_stats(cube), spectral.noise_from_diffs(cube))
        return found.napc.eigenvalues[:K].real

    return run


def deeptime(path: Path) -> Run:
    from deeptime.decomposition import TICA

    return lambda: abs(TICA(LAG).fit(np.load(path).astype(float)).fetch_model().singular_values[:K])


def pydmd(path: Path) -> Run:
    from pydmd import DMD

    def run() -> Any:
        x = np.load(path).astype(float)
        x -= x.mean(axis=0)
        return np.sort(abs(DMD(svd_rank=K, exact=True).fit(x.T).eigs))[::-1]

    return run


def pyspod(path: Path) -> Run:
    from pyspod.spod.standard import Standard

    def run() -> Any:
        settings = {"time_step": 1, "n_space_dims": 1, "n_variables": 1, "n_dft": N_FFT}
        settings |= {"overlap": 50, "n_modes_save": 1, "mean_type": "longtime"}
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
            return Standard(settings | {"savedir": out}).fit([np.load(path)]).eigs[:, 0].real

    return run


def decompositions_suite(bench: Bench) -> None:
    """The error of each tool is its distance from streampca."""
    for (name, shape), peer in zip(SHAPES.items(), (spectral_python, deeptime, pydmd, pyspod)):
        path = made(bench, name, partial(_make, shape)) / "x.npy"
        ours = partial(streampca, name, path)
        truth = getattr(bench.once(ours), "value", None)
        bench.compare(name, {"streampca": ours, peer.__name__: partial(peer, path)}, truth)
        limit = path.stat().st_size // 10
        fewer = {"rank": 2} if name == "dmd" else {}  # Ten modes' maps alone would exceed it.
        found = bench.once(partial(ours, memory_limit=limit, **fewer))
        if not isinstance(found, str):
            share = (found.peak_bytes - found.idle_bytes) / limit
            found = f"{found.seconds:.1f} s, in {share:.2f} of it"
        print(f"  under a limit of a tenth of the data: {found}")


def _make_groups(folder: Path, shrink: int) -> None:
    for name, freq, shape, chunk in (
        ("tall", "h", (2**19 // shrink, 2, 256), 2**14),
        ("wide", "MS", (1024 // shrink, 2, 2**17), 32),
    ):
        values = whole(shape[0], 2 * shape[2]).reshape(shape) + 280
        coords = {"time": xr.date_range("1900", periods=len(values), freq=freq), "level": [1, 2]}
        data = xr.DataArray(values, coords, ("time", "level", "x"), "v")
        data.chunk(time=chunk).to_zarr(folder / f"{name}.zarr", consolidated=False)


def grouped(path: Path, by: str | None) -> Run:
    from streampca import fit, fit_by, open_data

    call = partial(fit_by, by=by) if by else fit
    return lambda: call(open_data(path), sample_dims="time", n_components=K) and None


def groups_suite(bench: Bench) -> None:
    for path in sorted(made(bench, "groups", _make_groups).glob("*.zarr")):
        cases = {
            by or "one fit": partial(grouped, path, by) for by in (None, "time.month", "level")
        }
        stored = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        bench.compare(f"fit_by, {path.stem}", cases, stored_bytes=stored)
