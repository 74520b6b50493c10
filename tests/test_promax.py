"""Promax, against its definition and against a peer."""

import json

import numpy as np
import pytest
import xarray as xr
from helpers import field, live, to_zarr
from numpy.testing import assert_allclose

from streampca import RotatedModel, fit, load, open_data

FIT = {"sample_dims": "time", "n_components": 3}


def test_promax_is_a_consistent_oblique_model():
    data = field(200)
    model = fit(data, **FIT)
    oblique, scores = model.promax(3), model.promax(3).transform(data)
    assert abs(np.corrcoef(scores.T)[0, 1:]).max() > 0.05
    assert_allclose(scores.var("time", ddof=1), oblique.explained_variance)
    assert_allclose(oblique.reconstruct(data), model.reconstruct(data))
    expected = np.corrcoef(scores.T, live(data).T)[:3, 3:]
    assert_allclose(
        live(oblique.flip(2).correlation_maps()), expected * [[1], [-1], [1]], atol=1e-12
    )


def test_promax_equals_xeofs():
    xeofs = pytest.importorskip("xeofs", reason="xeofs is in the bench extra")
    theirs = xeofs.single.EOF(3, solver="full").fit(field(200), "time")
    theirs = xeofs.single.EOFRotator(3, power=4, rtol=1e-14, max_iter=9999).fit(theirs)
    assert_allclose(
        fit(field(200), **FIT).promax(3).explained_variance, theirs.explained_variance(), rtol=1e-5
    )


@pytest.mark.parametrize("name", ["rotated.zarr", "rotated.nc"])
@pytest.mark.parametrize("power", [1, 4])
def test_a_rotated_model_is_saved_whole(name, power, tmp_path):
    data = field()
    rotated = fit(data, sample_dims="time", standardize=True).promax(3, power).flip(2)
    rotated.save(tmp_path / name)
    loaded, gappy = (
        load(tmp_path / name),
        data.where(data > data.quantile(0.05)).drop_vars("quantile"),
    )
    assert isinstance(loaded, RotatedModel)
    assert loaded.to_dataset().attrs["format_version"] == 3  # Earlier readers must refuse it.
    for result in (
        lambda model: model.correlation_maps(),
        lambda model: model.transform(data),
        lambda model: model.reconstruct(gappy, missing="least_squares"),
    ):
        xr.testing.assert_equal(result(loaded), result(rotated))


def test_commands_take_a_saved_rotation(cli):
    to_zarr(field(), "x.zarr")
    rotated = fit(field(), sample_dims="time").varimax(3)
    rotated.save("rotated.zarr")
    cli("transform", "rotated.zarr", "x.zarr", "scores.nc")
    assert_allclose(open_data("scores.nc"), rotated.transform(field()), atol=1e-10)
    assert "RotatedModel" in cli("info", "rotated.zarr").out
    assert json.loads(cli("info", "rotated.zarr", "--json").out)["n_samples"] == 48
    cli("report", "rotated.zarr")
    cli("export", "rotated.zarr", "maps.nc", "--what", "covariance_maps,variances")
    assert "rotated already" in cli("export", "rotated.zarr", "m.nc", "--modes", 2, status=2).err
