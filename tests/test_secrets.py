"""What was typed as a credential is never shown or stored, wherever it was typed."""

import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from streampca import PlanError, StreamPCAError, fit, load, open_data, write
from streampca._cli.commands import RUNNERS
from streampca._cli.main import main
from streampca._locations.locate import locate
from streampca._secrets import scrubbed, without_secrets

DATA = xr.DataArray(np.random.default_rng(0).normal(size=(9, 3)), dims=("sample", "feature"))
MODEL = fit(DATA, sample_dims="sample")
SECRETS = [
    f"HUNTER{between}HUSH" for between in ("", "/", "+/", "?a=", "@", "@b/", "%2F", ":", "#")
]
LOOPBACK = {"endpoint_url": "http://127.0.0.1:1"}


def assert_hidden(text):
    assert text and "HUNTER" not in text and "HUSH" not in text


@pytest.mark.parametrize("secret", [*SECRETS, "/HUNTER", "123/HUSH"])
@pytest.mark.parametrize("start", ["s3://", "https://", "sftp://", "/cwd/gs:/", "zip::s3://"])
def test_a_url_loses_its_user(start, secret):
    assert without_secrets(f"at {start}ID:{secret}@host/a.zarr.") == f"at {start}host/a.zarr."


@pytest.mark.parametrize(
    "text",
    [
        "https://host/a?sv=1&sig=HUNTER%2FHUSH",
        "https:/host/a?X-Amz-Credential=HUNTER&X-Amz-Signature=HUSH",
        "https://me:HUNTER@host/a?mail=a@b&sig=HUSH",
        "not 's3://ID:HUNTER/HU",
        "['s3://a/b','https://HUNTER@host']",
        "not ['key=HUNTER', 'aws_secret_access_key=HUSH/1']",
        "not {'secret': 'HUNTER HUSH'}",
        "AccountName=a;AccountKey=HUNTER==",
    ],
)
def test_an_error_is_made_without_secrets(text):
    assert_hidden(repr(PlanError(text)))


@pytest.mark.parametrize(
    "text",
    [
        "abfs://container@account.dfs.core.windows.net/a",
        "s3://bucket/run@2x/12:00@a/key=3/part?.nc",
        "http://127.0.0.1:8333/bucket/a@b, tcp://[::1]:8786 and tcp://HOST:PORT",
        r"C:\Users\a:b@c and file:///C:/a@b",
        "Write KEY=VALUE, such as token=anon, skip_signature=true, monkey=1 or n_tokens=5.",
    ],
)
def test_what_is_no_secret_stays(text):
    assert scrubbed(text) == text


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize("given_as", [str, Path])
def test_credentials_in_a_buckets_url_are_refused(secret, given_as, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url, remote = given_as(f"s3://ID:{secret}@bucket/a"), {"storage_options": LOOPBACK}
    for call in (
        lambda: open_data(url, **remote),
        lambda: open_data(given_as(f"{url}.nc"), **remote),
        lambda: load(url, **remote),
        lambda: MODEL.save(url, **remote),
        lambda: write(DATA, url, **remote),
        lambda: fit(DATA, sample_dims="sample", checkpoint=url, **remote),
    ):
        with pytest.raises(StreamPCAError, match="storage_options|No file|not exist") as e:
            call()
        assert_hidden("".join(traceback.format_exception(e.value)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "url",
    [
        "az://c/a?sv=1&sig=HUSH",
        "gs://HUSH@b/a",
        "http://localhost:HUNTER/HUSH@127.0.0.1:1/a",
        "http://me:HUNTER@localhost:1/HUSH@127.0.0.1:1/a",
    ],
)
def test_other_credentials_that_cannot_work_are_refused(url):
    with pytest.raises(PlanError, match="storage_options") as caught:
        locate(url, LOOPBACK)
    assert_hidden(str(caught.value))


def test_an_at_sign_that_is_no_credential_is_legal():
    url = "abfs://container@account.dfs.core.windows.net/a@b"
    assert locate(url, LOOPBACK | {"account_key": "ZHVtbXk="}).name == url
    assert locate("s3://bucket/12:00@b", LOOPBACK).name == "s3://bucket/12:00@b"
    assert locate("http://me:HUSH@127.0.0.1:1/a").name == "http://127.0.0.1:1/a"
    assert locate("http://127.0.0.1:1/a@b").name == "http://127.0.0.1:1/a@b"


def test_a_source_reaches_no_model_or_output(tmp_path):
    data = DATA.copy()
    data.encoding["source"] = "s3://ID:HUNTER/HUSH@bucket/a.zarr"
    assert fit(data, sample_dims="sample").to_dataset().attrs["source"] == "s3://bucket/a.zarr"
    write(data, tmp_path / "a.csv")
    assert "\ns3://bucket/a.zarr,0," in (tmp_path / "a.csv").read_text()


@pytest.mark.parametrize(
    "line",
    [
        "s3://ID:HUNTER/HUSH@bucket",
        "info m key=HUNTER secret=HUSH",
        "info m --secret HUNTER --storage-opts=account_key=HUSH",
        "info m s3://ID:HUNTER/HUSH@bucket",
        "fit a.npy secret=HUNTER/HUSH",
        "fit a.npy key=HUNTER m",
        "fit a.npy m --solver secret=HUNTER",
        "fit a.npy m --variables a secret=HUNTER,HUSH",
        "fit a.npy m --scheduler tcp://me:HUNTER@127.0.0.1:1",
        "fit a.npy m --scheduler me:HUNTER/HUSH@127.0.0.1:1",
        "run key.yaml",
        "run value.yaml",
    ],
)
def test_a_command_echoes_no_secret(line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", DATA)
    Path("key.yaml").write_text("input: a.npy\nmodel: m\nsecret=HUNTER-HUSH: 1")
    Path("value.yaml").write_text("input: a.npy\nmodel: m\nsolver: {secret: HUNTER}")
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(line.split()))
    assert_hidden("".join(capsys.readouterr()))
    assert len(list(tmp_path.iterdir())) == 3


def test_nor_does_a_warning_or_a_crash(cli, monkeypatch, capsys):
    def crash(settings):
        warnings.warn(f"Trying {settings.input.storage_options['secret']}", stacklevel=1)
        raise KeyError(settings.arguments.model)

    monkeypatch.setitem(RUNNERS, "info", crash)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    words = ["info", "https://me:HUSH@host/m", "--storage-options", "secret=HUNTER"]
    with pytest.raises(KeyError) as caught:
        cli(*words)
    sys.excepthook(caught.type, caught.value, caught.tb)
    printed = capsys.readouterr().err
    assert "Trying ***" in printed and "KeyError: 'https://host/m'" in printed
    assert_hidden(printed)


def test_a_lack_of_memory_is_one_message(cli, monkeypatch):
    monkeypatch.setitem(RUNNERS, "info", lambda _: np.empty(1 << 59))
    [line] = cli("info", "m", status=2).err.splitlines()
    assert "memory ran out (Unable to allocate 4.00 EiB" in line
