"""Promax, against its definition and against a peer."""

import numpy as np
import pytest
from helpers import field, live
from numpy.testing import assert_allclose

from streampca import fit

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
