"""A small climate field, and every option of `fit` restated in plain NumPy."""

import numpy as np
import pandas as pd
import xarray as xr
from helpers import assert_up_to_sign, assert_variances, decaying

from streampca._models.matched import plain_missing

ALL_SOLVERS = ["covariance", "svd", "gram", "randomized", "sketch"]


def globe(m=120, seed=0, freq="11D", dtype=float):
    """Maps with a seasonal cycle, a trend and land, on a descending 0..360 grid."""
    rng, time = np.random.default_rng(seed), pd.date_range("1999-01-03", periods=m, freq=freq)
    cycle = np.cos(2 * np.pi * time.dayofyear.values / 365)[:, None] * rng.random(40)
    trend = np.linspace(0, 1, m)[:, None] * rng.random(40)
    values = (decaying(m, 40, seed, power=2, offset=280) + cycle + trend).reshape(m, 5, 8)
    values[:, 1, 1] = values[:, 2, 7] = np.nan
    coords = {
        "time": time,
        "lat": ("lat", np.linspace(80, -40, 5), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(0.0, 360, 45), {"units": "degrees_east"}),
        "gmst": ("time", rng.standard_normal(m) + 14),
        "trust": ("time", rng.random(m) + 0.1),
    }
    return xr.DataArray(values.astype(dtype), coords, ("time", "lat", "lon"), "z", {"units": "m"})


def design_of(data, groupby=None, detrend=None, harmonics=0, covariates=()):
    time = data.indexes["time"]
    group = data[groupby].values if groupby else np.zeros(len(time))
    columns = [*(np.unique(group)[:, None] == group), *(data[name].values for name in covariates)]
    if detrend:
        columns.append((time - pd.Timestamp("2000")) / pd.Timedelta("1000D"))
    phase = (time.dayofyear - 1) / (365 + time.is_leap_year)
    for j in range(1, harmonics + 1):
        columns += [np.cos(2 * np.pi * j * phase), np.sin(2 * np.pi * j * phase)]
    return np.column_stack(columns).astype(float)


def reference(
    data, *, rows=None, base=None, sample_weights=None, center=True, standardize=False,
    feature_weights=None, **terms,
):  # fmt: skip
    """Return the variances of the masked `rows`, and the scores of every sample."""
    x = data.values.reshape(len(data), -1).astype(float)
    rows = np.ones(len(x), bool) if rows is None else rows
    base = rows if base is None else base
    kept = ~np.isnan(x[rows]).all(axis=0)
    x, w = x[:, kept], data[sample_weights].values if sample_weights else np.ones(len(x))
    root, design = np.sqrt(w)[:, None], design_of(data, **terms)
    for column in x.T if center else ():
        used = base & ~np.isnan(column)
        for _ in range(2):
            fitted = np.linalg.lstsq((design * root)[used], (column * root[:, 0])[used])[0]
            column -= design @ fitted
    z, w = np.nan_to_num(x), w[rows]
    divisor = w.sum() - (w**2).sum() / w.sum()
    weights = np.ones(kept.sum())
    if feature_weights:
        weights = np.cos(np.deg2rad(data.lat)).broadcast_like(data[0]).values.ravel()[kept]
    variance = w @ z[rows] ** 2 / divisor
    z = z * np.sqrt(weights / {False: 1, True: variance, "field": weights @ variance}[standardize])
    _, singular, components = np.linalg.svd((z * root)[rows], full_matrices=False)
    return singular**2 / divisor, z @ components.T


def assert_agrees(model, data, expected, solver="covariance"):
    variance, scores = expected
    is_exact = solver != "randomized" and data.dtype == float
    assert_variances(model, variance, 1e-10 if is_exact else 2e-6)
    found = model.transform(data, missing=plain_missing(model._metadata)).values
    tolerance = (1e-7 if is_exact else 5e-3) * abs(scores).max()
    assert_up_to_sign(found.T, scores.T[: found.shape[1]], tolerance)
