"""Maximum covariance and canonical correlation analysis: the SVD of a cross-covariance."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import xarray as xr

from streampca._api.basis_planning import Wanted
from streampca._api.pc_basis import PCBasis
from streampca._errors import PlanError, warn
from streampca._labels.keywords import (
    AnalysisOptions,
    Data,
    FieldOptions,
    Period,
)
from streampca._labels.pairing import checked_match, paired
from streampca._labels.table import as_table
from streampca._math import eigen
from streampca._math.arrays import Floats
from streampca._math.coupling import FEWEST_SPARE
from streampca._methods.common import mode_count, options_of, precisely, shares_kept
from streampca._methods.coupled_chance import Chance
from streampca._methods.pairs import Pair, sides_of
from streampca._models.coupled import CoupledModel
from streampca._options import FitOptions, checked, integer


def mca(
    x: Data,
    y: Data,
    *,
    n_components: int | None = None,
    n_pcs: int | Sequence[int | None] | None = None,
    left: FieldOptions | None = None,
    right: FieldOptions | None = None,
    match: Period = None,
    **options: Unpack[AnalysisOptions],
) -> CoupledModel:
    """Find the pairs of patterns whose scores covary most.

    Parameters
    ----------
    x, y
        Two fields on the same samples, as `fit` takes them whole.
    n_components
        How many pairs to keep; by default, ten.
    n_pcs
        Analyse only this many of each field's own modes: one number, or one for each.
    left, right
        Options for x alone, and for y alone.
    match
        Pair the samples by this period, on their overlap.
    **options
        Those of `fit`, but for `solver`, `variance_fraction` and missing="iterate".

    Returns
    -------
    CoupledModel
        The pairs, with the patterns of x as `left` and those of y as `right`.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).random((60, 3))
    >>> streampca.mca(x, 2 * x, n_components=1).correlations.round(6).item()
    1.0
    """
    pair = _fields(x, y, options, left, right, match, n_components, _pair(n_pcs), [None, None])
    mode_count(n_components, min(pair.a.most_modes, pair.b.most_modes))
    return _analysed("mca", n_components, None, pair)


def cca(
    x: Data,
    y: Data,
    *,
    n_pcs: int | Sequence[int],
    n_components: int | None = None,
    left: FieldOptions | None = None,
    right: FieldOptions | None = None,
    match: Period = None,
    **options: Unpack[AnalysisOptions],
) -> CoupledModel:
    """Find the pairs of patterns whose scores correlate most.

    Parameters
    ----------
    n_pcs
        Combine this many of each field's own modes: one number, or one for each.
    x, y, n_components, left, right, match
        As in `mca`.
    **options
        Those of `fit`, but for `solver`, `variance_fraction` and missing="iterate".

    Returns
    -------
    CoupledModel
        The pairs, with the patterns of x as `left` and those of y as `right`.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).random((60, 3))
    >>> streampca.cca(x, x * [1, 10, 100], n_pcs=3).correlations.values.round(6).tolist()
    [1.0, 1.0, 1.0]
    """
    if None in (counts := _pair(n_pcs)):
        raise PlanError("cca needs n_pcs, the number of each field's modes to combine.")
    pair = _fields(x, y, options, left, right, match, n_components, [None, None], counts)
    a, b = pair.a, pair.b
    _require_freedom(a, b, counts, a.shape[0])
    most = min(*counts, a.shape[1], b.shape[1])
    k = mode_count(n_components or most, most)
    return _analysed("cca", k, counts, pair)


def _analysed(kind: str, k: int | None, n_pcs: list[int] | None, pair: Pair) -> CoupledModel:
    """Only a read shows the gaps. If they differ, the baselines must be fitted again."""
    while True:
        found = precisely(partial(_coupled, kind, k, n_pcs, pair), pair.a, pair.b)
        if isinstance(found, CoupledModel):
            return found
        pair = found
        warn(*pair.warnings[-1:])


def _coupled(
    kind: str,
    k: int | None,
    n_pcs: list[int] | None,
    pair: Pair,
    a: PCBasis,
    b: PCBasis,
) -> CoupledModel | Pair:
    pair = pair._replace(a=a, b=b)
    rows = pair.rows()
    with a.read(), b.read():
        if narrower := pair.without_gaps(rows):
            return narrower
        # CCA is MCA of the leading scores, whitened.
        p, q = (np.ones(len(x.variance)) for x in (a, b))
        if n_pcs:
            _require_freedom(a, b, n_pcs, a.model.n_samples)
            for field, n in zip((a, b), n_pcs):
                field.require(field.variance_up_to(n))
            p, q = (x.variance[:n] ** -0.5 for x, n in zip((a, b), n_pcs))
        chance = Chance(a, b, rows, p, q)
        cross = chance.cross
        matrix = p[:, None] * cross[: len(p), : len(q)] * q
        u, singular, vt = np.linalg.svd(matrix, full_matrices=False)
        for field in (a, b):
            field.require(field.variance_up_to(mode_count(k)))
        k = mode_count(k, len(singular))
        if singular[k - 1] < 1e-10 * singular[0]:
            u, singular, vt = eigen.graded_svd(matrix)
        if not n_pcs:
            for field, weights, other in ((a, u.T[:k], b), (b, vt[:k], a)):
                field.require(weights**2 @ field.variance, singular[:k] ** 2 / other.variance[0])
        u, v = _padded(u.T[:k] * p, a), _padded(vt[:k] * q, b)
        p_values = chance.p_values(u, v, is_whitened=bool(n_pcs))
        del chance
        left, su = _side(a, u, v @ cross.T, v**2 @ b.variance)
        right, sv = _side(b, v, u @ cross, u**2 @ a.variance)
        # CCA's n_pcs cut what is combined, and not the field that its maps show.
        if n_pcs and not a.is_whole:
            scores = np.asarray(b.scores @ (v.T / sv))[rows]
            left.patterns[2 * k :] = a.covariances(scores)
        if n_pcs and not b.is_whole:
            scores = np.asarray(a.scores @ (u.T / su))[np.argsort(rows)]
            right.patterns[2 * k :] = b.covariances(scores)
    signs = np.tile(eigen.signs(left.components[:k], a.model._metadata.grid.canonical_order()), 3)
    for maps in (left.components, left.patterns, right.components, right.patterns):
        maps *= signs[:, None]
    values = {
        "singular_values": singular[:k],
        "squared_covariance_fraction": singular[:k] ** 2 / (singular @ singular or 1),
        "correlations": singular[:k] / (su * sv),
        "p_values": p_values,
    }
    untold = _untold(p_values, a.model.n_samples)
    warn(*untold)
    for field in (a, b):
        field.model._metadata.diagnostics["reads"] += field.earlier_reads
    kept = [x.variance[: len(w)].sum() / x.model.total_variance for x, w in ((a, p), (b, q))]
    sides = [(left, a.model._metadata), (right, b.model._metadata)]
    return CoupledModel(
        kind, sides, values, shares_kept(kept) | {"warnings": [*pair.warnings, *untold]}
    )


def _untold(p_values: Floats, n_samples: int) -> list[str]:
    return [
        f"p_values are NaN from mode {mode + 1} on, as {n_samples:,} samples are too few to tell: "
        f"a test needs {FEWEST_SPARE} beyond the terms of the baseline and two for each earlier "
        "mode. Use a longer record."
        for mode in np.flatnonzero(np.isnan(p_values))[:1]
    ]


def _side(field: PCBasis, weights: Floats, with_other: Floats, other_variance: Floats) -> Any:
    """Map the weights, then the covariances with its own and with the other field's scores."""
    variance = weights**2 @ field.variance
    own, other = np.sqrt(variance)[:, None], np.sqrt(other_variance)[:, None]
    rows = np.vstack([weights, weights * field.variance / own, with_other / other])
    return field.mapped(rows, np.tile(variance, 3)), own[:, 0]


