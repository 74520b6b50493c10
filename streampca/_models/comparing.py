"""How alike the modes of two models are, on the features that both have."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import scipy.linalg
import xarray as xr

from streampca._errors import LayoutError, listing, warn
from streampca._labels.grid import Grid
from streampca._labels.matching import feature_numbers
from streampca._math.arrays import Floats, Ints, divide
from streampca._models.decomposition import Decomposition


def order_like(a: Grid, b: Grid) -> Ints:
    """Return, for each feature of a, its number in b. They may lie at different levels."""
    names = list(a.templates)
    if len(names) > 1 or len(b.templates) > 1:
        if set(names) != set(b.templates):
            raise LayoutError(
                f"One model has {listing(names)}, and the other {listing(b.templates)}."
            )
        names = list(b.templates)
    theirs = {name: _without_levels(each) for name, each in zip(names, b.templates.values())}
    for name, each in a.templates.items():
        if set(each.dims) != set(theirs[name].dims):
            raise LayoutError(
                f"The models have different feature dims: {listing(each.dims)}; and "
                f"{listing(theirs[name].dims)}. Fit both on one grid."
            )
    numbers = feature_numbers(replace(b, templates=theirs), a.templates, "The models' grids differ")
    by_name = dict(zip(theirs, numbers))
    return np.concatenate([by_name[name].ravel() for name in a.templates])


def _without_levels(features: xr.DataArray) -> xr.DataArray:
    return features.drop_vars([name for name, x in features.coords.items() if not x.ndim])


def comparison(a: Decomposition, b: Decomposition) -> xr.Dataset:
    for each in (a, b):
        each.require_in_memory("A comparison", "Fit fewer modes or features.")
    ours, theirs = (
        a.modes.components,
        b.modes.components[:, order_like(a.metadata.grid, b.metadata.grid)],
    )
    has = ~np.isnan(ours[0]), ~np.isnan(theirs[0])
    if not (is_shared := has[0] & has[1]).any():
        raise LayoutError("No feature has values in both models. Fit both on one region.")
    if n_odd := int((has[0] != has[1]).sum()):
        warn(f"Left out the {n_odd:,} features that have values in only one of the models.")
    x, y = (
        divide(z, np.linalg.norm(z, axis=1, keepdims=True))
        for z in (ours[:, is_shared], theirs[:, is_shared])
    )
    angles = np.sort(scipy.linalg.subspace_angles(x.T, y.T))
    variables = {
        "congruence": (("mode", "mode_2"), (x @ y.T).clip(-1, 1)),
        "angles": ("angle", angles, {"units": "rad"}),
    }
    return xr.Dataset(
        variables, {"mode": a.numbers, "mode_2": b.numbers, "angle": np.arange(len(angles)) + 1}
    )


def signs_like(a: Decomposition, b: Decomposition) -> Floats:
    """Return the sign that makes each mode of b like that of a, where they can be compared."""
    signs, k = np.ones(len(b.numbers)), min(len(a.numbers), len(b.numbers))
    with suppress(LayoutError):
        if not (a.is_lazy or b.is_lazy):
            order = order_like(a.metadata.grid, b.metadata.grid)
            products = np.nansum(a.modes.components[:k] * b.modes.components[:k, order], axis=1)
            signs[:k] = np.where(products < 0, -1, 1)
    return signs
