"""AnnData, GRIB, virtual stores, and files that each hold a variable, a member or a band."""

import anndata
import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from helpers import assert_variances, decaying, field, live, svd_pca, to_zarr
from numpy.testing import assert_allclose, assert_array_equal
from test_absence import geotiff

from streampca import LayoutError, fit, open_data
from streampca._labels import inputs

COUNTS = np.random.default_rng(0).poisson(0.7, (60, 9)).astype(float)
DATA, FIT = field(), {"sample_dims": "time", "n_components": 3}


@pytest.mark.filterwarnings("ignore::UserWarning:anndata", "ignore:.*chunks of")
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
@pytest.mark.slow
def test_anndata_in_every_form(form, tmp_path):
    cells = anndata.AnnData(form(COUNTS), var=pd.DataFrame(index=list("abcdefghi")))
    cells.raw = cells.copy()
    cells = cells[:, :6].copy()
    cells.obsm["X_umap"] = COUNTS[:, :2] * 5
    cells.write_h5ad(tmp_path / "a.h5ad")
    cells.write_zarr(tmp_path / "a.zarr")
    opened = [open_data(tmp_path / name) for name in ("a.h5ad", "a.zarr")]
    for data in (cells, anndata.read_h5ad(tmp_path / "a.h5ad", backed="r"), *opened):
        model = fit(data)
        assert_variances(model, svd_pca(COUNTS[:, :6])[0])
        assert_allclose(model.transform(data), model.transform(cells[:, ::-1].copy()), atol=1e-12)
    for name in ("a.h5ad", "a.zarr"):
        model = fit(open_data(tmp_path / name, variables="raw/X"))
        assert_variances(model, svd_pca(COUNTS)[0])
        assert "".join(model.components["var"].values) == "abcdefghi"


def test_short_indices_behind_an_external_link(tmp_path):
    x = scipy.sparse.csr_matrix(np.tile(COUNTS + 1, (150, 1)))
    anndata.AnnData(x).write_h5ad(tmp_path / "a.h5ad")
    with h5py.File(tmp_path / "a.h5ad", "a") as file, h5py.File(tmp_path / "b.h5ad", "w") as other:
        del file["X/indices"]
        file["X/indices"], other["X"] = x.indices.astype("u2"), h5py.ExternalLink("a.h5ad", "X")
    assert_array_equal(open_data(tmp_path / "b.h5ad"), x.toarray())


def test_other_arrays(tmp_path):
    scipy.sparse.save_npz(tmp_path / "x.npz", scipy.sparse.csr_array(COUNTS))
    (tmp_path / "parts").mkdir()
    for i, part in enumerate(np.split(COUNTS, 12)):
        np.save(tmp_path / f"parts/part-{i}.npy", part)
    parts = open_data(tmp_path / "parts")
    assert_array_equal(parts, COUNTS)
    assert parts["file"].attrs["file_names"][int(parts["file"][52])].endswith("part-10.npy")
    assert int(parts["row"][52]) == 2
    for data in (open_data(tmp_path / "x.npz"), COUNTS.astype(ml_dtypes.bfloat16)):
        assert_variances(fit(data), svd_pca(COUNTS)[0], 1e-6)
    lazy = xr.open_zarr(to_zarr(DATA, tmp_path / "z"), chunks=None, consolidated=False)["sst"]
    lazy.encoding.pop("source", None)
    assert_variances(fit(lazy[:, ::-1], **FIT), svd_pca(live(DATA))[0])
    with pytest.raises(LayoutError, match=r"iter\(batches\)"):
        fit(np.split(COUNTS, 3))


def test_grib(tmp_path):
    import eccodes

    grid = {"Ni": 6, "Nj": 5, "iDirectionIncrementInDegrees": 2, "jDirectionIncrementInDegrees": 2}
    grid |= {"latitudeOfFirstGridPointInDegrees": 8, "longitudeOfLastGridPointInDegrees": 10}
    with (tmp_path / "a.grib").open("wb") as file:
        for step in DATA:
            message = eccodes.codes_grib_new_from_samples("regular_ll_pl_grib2")
            date = int(step.time.dt.strftime("%Y%m%d"))
            for key, value in (
                grid | {"dataDate": date, "bitsPerValue": 24, "bitmapPresent": 1}
            ).items():
                eccodes.codes_set(message, key, value)
            eccodes.codes_set_values(message, step.fillna(9999).values.ravel())
            eccodes.codes_write(message, file)
    assert_variances(fit(open_data(tmp_path / "a.grib"), **FIT), svd_pca(live(DATA))[0], 1e-4)
    assert [path.name for path in tmp_path.iterdir()] == ["a.grib"]


def test_an_icechunk_repository(tmp_path):
    import icechunk

    repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path)))
    session = repository.writable_session("main")
    DATA.to_zarr(session.store, consolidated=False, encoding={"sst": {"chunks": (10, 5, 6)}})
    session.commit("first")
    data = open_data(repository.readonly_session("main").store, absent_chunks="raise")
    assert_variances(fit(data, **FIT), svd_pca(live(DATA))[0])


