"""Models and statistics as stored. Every stored name is written out here.

Each is in the oldest format whose readers would not misread it.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from streampca._labels.coverage import Coverage
from streampca._labels.grid import Grid
from streampca._labels.metadata import Deferred, Metadata
from streampca._labels.packing import PerFeature, pack, unpack
from streampca._math.arrays import EPSILON, Floats, divide
from streampca._math.baseline import Baseline
from streampca._math.counts import Counts
from streampca._math.modes import Filling, Modes, Rotation
from streampca._math.moments import Moments
from streampca._math.reference import ReferenceBaseline
from streampca._math.regression import Means, Regression
from streampca._math.sampling import Sampling
from streampca._math.scatter import RFactor, Scatter
from streampca._math.sketch import Sketch
from streampca._math.statistic import Arrays
from streampca._matrix.graph import with_zarr_readers
from streampca._options import FitOptions
from streampca._version import VERSION

_PROBES = ("residual_probe", "residual_column")
_SKETCH = {  # The dims of its arrays.
    "sketch": ("sketch_row", "sketch_column"),
    **dict.fromkeys(["sketch_size", "sketch_standardize", "sketch_in_float64"], ()),
    **dict.fromkeys(
        ["sketch_weights", "sketch_fields", "sketch_squares", "sketch_lost"], ("sketch_column",)
    ),
    **dict.fromkeys(["sketch_probes", "sketch_probed"], ("sketch_probe", "sketch_column")),
}


def maps_of(modes: Modes, grid: Grid) -> dict[str, list[Any]]:
    flat = {
        name: getattr(modes, name)
        for name in ("components", "patterns", "factor", "feature_variance")
    }
    flat |= {"mean": modes.baseline.mean, "slope": modes.baseline.slope}
    if modes.filling:
        flat["fill_patterns"] = modes.filling.patterns
    return {name: grid.shaped(values) for name, values in flat.items()}


def model_to_dataset(modes: Modes, metadata: Metadata) -> xr.Dataset:
    dataset = _model_dataset(modes, metadata, maps_of(modes, metadata.grid))
    return dataset.assign_attrs(format_version=3) if modes.rotation else dataset


def lazy_model_to_dataset(
    modes: Modes, metadata: Metadata, maps: Mapping[str, list[Any]]
) -> xr.Dataset:
    return _model_dataset(modes, metadata, maps).assign_attrs(
        format_version=max(_version_for(metadata), 2), lazy=1
    )


def _model_dataset(modes: Modes, metadata: Metadata, maps: Mapping[str, list[Any]]) -> xr.Dataset:
    baseline, means = modes.baseline, maps["mean"]
    per_feature = {
        "components": (("mode",), maps["components"]),
        "patterns": (("mode",), maps["patterns"]),
        "mean": ((), [x[0] for x in means])
        if metadata.design.groupby is None
        else (("group",), means),
        "factor": ((), maps["factor"]),
        "feature_variance": ((), maps["feature_variance"]),
    }
    others = xr.Dataset(
        {
            "explained_variance": ("mode", modes.variance),
            "explained_variance_ratio": ("mode", modes.variance / (modes.total_variance or 1)),
            "total_variance": float(modes.total_variance),
            "n_samples": int(modes.n_samples),
        },
        {"mode": np.arange(1, len(modes.variance) + 1)},
    )
    first, terms = int(metadata.design.detrend is not None), metadata.design.terms
    if first:
        others["time_origin"] = baseline.origin[0]
        per_feature["slope"] = ((), [each[0] for each in maps["slope"]])
    if terms[first:]:
        others["covariate_origin"] = ("covariate", baseline.origin[first:])
        others = others.assign_coords(covariate=np.array(terms[first:], object))
        per_feature["coefficient"] = (("covariate",), [each[first:] for each in maps["slope"]])
    if metadata.options["standardize"] == "field":
        names = np.array([str(name) for name in metadata.grid.templates], object)
        others["field_share"] = (("mode", "field"), metadata.grid.shares(modes.components))
        others = others.assign_coords(field=names)
    if modes.filling:
        per_feature["fill_patterns"] = (("fill_mode",), maps["fill_patterns"])
        others["fill_variance"] = ("fill_mode", modes.filling.variance)
    if modes.rotation:
        others["rotation"] = (("principal_mode", "mode"), modes.rotation.matrix)
        others["principal_variance"] = ("principal_mode", modes.rotation.principal_variance)
    if modes.residual is not None:
        others["residual"] = ("mode", modes.residual)
    if modes.error_bound is not None:
        others["error_bound"] = ("mode", modes.error_bound)
    return _dataset("model", metadata, per_feature, others)


def model_from_dataset(dataset: xr.Dataset) -> tuple[Modes, Metadata]:
    metadata, arrays = _unpacked(dataset)
    mean = np.atleast_2d(arrays["mean"])
    slopes = [arrays[key] for key in ("slope", "coefficient") if key in arrays]
    baseline = Baseline(mean, np.vstack([mean[:0], *slopes]), _origin(dataset, arrays))
    modes = Modes(
        dataset["explained_variance"].values,
        arrays["components"],
        arrays["patterns"],
        baseline,
        arrays["factor"],
        arrays["feature_variance"],
        float(dataset["total_variance"]),
        int(dataset["n_samples"]),
        residual=dataset["residual"].values if "residual" in dataset.data_vars else None,
        error_bound=dataset["error_bound"].values if "error_bound" in dataset.data_vars else None,
    )
    if "rotation" in dataset.data_vars:
        rotation = Rotation(dataset["rotation"].values, dataset["principal_variance"].values)
        modes = modes._replace(rotation=rotation)
    if "fill_patterns" in arrays:
        variance, noise = dataset["fill_variance"].values, metadata.diagnostics["filling"]["noise"]
        modes = modes._replace(filling=Filling(variance, arrays["fill_patterns"], noise))
    return modes, metadata


def _origin(dataset: xr.Dataset, maps: Mapping[str, Any]) -> Floats:
    names = {"slope": "time_origin", "coefficient": "covariate_origin"}
    return np.hstack([np.zeros(0), *(dataset[x].values for key, x in names.items() if key in maps)])


def lazy_model_from_dataset(dataset: xr.Dataset) -> tuple[Modes, Metadata, list[Any]]:
    """Return modes with no features, and the stack of each variable."""
    metadata, maps = _maps(dataset)
    origin = _origin(dataset, maps)
    totals = float(dataset["total_variance"]), int(dataset["n_samples"])
    modes = Modes.without_features(dataset["explained_variance"].values, *totals, origin)
    order = ("patterns", "mean", "slope", "coefficient", "factor", "feature_variance")
    keys = [key for key in order if key in maps]
    stacks = []
    for number, each in enumerate(metadata.grid.templates.values()):
        parts = [with_zarr_readers(maps[key][number]) for key in keys]
        rows = [part if part.ndim > each.ndim else part[None] for part in parts]
        stacks.append(da.concatenate(rows).rechunk({0: -1}))
    return modes, metadata, stacks


def statistics_to_dataset(
    moments: Moments,
    metadata: Metadata,
    coverage: Sequence[Coverage],
    base: ReferenceBaseline | None,
) -> xr.Dataset:
    """The columns are the covariates, and then the features that have values."""
    regression, matrix = moments.regression, moments.scatter.matrix
    means = regression.means.placed(regression.groups, metadata.design.n_groups)
    origin, offset = (
        (("group", "column"), np.hstack([covariates[..., 0].T, features]))
        for covariates, features in zip(means[3:], means[1:3])
    )
    p, top = len(regression.root), np.hstack([regression.root[..., 0].T, regression.cross])
    counts = moments.counts
    variables: dict[str, Any] = {"count": ("group", means.weight[:, 0].astype(np.int64))}
    if _is_format_2(metadata):  # There `count` is each group's weight.
        variables = {"count": ("group", means.weight[:, 0]), "n_complete": counts.n_complete}
    if counts.weights is not None:
        variables["weight_sums"] = ("power", counts.weights)
    variables |= {"origin": origin, "offset": offset}
    if isinstance(moments.scatter, Sketch) or _is_format_2(metadata):
        variables["trend"] = (("covariate", "column"), top)
    if isinstance(moments.scatter, Sketch):
        arrays = moments.scatter.to_arrays()
        variables |= {name: (_SKETCH[name], values) for name, values in arrays.items()}
    elif "trend" in variables:
        name = "residual_root" if isinstance(moments.scatter, RFactor) else "residual_scatter"
        variables[name] = (("residual_row", "residual_column"), matrix)
    elif isinstance(moments.scatter, RFactor):
        variables["root"] = (("row", "column"), np.vstack([top, np.pad(matrix, [(0, 0), (p, 0)])]))
    else:
        variables["scatter"] = (
            ("row", "column"),
            np.pad(matrix, (p, 0)) + top.T @ top if p else matrix,
        )
        if p:  # A large trend cannot be taken out of `scatter` again to full accuracy.
            variables["residual_scatter"] = (("residual_row", "residual_column"), matrix)
    if isinstance(moments.scatter, Scatter) and moments.scatter.probes is not None:
        variables["probes"] = (_PROBES, moments.scatter.probes)
    runs = [each for part in coverage for each in part.runs.values()]
    variables["n_rows"] = moments.counts.n_rows
    variables["coverage"] = (("run", "end"), np.concatenate([np.zeros((0, 2), np.int64), *runs]))
    parts = [
        {
            "runs": {name: len(each) for name, each in part.runs.items()},
            "distinct": part.distinct,
            "fingerprint": part.fingerprint,
            "extent": part.extent,
        }
        for part in coverage
    ]
    metadata = replace(metadata, diagnostics=metadata.diagnostics | {"parts": parts})
    present: dict[str, Any] = {"present": ((), metadata.grid.shaped(moments.counts.present))}
    if base:
        rows = np.vstack([base.baseline.mean, base.baseline.slope])
        present["base"] = (("base_term",), metadata.grid.shaped(rows))
        origin, groups = base.baseline.origin.tolist(), base.groups.tolist()
        metadata.diagnostics["base"] = {"origin": origin, "groups": groups, "count": base.n_samples}
    dataset = _dataset("statistics", metadata, present, xr.Dataset(variables))
    return dataset.assign_attrs(format_version=3) if metadata.options["base_period"] else dataset


def statistics_from_dataset(
    dataset: xr.Dataset,
) -> tuple[Moments, Metadata, tuple[Coverage, ...], ReferenceBaseline | None]:
    metadata, arrays = _unpacked(dataset)
    ours = (("row", "column"), ("residual_row", "residual_column"), _PROBES)
    arrays |= {str(k): v.values for k, v in dataset.data_vars.items() if v.dims in ours}
    arrays |= {name: dataset[name].values for name in ("n_rows", "count", "origin", "offset")}
    if _is_format_2(metadata) or metadata.options["solver"] == "sketch":
        names = ["trend"]
        if metadata.options["solver"] == "sketch":
            names += _SKETCH
        if _is_format_2(metadata):
            names.append("n_complete")
        if metadata.options["sample_weights"]:
            names.append("weight_sums")
        arrays |= {name: dataset[name].values for name in names}
    arrays["drops_features"] = np.array(metadata.options["missing"] == "drop_features")
    coverage, runs = [], dataset["coverage"].values
    for part in metadata.diagnostics.pop("parts"):
        found = {}
        for name, length in part["runs"].items():
            found[name], runs = runs[:length], runs[length:]
        coverage.append(
            Coverage(found, tuple(part["distinct"]), part["fingerprint"], part["extent"])
        )
    if base := metadata.diagnostics.pop("base", None):
        mean, slope = np.split(arrays["base"], [metadata.design.n_groups])
        baseline = Baseline(mean, slope, np.array(base["origin"], float))
        base = ReferenceBaseline(baseline, np.array(base["groups"]), base["count"])
    return moments_from_arrays(arrays), metadata, tuple(coverage), base


def moments_from_arrays(arrays: Arrays) -> Moments:
    count, origin, offset = arrays["count"], arrays["origin"], arrays["offset"]
    counts = Counts(
        arrays["present"],
        int(arrays["n_rows"]),
        int(arrays.get("n_complete", count.sum())),
        arrays.get("weight_sums"),
        bool(arrays.get("drops_features")),
    )
    p, groups = origin.shape[1] - int(counts.seen.sum()), np.flatnonzero(count)
    origin, offset, weight = origin[groups], offset[groups], count[groups, None].astype(float)
    covariates = (values[:, :p].T[..., None] for values in (origin, offset))
    means = Means(weight, origin[:, p:], offset[:, p:], *covariates)
    if (top := arrays.get("trend")) is not None:
        regression = Regression(groups, means, top[:, :p].T[..., None], top[:, p:])
        if "sketch" in arrays:
            return Moments(counts, regression, Sketch.from_arrays(arrays))
        if "residual_root" in arrays:
            return Moments(counts, regression, RFactor(arrays["residual_root"]))
        return Moments(
            counts, regression, Scatter(arrays["residual_scatter"], arrays.get("probes"))
        )
    if "root" in arrays:
        root = arrays["root"]
        regression, root = Regression.of(groups, means, root[:, :p].T[..., None], root[:, p:])
        return Moments(counts, regression, RFactor(root))
    scatter = arrays["scatter"]
    top = divide(scatter[:p], np.sqrt(scatter[:p, :1]))
    regression = Regression(groups, means, top[:, :p, None], top[:, p:])
    rest = arrays.get("residual_scatter") if p else scatter
    if rest is None:
        rest = scatter[p:, p:] - top[:, p:].T @ top[:, p:]
        varies = without_trend(scatter.diagonal()[p:], top[:, p:]) > 0
        rest *= varies & varies[:, None]
    return Moments(counts, regression, Scatter(rest, arrays.get("probes")))


def without_trend(squares: Floats, cross: Floats) -> Floats:
    """Take a trend out of sums of squares that hold it. What cancellation could leave is zero."""
    rest = squares - (cross**2).sum(axis=0)
    return np.where(rest > 64 * EPSILON * squares, rest, 0)


def _is_format_2(metadata: Metadata) -> bool:
    options = metadata.options
    is_new = options["missing"] in ("drop_features", "iterate") or bool(metadata.grid.picked)
    is_new |= bool(metadata.design.own_trends)
    return is_new or any(
        options[name] for name in ("harmonics", "covariates", "sample_weights", "preprocess")
    )


def _version_for(metadata: Metadata) -> int:
    options = metadata.options
    is_new = options["standardize"] == "binomial" or "pearson_residuals" in (
        options["preprocess"] or ()
    )
    is_new |= any(options[name] for name in ("clip", "target_sum", "resample", "average", "band"))
    is_new |= bool(metadata.design.own_trends) or "," in (metadata.design.groupby or "")
    return 3 if is_new else 1 + _is_format_2(metadata)


def _dataset(kind: str, metadata: Metadata, features: PerFeature, others: xr.Dataset) -> xr.Dataset:
    dataset, layout = pack(metadata.grid, metadata.design, features, others)
    dataset.attrs = {
        "streampca": kind,
        "format_version": max(_version_for(metadata), 1 + ("sketch" in others)),
        "streampca_version": VERSION,
        "source": metadata.source or "",
        "options": json.dumps(metadata.options),
        "facts": json.dumps(metadata.diagnostics),
        "layout": json.dumps(layout),
    }
    if sampling := metadata.sampling():
        dataset.attrs["sampling"] = json.dumps(sampling.to_json())
    return dataset


def _unpacked(dataset: xr.Dataset) -> tuple[Metadata, dict[str, NDArray[Any]]]:
    """Return the metadata, and the (..., n) arrays that were stored on the grid."""
    metadata, maps = _maps(dataset)
    templates = metadata.grid.templates.values()

    def flat(parts: list[Any]) -> NDArray[Any]:
        each = (x.reshape((*x.shape[: x.ndim - t.ndim], t.size)) for x, t in zip(parts, templates))
        return np.concatenate(list(each), axis=-1)

    return metadata, {key: flat(parts) for key, parts in maps.items()}


def _maps(dataset: xr.Dataset) -> tuple[Metadata, dict[str, list[Any]]]:
    attrs = dataset.attrs
    grid, design, arrays = unpack(dataset, json.loads(attrs["layout"]))
    options, diagnostics = json.loads(attrs["options"]), json.loads(attrs["facts"])
    options = FitOptions().summary() | options  # An earlier release knew fewer.
    stored = json.loads(attrs.get("sampling", "null"))
    sampling = Deferred(stored and Sampling.from_json(stored))
    return Metadata(grid, design, options, attrs["source"] or None, diagnostics, sampling), arrays
