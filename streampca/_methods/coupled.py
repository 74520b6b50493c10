"""Maximum covariance and canonical correlation analysis: the SVD of a cross-covariance."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import numpy as np
import xarray as xr

from streampca._api.reducing import Wanted
from streampca._api.reduction import Reduction, rows_of
from streampca._errors import LayoutError, MissingDataError, PlanError
from streampca._labels.matching import sample_order
from streampca._math import eigen
from streampca._math.arrays import Floats, Ints
from streampca._methods.common import mode_count, options_of, precisely, shares_kept
from streampca._models.analyses import CoupledModel
from streampca._options import checked, integer

Own = Mapping[str, Any] | None


def mca(
    x: Any,
    y: Any,
    *,
    n_components: int | None = None,
    n_pcs: Any = None,
    left: Own = None,
    right: Own = None,
    progress: bool | None = None,
    **options: Any,
) -> CoupledModel:
    """Find the pairs of patterns whose scores covary most.

    `options` are those of `fit`; `left` and `right` hold any that are for x or for y alone.
    `n_pcs`, one number or two, keeps only each field's leading modes.
    """
    fields = _fields(x, y, options, left, right, n_components, _pair(n_pcs), [None, None])
    mode_count(n_components, min(field.most_modes for field in fields))
    return precisely(partial(_coupled, "mca", n_components, None, progress), *fields)


def cca(
    x: Any,
    y: Any,
    *,
    n_pcs: Any,
    n_components: int | None = None,
    left: Own = None,
    right: Own = None,
    progress: bool | None = None,
    **options: Any,
) -> CoupledModel:
    """Find the pairs of patterns whose scores correlate most, among each field's `n_pcs` modes."""
    if None in (counts := _pair(n_pcs)):
        raise PlanError("cca needs n_pcs, the number of each field's modes to combine.")
    a, b = _fields(x, y, options, left, right, n_components, [None, None], counts)
    _require_freedom(a, b, counts, a.shape[0])
    most = min(*counts, a.shape[1], b.shape[1])
    k = mode_count(n_components or most, most)
    return precisely(partial(_coupled, "cca", k, counts, progress), a, b)


def _coupled(
    kind: str,
    k: int | None,
    n_pcs: list[int] | None,
    progress: bool | None,
    a: Reduction,
    b: Reduction,
) -> CoupledModel:
    rows = _paired(a, b)
    with a.read(progress), b.read(progress):
        _require_same_samples(a, b, rows)
        [cross] = dask.compute(a.scores.T @ rows_of(b.scores, rows) / a.divisor)
        # CCA is MCA of the leading scores, whitened.
        p, q = (np.ones(len(x.variance)) for x in (a, b))
        if n_pcs:
            _require_freedom(a, b, n_pcs, a.model.n_samples)
            for field, n in zip((a, b), n_pcs):
                field.require(field.variance_up_to(n))
            p, q = (x.variance[:n] ** -0.5 for x, n in zip((a, b), n_pcs))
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
        left, su = _side(a, u, v @ cross.T, v**2 @ b.variance)
        right, sv = _side(b, v, u @ cross, u**2 @ a.variance)
        # CCA's n_pcs cut what is combined, and not the field that its maps show.
        if n_pcs and not a.is_whole:
            scores = np.asarray(b.scores @ (v.T / sv))[rows]
            left.patterns[2 * k :] = a.covariances(scores, progress)
        if n_pcs and not b.is_whole:
            scores = np.asarray(a.scores @ (u.T / su))[np.argsort(rows)]
            right.patterns[2 * k :] = b.covariances(scores, progress)
    signs = np.tile(eigen.signs(left.components[:k], a.model._metadata.grid.canonical_order()), 3)
    for maps in (left.components, left.patterns, right.components, right.patterns):
        maps *= signs[:, None]
    values = {
        "singular_values": singular[:k],
        "squared_covariance_fraction": singular[:k] ** 2 / (singular @ singular or 1),
        "correlations": singular[:k] / (su * sv),
    }
    kept = [x.variance[: len(w)].sum() / x.model.total_variance for x, w in ((a, p), (b, q))]
    sides = [(left, a.model._metadata), (right, b.model._metadata)]
    return CoupledModel(kind, sides, values, shares_kept(kept))