def test_a_virtualizarr_store(tmp_path):
    from obspec_utils.registry import ObjectStoreRegistry
    from obstore.store import LocalStore
    from virtualizarr.parsers import HDFParser

    DATA.to_netcdf(tmp_path / "a.nc", encoding={"sst": {"chunksizes": (12, 5, 6), "zlib": True}})
    store = HDFParser()(f"file://{tmp_path}/a.nc", ObjectStoreRegistry({"file://": LocalStore()}))
    data = xr.open_zarr(store, zarr_format=3, consolidated=False)["sst"]
    assert_variances(fit(data, **FIT), svd_pca(live(DATA))[0])


def test_a_variable_or_a_member_to_a_file(tmp_path):
    for member in (1, 2):
        for name in "uv":
            for year, part in field(seed=member, name=name).groupby("time.year"):
                part.assign_coords(member=member).to_netcdf(tmp_path / f"{name}_{member}_{year}.nc")
    both = open_data(tmp_path / "*.nc", concat_dim="member")
    assert dict(both["v"].sizes) == {"member": 2, "time": 48, "lat": 5, "lon": 6}
    assert_array_equal(both["u"].sel(member=2), field(seed=2))
    assert list(open_data(tmp_path / "*_1_*.nc", variables=["v", "u"])) == ["u", "v"]
    with pytest.raises(LayoutError, match='concat_dim="member"'):
        open_data(tmp_path / "u_*.nc")


def test_bands_are_joined_and_matched_by_name(tmp_path):
    bands = decaying(64, 3).T.reshape(3, 8, 8)
    for name, band in zip(("B02", "B03", "B8A"), bands):
        geotiff(tmp_path / f"{name}.tif", band[None])
    scene = open_data(tmp_path / "B*.tif", concat_dim="band")
    assert_array_equal(scene.sel(band="B8A"), bands[2])
    rgb = open_data(geotiff(tmp_path / "rgb.tif", bands, names=("r", "g", "b")))
    bgr = open_data(geotiff(tmp_path / "bgr.tif", bands[::-1], names=("b", "g", "r")))
    model = fit(rgb, feature_dims="band")
    assert_allclose(model.transform(bgr), model.transform(rgb), atol=1e-12)


@pytest.mark.parametrize(
    ("change", "cause"), [({"crs": "EPSG:32634"}, "CRS"), ({"north": 5_400_001}, "'y'")]
)
def test_other_places_are_neither_joined_nor_projected(change, cause, tmp_path):
    bands = decaying(64, 5).T.reshape(5, 8, 8)
    paths = [geotiff(tmp_path / "a.tif", bands), geotiff(tmp_path / "b.tif", bands, **change)]
    with pytest.raises(LayoutError, match=cause):
        open_data(paths)
    with pytest.raises(LayoutError, match=cause):
        fit(open_data(paths[0]), sample_dims="band").transform(open_data(paths[1]))


def test_other_levels_and_grids(tmp_path):
    DATA[:24].assign_coords(level=500).to_netcdf(tmp_path / "a.nc")
    DATA[24:].assign_coords(level=850).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(LayoutError, match=r"level 'level' \(500 and 850\)"):
        open_data(tmp_path / "*.nc")
    with pytest.raises(LayoutError, match="level 'level'"):
        fit(open_data(tmp_path / "a.nc"), **FIT).transform(open_data(tmp_path / "b.nc"))
    curved = DATA.rename(lat="y", lon="x").assign_coords(
        lat=(("y", "x"), DATA[0].fillna(0).values / 9)
    )
    with pytest.raises(LayoutError, match="'lat' has other values"):
        fit(curved, **FIT).transform(curved.assign_coords(lat=curved.lat + 1))
    model, turned = fit(DATA, **FIT), DATA.assign_coords(lon=(DATA.lon + 180) % 360 - 180)
    assert_allclose(model.transform(turned.sortby("lon")), model.transform(DATA), atol=1e-10)


def test_coordinates_in_a_parent_group_and_repeated_for_each_time(tmp_path):
    DATA.coords.to_dataset().to_netcdf(tmp_path / "a.nc", group="a")
    DATA.drop_vars(["time", "lat", "lon"]).to_netcdf(tmp_path / "a.nc", "a", group="a/b")
    assert_array_equal(open_data(tmp_path / "a.nc", variables="a/b/sst").lat, DATA.lat)
    wrf = DATA.assign_coords(XLAT=DATA.lat.broadcast_like(DATA)).drop_vars("lat")
    expected = fit(DATA, **FIT, feature_weights="coslat").explained_variance.values
    assert_variances(fit(wrf, **FIT, feature_weights="coslat"), expected)


def test_dask_reads_a_file_if_xarray_changes_its_insides(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_unloaded", lambda variable: None)
    x = decaying(60, 5)
    xr.DataArray(x, name="x").to_netcdf(tmp_path / "x.nc")
    with xr.open_dataarray(tmp_path / "x.nc") as data:
        assert_variances(fit(data, sample_dims="dim_0"), svd_pca(x)[0])
