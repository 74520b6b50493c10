"""Every kind of label groups samples, names features, and survives save, load and write."""

import datetime

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import anomalies, assert_variances, decaying, svd_pca
from numpy.testing import assert_allclose

from streampca import fit, load, write

X, MONTHS = decaying(36, 4), pd.date_range("2000", periods=36, freq="MS")
KINDS = {
    "zoned": MONTHS[:4].tz_localize("Europe/Oslo"),
    "period": pd.period_range("2000", periods=4, freq="Q"),
    "interval": pd.interval_range(0.0, 2.0, 4),
    "dated interval": pd.IntervalIndex.from_breaks(MONTHS[:5]),
    "category": pd.CategoricalIndex(list("dcba"), ordered=True),
    "date": pd.Index([datetime.date(2000, 1, day) for day in range(1, 5)]),
    "span": pd.to_timedelta(range(4), "h"),
    "cftime": xr.date_range("0001", periods=4, calendar="360_day"),
    "nullable": pd.Index([4, 3, 2, 1], "Int64"),
    "text": pd.Index(list("abcd"), "string"),
    "bytes": pd.Index([b"a", b"b", b"c", b"\xff"]),
    "mixed": pd.Index([1, "1", 2.5, "b"]),
    "tuple": pd.Index([(1, "a"), (1, "b"), (2, "a"), (2, "b")], tupleize_cols=False),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_kind_of_label(kind, tmp_path):
    labels, group = KINDS[kind], np.arange(36) % 4
    data = xr.DataArray(X, {"kind": ("sample", labels[group]), "cell": labels}, ("sample", "cell"))
    model = fit(data, groupby="kind", n_components=3)
    assert_variances(model, svd_pca(anomalies(X, group))[0])
    for name in ("m.zarr", "m.nc"):
        model.save(tmp_path / name)
        loaded = load(tmp_path / name)
        assert list(loaded.components["cell"].values) == list(data["cell"].values)
        assert_allclose(loaded.transform(data[:, ::-1]), model.transform(data), atol=1e-12)
    for name in ("s.nc", "s.parquet"):
        write(model.transform(data), tmp_path / name)
    assert len(set(xr.load_dataarray(tmp_path / "s.nc")["kind"].values)) >= 3


@pytest.mark.parametrize(
    "dates",
    [MONTHS.tz_localize("Asia/Tokyo"), MONTHS.to_period(), pd.Index(MONTHS.date)],
    ids=["zoned", "periods", "dates"],
)
def test_a_kind_of_date(dates, tmp_path):
    frame = pd.DataFrame(X, dates.rename("time"), list("abcd"))
    model = fit(
        frame, groupby="time.month", detrend="time", select={"time": slice("2000-02", None)}
    )
    days = (MONTHS - MONTHS[0]).days
    assert_variances(model, svd_pca(anomalies(X[1:], MONTHS.month[1:], days[1:]))[0])
    assert list(model.mean["month"]) == list(range(1, 13))
    labelled = xr.DataArray(X, {"time": dates}, ("time", "x"))
    assert_variances(
        fit(labelled[1:], groupby="time.month", detrend="time"), model.explained_variance.values
    )
    write(model.transform(frame), tmp_path / "s.nc")
    assert xr.load_dataarray(tmp_path / "s.nc")["time"].dtype.kind == "M"


def test_dates_that_cannot_be_decoded_are_written_as_they_came(tmp_path):
    time = ("time", np.arange(36.0), {"units": "months since 1960-01-01", "calendar": "360"})
    data = xr.DataArray(X, {"time": time}, ("time", "x"))
    write(fit(data, detrend="time").transform(data), tmp_path / "s.nc")
    assert xr.load_dataarray(tmp_path / "s.nc", decode_times=False).time.units == time[2]["units"]
