"""The minimum noise fraction: PCA in the units of the noise (Green and others, 1988)."""

from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from streampca._api.fitting import accumulate_data
from streampca._api.paired import PairedField, pair_options, pairing_of
from streampca._errors import LayoutError, MissingDataError, PlanError, listing
from streampca._labels.analysis import Analysis
from streampca._labels.grid import Grid
from streampca._labels.keywords import Data, PairOptions
from streampca._labels.matching import table_on
from streampca._labels.metadata import Metadata
from streampca._math import eigen
from streampca._math.arrays import Floats, divide
from streampca._math.moments import Moments
from streampca._methods.common import mode_count, options_of, require_stored, shares_kept
from streampca._models.paired import MNFModel
from streampca._models.statistics import features_in
from streampca._options import FitOptions

_SINGULAR = 1e-10  # An eigenvalue of the noise's correlations, over the largest.


def mnf(
    data: Data,
    *,
    n_components: int | None = None,
    noise: Data | None = None,
    **options: Unpack[PairOptions],
) -> MNFModel:
    """Find the combinations of bands that stand highest above the noise.

    Parameters
    ----------
    data
        An image, with two sample dims or more. A dim named `band` holds the features.
    n_components
        How many modes to keep; by default, ten.
    noise
        A sample of noise in the same bands. Without one, the noise has half the covariance of
        the differences between diagonal neighbours.
    **options
        Those of `fit` that choose the data and its baseline.

    Returns
    -------
    MNFModel
        The modes, whose `reconstruct` denoises.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> ramp = np.linspace(0, 9, 60)[:, None, None] * [1, 1, 0]
    >>> cube = ramp + np.random.default_rng(0).standard_normal((60, 60, 3))
    >>> streampca.mnf(cube, feature_dims=2).eigenvalues.values.round().tolist()
    [15.0, 1.0, 1.0]
    """
    settings = pair_options(options_of(options), "mnf")
    if "band" in getattr(data, "dims", ()) and not (settings.sample_dims or settings.feature_dims):
        settings = replace(settings, feature_dims="band")
    analysis = Analysis(require_stored(data), settings)
    dims, n = analysis.whole.sample_dims, analysis.grid.size
    plane = ("y", "x") if {"y", "x"} <= set(dims) else dims[-2:]
    if noise is None and len(plane) < 2:
        raise LayoutError(
            f"mnf finds the noise between neighbours in an image, and the samples lie along only "
            f"{listing(dims)}. Give two sample dims, or a sample of noise as noise=."
        )
    shifts = dict.fromkeys(plane if noise is None else (), 1)
    pairing = pairing_of(analysis, shifts, {dim: analysis.positions(dim) for dim in shifts}, False)
    if pairing.n_pairs <= n:
        raise PlanError(
            f"The noise of {pairing.n_pairs:,} samples in {n:,} bands would be singular. Select "
            "more pixels that touch, or fewer bands."
        )
    mode_count(n_components, n)
    field = PairedField("mnf", analysis, settings, pairing, options)
    given = None if noise is None else _read_noise(noise, field.job.metadata, settings)
    field.read()

    moments = field.of_pairs("differences") if given is None else field.over_varying(given)
    of_noise = moments.scatter.matrix / (moments.counts.n_complete - 1) / (1 if given else 2)
    scale = _checked_scale(of_noise, analysis.grid, np.flatnonzero(field.varies))
    signal, unit = (each * np.outer(scale, scale) for each in (field.covariance, of_noise))
    values, vectors = eigen.eigh(signal, unit, mode_count(n_components, len(scale)))
    modes = field.with_maps(vectors * scale, vectors @ unit / scale, values.clip(0))
    facts = shares_kept([1]) | {"noise": "as given" if given else "between diagonal neighbours"}
    return MNFModel("mnf", [(modes, field.metadata)], {"eigenvalues": values.clip(0)}, facts)


def _read_noise(noise: Any, metadata: Metadata, settings: FitOptions) -> Moments:
    """It is small, so comes first: if it is singular, the image need not be read."""
    if settings.preprocess or settings.resample:
        raise PlanError("A sample of noise cannot follow preprocess or resample. Drop one.")
    table = table_on(metadata, noise, "none")
    shared = {key: getattr(settings, key) for key in ("missing", "precision", "memory_limit")}
    options = FitOptions(sample_dims=table.sample_dims, **shared)
    named = {name: field.rename(name) for name, field in table.fields.items()}
    found = accumulate_data(metadata.grid.gather(named), options, None, False)
    moments = found._moments.reorder(features_in(found._metadata, metadata))
    varies = moments.scatter.diagonal() > 0
    features = np.flatnonzero(moments.counts.seen)[varies]
    _checked_scale(moments.scatter.matrix[np.ix_(varies, varies)], metadata.grid, features)
    return moments


def _checked_scale(noise: Floats, grid: Grid, features: Any) -> Floats:
    """Return what gives the noise of each feature unit variance, unless it is singular."""
    if len(noise) == 0:
        raise MissingDataError("The noise is singular: it never varies. Give another sample.")
    scale = divide(1, np.sqrt(noise.diagonal()))
    values, vectors = eigen.eigh(noise * np.outer(scale, scale))
    if values[-1] <= _SINGULAR * values[0]:
        raise MissingDataError(
            f"The noise is singular: {grid.describe(int(features[abs(vectors[-1]).argmax()]))} has "
            "none, or only that of other bands. Leave it out with select, or give more noise."
        )
    return scale
