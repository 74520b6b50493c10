"""A real S3 server on loopback. Run under scripts/with-s3.sh."""

import http.client
import http.server
import io
import json
import os
import threading
import uuid
from pathlib import Path

import numpy as np
import obstore.store
import pandas as pd
import pytest
import rasterio
import xarray as xr
from helpers import ROOT, assert_variances, field, live, svd_pca
from numpy.testing import assert_allclose

from streampca import FormatError, StreamPCAError, accumulate, fit, load, open_data, write
from streampca._locations.aws import with_aws_identity
from streampca._locations.bucket import Bucket
from streampca._locations.locate import locate
from streampca._locations.secrets import without_secrets

ENDPOINT = os.environ.get("STREAMPCA_TEST_S3")
DATA = field()
EXPECTED = svd_pca(live(DATA))[0]


@pytest.fixture
def url():
    if ENDPOINT is None:
        pytest.skip("needs an S3 server: run under scripts/with-s3.sh")
    assert ENDPOINT.startswith("http://127.0.0.1:")
    prefix = f"s3://tests/{uuid.uuid4().hex}"
    locate("s3://tests").put("first", b"")  # SeaweedFS makes a bucket on its first write.
    write(DATA.chunk(time=10), f"{prefix}/data.zarr")
    return prefix


def everything(url):
    place = locate(url)
    return {key: place.get(key) for key in place.listing()}


def test_the_shipped_config(url, cli):
    Path("s3.yaml").write_text(
        (ROOT / "configs/s3.yaml").read_text().replace("s3://your-bucket", url)
    )
    cli("run", "s3.yaml")
    model = load(f"{url}/model.zarr")
    assert_variances(model, EXPECTED)
    assert_allclose(open_data(f"{url}/scores.zarr"), model.transform(DATA))
    assert locate(url).entries() == ["data.zarr", "model.zarr", "scores.zarr"]


