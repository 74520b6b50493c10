"""Outputs of one file keep in a bucket the promises that they make on a disk."""

import tempfile
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr
from helpers import assert_variances, field, live, svd_pca
from numpy.testing import assert_allclose, assert_array_equal
from test_geotiffs import ROTATED
from test_lazy_model import fit_lazily

from streampca import StreamPCAError, accumulate, fit, load, open_data, write
from streampca._locations import lock
from streampca._locations.locate import locate
from streampca._store import downloads, uploads

pytestmark = pytest.mark.slow

DATA = field()
MODEL = fit(DATA, sample_dims="time", n_components=3)
SCORES = MODEL.transform(DATA)
READERS = {
    "nc": lambda path: xr.load_dataset(path, engine="h5netcdf")["scores"].values,
    "parquet": lambda path: pd.read_parquet(path).filter(like="mode_").values,
    "csv": lambda path: pd.read_csv(path).filter(like="mode_").values,
    "tsv": lambda path: pd.read_csv(path, sep="\t").filter(like="mode_").values,
    "npy": np.load,
}


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    yield tmp_path / "tmp"
    assert not list((tmp_path / "tmp").glob("streampca*"))


@pytest.fixture
def remote(server):
    return {"storage_options": server.options}


def keys(server):
    """This server keeps no metadata, so each file has its seal beside it."""
    files = (path for path in server.folder.rglob("*") if path.is_file())
    names = (path.relative_to(server.folder).as_posix() for path in files)
    return {name for name in names if not name.endswith(".streampca_seal")}


def unreadable(like):
    def fail(block):
        raise AssertionError("The long pass began.")

    return like.copy(data=like.chunk().data.map_blocks(fail, meta=like.values))


@pytest.mark.parametrize("suffix", READERS)
def test_each_format_is_read_by_its_own_library_and_replaced_when_asked(server, remote, suffix):
    key = f"a b/50% #1.{suffix}"
    write(SCORES.chunk(time=9), f"s3://b/{key}", **remote)
    assert_allclose(READERS[suffix](server.folder / key), SCORES)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(unreadable(SCORES), f"s3://b/{key}", **remote)
    write(SCORES[:5], f"s3://b/{key}", overwrite=True, **remote)
    assert_allclose(READERS[suffix](server.folder / key), SCORES[:5])
    assert keys(server) == {key}


def test_a_geotiff_takes_its_sidecar_along_and_leaves_no_stale_one(server, remote):
    write(ROTATED.chunk(), "s3://b/a.tif", **remote)
    assert keys(server) == {"a.tif", "a.tif.aux.xml"}
    with rasterio.open(server.folder / "a.tif") as raster:
        assert "ob_tran" in raster.crs.to_proj4()
    write(MODEL.components, "s3://b/a.tif", overwrite=True, **remote)
    assert keys(server) == {"a.tif"}
    with rasterio.open(server.folder / "a.tif") as raster:
        assert (raster.count, raster.crs.to_epsg()) == (3, 4326)


@pytest.mark.parametrize("key", ["a.csv", "a.csv/part", "a.csv.partial/notes"])
def test_what_is_not_ours_is_refused_before_the_pass(server, remote, key):
    locate("s3://b", server.options).put(key, b"theirs")
    with pytest.raises(FileExistsError, match="never replaced"):
        write(unreadable(SCORES), "s3://b/a.csv", overwrite=True, **remote)
    assert keys(server) == {key} and (server.folder / key).read_bytes() == b"theirs"


