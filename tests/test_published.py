"""Published answers, on public files."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import SOLVERS, assert_up_to_sign, assert_variances, live, real_file, svd_pca
from numpy.testing import assert_allclose

from streampca import fit, open_data


def table(name):
    return pd.read_csv(real_file(f"tables/{name}.csv"), index_col=0)


def test_usarrests():
    model = fit(table("USArrests"), standardize=True)
    assert_allclose(
        np.sqrt(model.explained_variance), [1.5748783, 0.9948694, 0.5971291, 0.4164494], atol=1e-7
    )
    assert_allclose(
        model.components.sel(mode=1), [0.5358995, 0.5831836, 0.2781909, 0.5434321], atol=1e-7
    )


def test_iris():
    model = fit(table("iris"))
    assert_allclose(
        np.sqrt(model.explained_variance), [2.0562689, 0.4926162, 0.2796596, 0.1543862], atol=1e-7
    )


def test_harman():
    model = fit(table("Harman.5"), standardize=True)
    assert_allclose(
        model.explained_variance,
        [2.87331359, 1.79666009, 0.21483689, 0.09993405, 0.01525537],
        atol=1e-8,
    )


@pytest.mark.parametrize("name", ["USArrests", "iris", "Harman.5"])
@pytest.mark.parametrize("kind", ["cor", "cov"])
def test_r_prcomp(name, kind):
    stem = f"computed_with_R/{name.replace('.', '')}_{kind}"
    answer, scores = table(f"{stem}_sdev_rotation"), table(f"{stem}_scores")
    model = fit(table(name), standardize=kind == "cor", solver="svd")
    assert_allclose(np.sqrt(model.explained_variance), answer.iloc[0], rtol=1e-10)
    assert_up_to_sign(model.components, answer.iloc[1:].T, 1e-9)
    assert_up_to_sign(model.transform(table(name)).T, scores.T, 1e-9 * scores.abs().max().max())


@pytest.mark.parametrize("kind", ["kaiser", "raw"])
def test_r_varimax(kind):
    rotated = fit(table("Harman.5"), standardize=True).varimax(2, normalize=kind == "kaiser")
    expected = table(f"computed_with_R/Harman5_varimax_{kind}").T.to_numpy()
    expected = expected[np.argsort(-(expected**2).sum(axis=1))]
    assert_up_to_sign(rotated.correlation_maps(), expected, 1e-6)


@pytest.mark.parametrize("number, deviation", [(1, 1), (2, 0.1), (3, 0.1), (4, 0.1)])
def test_nist_numacc(number, deviation):
    values = np.array(
        real_file(f"nist/NumAcc{number}.dat").read_text().rpartition("---")[2].split(), float
    )
    model = fit(xr.DataArray(values).chunk(97))
    assert_allclose(np.sqrt(model.explained_variance), deviation, rtol=1e-8)


def test_indian_pines():
    model = fit(
        open_data(real_file("npy/Indian_pines_corrected.npy")), sample_dims=(0, 1), n_components=4
    )
    assert_allclose(
        model.explained_variance_ratio, [0.684938, 0.235314, 0.014964, 0.008215], atol=1e-6
    )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("weighting", ["equal", "latitude", "area", "area_multi", "area_multi_mix"])
@pytest.mark.slow
def test_eofs_reference(weighting, solver):
    def answer(name):
        return np.load(real_file(f"eofs/reference/{name}.{weighting}.npy"))

    sst = np.load(real_file("eofs/reference/sst.npy"))
    weights = None if weighting == "equal" else answer("weights") ** 2
    model = fit(sst, sample_dims=0, n_components=14, feature_weights=weights, solver=solver)

    assert_allclose(model.explained_variance, answer("eigenvalues"), rtol=1e-6)
    assert_allclose(model.explained_variance_ratio * 100, answer("variance"), rtol=1e-6)
    assert_allclose(model.north_errors(), answer("errors"), rtol=1e-6)
    assert_up_to_sign(model.components, answer("eofs"), 1e-6)
    assert_up_to_sign(model.transform(sst).T, answer("pcs").T, 1e-5)
    assert_up_to_sign(model.correlation_maps(), answer("eofscor"), 1e-5)
    assert_up_to_sign(model.covariance_maps().fillna(0), answer("eofscov"), 1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
def test_pacific_sst_with_cos_latitude(solver):
    with xr.open_dataset(
        real_file("eofs/sst_ndjfm_anom.nc")
    ) as dataset:  # Its bounds are not data.
        model = fit(
            dataset, sample_dims="time", n_components=5, feature_weights="coslat", solver=solver
        )
    assert list(model.components) == ["sst"]
    assert_allclose(
        model.explained_variance, [58.1937, 15.34694, 8.47145, 7.59206, 4.77118], atol=1e-5
    )
    assert_allclose(model.total_variance, 118.79588, atol=1e-5)
    assert_allclose(model.north_errors()[:3], [11.63874, 3.06939, 1.69429], atol=1e-5)
    assert model.north_errors()["separated"].values.tolist()[:4] == [True, True, False, False]
    rotated = model.varimax(5).explained_variance
    assert_allclose(rotated, [55.05089, 14.68073, 9.61455, 9.57076, 5.45841], atol=5e-3)


def test_a_pole_in_float32_gives_no_nan():
    z = open_data(real_file("eofs/hgt_djf.nc"))
    model = fit(z, sample_dims="time", feature_weights="coslat")
    assert np.isfinite(model.patterns).all() and np.isfinite(model.correlation_maps()).all()
    assert_allclose(model.reconstruct(z), z, rtol=1e-6)


def test_fit_one_scenario_and_project_another():
    a1b, e1 = (open_data(real_file(f"netcdf/{name}_north_america.nc")) for name in ("A1B", "E1"))
    model = fit(a1b, sample_dims="time", n_components=3)
    scores = model.transform(e1)

    variance, components, _ = svd_pca(live(a1b))
    assert_variances(model, variance, 1e-6)
    assert_up_to_sign(scores.T, components[:3] @ (live(e1) - live(a1b).mean(axis=0)).T, 1e-3)
    assert scores.time.dt.calendar == "360_day" and scores.attrs["units"] == "K"


@pytest.mark.parametrize("solver", ["auto", "gram", "randomized"])
@pytest.mark.parametrize(
    "name, variable", [("coads_sst.nc", "SST"), ("Tstorm.cdf", "t"), ("fice.nc", "fice")]
)
def test_masks_gaps_and_constant_cells(name, variable, solver):
    data = open_data(real_file(f"netcdf/{name}"), variables=variable)
    x = live(data)
    missing = "fill_mean" if variable == "SST" else "raise"
    model = fit(data, sample_dims=data.dims[0], n_components=4, missing=missing, solver=solver)
    assert_variances(model, svd_pca(np.where(np.isnan(x), np.nanmean(x, axis=0), x))[0], 1e-6)
