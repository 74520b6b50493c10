"""Every analysis takes a checkpoint."""

from functools import partial

import dask
import numpy as np
import pytest
import xarray as xr
from helpers import calls_of, decaying, partition, to_zarr

import streampca
from streampca import FormatError, open_data
from streampca._matrix.zarr_reader import ZarrReader

TIME = {"time": np.arange(64)}
INDEX = xr.DataArray(np.random.default_rng(1).standard_normal(64), TIME, name="index")
ANALYSES = {
    "mca": lambda x, **options: streampca.mca(x, x[:, :5], n_components=2, **options),
    "cca": lambda x, **options: streampca.cca(x, x[:, 5:], n_pcs=3, **options),
    "extended": partial(streampca.extended, lags=[0, 2], n_components=2),
    "hilbert": partial(streampca.hilbert, n_components=2),
    "pop": partial(streampca.pop, n_pcs=3),
    "regress": partial(streampca.regress, index=INDEX, lags=[0, 1]),
}
pytestmark = pytest.mark.filterwarnings("ignore:Left out")


@pytest.fixture(autouse=True)
def one_task_at_a_time(monkeypatch):
    partition(monkeypatch, memory_cache=False, slabs_per_chunk=1)
    with dask.config.set({"scheduler": "sync", "streampca.segment-tasks": 1, "streampca.tasks": 8}):
        yield


def stored(path, is_wide=True, has_gaps=False):
    values = decaying(64, 320 if is_wide else 12)
    if has_gaps:
        values[::7, 3] = np.nan
    x = xr.DataArray(values, TIME, ("time", "f"), "x")
    return open_data(to_zarr(x, path / "x.zarr", **({"f": 40} if is_wide else {"time": 8})))


def as_dataset(result):
    return result if isinstance(result, xr.Dataset) else result.to_dataset()


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("name", ANALYSES)
def test_an_analysis_goes_on_to_the_same_bits(name, is_wide, tmp_path, monkeypatch):
    analyse = partial(ANALYSES[name], stored(tmp_path, is_wide, has_gaps=name == "regress"))
    reads = calls_of(monkeypatch, ZarrReader, "decode")
    whole, n_reads = as_dataset(analyse(checkpoint=tmp_path / "unbroken")), len(reads)

    def failing(self, *arguments, read=ZarrReader.decode):
        if len(reads) >= n_reads * 3 // 4:
            raise KeyboardInterrupt
        return read(self, *arguments)

    reads.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ZarrReader, "decode", failing)
        analyse(checkpoint=tmp_path / "state")
    reads.clear()
    xr.testing.assert_equal(as_dataset(analyse(checkpoint=tmp_path / "state")), whole)
    assert 0 < len(reads) < n_reads


def test_maps_are_read_again_for_other_modes(tmp_path):
    data = stored(tmp_path)
    for lags in ([0, 1], [0, 3]):
        resumed = streampca.extended(data, lags=lags, checkpoint=tmp_path / "state")
        xr.testing.assert_allclose(resumed.patterns, streampca.extended(data, lags=lags).patterns)


def test_the_checkpoint_of_another_index_is_refused(tmp_path):
    regress = partial(streampca.regress, stored(tmp_path), checkpoint=tmp_path / "state")
    regress(INDEX)
    with pytest.raises(FormatError, match="differs in 'the index"):
        regress(-INDEX)


@pytest.mark.parametrize("words", ["hilbert x.zarr out.zarr", "regress x.zarr index.nc out.nc"])
def test_a_command_removes_its_checkpoint(words, cli, tmp_path, monkeypatch):
    stored(tmp_path)
    INDEX.to_netcdf("index.nc")
    saves = calls_of(monkeypatch, np, "savez")
    cli(*words.split(), "--checkpoint", "state")
    assert saves and not (tmp_path / "state").exists()