def _padded(weights: Floats, field: PCBasis) -> Floats:
    return np.pad(weights, [(0, 0), (0, len(field.variance) - weights.shape[1])])


def _pair(n_pcs: Any) -> list[Any]:
    given = list(n_pcs) if isinstance(n_pcs, list | tuple) else [n_pcs]
    if len(given) not in (1, 2):
        raise PlanError("n_pcs must be one number, or one for each field.")
    return [None if n is None else checked("n_pcs", integer(1), n) for n in (given * 2)[:2]]


def _fields(
    x: Any,
    y: Any,
    shared: Mapping[str, Any],
    left: FieldOptions | None,
    right: FieldOptions | None,
    match: Any,
    k: Any,
    n_pcs: list[Any],
    n_combined: list[Any],
) -> Pair:
    match = checked_match(match)
    if {"sample_weights", "ddof"} & {*(left or ()), *(right or ())}:
        raise PlanError(
            "The fields share their sample_weights and ddof. Give those once, for both."
        )
    options = [options_of(shared, own, n_fields=2) for own in (left, right)]
    option = "n_pcs" if k is None and None not in n_combined else "n_components"
    k = min(n_combined) if option == "n_pcs" else mode_count(k)
    wanted = [Wanted(k, 3, *each, modes_option=option) for each in zip(n_pcs, n_combined)]
    a = PCBasis(x, options[0], wanted[0], shared, "left")
    if options[1].sample_weights is not None:
        options[1] = replace(options[1], sample_weights=_weights_on(y, options[1], a, match))
    pair = Pair(a, PCBasis(y, options[1], wanted[1], shared, "right"), match).on_overlap()
    m = pair.a.shape[0]
    a.room.require(48 * m, f"The pairing and the tests of {m:,} samples", "select fewer")
    warn(*pair.warnings)
    return pair


def _weights_on(y: Any, options: FitOptions, a: PCBasis, match: str | None) -> Any:
    """The first field's weights serve both."""
    given, whole = options.sample_weights, a.analysis.whole
    if not match:
        return whole.holder[given].reset_coords(drop=True) if isinstance(given, str) else given
    assert a.analysis.sample_weight is not None
    table = as_table(y, replace(options, sample_weights=None))
    weight = a.analysis.sample_weight.set_dims(dict(zip(whole.sample_dims, whole.sample_shape)))
    places = paired(*sides_of(whole, table)[::-1], match)
    weight = weight.isel(dict(places.values())).transpose(*(x.dim for x in places.values()))
    found = xr.DataArray(weight.values, dims=list(places))
    for dim, (_, positions) in places.items():  # Those are left out later, and said to be.
        found = found.where(xr.DataArray(positions >= 0, dims=[dim]), float(weight.mean()))
    return found


def _require_freedom(a: PCBasis, b: PCBasis, n_pcs: list[int], m: int) -> None:
    free = m - max(a.n_baseline_terms, b.n_baseline_terms)
    if sum(min(n, x.shape[1]) for n, x in zip(n_pcs, (a, b))) >= free:
        raise PlanError(
            f"n_pcs={n_pcs[0]} and {n_pcs[1]} together use up the {free:,} degrees of freedom of "
            f"{m:,} samples, so correlations of 1 would come by chance. Keep them well under "
            f"{free // 2:,}."
        )
