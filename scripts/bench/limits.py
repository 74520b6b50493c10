"""Jobs whose memory is easy to lose hold of, each under a tight limit."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr

from bench.fits import opened
from bench.measure import Bench, Result, Run

Job = Callable[[xr.DataArray], xr.DataArray]


def _timed(x: xr.DataArray, step: str) -> xr.DataArray:
    times = np.datetime64("2000-01-01", "s") + np.arange(len(x)) * np.timedelta64(1, step)
    return x.assign_coords(sample=times)


_ANOMALIES = {"groupby": "sample.month", "detrend": "sample"}
_STORES = {
    "tall": ((2**18, 256), (2048, 256)),
    "long": ((10**7, 4), (10**5, 4)),
    "wide": ((1461, 2**16), (1461, 1024)),
    "large chunks": ((2**18, 512), (2**15, 512)),
}
_JOBS: dict[str, tuple[str, Job, dict[str, Any]]] = {
    "x - x.mean()": ("tall", lambda x: x - x.mean("sample"), {"memory_limit": "60MiB"}),
    "a few columns": ("large chunks", lambda x: x[:, :16], {"memory_limit": "200MiB"}),
    "10 million labels": (
        "long",
        partial(_timed, step="m"),
        {"memory_limit": "200MiB", **_ANOMALIES},
    ),
    "366 groups, gram": (
        "wide",
        partial(_timed, step="D"),
        {"memory_limit": "1400MiB", "groupby": "sample.dayofyear", "solver": "gram"},
    ),
}


def _fit(store: Path, name: str) -> Run:
    from streampca import fit

    _, job, options = _JOBS[name]
    data = job(opened(store))

    def run() -> str:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(data, n_components=3, **options)
        return "".join(f"; warned: {str(x.message)[:60]}" for x in caught)

    return run


def limits_suite(bench: Bench) -> None:
    from dask.utils import parse_bytes

    print("\nmemory above the idle process, as a share of memory_limit")
    for name, (kind, _, options) in _JOBS.items():
        store, (shape, chunks) = bench.folder / f"noise-{kind}.zarr", _STORES[kind]
        if not store.exists():
            values = np.random.default_rng(0).standard_normal(shape, "f4")
            names = ("sample", "feature")
            zarr.create_array(store, name="x", data=values, chunks=chunks, dimension_names=names)
        result = bench.once(partial(_fit, store, name))
        if isinstance(result, Result):
            share = (result.peak_bytes - result.idle_bytes) / parse_bytes(options["memory_limit"])
            result = f"{share:.2f} of {options['memory_limit']}{result.value}"
        print(f"  {name:20}{result}")
