"""Saving, loading and writing."""

import errno
import json
import os

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import field, live, to_zarr
from numpy.testing import assert_allclose
from zarr.storage import MemoryStore

from streampca import FormatError, StreamPCAError, fit, load, open_data, write

DATA = field()
MODEL = fit(DATA, sample_dims="time", n_components=3)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def awkward_cases():
    hostile = DATA.rename(lat="components", lon="a/b").assign_coords(
        mean=1.5, group=("components", list("vwxyz"))
    )
    yield (
        hostile.assign_attrs(flags=np.arange(3), odd=np.nan),
        {"groupby": "time.season", "detrend": "time"},
    )
    yield (
        xr.Dataset(
            {
                "variance": DATA,
                "mean": DATA * 2,
                "../up": DATA[:, 2, 2].drop_vars(["lat", "lon"]) ** 2,
            }
        ),
        {"standardize": True},
    )
    yield DATA.stack(cell=["lat", "lon"]), {"solver": "randomized", "feature_weights": "coslat"}
    yield (
        DATA.assign_coords(
            lon=pd.to_timedelta(range(6), "D"), lat=pd.date_range("2000", periods=5)
        ),
        {},
    )
    yield DATA.assign_coords(lon=xr.date_range("0001", periods=6, calendar="360_day")), {}
    yield DATA.assign_coords(lon=("lon", np.arange(6), {"units": "days since 2000-01-01"})), {}
    yield DATA.drop_vars(["lat", "lon"]).rename(None), {"missing": "fill_mean"}


@pytest.mark.parametrize("data, options", list(awkward_cases()))
@pytest.mark.slow
def test_a_saved_model_loads_whole(data, options, tmp_path):
    model = fit(data, sample_dims="time", n_components=3, **options)
    model.save(tmp_path / "model.zarr")
    loaded = load(tmp_path / "model.zarr")
    for name in ("components", "mean", "explained_variance_ratio"):
        xr.testing.assert_equal(getattr(loaded, name), getattr(model, name))
    xr.testing.assert_equal(loaded.reconstruct(data), model.reconstruct(data))
    assert repr(loaded) == repr(model)
    assert [path.name for path in tmp_path.iterdir()] == ["model.zarr"]


def test_plain_xarray_opens_a_model(tmp_path):
    MODEL.save(tmp_path / "model.zarr")
    opened = xr.open_zarr(tmp_path / "model.zarr")
    xr.testing.assert_equal(opened["components"], MODEL.components)
    assert opened.attrs["format_version"] == 1 and opened.lat.attrs["units"] == "degrees_north"


def test_any_zarr_store_holds_a_model_and_a_result():
    models, results = MemoryStore(), MemoryStore()
    MODEL.save(models)
    MODEL.truncate(2).save(models, overwrite=True)
    write(load(models).transform(DATA.chunk(time=9)), results)
    assert_allclose(xr.open_zarr(results)["scores"], MODEL.transform(DATA)[:, :2])


