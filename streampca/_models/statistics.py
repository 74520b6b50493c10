"""The result of a pass alone: it can be stored, merged with others, and fitted later."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._display import summary
from streampca._errors import LayoutError, PlanError, listing
from streampca._labels import remembering
from streampca._labels.coverage import Coverage
from streampca._labels.faults import in_labels
from streampca._labels.inputs import Labelled
from streampca._labels.matching import feature_numbers
from streampca._labels.metadata import Metadata
from streampca._locations.locate import StorageOptions, StoreLike, locate
from streampca._math import precision, probes
from streampca._math.faults import GapsFound
from streampca._math.moments import Moments
from streampca._math.reference import ReferenceBaseline
from streampca._math.scatter import RFactor, Scatter
from streampca._math.sketch import Sketch
from streampca._options import checked, integer
from streampca._run.advice import STATISTICS
from streampca._solvers.gaps import require_samples
from streampca._store.bundle import save_bundle
from streampca._store.formats import statistics_to_dataset


class Statistics(summary.Summarised):
    """Counts, means and the scatter of some samples, from `accumulate`, `merge` or `load`.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> statistics = streampca.accumulate(np.array([[1, 10], [3, 30]]))
    >>> statistics.covariance().values.tolist()
    [[2.0, 20.0], [20.0, 200.0]]
    >>> streampca.fit(statistics, n_components=1).total_variance
    202.0
    """

    def __init__(
        self,
        moments: Moments,
        metadata: Metadata,
        coverage: tuple[Coverage, ...],
        base: ReferenceBaseline | None = None,
    ) -> None:
        if metadata.options["missing"] == "raise" and moments.counts.has_gaps:
            with in_labels(metadata.grid, policies=STATISTICS.missing):
                raise GapsFound(moments.counts, True)
        self._moments, self._metadata, self._coverage = moments, metadata, coverage
        self._base = base

    @property
    def count(self) -> int:
        """How many complete samples there are."""
        return self._moments.counts.n_complete

    @property
    def mean(self) -> Labelled:
        """The mean of each feature, over any base period; with `groupby`, of each group."""
        groups, moments, base = self._metadata.group_coord(), self._moments, self._base
        mean = (
            base.baseline if base else moments.baseline(self._metadata.design.n_groups)
        ).mean.copy()
        mean[~np.isin(np.arange(len(mean)), (base or moments.regression).groups)] = np.nan
        return self._metadata.grid.wrap(mean if groups else mean[0], "mean", groups, has_units=True)

    def covariance(self, ddof: int = 1) -> xr.DataArray:
        """Give the covariance of the anomalies.

        Parameters
        ----------
        ddof
            It divides by the sample count less this.

        Returns
        -------
        DataArray
            On the feature dims and their twins, such as `lat` and `lat_2`. For a Dataset the dims
            are `feature` and `feature_2`, labelled by variable and position.
        """
        require_samples(self.count, checked("ddof", integer(0), ddof))
        moments, grid = _as_scatter(self._moments), self._metadata.grid
        if self._base:
            moments = moments._replace(scatter=moments.about(self._base.baseline))
        matrix, seen = np.full((grid.size, grid.size), np.nan), moments.counts.seen
        matrix[np.ix_(seen, seen)] = moments.scatter.matrix
        if self._metadata.diagnostics.get("has_long_integers"):
            with in_labels(grid, np.flatnonzero(seen)):
                precision.refuse_rounded_integers(
                    moments.regression.means.origin,
                    moments.scatter.diagonal(),
                    moments.regression.trend_squares(),
                    moments.counts.divisor(self.count, 0),
                    True,
                )
        matrix /= moments.counts.divisor(self.count, ddof)
        side = (
            _flat_features(self._metadata)
            if grid.is_dataset
            else next(iter(grid.templates.values()))
        )
        twin = side.rename(
            {name: f"{name}_2" for name in (*side.dims, *side.coords) if side[name].ndim}
        )
        values = matrix.reshape(side.shape * 2)
        covariance = xr.DataArray(values, side.coords, (*side.dims, *twin.dims), "covariance")
        return covariance.assign_coords(twin.coords)

    def save(
        self, store: StoreLike, *, overwrite: bool = False, storage_options: StorageOptions = None
    ) -> None:
        """Write the statistics, for `load`.

        Parameters
        ----------
        store, overwrite, storage_options
            As in `PCAModel.save`. Only earlier statistics are ever replaced.
        """
        dataset = statistics_to_dataset(self._moments, self._metadata, self._coverage, self._base)
        save_bundle(dataset, locate(store, storage_options), overwrite)

    def _summary(self) -> summary.Summary:
        return summary.of_statistics(
            self._moments, self._metadata, [p.extent for p in self._coverage]
        )


def merge(statistics: Iterable[Statistics]) -> Statistics:
    """Join the statistics of disjoint sets of samples.

    Parameters
    ----------
    statistics
        The parts. Overlapping samples, differing grids and differing baselines are refused.

    Returns
    -------
    Statistics
        Those that one read of all the samples would give.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).random((30, 3))
    >>> streampca.merge([streampca.accumulate(x[:10]), streampca.accumulate(x[10:])]).count
    30
    """
    total, coverage = None, list[tuple[int, Coverage]]()
    for number, part in enumerate(statistics if isinstance(statistics, Iterable) else [None], 1):
        if not isinstance(part, Statistics):
            raise PlanError(
                "merge takes a list of what accumulate returns; models cannot be merged."
            )
        for earlier, old in coverage:
            if any(old.overlaps(new) for new in part._coverage):
                raise LayoutError(
                    f"Parts {earlier} and {number} share samples ({old.extent}; and "
                    f"{part._coverage[0].extent}), which would count twice. Accumulate disjoint "
                    "selections, or add a coordinate, such as a member, that tells them apart."
                )
        coverage += [(number, each) for each in part._coverage]
        total = part if total is None else pooled(total, part)
    if total is None:
        raise PlanError("There is nothing to merge. Give at least one set of statistics.")
    return total


def pooled(a: Statistics, b: Statistics) -> Statistics:
    """Merge two parts whose samples are known to be disjoint."""
    _check_alike(a._metadata, b._metadata)
    order = features_in(b._metadata, a._metadata)
    left, right, bases = (
        a._moments,
        b._moments.reorder(order),
        [a._base, b._base and b._base.take(order)],
    )
    design = a._metadata.design
    if design.groups is not None:
        ours, theirs = pd.Index(design.groups), pd.Index(b._metadata.design.groups)
        groups = ours.union(theirs)
        left, right = (
            left.regroup(groups.get_indexer(ours)),
            right.regroup(groups.get_indexer(theirs)),
        )
        numbers = map(groups.get_indexer, (ours, theirs))
        bases = [x and x.regroup(each, len(groups)) for x, each in zip(bases, numbers)]
        design = replace(design, groups=groups.to_numpy())
    if type(left.scatter) is not type(right.scatter):
        left, right = _as_scatter(left), _as_scatter(right)
    metadata = replace(
        a._metadata,
        design=design,
        source=a._metadata.source if a._metadata.source == b._metadata.source else None,
        diagnostics=_pooled_diagnostics(a._metadata.diagnostics, b._metadata.diagnostics),
    )
    return Statistics(left.merge(right), metadata, a._coverage + b._coverage, _one_base(*bases))


def _one_base(a: ReferenceBaseline | None, b: ReferenceBaseline | None) -> ReferenceBaseline | None:
    pairs = zip(a.baseline[:3], b.baseline[:3]) if a and b else ()
    if not all(np.allclose(x, y, rtol=1e-6, atol=0, equal_nan=True) for x, y in pairs):
        raise LayoutError(
            "Two parts each have a base_period of their own. Accumulate all of it in one part."
        )
    return a or b


def _pooled_diagnostics(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
    """Numbers, such as roundings, take the larger. Of anything else unnamed, the first holds."""
    diagnostics = b | a
    for key in a.keys() & b.keys():
        if isinstance(a[key], int | float) and isinstance(b[key], int | float):
            diagnostics[key] = max(a[key], b[key])
    diagnostics["n_offered"] = a["n_offered"] + b["n_offered"]
    diagnostics["warnings"] = list(dict.fromkeys([*a.get("warnings", ()), *b.get("warnings", ())]))
    ours, theirs = (each.get("field_rounding", {}) for each in (a, b))
    diagnostics["field_rounding"] = {x: max(ours[x], theirs[x]) for x in ours if x in theirs}
    if dates := [*a.get("period", ()), *b.get("period", ())]:
        diagnostics["period"] = [min(dates), max(dates)]
    return diagnostics


def _as_scatter(moments: Moments) -> Moments:
    if isinstance(moments.scatter, Sketch):
        raise PlanError(
            "A sketch does not hold the covariance, and merges only with other sketches. "
            "Accumulate every part with the same solver."
        )
    if not isinstance(moments.scatter, RFactor):
        return moments
    root = moments.scatter.matrix
    return moments._replace(scatter=Scatter(Scatter.of(root).matrix, probes.of(root)))


def _check_alike(a: Metadata, b: Metadata) -> None:
    settings = {
        "groupby": (a.design.groupby, b.design.groupby),
        "detrend": (a.design.detrend, b.design.detrend),
        "calendar": (a.design.calendar, b.design.calendar),
        "harmonics": (a.design.harmonics, b.design.harmonics),
        "covariates": (a.design.covariates, b.design.covariates),
        "having sample_weights": tuple(bool(x.options["sample_weights"]) for x in (a, b)),
        "center": (a.options["center"], b.options["center"]),
        "preprocess": (a.options["preprocess"], b.options["preprocess"]),
        "base_period": (a.options["base_period"], b.options["base_period"]),
        "resample": (a.options["resample"], b.options["resample"]),
        "average": tuple(x.diagnostics.get("input", {}).get("average") for x in (a, b)),
        "the groups with own trends": tuple(
            x.diagnostics.get("input", {}).get("trends") for x in (a, b)
        ),
        "missing": (a.options["missing"], b.options["missing"]),
        "variables": tuple(sorted(each.grid.templates, key=str) for each in (a, b)),
    }
    if settings["variables"][0] == settings["variables"][1]:
        for name, ours in a.grid.templates.items():
            theirs = b.grid.templates[name]
            settings[f"dims of {name!r}"] = tuple(sorted(x.dims, key=str) for x in (ours, theirs))
        settings |= remembering.differences(a, b)
    for name, (first, second) in settings.items():
        if first != second:
            raise LayoutError(
                f"The parts differ in {name}: {listing([first, second]):.200}. Accumulate each "
                "from the same kind of data, with the same options."
            )


def features_in(other: Metadata, ours: Metadata) -> Any:
    """Return, for each of our features, its number in the other grid."""
    numbers = feature_numbers(other.grid, ours.grid.templates, "The parts have different grids")
    by_name = dict(zip(other.grid.templates, numbers))
    return np.concatenate([by_name[name].ravel() for name in ours.grid.templates])


def _flat_features(metadata: Metadata) -> xr.DataArray:
    frames = [
        each.rename("zero")
        .reset_coords(drop=True)
        .to_dataframe()
        .reset_index()
        .assign(variable=name)
        if each.ndim
        else pd.DataFrame({"zero": [0.0], "variable": [name]})
        for name, each in metadata.grid.templates.items()
    ]
    table = pd.concat(frames, ignore_index=True).rename(columns={"feature": "feature_label"})
    coords = {
        name: ("feature", column.to_numpy()) for name, column in table.items() if name != "zero"
    }
    return xr.DataArray(table["zero"].to_numpy(), coords, "feature")