def test_an_output_that_was_changed_or_appears_meanwhile_or_is_an_input_stays(server, remote):
    write(SCORES, "s3://b/a.csv", **remote)
    path = server.folder / "a.csv"
    path.write_bytes(edited := path.read_bytes().replace(b"mode_1", b"mine_1"))
    with pytest.raises(FileExistsError, match="changed"):
        write(SCORES, "s3://b/a.csv", overwrite=True, **remote)
    assert path.read_bytes() == edited

    def intrude(block):
        (server.folder / "b.csv").write_bytes(b"theirs")
        return block

    lazy = SCORES.copy(data=SCORES.chunk().data.map_blocks(intrude, meta=SCORES.values))
    with pytest.raises(FileExistsError, match="never replaced"):
        write(lazy, "s3://b/b.csv", overwrite=True, **remote)
    assert (server.folder / "b.csv").read_bytes() == b"theirs"

    MODEL.save("s3://b/m.nc", **remote)
    with pytest.raises(FileExistsError, match="not just a streampca result"):
        write(SCORES, "s3://b/m.nc", overwrite=True, **remote)
    write(DATA, "s3://b/in.nc", **remote)
    with pytest.raises(FileExistsError, match="the input"):
        write(open_data("s3://b/in.nc", **remote) * 2, "s3://b/in.nc", overwrite=True, **remote)


def test_a_failed_upload_resumes_from_its_chunks(server, remote, client, temporary):
    server.fault = lambda request: 403 if request[:2] == ("PUT", "a.npy") else None
    with pytest.raises(StreamPCAError, match="Cannot write s3://b") as caught:
        write(SCORES.chunk(time=9), "s3://b/a.npy", **remote)
    assert "Signature" not in str(caught.value)
    assert all(key.startswith("a.npy.partial/") for key in keys(server))
    with uploads.staging(locate("s3://b/a.npy", server.options)) as folder:
        prefix = folder.name.rsplit("-", 2)[0]
    (temporary / f"{prefix}-99999999-x").mkdir()  # As a killed process would leave it.
    server.fault, server.log = lambda _: None, []
    write(SCORES.chunk(time=9), "s3://b/a.npy", **remote)
    assert not any(x.verb == "PUT" and "/c/" in x.key for x in server.log)
    assert_array_equal(np.load(server.folder / "a.npy"), SCORES)
    assert keys(server) == {"a.npy"}


def test_a_large_file_goes_in_parts_and_not_once_its_lease_is_lost(server, remote, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.01)
    large = xr.DataArray(np.arange(2_200_000.0), dims="x")
    faults = [500, "drop"]
    server.fault = lambda x: faults.pop() if faults and "partNumber" in x.query else None
    write(large, "s3://b/a.npy", **remote)
    assert len({request.query.get("partNumber") for request in server.log} - {None}) == 3
    assert_array_equal(np.load(server.folder / "a.npy"), large)

    def overtake(request):
        if "uploads" in request.query:
            (server.folder / "a.npy.partial" / lock.LOCK).write_bytes(b"another writer")

    server.fault, server.latency = overtake, 0.03
    with pytest.raises(FileExistsError, match="published nothing"):
        write(-large, "s3://b/a.npy", overwrite=True, **remote)
    assert_array_equal(np.load(server.folder / "a.npy"), large)
    assert any(x.verb == "DELETE" and "uploadId" in x.query for x in server.log)


def test_a_file_has_one_writer(server, remote):
    def write_again(block):
        with pytest.raises(FileExistsError, match="Another job is writing s3://b/a.csv"):
            write(SCORES, "s3://b/a.csv", **remote)
        return block

    lazy = SCORES.copy(data=SCORES.chunk().data.map_blocks(write_again, meta=SCORES.values))
    with dask.config.set(scheduler="threads"):
        write(lazy, "s3://b/a.csv", **remote)
    assert keys(server) == {"a.csv"}


