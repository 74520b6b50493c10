"""Google's and Azure's stores, on loopback. For Azure, run under scripts/with-azurite.sh."""

import io
import json
import os
import uuid

import gcs
import numpy as np
import pytest
import xarray as xr
from helpers import assert_variances, field, live, svd_pca
from numpy.testing import assert_allclose

from streampca import StreamPCAError, fit, load, open_data, write
from streampca._locations.locate import locate

AZURITE = os.environ.get("STREAMPCA_TEST_AZURE")


@pytest.fixture(params=["gs", "az"])
def bucket(request):
    """The URL of an empty bucket, its storage options, and the name of the secret one."""
    name = uuid.uuid4().hex
    if request.param == "gs":
        with gcs.serving() as endpoint:
            yield f"gs://{name}", {"endpoint_url": endpoint, "token": gcs.TOKEN}, "token"
        return
    if AZURITE is None:
        pytest.skip("needs Azurite: run under scripts/with-azurite.sh")
    blob = pytest.importorskip("azure.storage.blob", reason="it makes the container")
    assert AZURITE.startswith("http://127.0.0.1:")
    key = {"account_name": "tests", "account_key": "ZHVtbXk="}
    blob.BlobServiceClient(AZURITE, key).create_container(name)
    yield f"az://{name}", key | {"endpoint": AZURITE}, "account_key"


def as_flags(options):
    return [f"--storage-option={name}={value}" for name, value in options.items()]


def test_fit_checkpoint_and_output(bucket, cli):
    (url, options, _), data = bucket, field()
    write(data.chunk(time=10), f"{url}/data", storage_options=options)
    flags = ["--sample-dims", "time", "--checkpoint", f"{url}/state", "--scores", f"{url}/scores"]
    for more in ([], ["--overwrite"]):
        cli("fit", f"{url}/data", f"{url}/model", *flags, *as_flags(options), *more)
    model = load(f"{url}/model", storage_options=options)
    assert_variances(model, svd_pca(live(data))[0])
    assert_allclose(open_data(f"{url}/scores", storage_options=options), model.transform(data))
    assert locate(url, options).entries() == ["data", "model", "scores"]


@pytest.mark.slow
def test_workers_read_it_and_a_checkpoint_resumes(bucket, client):
    (url, options, secret), remote = bucket, {"storage_options": bucket[1]}
    write(field().chunk(time=10), f"{url}/data", **remote)
    job = {"sample_dims": "time", "checkpoint": f"{url}/state", **remote}
    first, again = (fit(open_data(f"{url}/data", **remote), **job) for _ in range(2))
    assert_variances(first, svd_pca(live(field()))[0])
    xr.testing.assert_equal(again.components, first.components)
    first.save(f"{url}/model", **remote)
    place = locate(url, options)
    assert not any(options[secret].encode() in place.get(key) for key in place.listing())


def test_a_lock_is_taken_and_renewed_only_by_its_holder(bucket):
    place = locate(*bucket[:2])
    assert place.put_if("lock", b"a", None) and not place.put_if("lock", b"b", None)
    assert place.put_if("lock", b"c", b"a") and not place.put_if("lock", b"d", b"a")
    place.remove(["absent", "lock"])
    assert place.get("lock") is None


def test_a_large_file_goes_up_in_parts_and_is_read_in_ranges(bucket, tmp_path):
    (url, options, _), x = bucket, np.random.default_rng(0).random((300_000, 5))
    xr.DataArray(x, name="x").to_netcdf(tmp_path / "x.nc")
    locate(url, options).put("x.nc", (tmp_path / "x.nc").read_bytes())
    assert_variances(fit(open_data(f"{url}/x.nc", storage_options=options)), svd_pca(x)[0])


def test_an_output_of_one_file_is_written_and_replaced(bucket):
    url, options, _ = bucket
    for size in (2_200_000, 5):  # The first goes in parts.
        values = xr.DataArray(np.arange(float(size)), dims="x")
        write(values.chunk(x=size // 2), f"{url}/a.npy", overwrite=True, storage_options=options)
        assert_allclose(np.load(io.BytesIO(locate(url, options).get("a.npy"))), values)
    assert [key for key in locate(url, options).listing() if key[0] != "."] == ["a.npy"]


def test_a_wrong_secret_is_an_error_that_does_not_show_it(bucket, cli):
    url, options, secret = bucket
    flags = as_flags(options | {secret: "d3Jvbmc="})
    error = cli("fit", f"{url}/data", "model", *flags, status=2).err
    assert url in error and "d3Jvbmc" not in error


def test_a_google_key_file_is_read_when_the_bucket_is_opened(tmp_path):
    """No request is made, so Google is never asked for a token."""
    options = {"token": str(tmp_path / "key.json"), "endpoint_url": "http://127.0.0.1:1"}
    with pytest.raises(StreamPCAError, match="Cannot open gs:.*No such file"):
        locate("gs://tests", options)
    key = dict.fromkeys(["client_id", "client_secret", "refresh_token"], "dummy")
    (tmp_path / "key.json").write_text(json.dumps(key | {"type": "authorized_user"}))
    assert locate("gs://tests", options).name == "gs://tests"
