"""What a table's user takes away: pictures, vectors, the affine map, and files that read back."""

import re

import faiss
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import xarray as xr
from helpers import decaying, field, svd_pca
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris

from streampca import LayoutError, PlanError, fit, open_data, regress, write

pytestmark = pytest.mark.filterwarnings("ignore:Left out the columns")
IRIS = load_iris(as_frame=True)
FLOWERS = IRIS.data.assign(species=IRIS.target_names[IRIS.target])
X = decaying(60, 8, offset=2, dtype="f4")


@pytest.fixture(autouse=True)
def closing_figures():
    yield
    plt.close("all")


def test_the_biplot_has_correlations_for_arrows_and_a_colour_for_each_class():
    model = fit(FLOWERS, standardize=True)
    scores = model.transform(FLOWERS)
    axes = model.plot_biplot(scores, color="species").axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("mode 1 (73.0%)", "mode 2 (22.9%)")
    assert [x.get_text() for x in axes.get_legend().get_texts()] == list(IRIS.target_names)
    points = np.vstack([each.get_offsets() for each in axes.collections])
    assert_allclose(points, (scores / scores.std("sample", ddof=1))[:, :2])
    tips = np.array([x.xy for x in axes.texts if getattr(x, "arrow_patch", None)])
    correlations = np.corrcoef(IRIS.data.T, points.T)[:4, 4:]
    correlations = correlations[np.argsort(-np.hypot(*correlations.T))]
    assert_allclose(tips / abs(tips).max(), correlations / abs(correlations).max())
    assert set(IRIS.data) <= {text.get_text() for text in axes.texts}


def test_scores_are_coloured_by_classes_quantities_or_date_parts():
    frame = FLOWERS.assign(odd=["_a", "$b$", None] * 50, size=np.arange(150.0)).set_axis(
        range(1, 151)
    )
    data = open_data(frame, exclude=["odd", "size"])
    model = fit(data)
    scores = model.transform(data)
    assert model.plot_scores(scores, 2).axes[0].get_ylabel() == "mode 2 (5.3%)"
    legend = model.plot_scores(scores, 2, color="odd").axes[0].get_legend()
    assert [x.get_text() for x in legend.get_texts()] == ["$b$", "_a", "no label"]
    assert model.plot_scores(scores, 2, color="size").axes[1].get_ylabel() == "size"
    assert model.plot_scores(scores, 1, color="species").axes[0].get_ylabel() == "samples"
    with pytest.raises(LayoutError, match="Did you mean 'species'"):
        model.plot_scores(scores, color="specie")
    with pytest.raises(PlanError, match="two of the model's 4 modes"):
        model.plot_biplot(scores, modes=(1, 5))
    model = fit(field(), sample_dims="time", n_components=2)
    axes = model.plot_biplot(model.transform(field()), color="time.season").axes[0]
    assert len(axes.collections) == 4


def test_of_many_samples_a_random_few_are_drawn():
    x = np.random.default_rng(0).standard_normal((200_000, 2))
    data = xr.DataArray(x, {"side": ("n", ["a", "b"] * 100_000)}, ("n", "x")).chunk(n=50_000)
    model = fit(data)
    axes = model.plot_scores(model.transform(data), color="side").axes[0]
    assert_allclose([len(each.get_offsets()) for each in axes.collections], 10_000, rtol=0.03)
    assert axes.texts[0].get_text() == "20,000 of 200,000 samples"


@pytest.mark.slow
def test_a_tables_report(cli, tmp_path):
    FLOWERS.to_csv("iris.csv")
    cli("fit", "iris.csv", "m.nc", "--standardize", "--report", "a.html", "--scores", "s.csv")
    cli("report", "m.nc", "--scores", "s.csv", "--color", "species", "--report", "b.html")
    for name in ("a.html", "b.html"):
        page = (tmp_path / name).read_text()
        assert page.count("<img") == 4 and "Biplot" in page
        assert "map" not in re.sub('base64,[^"]*', "", page).replace(str(tmp_path), "").lower()
        assert "<td>sepal length (cm)</td><td>0.521</td>" in page  # As R's prcomp has it.
    told = cli("fit", "iris.csv", "n.nc", "--report", "c.html", "--color", "kind", status=2).err
    assert "needs the coordinate 'kind'" in told and not (tmp_path / "n.nc").exists()


