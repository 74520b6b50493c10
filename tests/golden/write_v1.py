"""Write the goldens in v1/trend. Run it with the code of commit 4b2d707, never with later code:

git archive --prefix=released/ 4b2d707 | tar -x && PYTHONPATH=released python write_v1.py FOLDER
"""

import sys
import warnings
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import xarray as xr

ANALYSIS = {"sample_dims": "time", "groupby": "time.season", "detrend": "time"}
WEIGHTS = xr.DataArray(np.arange(10.0), dims="lat")
FIT = ANALYSIS | {"n_components": 3, "feature_weights": WEIGHTS}
# Each checkpoint's options, and the pass that is left half done.
CHECKPOINTS = {
    "covariance": ({"solver": "covariance"}, "pass-1"),
    "svd": ({"solver": "svd"}, "pass-1"),
    "filled": ({"solver": "covariance", "missing": "fill_mean"}, "pass-2"),
    "gram": ({"solver": "gram"}, "pass-1"),
    "gram-components": ({"solver": "gram", "missing": "drop_samples"}, "pass-4"),
    "randomized-rows": ({"solver": "randomized"}, "pass-5"),
    "randomized-columns": ({"solver": "randomized"}, "pass-2"),
}


def data_for(options, data):
    """Those fits that deal with gaps are given one."""
    if "missing" in options:
        data = data.copy()
        data[7, 3, 3] = np.nan
    return data


def make_data():
    rng = np.random.default_rng(0)
    m, n = 144, 120
    values = rng.standard_normal((m, n)) / np.arange(1, n + 1) @ rng.standard_normal((n, n))
    values += 280 + np.arange(m)[:, None] * rng.standard_normal(n) / 50
    values[:, [0, 17]] = np.nan
    coords = {
        "time": pd.date_range("2000-01-01", periods=m, freq="MS"),
        "lat": np.linspace(-60, 70, 10),
        "lon": np.arange(12) * 30.0,
    }
    return xr.DataArray(values.reshape(m, 10, 12), coords, name="sst", attrs={"units": "K"})


def main(folder):
    from streampca._planner import choose, sweeps

    import streampca
    from streampca._store.checkpoint import Checkpoint

    folder.mkdir()
    make_data().to_netcdf(folder / "data.nc")
    data = xr.load_dataarray(folder / "data.nc")
    dataset = xr.Dataset({"sst": data[:, :3], "index": data[:, 5, 5].drop_vars(["lat", "lon"])})
    streampca.fit(dataset, **ANALYSIS, n_components=3, standardize=True).save(folder / "model.zarr")
    for name, solver in (("scatter", "covariance"), ("root", "svd")):
        streampca.accumulate(dataset[{"time": slice(90)}], **ANALYSIS, solver=solver).save(
            folder / f"{name}.zarr"
        )

    record, candidates = Checkpoint.record, choose.candidates
    choose._efforts = lambda _: [sweeps.Effort(1, 256, False)]
    sweeps._count_tasks = lambda *_: 8
    dask.config.set({"scheduler": "sync", "streampca.segment-tasks": 1})
    for name, (options, last) in CHECKPOINTS.items():
        whole = "columns" if name.startswith("gram") or name.endswith("columns") else "rows"
        limit = 2_000_000 if name == "randomized-columns" else 1_000_000
        wanted = (whole, name == "randomized-columns")
        choose.candidates = lambda *job, wanted=wanted: (
            each
            for each in candidates(*job)
            if (each.strategy.whole, each.strategy.keeps_loadings) == wanted
        )

        def record_then_stop(self, key, n_tasks, state, last=last):
            record(self, key, n_tasks, state)
            if key == last:
                raise KeyboardInterrupt

        Checkpoint.record = record_then_stop
        try:
            streampca.fit(
                data_for(options, data),
                **FIT,
                **options,
                memory_limit=limit,
                checkpoint=folder / name,
            )
        except KeyboardInterrupt:
            continue
        raise SystemExit(f"{name} never reached {last}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]))
