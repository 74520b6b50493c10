"""A model remembers how it was used, and refuses data that is plainly of another kind."""

import json
import warnings
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
import zarr
from helpers import ROOT, assert_up_to_sign, assert_variances, decaying, field, live, svd_pca
from numpy.testing import assert_allclose

from streampca import LayoutError, accumulate, fit, load, merge, open_data, write
from streampca._labels.units import differ

X = decaying(40, 6, offset=5)
DATA = field()
MODEL = fit(DATA, sample_dims="time", n_components=2)
STEPS = ["normalize_total", "log1p"]


def test_commands_and_python_follow_nodata(cli):
    gappy = np.where(np.arange(240).reshape(40, 6) % 17 == 0, -1, X)
    np.save("x.npy", gappy)
    cli("fit", "x.npy", "m.nc", "--nodata", -1, "--missing", "fill_mean")
    cli("transform", "m.nc", "x.npy", "s.npy", "--missing", "fill_mean")
    model, with_nan = load("m.nc"), np.where(gappy == -1, np.nan, gappy)
    filled = np.where(gappy == -1, np.nanmean(with_nan, axis=0), gappy)
    assert_up_to_sign(np.load("s.npy").T, svd_pca(filled)[2].T, 1e-9)
    for data in (gappy, open_data("x.npy"), with_nan):
        assert_allclose(model.transform(data, missing="fill_mean"), np.load("s.npy"), atol=1e-12)
    cli("transform", "m.nc", "x.npy", "told.npy", "--nodata", "nan")
    assert_allclose(np.load("told.npy"), (gappy - model.mean.values) @ model.components.values.T)
    assert "opened with     nodata -1" in cli("info", "m.nc").out


def test_commands_follow_the_options_of_a_table(cli):
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(id=range(40), price=X[:, 0] ** 2)
    frame.to_csv("t.csv", sep=";", index=False)
    frame.drop(columns=["id", "price"]).to_parquet("new.parquet")
    options = ("--id-column", "id", "--exclude", "price", "--csv-options", "sep=;")
    cli("fit", "t.csv", "m.nc", *options, "--n-components", 2)
    for i, source in enumerate(("t.csv", "new.parquet")):
        cli("transform", "m.nc", source, f"{i}.csv")
        scores = pd.read_csv(f"{i}.csv")
        assert_up_to_sign(scores[["mode_1", "mode_2"]].T, svd_pca(X)[2].T[:2], 1e-9)
    assert list(pd.read_csv("0.csv")["id"]) == list(range(40))


def test_absent_chunks_are_accepted_of_the_fitted_store_alone(cli):
    for name in ("a.zarr", "b.zarr"):
        zarr.create_array(name, data=X * (np.arange(40) >= 10)[:, None], chunks=(10, 6))
    cli("fit", "a.zarr", "m.nc", "--absent-chunks", "ignore")
    cli("transform", "m.nc", "a.zarr", "s.npy")
    assert "absent" in cli("transform", "m.nc", "b.zarr", "t.npy", status=2).err


def test_whitening_is_remembered(cli):
    np.save("x.npy", X)
    cli("fit", "x.npy", "m.nc", "--whiten", "--scores", "corpus.npy")
    cli("transform", "m.nc", "x.npy", "queries.npy")
    cli("transform", "m.nc", "x.npy", "plain.npy", "--no-whiten")
    variance, _, scores = svd_pca(X)
    model, corpus = load("m.nc"), np.load("corpus.npy")
    assert_up_to_sign(corpus.T, (scores / np.sqrt(variance)).T, 1e-9)
    assert_up_to_sign(np.load("plain.npy").T, scores.T, 1e-9)
    matrix, offset = model.affine()
    for same in (np.load("queries.npy"), model.transform(X), X @ matrix + offset):
        assert_allclose(same, corpus, atol=1e-9)
    for given in (corpus, model.transform(X), model.transform(X, whiten=False)):
        assert_allclose(model.inverse_transform(given), X)
    assert json.loads(cli("info", "m.nc", "--json").out)["whiten"] is True


