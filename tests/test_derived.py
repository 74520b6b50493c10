"""Arrays that Dask computes from others stream too, or the plan says why they cannot."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import (
    CountingStore,
    anomalies,
    assert_variances,
    calls_of,
    decaying,
    svd_pca,
    to_zarr,
)
from numpy.testing import assert_allclose

from streampca import fit, open_data, plan
from streampca._labels import lookup

X = xr.DataArray(decaying(8192, 32, offset=5), dims=("t", "f"), name="x")


@pytest.mark.filterwarnings("ignore:Nothing shows")
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_reduction_is_computed_once_and_first(checkpointed, tmp_path, short_segments):
    store = CountingStore(to_zarr(X, tmp_path / "x.zarr", t=128))
    x = xr.open_zarr(store, consolidated=False).x
    options = {"checkpoint": tmp_path / "state"} if checkpointed else {"memory_limit": "1MB"}
    planned = plan(x - x.mean("t"), **options)
    assert planned.passes == 2 and "reductions" in planned.reason
    assert_variances(fit(x - x.mean("t"), **options), svd_pca(X)[0])
    assert len(store.reads) == 2 * 64


def test_the_plan_says_when_the_limit_cannot_be_kept():
    x = da.from_array(X.values, (-1, 1)).cumsum(axis=1).rechunk((64, -1))
    assert "cannot be kept" in plan(x, memory_limit="1MB").reason
    with pytest.warns(UserWarning, match="memory_limit.*cannot be kept") as caught:
        assert_variances(fit(x, memory_limit="1MB"), svd_pca(x)[0])
    assert caught[0].filename == __file__
    assert "cannot be kept" not in plan(x, memory_limit="100MB").reason


def test_the_plan_says_when_arithmetic_costs_the_exact_solver(tmp_path):
    values = da.zeros((1024, 2**18), dtype="f4", chunks=(32, -1))
    xr.DataArray(values, name="x").to_zarr(tmp_path / "x", compute=False, consolidated=False)
    x, options = open_data(tmp_path / "x", absent_chunks="ignore"), {"memory_limit": "900MB"}
    with dask.config.set(num_workers=2):
        assert plan(x, n_components=3, **options).solver == "gram"
        derived = plan(x.copy(data=x.data.map_blocks(np.sort)), n_components=3, **options)
    assert derived.solver != "gram" and "exact gram solver" in derived.reason


@pytest.mark.parametrize("sample_dims", [("t", "member"), ("member", "t")])
def test_labels_are_found_in_pieces(sample_dims, monkeypatch):
    monkeypatch.setattr(lookup, "_PIECE", 7)
    looks = calls_of(monkeypatch, lookup, "per_sample")
    time = pd.date_range("2000", periods=50, freq="9D")
    x = xr.DataArray(decaying(500, 3).reshape(50, 10, 3), {"t": time}, ("t", "member", "f"))
    x = x.transpose(*sample_dims, ...)
    model = fit(x, sample_dims=sample_dims, groupby="t.month", detrend="t")
    flat = x.transpose("t", ...).values.reshape(500, 3)
    z = anomalies(flat, time.month.repeat(10), np.arange(50).repeat(10))
    assert_variances(model, svd_pca(z)[0])
    assert_allclose(model.reconstruct(x), x, atol=1e-12)
    assert max(holder.sizes[sample_dims[0]] for _, holder, *_ in looks) <= 7
