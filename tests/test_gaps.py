"""Features dropped for their gaps, and gaps filled from the modes."""

import numpy as np
import pytest
import xarray as xr
from climate import ALL_SOLVERS, assert_agrees, globe, reference
from helpers import CountingStore, assert_variances, live, real_file, svd_pca, to_zarr

from streampca import MissingDataError, accumulate, fit, load, merge, open_data

FIT = {"sample_dims": "time", "n_components": 3}
pytestmark = pytest.mark.filterwarnings("ignore:Dropped")


def with_ground():
    """A gap, a long one, one as wide as a chunk, and a sample with no values."""
    data = globe()
    data[5, 0, 0] = data[30:90, 3, 2:4] = data[7, 4] = data[9] = np.nan
    complete = data.where(data.drop_isel(time=9).notnull().all("time"))
    return data, complete.drop_isel(time=9)


@pytest.mark.usefixtures("every_cut")
@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_features_with_any_gap_are_left_out(solver):
    (data, complete), options = with_ground(), {"detrend": "time", "sample_weights": "trust"}
    with pytest.warns(UserWarning, match="Dropped 11 of 38 features.*lat=-10, lon=90 lacks 60"):
        model = fit(
            data.chunk(time=25, lat=1), **FIT, **options, missing="drop_features", solver=solver
        )
    assert_agrees(model, data.drop_isel(time=9), reference(complete, **options), solver)
    assert "2 features with no values, 11 features with gaps" in repr(model)


def test_dropping_features_costs_no_read_and_merges(tmp_path):
    data, complete = with_ground()
    store = CountingStore(to_zarr(data, tmp_path / "z.zarr", time=10), "z")
    fit(xr.open_zarr(store, consolidated=False)["z"], **FIT, missing="drop_features")
    assert len(store.reads) == 12
    for i, part in enumerate((data[:9], data[9:10], data[10:95], data[95:])):
        accumulate(part, sample_dims="time", missing="drop_features").save(tmp_path / f"{i}")
    assert_variances(
        fit(merge(load(tmp_path / f"{i}") for i in range(4))), svd_pca(live(complete))[0]
    )


@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_dropping_every_feature_is_an_error(solver):
    with pytest.raises(MissingDataError, match="Every feature has a gap"):
        fit(
            np.where(np.eye(30, 6), np.nan, 1),
            missing="drop_features",
            solver=solver,
            n_components=1,
        )


def test_pressure_levels_under_the_ground():
    data = open_data(f"{real_file('series/cmip6_E3SM')}/*.nc")
    x = live(data)
    assert np.isnan(x).any()
    expected = svd_pca(x[:, ~np.isnan(x).any(axis=0)])[0]
    assert_variances(
        fit(data, sample_dims="time", n_components=2, missing="drop_features"), expected, 1e-6
    )
