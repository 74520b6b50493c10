"""Azure's own emulator on loopback. Run under scripts/with-azurite.sh."""

import os
import uuid

import pytest
from helpers import assert_variances, field, live, svd_pca
from numpy.testing import assert_allclose

from streampca import load, open_data, write
from streampca._locations.locate import locate

ENDPOINT = os.environ.get("STREAMPCA_TEST_AZURE")


@pytest.mark.skipif(ENDPOINT is None, reason="run under scripts/with-azurite.sh")
def test_fit_checkpoint_and_output(cli):
    blob = pytest.importorskip("azure.storage.blob", reason="it makes the container")
    assert ENDPOINT.startswith("http://127.0.0.1:")
    key, name, data = (
        {"account_name": "tests", "account_key": "ZHVtbXk="},
        uuid.uuid4().hex,
        field(),
    )
    blob.BlobServiceClient(ENDPOINT, key).create_container(name)
    options, url = key | {"endpoint": ENDPOINT}, f"az://{name}"
    write(data.chunk(time=10), f"{url}/data", storage_options=options)
    flags = [f"--storage-option={pair[0]}={pair[1]}" for pair in options.items()]
    flags += ["--sample-dims", "time", "--checkpoint", f"{url}/state", "--scores", f"{url}/scores"]
    for more in ([], ["--overwrite"]):
        cli("fit", f"{url}/data", f"{url}/model", *flags, *more)
    model = load(f"{url}/model", storage_options=options)
    assert_variances(model, svd_pca(live(data))[0])
    assert_allclose(open_data(f"{url}/scores", storage_options=options), model.transform(data))
    assert locate(url, options).entries() == ["data", "model", "scores"]