def _side(field: Reduction, weights: Floats, with_other: Floats, other_variance: Floats) -> Any:
    """Map the weights, then the covariances with its own and with the other field's scores."""
    variance = weights**2 @ field.variance
    own, other = np.sqrt(variance)[:, None], np.sqrt(other_variance)[:, None]
    rows = np.vstack([weights, weights * field.variance / own, with_other / other])
    return field.mapped(rows, np.tile(variance, 3)), own[:, 0]


def _padded(weights: Floats, field: Reduction) -> Floats:
    return np.pad(weights, [(0, 0), (0, len(field.variance) - weights.shape[1])])


def _pair(n_pcs: Any) -> list[Any]:
    given = list(n_pcs) if isinstance(n_pcs, list | tuple) else [n_pcs]
    if len(given) not in (1, 2):
        raise PlanError("n_pcs must be one number, or one for each field.")
    return [None if n is None else checked("n_pcs", integer(1), n) for n in (given * 2)[:2]]


def _fields(
    x: Any,
    y: Any,
    shared: dict[str, Any],
    left: Own,
    right: Own,
    k: Any,
    n_pcs: list[Any],
    n_combined: list[Any],
) -> tuple[Reduction, Reduction]:
    if {"sample_weights", "ddof"} & {*(left or ()), *(right or ())}:
        raise PlanError(
            "The fields share their sample_weights and ddof. Give those once, for both."
        )
    options = [options_of(shared, own, n_fields=2) for own in (left, right)]
    option = "n_pcs" if k is None and None not in n_combined else "n_components"
    k = min(n_combined) if option == "n_pcs" else mode_count(k)
    wanted = [Wanted(k, 3, *each, modes_option=option) for each in zip(n_pcs, n_combined)]
    a = Reduction(x, options[0], wanted[0], n_fields=2)
    if isinstance(name := options[1].sample_weights, str):  # The first field's, for both.
        options[1] = replace(
            options[1], sample_weights=a.analysis.whole.holder[name].reset_coords(drop=True)
        )
    return a, Reduction(y, options[1], wanted[1], n_fields=2)


def _paired(a: Reduction, b: Reduction) -> Ints:
    """Return the row of the second field for each of the first's."""
    dims = a.table.sample_dims
    if set(dims) != set(b.table.sample_dims):
        raise LayoutError(
            f"The fields' sample dims are {dims} and {b.table.sample_dims}. Rename them alike."
        )
    rows = xr.Variable(b.table.sample_dims, np.arange(b.shape[0]).reshape(b.table.sample_shape))
    return (
        rows.isel(sample_order(a.table, b.table.holder, "The second field"))
        .transpose(*dims)
        .values.ravel()
    )


def _require_same_samples(a: Reduction, b: Reduction, rows: Ints) -> None:
    for row in np.flatnonzero(a.is_used != b.is_used[rows])[:1]:
        index = zip(a.table.sample_dims, np.unravel_index(row, a.table.sample_shape))
        where = ", ".join(f"{dim}={a.table.holder[dim].values[i]}" for dim, i in index)
        raise MissingDataError(
            f"Only the {'first' if a.is_used[row] else 'second'} field has a usable sample at "
            f"{where}. Select the samples that both have."
        )


def _require_freedom(a: Reduction, b: Reduction, n_pcs: list[int], m: int) -> None:
    free = m - max(x.analysis.design.n_groups + len(x.analysis.design.terms) for x in (a, b))
    if sum(min(n, x.shape[1]) for n, x in zip(n_pcs, (a, b))) >= free:
        raise PlanError(
            f"n_pcs={n_pcs[0]} and {n_pcs[1]} together use up the {free:,} degrees of freedom of "
            f"{m:,} samples, so correlations of 1 would come by chance. Keep them well under "
            f"{free // 2:,}."
        )
