"""Each other analysis equals its textbook in dense float64 NumPy."""

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import xarray as xr
from helpers import (
    ROOT,
    CountingStore,
    anomalies,
    assert_up_to_sign,
    field,
    live,
    real_file,
    svd_pca,
    to_zarr,
    without_cache,
)
from numpy.testing import assert_allclose
from test_significance import red

import streampca
from streampca import (
    LayoutError,
    PlanError,
    cca,
    extended,
    hilbert,
    load,
    mca,
    open_data,
    pop,
    regress,
)

pytestmark = pytest.mark.usefixtures("every_cut")
OPTIONS = {
    "sample_dims": "time",
    "groupby": "time.season",
    "detrend": "time",
    "feature_weights": "coslat",
}
SHAPES = pytest.mark.parametrize("shape", [(4, 5), (9, 11)], ids=["tall", "wide"])


def z_of(data):
    """Return the anomalies, and the same weighted."""
    rows = ~data.isnull().all(["lat", "lon"]).values
    left = anomalies(
        live(data), data["time.season"][rows], (data.time - data.time[0]).dt.days[rows]
    )
    return left, left * np.sqrt(live(0 * data + np.cos(np.deg2rad(data.lat)))[0])


def pair(shape):
    x = field(60, shape=shape)
    return x, (field(60, 1, (6, 7), "rain") + x[:, 2, 2].variable).assign_attrs(units="mm")


def correlations(scores, values):
    return np.corrcoef(scores.T, values.T)[: scores.shape[1], scores.shape[1] :]


@SHAPES
def test_mca(shape, tmp_path):
    x, y = pair(shape)
    (ax, zx), (ay, zy) = z_of(x), z_of(y)
    u, s, vt = np.linalg.svd(zx.T @ zy / 59)
    mca(x.chunk(time=25, lat=2), y[::-1].chunk(time=7), n_components=3, **OPTIONS).save(
        tmp_path / "m"
    )
    model = load(tmp_path / "m")
    assert_allclose(model.singular_values, s[:3], rtol=1e-9)
    assert_allclose(model.squared_covariance_fraction, s[:3] ** 2 / (s @ s), rtol=1e-9)
    assert_up_to_sign(
        np.c_[live(model.left.components), live(model.right.components)],
        np.c_[u.T[:3], vt[:3]],
        1e-9,
    )
    a, b = model.left.transform(x).values, model.right.transform(y).values
    assert_allclose(correlations(a, b).diagonal(), model.correlations, rtol=1e-9)
    assert_allclose(live(model.left.homogeneous_maps()), correlations(a, ax), atol=1e-9)
    assert_allclose(live(model.right.heterogeneous_maps()), correlations(a, ay), atol=1e-9)
    assert model.variance_kept == (1, 1)


@SHAPES
def test_cca(shape):
    x, y = pair(shape)
    (ax, zx), (_, zy) = z_of(x), z_of(y)
    model = cca(x, y, n_pcs=(5, 4), **OPTIONS)
    angles = scipy.linalg.subspace_angles(svd_pca(zx)[2][:, :5], svd_pca(zy)[2][:, :4])
    assert_allclose(model.singular_values, np.cos(angles[::-1]), atol=1e-9)
    a, b = model.left.transform(x).values, model.right.transform(y).values
    assert_allclose(np.cov(a.T, b.T)[:4], np.c_[np.eye(4), np.diag(model.correlations)], atol=1e-9)
    assert_allclose(live(model.left.patterns), np.linalg.lstsq(a, ax)[0], atol=1e-9)
    assert_allclose(live(model.left.heterogeneous_maps()), correlations(b, ax), atol=1e-9)
    assert model.variance_kept[0] == pytest.approx(svd_pca(zx)[0][:5].sum() / svd_pca(zx)[0].sum())


def test_fields_are_matched_by_label_or_refused():
    x, y = pair((9, 11))
    with pytest.raises(LayoutError, match="second field lacks time = '2000-01-01"):
        mca(x[:-1], y[1:], sample_dims="time")
    with pytest.raises(LayoutError, match="one side has no labels"):
        mca(x, y.drop_vars("time"), sample_dims="time")
    with pytest.raises(PlanError, match="correlations of 1"):
        cca(x, y, n_pcs=30, sample_dims="time")


def test_each_field_has_its_own_options_and_both_share_the_weights():
    x, y = pair((9, 11))
    x = x.assign_coords(w=("time", np.linspace(1, 3, 60)))
    left, right = {"select": {"lat": slice(0, 90)}}, {"standardize": True}
    model = mca(x, y.to_dataset(), sample_dims="time", sample_weights="w", left=left, right=right)
    a = live(x.sel(lat=slice(0, 90)))
    joint = np.cov(a.T, live(y).T, aweights=x.w)
    cross = joint[: a.shape[1], a.shape[1] :] / np.sqrt(joint.diagonal()[a.shape[1] :])
    assert_allclose(model.singular_values, np.linalg.svd(cross)[1][:10], rtol=1e-9)


