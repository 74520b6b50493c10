"""Keys go to the server that the AWS tools would send them to.

Addresses are read from presigned URLs, so no request is made but to the server on loopback.
"""

import itertools
import os
import pickle
from datetime import timedelta

import botocore.session
import obstore
import pytest

from streampca import StreamPCAError
from streampca._locations.locate import locate

KEYS = "aws_access_key_id = of-the-lab\naws_secret_access_key = dummy\nregion = eu-north-1\n"


@pytest.fixture
def config(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "absent"))
    return tmp_path / "config"


def address(options):
    """Return it as this process has it, which must be as a worker does."""
    place = locate("s3://b", options)
    own = place.zarr_store(read_only=True)
    sent_place, sent_store = pickle.loads(pickle.dumps((place, own)))
    stores = (own, sent_store, sent_place.zarr_store(read_only=True))
    urls = [obstore.sign(x.store, "GET", "k", timedelta(minutes=1)) for x in stores]
    [found] = {url.partition("/b/k")[0] for url in urls}
    return found


@pytest.mark.slow
def test_the_endpoint_is_the_one_that_botocore_chooses(config, monkeypatch):
    session = botocore.session.Session()  # Its files describe S3, and are slow to read.
    loader = session.get_component("data_loader")
    places = ["option", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "services", "profile"]
    for first, ignoring in itertools.product(range(len(places) + 1), [None, "variable", "file"]):
        urls = {name: f"http://127.0.0.1:{i + 1}" for i, name in enumerate(places) if i >= first}
        text = f"[profile lab]\n{KEYS}"
        if ignoring == "file":
            text += "ignore_configured_endpoint_urls = true\n"
        if "profile" in urls:
            text += f"endpoint_url = {urls['profile']}\n"
        if "services" in urls:
            text += f"services = own\n[services own]\ns3 =\n  endpoint_url = {urls['services']}\n"
        config.write_text(text)
        with monkeypatch.context() as patch:
            for name in urls.keys() & places[1:3]:
                patch.setenv(name, urls[name])
            if ignoring == "variable":
                patch.setenv("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true")
            session = botocore.session.Session(profile="lab")
            session.register_component("data_loader", loader)
            expected = session.create_client("s3", endpoint_url=urls.get("option"))
            options = {"profile": "lab", "endpoint_url": urls.get("option")}
            assert address(options) == expected.meta.endpoint_url, (urls, ignoring)


@pytest.mark.parametrize(
    "options", [{"profile": "lab"}, {"profile": "lab", "anon": True}, {"key": "a", "secret": "b"}]
)
def test_a_profiles_server_is_asked(config, server, options):
    settings = f"{KEYS}endpoint_url = {server.endpoint}\n"
    config.write_text(f"[{'profile lab' if 'profile' in options else 'default'}]\n{settings}")
    (server.folder / "k").write_bytes(b"found")
    place = locate("s3://b", options)
    # Or the request would leave this machine.
    assert place.zarr_store(read_only=True).store.config["endpoint"] == server.endpoint
    assert place.get("k") == b"found"
    signature = server.log[0].headers.get("authorization")
    assert signature is None if "anon" in options else "/eu-north-1/" in signature


def test_a_section_of_services_that_is_absent_is_not_taken_for_aws(config):
    config.write_text(f"[profile lab]\n{KEYS}services = mistyped\n")
    with pytest.raises(StreamPCAError, match="services 'mistyped'"):
        locate("s3://b", {"profile": "lab"})
