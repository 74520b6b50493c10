"""Write the files of format 2. They are never regenerated: later releases must open these.

Those in v2/unfinished come from the code of commit 553b3ca: `python write_v2.py unfinished`.
"""

import sys
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import dask
import numpy as np
import xarray as xr
from climate import globe
from test_methods import pair

import streampca

OPTIONS = {
    "sample_dims": "time",
    "select": {"lon": slice(-90, 45)},
    "preprocess": "sqrt",
    "detrend": "time",
    "harmonics": 1,
    "sample_weights": "trust",
    "missing": "drop_features",
}

FEW = {"sample_dims": "time", "n_components": 3}
# Each is left after the first of its tasks.
CHECKPOINTS = {
    "float32": FEW | {"solver": "covariance"},
    "area": FEW | {"solver": "gram", "feature_weights": "area"},
    "preprocess": FEW | {"solver": "covariance", "preprocess": "log1p"},
}


def opened(folder):
    return xr.load_dataarray(folder / "data.nc").chunk(time=10, lat=2)


def write_unfinished(folder):
    from helpers import cut_finely
    from pytest import MonkeyPatch

    from streampca._api.planning import Planning
    from streampca._store.checkpoint import Checkpoint

    folder.mkdir()
    values = np.random.default_rng(0).gamma(1, np.arange(1, 21), (40, 20)).reshape(40, 4, 5)
    coords = {"time": range(40), "lat": [-60.0, -20, 20, 60], "lon": np.arange(5) * 72.0}
    xr.DataArray(values.astype("f4"), coords, name="rain").to_netcdf(folder / "data.nc")
    data, record, patch = opened(folder), Checkpoint.record, MonkeyPatch()
    streampca.accumulate(data[:25], sample_dims="time").save(folder / "statistics.zarr")

    def record_then_stop(*arguments):
        record(*arguments)
        raise KeyboardInterrupt

    cut_finely(patch)
    patch.setattr(Checkpoint, "record", record_then_stop)
    with dask.config.set({"scheduler": "sync", "streampca.segment-tasks": 1}):
        for name, options in CHECKPOINTS.items():
            with suppress(KeyboardInterrupt):
                streampca.fit(data, **options, memory_limit="100MB", checkpoint=folder / name)
    patch.undo()
    patch.setattr(Planning, "_has_large_components", lambda _: True)
    streampca.fit(data.chunk(-1), **FEW, solver="gram").save(folder / "lazy.zarr")


def write_results(folder):
    x, y = pair((4, 5))
    few = {"sample_dims": "time", "n_components": 2}
    streampca.mca(x, y, **few).save(folder / "mca.nc")
    streampca.cca(x, y, n_pcs=(4, 3), **few).save(folder / "cca.nc")
    streampca.extended(x, lags=[0, 2], **few).save(folder / "extended.nc")
    streampca.hilbert(x, **few).save(folder / "hilbert.nc")
    streampca.pop(x, n_pcs=3, sample_dims="time").save(folder / "pop.nc")
    streampca.fit(globe(), **OPTIONS, n_components=2).save(folder / "model.nc")
    for solver in ("covariance", "sketch"):
        streampca.accumulate(globe()[:50], **OPTIONS, solver=solver).save(folder / f"{solver}.nc")


if __name__ == "__main__":
    if sys.argv[1:] == ["unfinished"]:
        write_unfinished(Path(__file__).with_name("v2") / "unfinished")
    else:
        write_results(Path(__file__).with_name("v2"))
