"""Write the files of format 2. They are never regenerated: later releases must open these."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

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

if __name__ == "__main__":
    folder, (x, y) = Path(__file__).with_name("v2"), pair((4, 5))
    few = {"sample_dims": "time", "n_components": 2}
    streampca.mca(x, y, **few).save(folder / "mca.nc")
    streampca.cca(x, y, n_pcs=(4, 3), **few).save(folder / "cca.nc")
    streampca.extended(x, lags=[0, 2], **few).save(folder / "extended.nc")
    streampca.hilbert(x, **few).save(folder / "hilbert.nc")
    streampca.pop(x, n_pcs=3, sample_dims="time").save(folder / "pop.nc")
    streampca.fit(globe(), **OPTIONS, n_components=2).save(folder / "model.nc")
    for solver in ("covariance", "sketch"):
        streampca.accumulate(globe()[:50], **OPTIONS, solver=solver).save(folder / f"{solver}.nc")