def test_storage_options_work_from_workers_and_are_never_stored(url, client, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    remote = {
        "storage_options": {
            "key": "dummy",
            "secret": "dummysecret",
            "client_kwargs": {"endpoint_url": ENDPOINT},
        }
    }
    data = open_data(f"{url}/data.zarr", **remote)
    model = fit(data, sample_dims="time", checkpoint=f"{url}/state", **remote)
    model.save(f"{url}/model", **remote)
    model.truncate(2).save(f"{url}/model", overwrite=True, **remote)
    accumulate(data, sample_dims="time").save(f"{url}/statistics", **remote)
    write(model.reconstruct(data), f"{url}/out", **remote)
    monkeypatch.undo()

    assert_variances(load(f"{url}/model"), EXPECTED[:2])
    assert_variances(fit(data, sample_dims="time", checkpoint=f"{url}/state"), EXPECTED)
    xr.testing.assert_allclose(open_data(f"{url}/out"), DATA)
    assert not any(
        b"dummysecret" in value or "spare" in key for key, value in everything(url).items()
    )
    with pytest.raises(FileExistsError, match="the input"):
        write(model.reconstruct(data), f"{url}/data.zarr", overwrite=True)


def test_wrong_credentials_and_a_read_only_bucket(url, cli):
    error = cli(
        "fit",
        f"{url}/data.zarr",
        "model",
        "--storage-options",
        "key=dummy",
        "secret=wrong-secret",
        status=2,
    ).err
    assert url in error and "wrong-secret" not in error
    model = fit(DATA, sample_dims="time")
    model.save(f"{url}/model")
    before = everything(url)
    with pytest.raises(StreamPCAError, match="Cannot write"):
        model.truncate(1).save(
            f"{url}/model",
            overwrite=True,
            storage_options={"key": "reader", "secret": "dummysecret"},
        )
    assert everything(url) == before


def test_damage_and_absence(url):
    place = locate(f"{url}/data.zarr")
    place.remove(["sst/c/1/0/0"])
    with pytest.warns(UserWarning, match="1 of 5 chunks"):
        open_data(f"{url}/data.zarr")
    place.put("sst/c/1/0/0", b"rubbish")
    with pytest.raises(FormatError, match="c/1/0/0"):
        fit(open_data(f"{url}/data.zarr"), sample_dims="time")
    for opener in (open_data, load):
        with pytest.raises(FileNotFoundError, match="Nothing is"):
            opener(f"{url}/absent")


def test_an_unfinished_output_has_no_metadata_and_resumes(url, tmp_path):
    def logged(block, block_id):
        if block_id[0] == 2 and not (tmp_path / "mended").exists():
            raise ZeroDivisionError
        (tmp_path / f"read-{uuid.uuid4()}").touch()
        return block

    import dask

    lazy = DATA.copy(data=DATA.chunk(time=10).data.map_blocks(logged, meta=DATA.values))
    with dask.config.set(scheduler="sync"), pytest.raises(ZeroDivisionError):
        write(lazy, f"{url}/out")
    assert not any(key.endswith("zarr.json") for key in everything(f"{url}/out"))
    (tmp_path / "mended").touch()
    write(lazy, f"{url}/out")
    assert len(list(tmp_path.glob("read-*"))) == 5
    xr.testing.assert_equal(open_data(f"{url}/out"), DATA)


def test_files_in_a_bucket(url, tmp_path, client):
    DATA[:20].to_netcdf(tmp_path / "b.nc"), DATA[20:].to_netcdf(tmp_path / "a.nc")
    pd.DataFrame(live(DATA)).rename(columns=str).to_parquet(tmp_path / "x.parquet")
    for path in tmp_path.iterdir():
        locate(url).put(path.name, path.read_bytes())
    for name in ("*.nc", "x.parquet"):
        assert_variances(fit(open_data(f"{url}/{name}"), sample_dims=0), EXPECTED)


def test_each_format_is_written_to_a_real_server(url, client):
    import botocore.session

    s3 = botocore.session.Session().create_client("s3", "us-east-1", endpoint_url=ENDPOINT)
    folder = url.removeprefix("s3://tests/")

    def fetched(name):
        return io.BytesIO(s3.get_object(Bucket="tests", Key=f"{folder}/{name}")["Body"].read())

    model = fit(DATA, sample_dims="time", n_components=3)
    scores = model.transform(open_data(f"{url}/data.zarr"))
    readers = {
        "s.nc": lambda file: xr.load_dataset(file, engine="h5netcdf")["scores"],
        "s.parquet": lambda file: pd.read_parquet(file).filter(like="mode_"),
        "s.csv": lambda file: pd.read_csv(file).filter(like="mode_"),
        "s.npy": np.load,
    }
    for name, read in readers.items():
        write(-scores, f"{url}/{name}")
        write(scores, f"{url}/{name}", overwrite=True)
        assert_allclose(read(fetched(name)), model.transform(DATA))
    write(model.components, f"{url}/maps.tif")
    with rasterio.open(fetched("maps.tif")) as raster:
        assert_allclose(raster.read(), model.components.sortby("lat", ascending=False))
    model.save(f"{url}/m.nc")
    assert_variances(load(f"{url}/m.nc"), EXPECTED[:3])
    large = xr.DataArray(np.arange(2_200_000.0), dims="x")
    for sign in (-1, 1):  # In parts.
        write(sign * large, f"{url}/large.npy", overwrite=True)
    assert_allclose(np.load(fetched("large.npy")), large)
    # This server keeps metadata, so nothing lies beside the files.
    assert set(locate(url).entries()) == {*readers, "maps.tif", "m.nc", "large.npy", "data.zarr"}

    source = {"Bucket": "tests", "Key": f"{folder}/s.csv"}
    s3.copy_object(Bucket="tests", Key=f"{folder}/copy.csv", CopySource=source)
    s3.put_object(**source, Body=fetched("s.csv").read().replace(b"mode_1", b"mine_1"))
    for name in ("s.csv", "copy.csv"):
        with pytest.raises(FileExistsError, match="never replaced"):
            write(scores, f"{url}/{name}", overwrite=True)


def test_server_errors_are_retried(url):
    failed = set()

    class Flaky(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if "/c/" in self.path and self.path not in failed:
                failed.add(self.path)
                return self.send_error(503)
            server = http.client.HTTPConnection(ENDPOINT.removeprefix("http://"))
            server.request("GET", self.path, headers=dict(self.headers))
            reply = server.getresponse()
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.send_header("Connection", "close")
            self.end_headers()
            return self.wfile.write(reply.read())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        options = {"endpoint_url": f"http://127.0.0.1:{proxy.server_port}"}
        assert_variances(
            fit(open_data(f"{url}/data.zarr", storage_options=options), sample_dims="time"),
            EXPECTED,
        )
        proxy.shutdown()
    assert len(failed) >= 5


def test_credentials_in_a_source_are_stripped():
    data = DATA.copy()
    data.encoding["source"] = "https://user:hunter22@example.org/data.zarr?token=hunter22"
    attrs = fit(data, sample_dims="time").to_dataset().attrs
    assert attrs["source"] == "https://example.org/data.zarr" and "hunter22" not in json.dumps(
        attrs
    )
    assert (
        without_secrets("bad hunter22", {"client_kwargs": {"aws_secret_access_key": "hunter22"}})
        == "bad ***"
    )


def test_a_pattern_over_folders(url):
    for i, part in enumerate((DATA[:20], DATA[20:])):
        write(part, f"{url}/run{i}/sst.zarr")
    assert_variances(fit(open_data(f"{url}/run*/sst.zarr"), sample_dims="time"), EXPECTED)


def test_the_aws_tools_own_files_choose_the_identity(tmp_path, monkeypatch):
    keys = {"Version": 1, "AccessKeyId": "from-a-helper", "SecretAccessKey": "dummy"}
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    (tmp_path / "config").write_text(
        f"[profile lab]\nregion = eu-north-1\ncredential_process = cat {tmp_path}/keys.json\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-another-identity")
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name, raising=False)
    found = with_aws_identity({"profile": "lab"})
    assert (found["region"], found["credential_provider"]()["access_key_id"]) == (
        "eu-north-1",
        "from-a-helper",
    )
    given = with_aws_identity({"access_key_id": "a", "secret_access_key": "b"})
    assert given["credential_provider"]()["token"] is None
    with pytest.raises(StreamPCAError, match="profile.*absent"):
        locate("s3://tests", {"profile": "absent", "endpoint_url": "http://127.0.0.1:1"})


def test_empty_keys_that_mark_folders_are_no_chunks():
    store = obstore.store.MemoryStore()
    for key, data in {"x/c/0": b"", "x/c/0/0": b"1", "x/c/1/0": b""}.items():
        store.put(key, data)
    assert list(Bucket.around(store).listing("x")) == ["c/0/0", "c/1/0"]
