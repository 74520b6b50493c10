"""Whole fields scaled by one number, and true cell areas."""

import json

import numpy as np
import pytest
import xarray as xr
from climate import ALL_SOLVERS, design_of, globe
from helpers import anomalies, assert_variances, live, svd_pca
from numpy.testing import assert_allclose

from streampca import LayoutError, accumulate, fit

FIT = {"sample_dims": "time", "n_components": 3}


def three_fields():
    sizes = {"olr": 30, "u850": 1e-3, "u200": 1}
    return {
        name: (globe(seed=i) * size).drop_vars(["gmst", "trust"]).assign_coords(level=i)
        for i, (name, size) in enumerate(sizes.items())
    }


def combined_eofs():
    waves = design_of(globe(), harmonics=3)[:, 1:]
    root = np.sqrt(live(0 * globe() + np.cos(np.deg2rad(globe().lat)))[0])
    fields = [anomalies(live(x), covariates=waves) * root for x in three_fields().values()]
    variance, components, _ = svd_pca(
        np.hstack([x / np.sqrt(x.var(0, ddof=1).sum()) for x in fields])
    )
    return variance, (components[:3].reshape(3, 3, -1) ** 2).sum(axis=2)


@pytest.mark.usefixtures("every_cut")
@pytest.mark.parametrize("solver", ALL_SOLVERS)
def test_combined_eofs(solver):
    options = {"harmonics": 3, "standardize": "field", "feature_weights": "coslat"}
    fields = {name: x.chunk(time=50, lat=2) for name, x in three_fields().items()}
    model, (variance, shares) = fit(fields, **FIT, **options, solver=solver), combined_eofs()
    assert_variances(model, variance, 1e-6 if solver == "randomized" else 1e-11)
    assert model.total_variance == pytest.approx(3)
    assert_allclose(model.to_dataset()["field_share"], shares, atol=1e-3)
    assert f"{shares[0, 1]:.1%}" in repr(model)


def test_combined_eofs_from_a_shell_and_from_statistics(cli):
    fields = xr.Dataset({name: x.drop_vars("level") for name, x in three_fields().items()})
    fields.to_netcdf("mjo.nc")
    flags = "--sample-dims time --harmonics 3 --standardize field --feature-weights coslat"
    cli("fit", "mjo.nc", "m", "--variables", "olr,u850,u200", *flags.split())
    found, (variance, shares) = json.loads(cli("info", "m", "--json").out), combined_eofs()
    assert_allclose(found["field_share"]["u850"][:3], shares[:, 1])
    statistics = accumulate(fields, sample_dims="time", harmonics=3)
    assert_variances(
        fit(statistics, standardize="field", feature_weights="coslat"), variance, 1e-11
    )
    cli("plan", "--standardize", "mjo.nc", "--variables", "olr", "--sample-dims", "time")


def test_a_list_of_fields_must_share_its_labels():
    assert list(fit([globe(), globe(seed=1)], **FIT).mean) == ["z_1", "z_2"]
    with pytest.raises(LayoutError, match="label a shared dim differently"):
        fit([globe(), globe(freq="D")], **FIT)