def test_scores_as_a_column_of_vectors(cli):
    pq.write_table(pa.table({"id": [f"d{i}" for i in range(60)], "emb": list(X)}), "e.parquet")
    words = ("--id-column", "id", "--n-components", 3, "--whiten", "--vector-column", "v")
    cli("fit", "e.parquet", "m.nc", *words, "--scores", "s.parquet")
    table = pq.read_table("s.parquet")
    assert table.schema.names == ["id", "v"] and table["v"].type == pa.list_(pa.float32(), 3)
    assert_allclose(np.cov(np.array(table["v"].to_pylist()).T), np.eye(3), atol=1e-5)
    told = cli("fit", "e.parquet", "n.nc", *words, "--scores", "s.csv", status=2).err
    assert "vector_column is for Parquet" in told
    with pytest.raises(LayoutError, match="takes one array"):
        write(fit(X).mean, "mean.parquet", vector_column="v")


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
@pytest.mark.parametrize("whiten", [False, True])
def test_faiss_gets_our_scores_from_the_affine_map(suffix, whiten, cli):
    model = fit(X, n_components=3, preprocess="l2", standardize=True)
    model.save("m.nc")
    told = cli("export", "m.nc", f"a.{suffix}", "--what", "affine", *["--whiten"] * whiten).err
    assert "have been through 'l2'" in told
    stored = (np.load if suffix == "npz" else safetensors.numpy.load_file)(f"a.{suffix}")
    assert_array_equal(stored["W"], model.affine(whiten=whiten)[0])
    linear = faiss.LinearTransform(8, 3, True)
    faiss.copy_array_to_vector(stored["W"].T.astype("f4").ravel(), linear.A)
    faiss.copy_array_to_vector(stored["b"].astype("f4"), linear.b)
    linear.is_trained = True
    found = linear.apply(faiss.NormalizationTransform(8).apply(X))
    assert_allclose(found, model.transform(X, whiten=whiten), atol=1e-4)


@pytest.mark.parametrize("suffix", ["zarr", "nc", "csv", "parquet", "npy", "safetensors", "npz"])
@pytest.mark.parametrize("whiten", ["--whiten", "--no-whiten"])
def test_an_archive_is_rebuilt_from_its_scores(suffix, whiten, cli):
    data = field().fillna(0)
    data.to_netcdf("f.nc")
    cli(
        "fit",
        "f.nc",
        "m.nc",
        "--sample-dims",
        "time",
        "--n-components",
        3,
        whiten,
        "--scores",
        f"s.{suffix}",
    )
    cli("reconstruct", "m.nc", f"s.{suffix}", "back.nc", "--modes", 2)
    x = data.values.reshape(len(data), -1)
    basis = svd_pca(x)[1][:2]
    back = xr.load_dataarray("back.nc")
    assert back.dims == data.dims
    assert_allclose(
        back.values.reshape(x.shape), (x - x.mean(0)) @ basis.T @ basis + x.mean(0), atol=1e-9
    )
    if suffix not in ("npy", "npz", "safetensors"):
        assert_array_equal(back["time"], data["time"])


def test_scores_of_several_sample_dims_come_back_from_a_table(tmp_path):
    data = field().fillna(0).isel(lat=slice(None, None, -1))
    model = fit(data, sample_dims=["lat", "lon"], n_components=3)
    write(model.transform(data), tmp_path / "s.csv")
    with pytest.warns(UserWarning, match="'lat', 'lon' for labels"):
        back = model.inverse_transform(open_data(tmp_path / "s.csv"))
    xr.testing.assert_allclose(back.compute(), model.reconstruct(data))


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d.%m.%Y"])
def test_a_table_is_an_index_for_regress(spelling, tmp_path):
    data = field().fillna(0)
    index = data[:, 1, 1].drop_vars(["lat", "lon"])
    table = pd.DataFrame({"Datum": index.time.dt.strftime(spelling), "nino": index})
    table[::-1].to_csv(tmp_path / "i.csv", index=False, sep=";", decimal=",")
    found = regress(data, open_data(tmp_path / "i.csv"), sample_dims="time")["slope"]
    assert_allclose(found.squeeze(), regress(data, index, sample_dims="time")["slope"])