@SHAPES
@pytest.mark.parametrize("lags", [[0, 2], [0, 1, 2, 5]])
def test_extended_pairs_nothing_across_a_gap(shape, lags):
    data = field(60, shape=shape)
    data[20] = np.nan
    z = np.insert(z_of(data)[1], 20, np.nan, axis=0)
    starts = [t for t in range(60 - lags[-1]) if not t <= 20 <= t + lags[-1]]
    variance, components, scores = svd_pca(np.hstack([z[np.add(starts, lag)] for lag in lags]))
    model = extended(data.chunk(time=25), lags=lags, n_components=3, **OPTIONS)
    assert_allclose(model.explained_variance, variance[:3], rtol=1e-9)
    assert_allclose(model.explained_variance_ratio, variance[:3] / variance.sum(), rtol=1e-9)
    assert model.components.dims == ("mode", "lag", "lat", "lon")
    assert_up_to_sign(live(model.components), components[:3], 1e-9)
    assert_up_to_sign(model.transform(data).dropna("time").T, scores.T[:3], 1e-8)


def test_members_and_seasons_are_never_paired():
    data = xr.concat([field(48), field(48, 1)], "member").transpose("time", ...)
    summers = {"time.month": [6, 7, 8]}
    model = extended(
        data, lags=[0, 1], n_components=2, sample_dims=("time", "member"), select=summers
    )
    z = data.values.reshape(4, 12, 2, 30)[:, 5:8]
    lagged = np.concatenate([z[:, :2], z[:, 1:]], axis=-1).reshape(-1, 60)
    assert_allclose(model.explained_variance, svd_pca(live(lagged))[0][:2], rtol=1e-9)
    for method in (
        lambda x: extended(x, lags=[0, 1], sample_dims="time"),
        lambda x: hilbert(x, sample_dims="time"),
        lambda x: pop(x, n_pcs=2, sample_dims="time"),
    ):
        with pytest.raises(LayoutError, match="jumps from 2000-05-01"):
            method(field().drop_isel(time=5))
        with pytest.raises(LayoutError, match="to increase"):
            method(field()[::-1])


@SHAPES
def test_hilbert(shape):
    data = field(60, shape=shape)
    signal = scipy.signal.hilbert(z_of(data)[1], axis=0)
    _, s, vh = np.linalg.svd(signal)
    model = hilbert(data.chunk(lat=2), n_components=3, **OPTIONS)
    assert_allclose(model.explained_variance, s[:3] ** 2 / 59, rtol=1e-9)
    assert_allclose(model.explained_variance_ratio, s[:3] ** 2 / (s @ s), rtol=1e-9)
    components = model.components.values[:, data[0].notnull()]
    assert_allclose(abs(np.vecdot(components, vh[:3])), 1, atol=1e-9)
    assert_allclose(model.transform(data), signal @ components.conj().T, atol=1e-8)
    assert_allclose(model.phase_maps(), np.angle(model.patterns), atol=1e-9)


@SHAPES
def test_pop(shape):
    data = field(60, shape=shape)
    _, components, scores = svd_pca(z_of(data)[1])
    values = np.linalg.eigvals(step := np.linalg.lstsq(scores[:-1, :5], scores[1:, :5])[0])
    model = pop(data, n_pcs=5, **OPTIONS)
    assert_allclose(model.damping_times, np.sort(-1 / np.log(abs(values)))[::-1], rtol=1e-9)
    assert_allclose(np.sort(2 * np.pi / model.periods), np.sort(abs(np.angle(values))), atol=1e-9)
    patterns = model.components.values[:, data[0].notnull()]
    assert_allclose(
        model.transform(data).values @ patterns, scores[:, :5] @ components[:5], atol=1e-8
    )
    within = patterns @ components[:5].T
    assert_allclose(
        np.linalg.norm(within @ step, axis=1), np.exp(-1 / model.damping_times), rtol=1e-8
    )


@SHAPES
@pytest.mark.slow
def test_reads(shape, tmp_path, monkeypatch):
    without_cache(monkeypatch)
    x, y = pair(shape)
    store = CountingStore(to_zarr(x, tmp_path / "x", time=-1 if shape[0] > 5 else 20, lat=2), "sst")
    data = xr.open_zarr(store, consolidated=False)["sst"]
    for method, arguments, reads in (
        (regress, {"index": y[:, 3, 3]}, 1),
        (mca, {"y": y}, 2),
        (cca, {"y": y, "n_pcs": 3}, 2),
        (extended, {"lags": [0, 1, 2]}, 2),
        (hilbert, {}, 2),
        (pop, {"n_pcs": 3}, 2),
    ):
        store.reads.clear()
        method(data, **arguments, sample_dims="time")
        assert len(store.reads) == reads * data.data.npartitions


