"""Public files from other writers, against each format's own library."""

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.sparse
import zarr
from helpers import assert_variances, live, real_file, svd_pca
from numpy.testing import assert_allclose, assert_array_equal

from streampca import FormatError, MissingDataError, fit, open_data

pytestmark = pytest.mark.filterwarnings("ignore:.*are absent")


def by_netcdf4(path, name):
    with netCDF4.Dataset(path) as file:
        return file[name][:].astype(float).filled(np.nan)


def check_fit(data, expected):
    x = live(expected)
    model = fit(data, sample_dims=0, n_components=1, missing="fill_mean")
    assert_variances(model, svd_pca(np.where(np.isnan(x), np.nanmean(x, axis=0), x))[0], 1e-6)


@pytest.mark.parametrize(
    "pattern, variable",
    [
        ("eofs/*anom.nc", None),
        ("eofs/hgt*.nc", None),
        ("netcdf/A1B*", None),
        ("netcdf/Tstorm.cdf", None),
        ("netcdf/fice.nc", None),
        ("netcdf/coads_sst.nc", "AIRT"),
        ("netcdf/eraint_uvz.nc", "z"),
        ("series/cmip6_CAMS/*.nc", None),
        ("series/cmip6_E3SM/*.nc", None),
        ("series/nemo/*.nc", None),
    ],
)
@pytest.mark.filterwarnings("ignore:WARNING. _FillValue")
def test_netcdf(pattern, variable):
    data = open_data(real_file("") / pattern, variables=variable)
    expected = np.concatenate(
        [by_netcdf4(path, data.name) for path in sorted(real_file("").glob(pattern))]
    )
    assert_allclose(data, expected, rtol=1e-7)
    check_fit(data, expected)


def test_default_fills_are_gaps():
    with pytest.raises(MissingDataError, match="132 gaps"):
        fit(open_data(real_file("series/cmip6_E3SM") / "*.nc"), sample_dims="time")


def test_a_series_with_a_constant_index_takes_its_other_times():
    data = open_data(sorted(real_file("series/nemo").glob("*.nc"), reverse=True))
    assert data.time_counter.dt.month.values.tolist() == [1, 2, 3]
    assert fit(data, sample_dims="time_counter", feature_weights="coslat").n_samples == 3


@pytest.mark.parametrize("name", ["10x_pbmc68k_reduced", "v0.7.8_adata"])
def test_anndata(name):
    path = real_file(f"anndata/{name}.h5ad")
    data = open_data(path)
    with h5py.File(path) as file:
        x = file["X"]
        expected = (
            x[:]
            if hasattr(x, "shape")
            else scipy.sparse.csr_array(
                (x["data"], x["indices"], x["indptr"]), x.attrs["shape"]
            ).toarray()
        )
    assert_array_equal(data, expected)
    assert data.indexes["var"].is_unique and isinstance(data.obs.values[0], str)
    check_fit(data, expected)


@pytest.mark.parametrize(
    "name, variable",
    [
        ("impl_v2_blosc", None),
        ("java_ome_v04", "0"),
        ("java_ome_v05", "labels/nuclei/0"),
        ("java_shard_index_end", None),
        ("java_shard_index_start", None),
        ("ome_image-02", "0"),
        ("zarrs_v2_blosc_F", None),
        ("zarrs_v2_fill_null", None),
        ("zarrs_v2_none_C", None),
        ("zarrs_v3_plain", None),
        ("zarrs_v3_sharded", None),
        ("zarrs_v3_transpose", None),
        ("zarrs_v3_zstd", None),
    ],
)
@pytest.mark.filterwarnings("ignore:Both zarr.json")
def test_foreign_zarr(name, variable):
    path = real_file(f"zarr/{name}.zarr")
    if name == "zarrs_v2_fill_null":
        with pytest.raises(MissingDataError, match="2 of 3 chunks"):
            open_data(path)
    told = {"absent_chunks": "ignore"} if name == "zarrs_v2_fill_null" else {}
    data = open_data(path, variables=variable, **told)
    expected = zarr.open_array(path if data.name == "data" else path / data.name, mode="r")[:]
    assert_array_equal(data, expected)
    check_fit(data.squeeze(), expected.squeeze())


def test_packed_satellite_data():
    path = real_file("zarr/mur_analysed_sst.zarr")
    raw = zarr.open_array(path / "analysed_sst", mode="r")
    expected = np.where(
        raw[:] == raw.fill_value,
        np.nan,
        raw[:] * raw.attrs["scale_factor"] + raw.attrs["add_offset"],
    )
    data = open_data(path, variables="analysed_sst")
    assert_allclose(data, expected)
    check_fit(data, expected)


def test_what_cannot_be_fitted_says_why():
    for name in ("rarr_fill_inf", "rarr_float16"):
        path = real_file(f"zarr/{name}.zarr")
        data = open_data(path, absent_chunks="ignore")
        assert_array_equal(data, zarr.open_array(path, mode="r")[:])
        with pytest.raises(MissingDataError, match="infinity"):
            fit(data, sample_dims=0)
    with pytest.raises(FormatError, match="pcodec"):
        fit(open_data(real_file("zarr/zarrs_v3_pcodec.zarr")))