def test_commands_write_everything_to_a_bucket(server, cli):
    flags = [f"--storage-option={name}={value}" for name, value in server.options.items()]
    DATA.to_netcdf("in.nc")
    outputs = ["s3://b/m.nc", "--scores", "s3://b/s.nc", "--report", "s3://b/r.html"]
    cli("fit", "in.nc", *outputs, "--n-components", 3, "--sample-dims", "time", *flags)
    assert_allclose(READERS["nc"](server.folder / "s.nc"), SCORES, atol=1e-9)
    assert "</html>" in (server.folder / "r.html").read_text()
    page = ["report", "s3://b/m.nc", "--report", "s3://b/r.html", *flags]
    assert "exists" in cli(*page, status=2).err
    cli(*page, "--overwrite")
    (server.folder / "r.html").write_text("theirs")
    assert "never replaced" in cli(*page, "--overwrite", status=2).err
    cli("export", "s3://b/m.nc", "s3://b/maps.tif", *flags)
    cli("diagnostics", "s3://b/m.nc", "in.nc", "s3://b/d.csv", *flags)
    cli("accumulate", "in.nc", "s3://b/sums.nc", "--sample-dims", "time", *flags)
    cli("fit", "s3://b/sums.nc", "again", *flags)
    assert_variances(load("again"), svd_pca(live(DATA))[0])
    assert keys(server) == {"m.nc", "s.nc", "r.html", "maps.tif", "d.csv", "sums.nc"}
    assert not any(b"dummy" in (server.folder / key).read_bytes() for key in keys(server))


def test_web_addresses_and_h5ad_are_refused_without_a_request(server, remote, cli):
    site = f"{server.endpoint}/b"
    for name in ("a.zarr", "a.csv", "a.nc"):
        with pytest.raises(ValueError, match="web address can only be read"):
            write(SCORES, f"{site}/{name}")
    with pytest.raises(ValueError, match="web address can only be read"):
        MODEL.save(f"{site}/m")
    with pytest.raises(ValueError, match="web address can only be read"):
        fit(DATA, sample_dims="time", checkpoint=f"{site}/state")
    MODEL.save("m")
    assert "web address" in cli("report", "m", "--report", f"{site}/r.html", status=2).err
    with pytest.raises(ValueError, match="only to a local .h5ad"):
        write(SCORES, "s3://b/a.h5ad", **remote)
    assert not server.log


@pytest.mark.parametrize("name", ["m.nc", "m.zarr"])
@pytest.mark.parametrize("is_website", [False, True])
def test_a_model_loads_from_where_nothing_may_be_listed(server, name, is_website, monkeypatch):
    monkeypatch.setattr(downloads, "_PART_BYTES", 5000)
    MODEL.save(server.folder / name)
    server.may_list, server.latency = is_website, 0.05
    url, options = ((f"s3://b/{name}", server.options), (f"{server.endpoint}/b/{name}", None))[
        is_website
    ]
    xr.testing.assert_identical(load(url, storage_options=options).components, MODEL.components)
    assert server.most_in_flight > 3 and "LIST" not in {request.verb for request in server.log}
    path = server.folder / name
    path = path if path.is_file() else next(path.glob("components/c/*/*/*"))
    path.write_bytes(
        path.read_bytes().replace(MODEL.explained_variance.values.tobytes(), b"0" * 24)
    )
    if name == "m.zarr":
        path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="damaged"):
        load(url, storage_options=options)
    if is_website:
        with pytest.raises(FileNotFoundError, match="Nothing is at"):
            load(url.replace(name, f"absent-{name}"))


@pytest.mark.parametrize("is_website", [False, True])
def test_a_lazy_models_chunks_are_counted_where_nothing_may_be_listed(server, is_website):
    lazy = fit_lazily(DATA.chunk(lat=2), sample_dims="time", n_components=3, solver="gram")
    lazy.save(server.folder / "m")
    server.may_list = is_website
    url, options = (f"{server.endpoint}/b/m", None) if is_website else ("s3://b/m", server.options)
    assert_allclose(load(url, storage_options=options).components, lazy.components)
    next(server.folder.glob("m/components/c/*/*/*")).unlink()
    with pytest.raises(StreamPCAError, match="is absent" if is_website else "Cannot read"):
        load(url, storage_options=options)


def test_large_statistics_are_told_from_data_by_the_ends_of_their_file(server):
    x = np.random.default_rng(0).normal(size=(400, 400))
    accumulate(x).save(server.folder / "sums.nc")
    write(xr.DataArray(x), server.folder / "data.nc")
    for name, expected in {"sums.nc": True, "data.nc": False}.items():
        assert downloads.may_be_bundle(locate(f"s3://b/{name}", server.options)) is expected
        assert server.sent[name] < Path(server.folder, name).stat().st_size / 2
