"""What is written opens in the library that owns its format."""

import anndata
import netCDF4
import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
from helpers import decaying, field, live, svd_pca
from numpy.testing import assert_allclose, assert_array_equal
from test_absence import geotiff

from streampca import FormatError, PlanError, accumulate, fit, load, write

X, DATA = decaying(60, 5, offset=3), field()
FIT = {"sample_dims": "time", "n_components": 3}
READERS = {"parquet": pd.read_parquet, "csv": pd.read_csv}


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    for module in ("tables", "arrays"):
        monkeypatch.setattr(f"streampca._store.{module}.PIECE_VALUES", 32)


@pytest.mark.parametrize("form", READERS)
@pytest.mark.slow
def test_tables_carry_ids_or_else_file_and_row(form, cli, tmp_path):
    frame = pd.DataFrame(X, columns=list("abcde")).assign(doc=[f"d{i}" for i in range(60)])
    for i in range(12):
        frame[5 * i : 5 * i + 5].to_parquet(f"part-{i}.parquet", index=False)
    as_a_shell_sorts = sorted(path.name for path in tmp_path.glob("part-*"))
    cli("fit", *as_a_shell_sorts, "m", "--id-column", "doc", "--scores", f"a.{form}", "--whiten")
    table = READERS[form](f"a.{form}").set_index("doc")
    assert list(table.index) == list(frame.doc) and list(table)[:2] == ["mode_1", "mode_2"]
    assert_allclose(table, fit(X).transform(X, whiten=True), atol=1e-9)
    cli("fit", "part-*.parquet", "m", "--overwrite")
    cli("transform", "m", "part-*.parquet", f"b.{form}")
    file, row, score = READERS[form](f"b.{form}").loc[52, ["file", "row", "mode_1"]]
    assert (file, row) == (str(tmp_path / "part-10.parquet"), 2)
    assert score == pytest.approx(float(fit(X).transform(X)[52, 0]))
    cli("transform", "m", "part-3.parquet", f"c.{form}")
    labels = READERS[form](f"c.{form}").loc[4, ["doc", "file", "row"]]
    assert list(labels) == ["d19", str(tmp_path / "part-3.parquet"), 4]


def test_text_in_a_csv_stays_text(tmp_path):
    frame = pd.DataFrame(X[:3, :2], pd.Index(["=1+1", "@x", "a,b"], name="-id"), ["=a", "b"])
    write(fit(frame).reconstruct(frame), tmp_path / "a.csv")
    table = pd.read_csv(tmp_path / "a.csv")
    assert list(table) == ["'-id", "'=a", "b"] and list(table["'-id"]) == ["'=1+1", "'@x", "a,b"]


def test_dates_and_arrays(tmp_path):
    scores = fit(DATA, **FIT).transform(DATA.chunk(time=7))
    for name in ("s.npy", "s.parquet"):
        write(scores, tmp_path / name)
    assert_array_equal(np.load(tmp_path / "s.npy"), scores)
    assert_array_equal(pd.read_parquet(tmp_path / "s.parquet")["time"], DATA.time)


def test_a_geotiff_has_a_band_for_each_mode(cli):
    bands = X.T.reshape(5, 6, 10).copy()
    bands[:, 0, 0] = -9
    geotiff("scene.tif", bands, nodata=-9)
    cli(
        "fit",
        "scene.tif",
        "m",
        "--feature-dims",
        "band",
        "--n-components",
        3,
        "--scores",
        "pcs.tif",
    )
    cli("transform", "m", "scene.tif", "pcs.nc")
    with rasterio.open("scene.tif") as scene, rasterio.open("pcs.tif") as pcs:
        assert (pcs.crs, pcs.transform, pcs.descriptions[2]) == (
            scene.crs,
            scene.transform,
            "mode 3",
        )
        assert np.isnan(pcs.nodata) and np.isnan(pcs.read()[:, 0, 0]).all()
        assert_allclose(
            abs(pcs.read().reshape(3, -1)[:, 1:]), abs(svd_pca(X[1:])[2].T[:3]), atol=1e-9
        )
    assert xr.load_dataset("pcs.nc")["scores"].dims == ("mode", "y", "x")


