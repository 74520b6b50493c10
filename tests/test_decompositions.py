"""MNF, TICA, DMD and SPOD: their own tools' answers, in any chunks, never across a break."""

import json

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import xarray as xr
from helpers import CountingStore, assert_up_to_sign, partition, real_file, to_zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import streampca
from streampca import (
    FormatError,
    LayoutError,
    MissingDataError,
    PlanError,
    dmd,
    mnf,
    open_data,
    spod,
    tica,
)


def answers(folder):
    return json.loads(real_file(f"{folder}/answers.json").read_text())


def wander(*shape, seed=0):
    """Mixed series of different persistence along the last axis but one, far from zero."""
    rng, n = np.random.default_rng(seed), shape[-1]
    noise = np.moveaxis(rng.standard_normal(shape), -1, 0)
    each = [
        scipy.signal.lfilter([1], [1, -a], x) for a, x in zip(np.linspace(0.95, -0.5, n), noise)
    ]
    return np.stack(each, -1) @ np.random.default_rng(1).standard_normal((n, n)) + 100


def slow_modes(runs, lag):
    x, y = np.vstack([r[:-lag] for r in runs]), np.vstack([r[lag:] for r in runs])
    mean = np.vstack([x, y]).mean(axis=0)
    x, y = x - mean, y - mean
    values, vectors = scipy.linalg.eigh(x.T @ y + y.T @ x, x.T @ x + y.T @ y)
    order = np.argsort(-abs(values))
    return values[order], vectors[:, order] * np.sqrt(2 * len(x)), mean


def dynamic_modes(runs, rank):
    mean = np.vstack(runs).mean(axis=0)
    x, y = (
        np.vstack([r[part] for r in runs]).T - mean[:, None] for part in (np.s_[:-1], np.s_[1:])
    )
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    images = y @ vt[:rank].T / s[:rank]
    values, vectors = np.linalg.eig(u[:, :rank].T @ images)
    order = np.lexsort((-values.imag, -abs(values).round(10)))
    modes = images @ vectors[:, order]
    return values[order], modes.T * np.linalg.lstsq(modes, x[:, 0])[0][:, None]