@pytest.mark.slow
def test_scores_too_large_for_memory_stay_lazy_or_are_refused(client):
    x, y = red(40_000, 30, 0.5, 0).chunk(time=2000), red(40_000, 20, 0.5, 1).chunk(time=3000)
    expected = np.linalg.svd(np.cov(x.T, y.T)[:30, 30:])[1]
    assert_allclose(mca(x, y, memory_limit="30MB").singular_values, expected[:10], rtol=1e-9)
    lagged = extended(x, lags=[0, 1], n_components=2, memory_limit="20MB")
    assert_allclose(lagged.explained_variance, svd_pca(np.c_[x[:-1], x[1:]])[0][:2], rtol=1e-9)
    with pytest.raises(PlanError, match="n_pcs below 7"):
        hilbert(x, n_components=2, memory_limit="20MB")
    assert hilbert(x, n_components=2, n_pcs=6, memory_limit="20MB").variance_kept < 0.5
    assert regress(x, y[:, 0])["slope"].size == 30


COMMANDS = {
    "mca": "x.nc y.nc",
    "cca": "x.nc y.nc --n-pcs 4,3",
    "extended": "x.nc --lags 0,2",
    "hilbert": "x.nc",
    "pop": "x.nc --n-pcs 3",
}


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.slow
def test_commands_and_what_an_earlier_release_stored(name, cli, tmp_path):
    x, y = pair((4, 5))
    x.to_netcdf("x.nc"), y.to_netcdf("y.nc")
    words = COMMANDS[name].split()
    n_paths, few = 1 + (name in ("mca", "cca")), ["--n-components", 2] * (name != "pop")
    printed = cli(
        name,
        *words[:n_paths],
        "m.nc",
        *words[n_paths:],
        *few,
        "--sample-dims",
        "time",
        "--report",
        "r.html",
    )
    assert f"{name}: " in printed.out and "<img" in (tmp_path / "r.html").read_text()
    assert name in cli("info", "m.nc", "--json").out
    cli("export", "m.nc", "all.nc")
    cli("transform", "m.nc", "x.nc", "s.nc", *["--side", "left"] * (n_paths - 1))
    assert xr.load_dataset("s.nc").sizes["time"] == 60
    golden = load(ROOT / f"tests/golden/v2/{name}.nc")
    found, stored = xr.load_dataset("all.nc"), golden.to_dataset()
    if name in ("mca", "cca"):
        assert found["p_values"][0] < 0.05 and golden.p_values.isnull().all()
        assert "an earlier release" in repr(golden)
        found, stored = (x.drop_vars("p_values") for x in (found, stored))
    xr.testing.assert_allclose(found, stored, atol=1e-7)


def test_regress_from_a_config(cli, tmp_path):
    x, y = pair((4, 5))
    y.to_netcdf("y.nc")
    scores = streampca.fit(x, sample_dims="time", n_components=2).transform(x, whiten=True)
    streampca.write(scores, "s.nc")
    (tmp_path / "c.yaml").write_text(
        "{command: regress, input: y.nc, index: s.nc, output: r.nc, sample_dims: time, "
        "report: r.html}"
    )
    assert "p_value < 0.05" in cli("run", "c.yaml").out
    found = xr.load_dataset("r.nc")["slope"]
    assert_allclose(live(found), np.linalg.lstsq(scores.values, anomalies(live(y)))[0], atol=1e-9)
    assert found.attrs["units"] == "mm"


@pytest.mark.filterwarnings("ignore")
def test_against_xeofs_on_real_files():
    xeofs = pytest.importorskip("xeofs", reason="xeofs is in the bench extra")
    sst = open_data(real_file("eofs/sst_ndjfm_anom.nc")).compute().astype(float)
    height = (
        open_data(real_file("eofs/hgt_djf.nc"))[-50:, 0]
        .compute()
        .astype(float)
        .assign_coords(time=sst.time)
    )
    ours, exact = {"sample_dims": "time", "n_components": 3}, {"solver": "full"}
    theirs = xeofs.cross.MCA(3, use_pca=False, **exact).fit(sst, height, "time")
    assert_allclose(
        mca(sst, height, **ours).singular_values, theirs.data["singular_values"], rtol=1e-9
    )
    theirs = xeofs.cross.CCA(3, n_pca_modes=5, **exact).fit(sst, height, "time")
    assert_allclose(
        cca(sst, height, n_pcs=5, **ours).correlations * 50 / 49,
        theirs.cross_correlation_coefficients(),
        rtol=1e-3,
    )
    theirs = xeofs.single.ExtendedEOF(3, tau=2, embedding=3, **exact).fit(sst, "time")
    assert_allclose(
        extended(sst, lags=[0, 2, 4], **ours).explained_variance,
        theirs.explained_variance(),
        rtol=1e-9,
    )
    theirs = xeofs.single.HilbertEOF(3, padding=None, **exact).fit(sst, "time")
    assert_allclose(hilbert(sst, **ours).explained_variance, theirs.explained_variance(), rtol=1e-9)
    theirs = xeofs.single.POP(4, n_pca_modes=4, **exact).fit(sst, "time")
    assert_allclose(
        np.sort(pop(sst, n_pcs=4, sample_dims="time").damping_times),
        np.sort(theirs.damping_times()),
        rtol=1e-3,
    )