def test_all_that_was_said_reaches_info_and_the_report(cli):
    data = DATA.assign_attrs(valid_max=400.0).copy()
    data[:, 4] = 999
    xr.Dataset({"sst": data, "flag": ("time", np.ones(48))}).to_netcdf("a.nc")
    with warnings.catch_warnings(action="ignore"):
        cli("fit", "a.nc", "m.nc", "--sample-dims", "time", "--report", "m.html")
        cli("accumulate", "a.nc", "s.zarr", "--sample-dims", "time")
        cli("fit", "s.zarr", "again.nc")
    texts = [cli("info", name).out for name in ("m.nc", "s.zarr", "again.nc")]
    for text in (*texts, Path("m.html").read_text(encoding="utf-8")):
        assert "for the data, and left out" in text and "above 400, outside its valid_range" in text
    told = json.loads(cli("info", "m.nc", "--json").out)
    assert told["input"]["sst"]["range"] == "above 400" and "'flag'" in told["warnings"][0]


def test_a_range_that_the_fit_ignored(tmp_path):
    DATA.assign_attrs(valid_max=280.0).to_netcdf(tmp_path / "a.nc")
    model = fit(open_data(tmp_path / "a.nc", valid_range=False), sample_dims="time", n_components=2)
    assert_allclose(model.transform(xr.load_dataarray(tmp_path / "a.nc")), MODEL.transform(DATA))
    with pytest.raises(LayoutError, match="opened with valid_range=False"):
        model.transform(open_data(tmp_path / "a.nc"))


@pytest.mark.parametrize(
    ("a", "b"),
    [("K", "Kelvin"), ("degC", "degrees_Celsius"), ("m/s", "m s**-1"), ("kg/m2/s", "kg m-2 s-1")],
)
def test_spellings_of_one_unit_agree(a, b):
    assert not differ(a, b) and differ(a, "mm/day") and differ(b, "hPa") and not differ(a, None)


def test_other_units_are_refused(tmp_path):
    celsius = (DATA - 273.15).assign_attrs(units="degC")
    rooted = fit(DATA, sample_dims="time", preprocess="sqrt")
    for use in (MODEL.transform, MODEL.reconstruct, MODEL.diagnostics, rooted.transform):
        with pytest.raises(LayoutError, match="'degC', but was fitted in 'K'"):
            use(celsius)
    with warnings.catch_warnings(action="error"):
        assert_allclose(MODEL.transform(DATA.assign_attrs(units="kelvin")), MODEL.transform(DATA))
    old = load(ROOT / "tests/golden/v1/model.zarr")
    with pytest.raises(LayoutError, match="but was fitted in"):
        old.transform(xr.load_dataarray(ROOT / "tests/golden/v1/data.nc").assign_attrs(units="F"))


def test_anomalies_on_a_model_of_values():
    model = fit(DATA.assign_attrs(long_name="SST"), sample_dims="time", n_components=2)
    anomalies = DATA - DATA.mean("time")
    with pytest.raises(LayoutError, match="holds anomalies.*fitted on absolute values"):
        model.transform(anomalies.assign_attrs(long_name="SST anomaly"))
    with pytest.warns(UserWarning, match="over 20 standard deviations"):  # They are its scores.
        scores = model.transform(anomalies.chunk(time=9)).compute()
    assert_allclose(scores, ((anomalies - model.mean) * model.components).sum(["lat", "lon"]))


def test_what_is_left_out_or_joined_is_said_and_changes_no_number(tmp_path):
    data = field()
    expected = svd_pca(live(data))[0]
    with pytest.warns(UserWarning, match="Left out 'depth', which do not vary"):
        model = fit(data.to_dataset().assign(depth=data[0].drop_vars("time")), sample_dims="time")
    assert_variances(model, expected)
    assert "Left out 'depth'" in str(model)

    for run, part in enumerate((data[:20], data[20:])):
        part.assign_coords(run=run).to_netcdf(tmp_path / f"{run}.nc")
    with pytest.warns(UserWarning, match="files that differ in 'run'"):
        model = fit(open_data(f"{tmp_path}/*.nc"), sample_dims="time")
    assert_variances(model, expected)
    assert "differ in 'run'" in str(model)

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["labels"] = live(data), np.arange(len(data))
    with pytest.warns(UserWarning, match="Took 'x' for the data, and left out 'labels'"):
        assert_variances(fit(open_data(tmp_path / "a.h5")), expected)
    with pytest.warns(UserWarning, match=r"iter\(batches\)"):
        assert_variances(fit(list(data.values), sample_dims=0), expected)


