"""The command line."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import assert_variances, command, field, live, svd_pca, to_zarr
from numpy.testing import assert_allclose

from streampca import fit, load, open_data
from streampca._cli.settings import COMMANDS

DATA = field()
FIT = ("fit", "data.zarr", "model.zarr", "--sample-dims", "time")


@pytest.fixture(autouse=True)
def data(tmp_path):
    to_zarr(DATA, tmp_path / "data.zarr", time=10)


def test_fit_transform_reconstruct_and_info(cli):
    printed = cli(*FIT, "--n-components", 3)
    model = load("model.zarr")
    assert_variances(model, svd_pca(live(DATA))[0])
    assert "100%" in printed.err and "B/s" in printed.err and "cumulative" in printed.out

    assert (
        cli("transform", "model.zarr", "data.zarr", "scores.zarr", "--whiten", "--no-progress").err
        == ""
    )
    xr.testing.assert_allclose(
        xr.open_zarr("scores.zarr")["scores"], model.transform(DATA, whiten=True)
    )
    cli("transform", "model.zarr", "data.zarr", "scores.zarr", "--varimax", 2, "--overwrite")
    assert_allclose(open_data("scores.zarr"), model.varimax(2).transform(DATA))
    cli("reconstruct", "model.zarr", "data.zarr", "smooth.nc", "--modes", 2)
    xr.testing.assert_allclose(xr.load_dataarray("smooth.nc"), model.truncate(2).reconstruct(DATA))

    assert cli("info", "model.zarr").out == printed.out
    info = json.loads(cli("info", "model.zarr", "--json").out)
    assert (info["version"], info["explained_variance"]) == (
        1,
        model.explained_variance.values.tolist(),
    )


def test_plan_prints_json(cli):
    planned = json.loads(
        cli("plan", "data.zarr", "--sample-dims", "time", "--json", "--memory-limit", "8 GiB").out
    )
    assert (planned["solver"], planned["bytes_read"], planned["memory_limit"]) == (
        "covariance",
        DATA.nbytes,
        8 << 30,
    )


@pytest.mark.slow
def test_a_whole_analysis_with_labels_and_weights_from_files(cli):
    area = (DATA.lat + 61) * (DATA.lon + 1)
    dataset = xr.Dataset(
        {
            "a": DATA,
            "b": DATA[::-1].assign_coords(time=DATA.time) * 3,
            "area": area,
            "batch": ("time", np.arange(48) % 3),
        }
    )
    dataset.to_netcdf("all.nc")
    np.save("area.npy", area)
    options = {"sample_dims": "time", "groupby": "batch", "detrend": "time", "standardize": True}
    expected = fit(dataset, feature_weights="area", **options)
    flags = [
        "--variables",
        "a,b",
        "--sample-dims",
        "time",
        "--groupby",
        "batch",
        "--detrend",
        "time",
        "--standardize",
        "--overwrite",
        "--n-components",
        3,
    ]
    for weights in ("area", "all.nc:area", "area.npy"):
        cli("fit", "all.nc", "model.zarr", *flags, "--feature-weights", weights)
        assert_variances(load("model.zarr"), expected.explained_variance.values)
    cli("transform", "model.zarr", "all.nc", "scores.zarr")
    assert_allclose(open_data("scores.zarr"), expected.transform(dataset)[:, :3], atol=1e-9)


@pytest.mark.parametrize("source", ["data.zarr", "data.npy"])
@pytest.mark.slow
def test_a_job_array_merges_to_the_whole(source, cli):
    np.save("data.npy", DATA.values)
    for i in (1, 2, 3):
        cli("accumulate", source, f"part{i}.zarr", "--sample-dims", 0, "--part", f"{i}/3")
    assert "48 samples" in cli("merge", "part*.zarr", "total.zarr").out
    cli("fit", "total.zarr", "model.zarr", "--n-components", 2)
    assert_variances(load("model.zarr"), svd_pca(live(DATA))[0])
    assert "share samples" in cli("merge", "total.zarr", "part2.zarr", "twice.zarr", status=2).err
    assert json.loads(cli("info", "total.zarr", "--json").out)["kind"] == "statistics"


def test_negative_sentinels(cli):
    np.save("data.npy", DATA.fillna(np.finfo("f4").min).astype("f4").values)
    assert (
        "2 features with no values"
        in cli(
            "fit",
            "data.npy",
            "m",
            "--sample-dims",
            0,
            "--nodata",
            "-3.4028235e38",
            -9999,
            "--n-components",
            1,
        ).out
    )


@pytest.mark.parametrize(
    "arguments, text",
    [
        (("fit", "absent.zarr", "model.zarr"), "does not exist"),
        ((*FIT, "--variable", "ssst"), "Did you mean 'sst'"),
        ((*FIT, "--n-components", "many"), "whole number"),
        ((*FIT, "--workers", 2, "--scheduler", "tcp://127.0.0.1:1"), "not both"),
        ((*FIT, "--scores", "model.zarr"), "overlap"),
        ((*FIT, "--scores", "data.zarr/zarr.json/x"), "inside the input"),
        ((*FIT, "--storage-options", "secret"), "KEY=VALUE"),
        (("fit", "data.zarr", "data.zarr", "--sample-dims", "time", "--overwrite"), "the input"),
        (("fit", "data.zarr", ".", "--sample-dims", "time", "--overwrite"), "the input"),
        (("transform", "data.zarr", "data.zarr", "out"), "not a streampca model"),
        (("run", "absent.yaml"), "Cannot read the config"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(arguments, text, cli):
    before = sorted(Path().rglob("*"))
    [message] = cli(*arguments, status=2).err.splitlines()
    assert text in message
    assert sorted(Path().rglob("*")) == before


def test_an_output_that_cannot_be_written_is_found_before_the_pass(cli):
    Path("data.zarr/sst/c/0/0/0").write_bytes(b"a read would fail here")
    Path("file").touch()
    for flag in ("--scores", "--checkpoint", "--report"):
        assert "Cannot write" in cli(*FIT, flag, "file/out", status=2).err
    assert "Cannot write" in cli("fit", "data.zarr", "file/model", status=2).err


@pytest.mark.slow
def test_a_real_limit_on_file_size_leaves_the_model_whole(cli):
    import resource

    cli(*FIT, "--n-components", 2)
    done = command(
        *FIT,
        "--overwrite",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)),
    )
    assert (
        done.returncode == 2 and "File too large" in done.stderr and "Traceback" not in done.stderr
    )
    assert len(load("model.zarr").explained_variance) == 2


def test_the_demo_recovers_its_modes(cli):
    rows = [line.split() for line in cli("demo", "--size", "30MB").out.splitlines()[-4:]]
    _, planted, found, pattern, score = np.array(rows, float).T
    assert_allclose(found, planted, rtol=0.1)
    assert pattern.min() > 0.99 and score.min() > 0.98
    assert [path.name for path in Path().iterdir()] == ["data.zarr"]


def test_help_imports_nothing_heavy():
    code = (
        "import sys, streampca._cli.main as m; m.parser(); print({'numpy', 'dask', 'xarray'} & "
        "set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("name", [*COMMANDS, "run"])
@pytest.mark.slow
def test_the_example_in_each_help_parses(name):
    import shlex

    from streampca._cli.main import parser

    example = command(name, "--help").stdout.partition("example: streampca")[2]
    assert parser().parse_args(shlex.split(example.replace("-\n", "-"))).command == name


@pytest.mark.slow
def test_output_survives_an_ascii_locale(tmp_path):
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = command("plan", tmp_path / "data.zarr", "--sample-dims", "time", env=ascii_only)
    assert done.returncode == 0 and "48 samples ? 30 features" in done.stdout


def test_a_table_with_several_candidates_is_told_its_column_once(cli):
    vectors = np.random.default_rng(0).standard_normal((20, 4))
    pd.DataFrame({"id": range(20), "vector": list(vectors)}).to_parquet("table.parquet")
    cli("fit", "table.parquet", "model.zarr", "--variable", "vector")
    cli("transform", "model.zarr", "table.parquet", "scores.zarr")
    assert_allclose(open_data("scores.zarr"), fit(vectors).transform(vectors))


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_transform_keeps_the_ids_that_the_fit_was_given(suffix, cli):
    x = np.random.default_rng(0).random((9, 3))
    frame = pd.DataFrame({"vector": list(x)} if suffix == "parquet" else dict(zip("abc", x.T)))
    for name, table in (("with", frame.assign(doc=range(100, 109))), ("without", frame)):
        getattr(table, f"to_{suffix}")(f"{name}.{suffix}", index=False)
    cli("fit", f"with.{suffix}", "model", "--id-column", "doc", "--scores", "first.csv")
    assert "warning" not in cli("transform", "model", f"with.{suffix}", "again.csv").err
    cli("transform", "model", f"without.{suffix}", "bare.csv")
    first, again, bare = (pd.read_csv(f"{name}.csv") for name in ("first", "again", "bare"))
    assert again["doc"].tolist() == list(range(100, 109))
    for each in (again, bare):
        np.testing.assert_allclose(each.iloc[:, -3:], first.iloc[:, -3:], atol=1e-12)


def test_advice_can_be_pasted_into_the_command(cli):
    values = np.random.default_rng(0).random((3, 5, 4))
    values[1, 2, 2] = np.nan
    Path("solver=x").mkdir()
    xr.DataArray(values, dims=("band", "y", "x"), name="a").to_netcdf("solver=x/a.nc")
    words = ["fit", "solver=x/a.nc", "model"]
    for advice in ("--feature-dims band", "--missing drop_samples"):
        assert advice in cli(*words, status=2).err
        words += advice.split()
    cli(*words)
    assert "solver=x/b.nc" in cli("fit", "solver=x/b.nc", "other", status=2).err