@pytest.mark.parametrize("key", ["components/c/0/0/0", "mean/zarr.json", "lat/c/0", "zarr.json"])
@pytest.mark.parametrize("damage", ["remove", "cut", "flip"])
def test_a_damaged_model_is_refused(key, damage, tmp_path):
    MODEL.save(tmp_path / "model")
    path = tmp_path / "model" / key
    data = path.read_bytes()
    if damage == "remove":
        path.unlink()
    else:
        flipped = data.replace(b"raise", b"rayse") if key == "zarr.json" else data[:-1] + b"~"
        path.write_bytes(data[: len(data) // 2] if damage == "cut" else flipped)
    with pytest.raises(FormatError, match="damaged|lost its"):
        load(tmp_path / "model")


def test_newer_missing_and_foreign_models_are_refused(tmp_path):
    MODEL.save(tmp_path / "model")
    root = json.loads((tmp_path / "model/zarr.json").read_text())
    root["attributes"]["format_version"] = 4
    (tmp_path / "model/zarr.json").write_text(json.dumps(root))
    with pytest.raises(FormatError, match="version 4.*Upgrade"):
        load(tmp_path / "model")
    with pytest.raises(FormatError, match="not a streampca model"):
        load(to_zarr(DATA, tmp_path / "data.zarr"))
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load(tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize("name", ["out.zarr", "out.nc"])
def test_write_round_trips_with_fresh_encoding(name, tmp_path):
    data = DATA.convert_calendar("noleap").assign_coords(label=("time", ["é"] * 48))
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280, "_FillValue": -32768}
    data.chunk(time=7).to_zarr(
        tmp_path / "packed.zarr", encoding={"sst": packing}, consolidated=False
    )
    packed = xr.open_zarr(tmp_path / "packed.zarr", consolidated=False)["sst"].chunk(
        time=(5, 30, 13)
    )
    for result in (
        MODEL.transform(packed, whiten=True),
        MODEL.reconstruct(packed),
        MODEL.components,
    ):
        write(result, tmp_path / name, overwrite=True)
        written = xr.load_dataarray(tmp_path / name, engine="zarr" if "zarr" in name else None)
        xr.testing.assert_equal(written, result)
        xr.testing.assert_equal(open_data(tmp_path / name), result)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted([name, "packed.zarr"])


def test_write_takes_unknown_chunk_sizes_and_chunks_of_nan(tmp_path):
    import dask.array as da

    x = da.from_array(live(DATA), (10, -1))
    scores = fit(x, n_components=2).transform(x[x[:, 0] > 280])
    write(scores, tmp_path / "scores.zarr")
    assert_allclose(open_data(tmp_path / "scores.zarr"), scores.data.compute())
    write(DATA.chunk(lat=1, lon=1), tmp_path / "data.zarr")
    xr.testing.assert_equal(open_data(tmp_path / "data.zarr", absent_chunks="raise"), DATA)


@pytest.mark.parametrize("name", ["out", "out.nc"])
def test_only_our_own_outputs_are_replaced(name, tmp_path):
    out = tmp_path / name
    write(DATA.chunk(time=9), out)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(DATA, out)
    with pytest.raises(FileExistsError, match="never replaced"):
        MODEL.save(out, overwrite=True)
    for opened in (
        open_data(out),
        xr.open_dataarray(out, engine=None if out.suffix else "zarr", chunks={}),
    ):
        with pytest.raises(FileExistsError, match="the input"):
            write(MODEL.reconstruct(opened) + 1, out, overwrite=True)
    with pytest.raises(FileExistsError, match="never replaced"):
        write(DATA, tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_a_users_file_inside_an_output_protects_it(tmp_path):
    MODEL.save(tmp_path / "model")
    (tmp_path / "model" / "thesis.tex").write_text("mine")
    with pytest.raises(FileExistsError, match="thesis.tex"):
        MODEL.save(tmp_path / "model", overwrite=True)
    DATA.to_netcdf(tmp_path / "mine.nc")
    with pytest.raises(FileExistsError, match="never replaced"):
        write(DATA, tmp_path / "mine.nc", overwrite=True)


@pytest.mark.parametrize("fails_at", [0, 3, 12])
def test_a_full_disk_leaves_the_earlier_model_whole(fails_at, tmp_path, monkeypatch):
    MODEL.save(tmp_path / "model")
    before, calls = contents(tmp_path), iter(range(99))

    def fsync(descriptor):
        if next(calls) >= fails_at:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(StreamPCAError, match="No space left.*free space"):
        MODEL.truncate(1).save(tmp_path / "model", overwrite=True)
    assert contents(tmp_path) == before


def test_an_unfinished_output_never_opens(tmp_path):
    def fail(block, block_id):
        if block_id[0] == 3:
            raise ZeroDivisionError
        return block

    lazy = DATA.chunk(time=9)
    with pytest.raises(ZeroDivisionError):
        write(lazy.copy(data=lazy.data.map_blocks(fail, meta=lazy.values)), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(FileNotFoundError):
        xr.open_zarr(tmp_path / "out.partial")
    with pytest.raises(FormatError, match="not finished"):
        open_data(tmp_path / "out.partial")
    with pytest.raises(FileExistsError, match="unfinished output of another job"):
        write(lazy * 2, tmp_path / "out")
    write(lazy * 2, tmp_path / "out", overwrite=True)
    assert_allclose(open_data(tmp_path / "out"), DATA * 2)