def test_another_domain_of_the_same_size():
    mesh = xr.DataArray(X, {"lat": ("cell", np.arange(6.0) * 9)}, ("time", "cell"))
    model = fit(mesh)
    renamed = mesh.rename(lat="latitude")
    assert_allclose(model.transform(renamed), model.transform(mesh))
    with pytest.raises(LayoutError, match="'latitude' has other values than 'lat'"):
        model.transform(renamed.assign_coords(latitude=-renamed["latitude"]))
    with pytest.warns(UserWarning, match="no labels along 'cell'"):
        assert_allclose(model.transform(mesh.drop_vars("lat")), model.transform(mesh))


class TestCells:
    def cells(self, logged=False, marked=False):
        counts = np.random.default_rng(0).poisson(2, (30, 12)).astype("f4")
        values = np.log1p(counts / counts.sum(1, keepdims=True) * 1e4) if logged else counts
        cells = anndata.AnnData(scipy.sparse.csr_matrix(values), layers={"counts": counts})
        cells.var["kept"] = np.arange(12) < 5
        cells.uns = {"log1p": {}} if marked else {}
        return cells

    def test_cut_to_the_fitted_genes(self):
        model = fit(self.cells(), preprocess=STEPS, select={"kept": True})
        with pytest.raises(LayoutError, match="normalised over 12 entries.*Pass it whole"):
            model.transform(self.cells()[:, :5].copy())

    @pytest.mark.parametrize("marked", [True, False])
    def test_logged_where_counts_were_fitted_and_the_reverse(self, marked, tmp_path):
        logged = self.cells(True, marked)
        logged.write_h5ad(tmp_path / "c.h5ad")
        for data in (logged, open_data(tmp_path / "c.h5ad")):
            with pytest.raises(LayoutError, match="logged.*fitted on raw counts"):
                fit(self.cells(), preprocess=STEPS).transform(data)
            with pytest.raises(LayoutError, match="hold raw counts"):
                fit(data).transform(self.cells())

    def test_a_fit_does_not_log_twice_and_transform_finds_the_layer(self, cli):
        (logged := self.cells(True, True)).write_h5ad("c.h5ad")
        steps = ("--preprocess", ",".join(STEPS), "--n-components", 2)
        assert "logged already" in cli("fit", "c.h5ad", "m.nc", *steps, status=2).err
        cli("fit", "c.h5ad", "m.nc", *steps, "--variables", "layers/counts")
        cli("transform", "m.nc", "c.h5ad", "s.npy")
        assert_up_to_sign(np.load("s.npy").T, svd_pca(logged.X.toarray())[2].T[:2], 1e-4)

    def test_scores_of_numbered_cells_go_to_no_others(self, tmp_path):
        cells, others = self.cells(), self.cells(logged=True)
        scores = fit(cells).transform(cells)
        with pytest.raises(LayoutError, match="cells"):
            write(scores, others)
        write(scores, cells)
        assert_allclose(cells.obsm["X_pca"], scores)


def test_parts_merge_only_if_they_were_read_alike(tmp_path):
    first = accumulate(DATA[:9], sample_dims="time", preprocess="sqrt")
    rest = DATA[9:].assign_attrs(units="kelvin")
    assert merge([first, accumulate(rest, sample_dims="time", preprocess="sqrt")]).count == 48
    with pytest.raises(LayoutError, match="differ in units"):
        merge(
            [
                first,
                accumulate(rest.assign_attrs(units="degC"), sample_dims="time", preprocess="sqrt"),
            ]
        )


def test_scores_of_samples_with_text_labels_come_from_the_gram_solver(cli):
    wide = decaying(20, 300)
    pd.DataFrame(wide).add_prefix("x").assign(group=["ill", "well"] * 10).to_csv(
        "t.csv", index=False
    )
    with pytest.warns(UserWarning, match="Left out"):
        open_data("t.csv")
    cli("fit", "t.csv", "m.nc", "--n-components", 2, "--solver", "gram", "--scores", "s.csv")
    scores = pd.read_csv("s.csv")
    assert list(scores["group"][:2]) == ["ill", "well"]
    assert_up_to_sign(scores[["mode_1", "mode_2"]].T, svd_pca(wide)[2].T[:2], 1e-9)