def test_scores_join_an_anndata(cli):
    cells = anndata.AnnData(X, pd.DataFrame({"n": 1}, [f"c{i}" for i in range(60)]))
    cells.write_h5ad("a.h5ad")
    cli("fit", "a.h5ad", "m", "--n-components", 2, "--scores", "a.h5ad")
    scores, after = load("m").transform(cells), anndata.read_h5ad("a.h5ad")
    assert_allclose(after.obsm["X_pca"], scores)
    assert_array_equal(after.X, X)
    assert "has obsm['X_pca']" in cli("transform", "m", "a.h5ad", "a.h5ad", status=2).err
    write(scores[::-1], cells)
    write(scores, "new.h5ad")
    assert_array_equal(cells.obsm["X_pca"], anndata.read_h5ad("new.h5ad").obsm["X_pca"])


@pytest.mark.parametrize("has_attributes", [True, False])
def test_only_our_own_untouched_file_is_replaced(has_attributes, tmp_path, monkeypatch):
    if not has_attributes:
        monkeypatch.delattr("os.setxattr", raising=False)
    scores, path = fit(X).transform(X), tmp_path / "s.csv"
    write(scores, path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(scores, path)
    write(scores[:9], path, overwrite=True)
    assert len(pd.read_csv(path)) == 9
    path.write_text(path.read_text() + "my notes")
    with pytest.raises(FileExistsError, match="never replaced"):
        write(scores, path, overwrite=True)


def test_what_cannot_be_written_is_refused_before_the_read(cli, tmp_path, monkeypatch):
    DATA.to_netcdf("a.nc")
    monkeypatch.setattr("streampca._api.functions.fit_data", None)
    for outputs, cause in (
        (["m", "--scores", "s.xlsx"], "as .xlsx"),
        (["m.csv"], "as .csv"),
        (["m", "--scores", "s.tif"], "bands of one map"),
    ):
        assert cause in cli("fit", "a.nc", *outputs, "--sample-dims", "time", status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["a.nc"]


def test_a_model_as_one_netcdf_file(cli, tmp_path):
    model = fit(DATA.to_dataset(), **FIT, groupby="time.season", detrend="time", harmonics=1)
    model.save("zarr")
    (tmp_path / "zarr").rename("m.nc")  # As the first release would have saved it.
    xr.testing.assert_identical(load("m.nc").patterns, model.patterns)
    model.save("m.nc", overwrite=True)
    model.save("m.nc", overwrite=True)
    assert (tmp_path / "m.nc").is_file()
    xr.testing.assert_identical(load("m.nc").transform(DATA), model.transform(DATA))
    with netCDF4.Dataset("m.nc", "a") as file:
        file["explained_variance"][0] = 1
    with pytest.raises(FormatError, match="damaged"):
        load("m.nc")
    accumulate(DATA, sample_dims="time").save("part.nc")
    assert "48 samples" in cli("fit", "part.nc", "n.nc").out


def test_export(cli):
    model = fit(DATA, **FIT)
    model.save("m.nc")
    cli("export", "m.nc", "maps.nc", "--what", "covariance_maps,patterns", "--varimax", 2)
    assert_allclose(xr.load_dataset("maps.nc")["patterns"], model.varimax(2).patterns)
    cli("export", "m.nc", "variances.csv", "--what", "variances")
    assert_allclose(pd.read_csv("variances.csv")["explained_variance"], model.explained_variance)
    cli("export", "m.nc", "maps.tif")
    with rasterio.open("maps.tif") as maps:
        assert maps.crs == "EPSG:4326"
        assert_allclose(maps.read(), model.patterns[:, ::-1])


def test_affine():
    model = fit(DATA, **FIT, standardize=True, feature_weights="coslat")
    for each in (model, model.varimax(2)):
        matrix, offset = each.affine()
        assert_allclose(
            DATA.fillna(0).values.reshape(48, -1) @ matrix + offset, each.transform(DATA), atol=1e-9
        )
    with pytest.raises(PlanError, match="needs 'time.month'"):
        fit(DATA, **FIT, groupby="time.month").affine()


@pytest.mark.parametrize("missing", ["raise", "iterate"])
def test_diagnostics(missing):
    variance, _, scores = svd_pca(live(DATA), standardize=True)
    model, data = fit(DATA, **FIT, standardize=True, missing=missing), DATA.copy()
    data[0], data[1, 3, 3] = np.nan, np.nan
    found = model.diagnostics(data.chunk(time=9, lat=2))
    assert found["spe"].chunks is not None
    assert_allclose(found["spe"][2:], (scores[2:, 3:] ** 2).sum(axis=1))
    assert_allclose(found["t2"][2:], scores[2:, :3] ** 2 @ (1 / variance[:3]))
    assert list(found["spe"][:2].isnull()) == [True, missing == "raise"]