def spectral_modes(runs, n_fft, weights=1.0):
    mean, taper = np.vstack(runs).mean(axis=0), np.hamming(n_fft)[:, None]
    blocks = [r[i : i + n_fft] for r in runs for i in range(0, len(r) - n_fft + 1, n_fft // 2)]
    q = np.fft.rfft((np.array(blocks) - mean) * np.sqrt(weights) * taper, axis=1) / taper.sum()
    u, s, _ = np.linalg.svd(q.transpose(1, 2, 0), full_matrices=False)
    s[1:-1] *= np.sqrt(2)
    return s**2 / len(blocks), u.mT


def test_mnf_of_an_envi_scene_equals_spectral_python():
    model = mnf(open_data(real_file("hyperspectral/indian_pines.hdr")))
    assert_allclose(model.eigenvalues, answers("hyperspectral")["mnf"], rtol=1e-9)


def test_tica_equals_deeptime():
    model = tica(open_data(real_file("md/distances.npy")), lag=1, n_components=5)
    assert_allclose(model.eigenvalues, answers("md")["tica_lag1"], rtol=1e-9)
    assert_allclose(model.timescales, -1 / np.log(abs(model.eigenvalues)))


def test_dmd_and_spod_of_a_jet_equal_pydmd_and_pyspod():
    jet, known = open_data(real_file("flow/jet_piv.nc"), variables=["u", "v"]), answers("flow")
    model = dmd(jet, rank=10, sample_dims="time")
    values = np.array(known["dmd_rank10_real"]) - 1j * np.array(known["dmd_rank10_imag"])
    assert_allclose(model.eigenvalues, values, rtol=1e-9)
    assert_allclose(model.growth_rates + 2j * np.pi * model.frequencies, np.log(values) / 5e-4)
    found = spod(jet, n_fft=128, sample_dims="time").eigenvalues.sel(mode=1)
    assert_allclose(found, known["spod_leading"], rtol=1e-9)
    assert_allclose(found["frequency"], known["spod_frequency"])


@pytest.mark.parametrize("interleave", ["bsq", "bil", "bip"])
@pytest.mark.parametrize("name", ["x.hdr", "x.img"])
def test_envi_in_any_layout(interleave, name, server):
    cube = np.arange(60, dtype=">i2").reshape(3, 4, 5)
    order = {"bsq": (0, 1, 2), "bil": (1, 0, 2), "bip": (1, 2, 0)}[interleave]
    (server.folder / "x.img").write_bytes(b"skip" + cube.transpose(order).tobytes())
    (server.folder / "x.hdr").write_text(
        f"ENVI\nsamples = 5\nlines = 4\nbands = 3\nheader offset = 4\ndata type = 2\n"
        f"interleave = {interleave}\nbyte order = 1\ndata ignore value = 7\n"
    )
    expected = np.where(cube == 7, np.nan, cube)
    assert_array_equal(open_data(server.folder / name), expected)
    assert_array_equal(open_data(f"s3://b/{name}", storage_options=server.options), expected)
    (server.folder / "x.img").write_bytes(cube.tobytes()[:-2])
    with pytest.raises(FormatError, match="x.img"):
        open_data(server.folder / name)


@given(st.integers(1, 3), st.integers(1, 70), st.integers(1, 4), st.integers(1, 30), st.booleans())
def test_tica_in_any_chunks(members, steps, width, lag, is_time_first):
    x = wander(3, 70, 4)
    data = xr.DataArray(x, dims=("run", "time", "f")).chunk(run=members, time=steps + 4, f=width)
    model = tica(data, lag=lag, sample_dims=["run", "time"][:: -1 if is_time_first else 1])
    values, vectors, mean = slow_modes(x, lag)
    assert_allclose(model.eigenvalues, values, atol=1e-10)
    scores = model.transform(data).transpose("mode", "run", "time")
    assert_up_to_sign(scores, np.moveaxis((x - mean) @ vectors, -1, 0), 1e-7)


@given(st.integers(3, 25), st.integers(3, 20), st.integers(1, 4))
def test_mnf_in_any_tiles_and_its_denoising(height, width, bands):
    cube = wander(25, 20, 4).cumsum(axis=0) / 9
    cube[3, 4] = np.nan
    data = xr.DataArray(cube, dims=("y", "x", "band")).chunk(y=height, x=width, band=bands)
    model = mnf(data.transpose("band", ...), n_components=2)
    pixels, steps = (x[~np.isnan(x[..., 0])] for x in (cube, cube[1:, 1:] - cube[:-1, :-1]))
    values, vectors = (
        x[..., ::-1] for x in scipy.linalg.eigh(np.cov(pixels.T), np.cov(steps.T) / 2)
    )
    assert_allclose(model.eigenvalues, values[:2], rtol=1e-9)
    kept = (cube - pixels.mean(axis=0)) @ vectors[:, :2] @ np.linalg.inv(vectors)[:2]
    assert_allclose(model.reconstruct(data), kept + pixels.mean(axis=0), rtol=1e-8)


def test_mnf_with_a_sample_of_noise():
    x, noise = wander(200, 4), np.random.default_rng(5).standard_normal((50, 4)) * [1, 2, 3, 4]
    labelled = [
        xr.DataArray(each, {"band": [1, 2, 3, 4]}, ("pixel", "band")) for each in (x, noise)
    ]
    model = mnf(labelled[0], noise=labelled[1][:, ::-1])
    assert_allclose(model.eigenvalues, scipy.linalg.eigvalsh(np.cov(x.T), np.cov(noise.T))[::-1])


def broken(kind, x, tmp_path):
    """Return data whose runs are x[:40] and x[43:], and its options."""
    if kind == "a list":
        return [x[:40], x[43:]], {}
    if kind == "files":
        np.save(tmp_path / "a.npy", x[:40])
        np.save(tmp_path / "b.npy", x[43:])
        return open_data(tmp_path / "*.npy"), {}
    data = xr.DataArray(x.copy(), {"time": np.arange(len(x))}, ("time", "f"))
    if kind == "select":
        return data.chunk(time=9), {"select": {"time": [*range(40), *range(43, len(x))]}}
    data[40:43, slice(None) if kind == "empty" else 0] = np.nan
    return data.chunk(time=9), {} if kind == "empty" else {"missing": "drop_samples"}


@pytest.mark.filterwarnings("ignore:.*(Left out|Dropped)")
@pytest.mark.parametrize("kind", ["a list", "files", "select", "empty", "gappy"])
@pytest.mark.parametrize("n", [3, 30])
def test_no_pair_or_window_spans_a_break(kind, n, tmp_path, every_cut):
    x = wander(100, n)
    (data, options), runs = broken(kind, x, tmp_path), [x[:40], x[43:]]
    for lag in (1, 7):
        found = tica(data, lag=lag, n_components=3, **options).eigenvalues
        assert_allclose(found, slow_modes(runs, lag)[0][:3], atol=1e-8)
    assert_allclose(dmd(data, rank=3, **options).eigenvalues, dynamic_modes(runs, 3)[0], atol=1e-9)
    found = spod(data, n_fft=16, n_components=2, **options).eigenvalues
    assert_allclose(found, spectral_modes(runs, 16)[0][:, :2], rtol=1e-9)


@pytest.mark.parametrize("shape", [(90, 8), (30, 50)])
def test_dmd_gives_the_exact_modes_and_their_amplitudes(shape):
    model, expected = dmd(x := wander(*shape), rank=5), dynamic_modes([wander(*shape)], 5)[1]
    assert_allclose(model.amplitudes * model.patterns, expected, atol=1e-8)
    assert_allclose(model.transform(x)[0], model.amplitudes, atol=1e-8)


@pytest.mark.parametrize("n", [5, 40])
@pytest.mark.parametrize("chunks", [(7, 3), (200, 2), (3, 40)])
def test_spod_gives_weighted_modes_in_any_chunks(n, chunks):
    x, weights = wander(2, 96, n), np.linspace(0.5, 2, n)
    data = xr.DataArray(x, dims=("run", "time", "f")).chunk(time=chunks[0], f=chunks[1])
    model = spod(
        data, n_fft=16, n_components=2, sample_dims=["run", "time"], feature_weights=weights
    )
    values, modes = spectral_modes(x, 16, weights)
    assert_allclose(model.eigenvalues, values[:, :2], rtol=1e-9)
    assert_allclose(abs((model.components.values.conj() * modes[:, :2]).sum(-1)), 1, rtol=1e-8)
    assert_allclose(model.patterns * np.sqrt(weights), model.components)


def test_tica_of_anomalies():
    x, group = wander(200, 4), np.arange(200) % 4
    data = xr.DataArray(x + 50 * group[:, None], {"g": ("time", group)}, ("time", "f"))
    left = x - np.array([x[group == g].mean(axis=0) for g in range(4)])[group]
    model, (values, vectors, mean) = tica(data, lag=2, groupby="g"), slow_modes([left], 2)
    assert_allclose(model.eigenvalues, values, atol=1e-10)
    assert_up_to_sign(model.transform(data).T, ((left - mean) @ vectors).T, 1e-7)


CALLS = {
    "mnf": {"n_components": 3, "feature_dims": "f"},
    "tica": {"lag": 3, "n_components": 3, "feature_dims": "f"},
    "dmd": {"rank": 3, "feature_dims": "f"},
    "spod": {"n_fft": 16, "feature_dims": "f"},
}


@pytest.fixture
def store(tmp_path):
    data = xr.DataArray(wander(6, 64, 5), dims=("run", "time", "f"), name="x")
    return to_zarr(data, tmp_path / "x.zarr", run=2, time=10)


@pytest.mark.parametrize("name", ["mnf", "tica"])
def test_pairs_cost_one_read(name, store):
    counting = CountingStore(store)
    getattr(streampca, name)(xr.open_zarr(counting, consolidated=False)["x"], **CALLS[name])
    assert len(counting.reads) == len(set(counting.reads)) == 21


@pytest.mark.parametrize("name", CALLS)
def test_each_resumes_from_a_checkpoint(name, store, tmp_path, monkeypatch):
    partition(monkeypatch, tasks=8, segment_tasks=1)
    counting = CountingStore(store)
    data, call = xr.open_zarr(counting, consolidated=False)["x"], getattr(streampca, name)
    expected = call(data, **CALLS[name]).eigenvalues
    counting.reads, counting.failure = [], lambda count: count > 17 and RuntimeError("stop")
    with pytest.raises(Exception, match="stop"):
        call(data, **CALLS[name], checkpoint=tmp_path / "ck")
    assert list((tmp_path / "ck").rglob("*.npz"))
    counting.failure = None
    assert_allclose(call(data, **CALLS[name], checkpoint=tmp_path / "ck").eigenvalues, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_each_runs_on_workers(name, store, client):
    call = getattr(streampca, name)
    with client.as_current():
        found = call(open_data(store), **CALLS[name]).eigenvalues
    assert_allclose(found, call(open_data(store).load(), **CALLS[name]).eigenvalues)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_each_is_a_command_with_a_model_and_a_report(name, store, cli, tmp_path):
    flags = [x for key, value in CALLS[name].items() for x in (f"--{key.replace('_', '-')}", value)]
    assert name in cli(name, store, "m.nc", *flags, "--report", "m.html").out
    model, expected = (
        streampca.load("m.nc"),
        getattr(streampca, name)(open_data(store), **CALLS[name]),
    )
    xr.testing.assert_allclose(model.to_dataset(), expected.to_dataset())
    assert "<img" in (tmp_path / "m.html").read_text()
    cli("export", "m.nc", "maps.nc")
    cli("info", "m.nc", "--json")
    cli("transform", "m.nc", store, "s.nc", status=2 * (name == "spod"))
    if name == "mnf":
        cli("reconstruct", "m.nc", store, "clean.nc", "--modes", 2)
        assert_allclose(open_data("clean.nc"), model.truncate(2).reconstruct(open_data(store)))


UNEVEN = {"time": np.r_[0:30, 32:66]}


@pytest.mark.parametrize(
    ("name", "options", "coords", "error", "cause"),
    [
        ("tica", {"lag": 64}, {}, PlanError, "A lag of 64 leaves 0 pairs"),
        ("tica", {}, UNEVEN, LayoutError, "even steps"),
        ("tica", {"standardize": True}, {}, PlanError, "No scaling"),
        ("dmd", {}, UNEVEN, LayoutError, "even steps"),
        ("dmd", {"rank": 6}, {}, PlanError, "rank=6"),
        ("spod", {}, UNEVEN, LayoutError, "even steps"),
        ("spod", {"n_fft": 65}, {}, PlanError, "longer than the 64"),
        ("mnf", {"select": {"run": [0]}}, {}, PlanError, "singular"),
        ("mnf", {"noise": np.eye(9)[:, [0, 1, 2, 3, 3]]}, {}, MissingDataError, "singular"),
    ],
)
def test_bad_input_is_refused_before_the_read(name, options, coords, error, cause, store):
    counting = CountingStore(store)
    data = xr.open_zarr(counting, consolidated=False)["x"].assign_coords(coords)
    with pytest.raises(error, match=cause):
        getattr(streampca, name)(data, **CALLS[name] | options)
    assert not counting.reads


def test_a_band_that_copies_another_is_named():
    with pytest.raises(MissingDataError, match="singular: feature=[23] has none"):
        mnf(wander(20, 20, 3)[..., [0, 1, 2, 2]], feature_dims=2)


def test_features_that_depend_on_others_are_left_out_of_tica():
    x = wander(200, 3)
    with pytest.warns(UserWarning, match="Left out 1 combinations"):
        model = tica(np.column_stack([x, x.sum(axis=1), np.ones(200)]), lag=1)
    assert_allclose(model.eigenvalues, slow_modes([x], 1)[0], atol=1e-9)
