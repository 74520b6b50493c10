"""What a checkpoint's files hold: a plan, and the arrays of statistics.

Format 2 is written. Format 1 is read too; its sums of squares still hold any trend.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streampca._locations.locate import locate
from streampca._locations.location import Folder, Location, Stamp
from streampca._math.arrays import divide
from streampca._math.digest import digest
from streampca._math.excerpt import Excerpted
from streampca._math.features import FeatureMoments
from streampca._math.moments import Moments
from streampca._math.partial_sums import PartialSums
from streampca._math.regression import Means, Regression
from streampca._math.sketch import Sketch
from streampca._math.statistic import STORED_NAMES, Arrays, Statistic
from streampca._matrix.identity import Identity
from streampca._matrix.zarr_reader import ZarrReader
from streampca._run.plan import Partition, Plan, Schedule
from streampca._store.formats import moments_from_arrays, without_trend

_EXCERPT = "excerpt/"
_PLAN = (
    *("solver", "reason", "n_samples", "n_features", "n_components", "passes", "bytes_read"),
    *("tasks", "peak_task_bytes", "peak_driver_bytes", "peak_bytes", "memory_limit"),
)
_PARTITION = (
    *("row_step", "column_step", "reads", "slab_axis", "slab_length"),
    *("regions", "tasks", "segment_tasks", "fan_in", "is_placed"),
)
_PARTITIONS = {"whole_cut": "whole_partition", "free_cut": "free_partition"}
_SCHEDULE = (
    *("whole", "threads", "holds_segments"),
    *("block", "capacity", "keeps_loadings", "sketches", "cached_bytes", "refines"),
)


def plan_to_json(plan: Plan) -> dict[str, Any]:
    schedule = {name: getattr(plan._schedule, name) for name in _SCHEDULE}
    for stored, name in _PARTITIONS.items():
        schedule[stored] = {key: getattr(getattr(plan._schedule, name), key) for key in _PARTITION}
    return {name: getattr(plan, name) for name in _PLAN} | {"schedule": schedule}


def plan_from_json(stored: dict[str, Any]) -> Plan:
    if "_strategy" in stored:  # Format 1 has lists.
        whole_cut, free_cut, whole, *rest = stored["_strategy"]
        values: Any = dict(zip(_SCHEDULE, [None if whole == "neither" else whole, *rest]))
        for name, each in zip(_PARTITIONS, (whole_cut, free_cut)):
            values[name] = dict(zip(_PARTITION, each))
    else:
        values = dict(stored["schedule"])
    for stored_name, name in _PARTITIONS.items():
        values[name] = Partition(**values.pop(stored_name))
    schedule = Schedule(**values)
    return Plan(**{name: stored[name] for name in _PLAN}, _schedule=schedule)


def result_to_arrays(result: Any) -> dict[str, Any]:
    """A key names a part; and after a colon, one of its arrays if it is a statistic."""
    if isinstance(result, np.ndarray):
        return {"operand": result}
    if isinstance(result, Excerpted):
        pieces = {f"{_EXCERPT}{top}/{left}": x for (top, left), x in result.pieces.items()}
        return result_to_arrays(result.result) | pieces
    parts = (
        {"moments": result}
        if isinstance(result, Moments)
        else {
            f"{kind}/{start}/{stop}": part for (kind, start, stop), part in (result or {}).items()
        }
    )
    arrays: dict[str, Any] = {}
    for name, part in parts.items():
        if type(part) in STORED_NAMES:
            own = part.to_arrays() | {"statistic": STORED_NAMES[type(part)]}
            arrays |= {f"{name}:{key}": value for key, value in own.items()}
        else:
            arrays[name] = part
    return arrays


def result_from_arrays(arrays: Arrays) -> Any:
    if names := [name for name in arrays if name.startswith(_EXCERPT)]:
        rest = {name: x for name, x in arrays.items() if not name.startswith(_EXCERPT)}
        corners = (name.split("/")[1:] for name in names)
        pieces = {(int(top), int(left)): arrays[x] for x, (top, left) in zip(names, corners)}
        return Excerpted(result_from_arrays(rest), pieces)
    parts: dict[str, Any] = {name: x for name, x in arrays.items() if ":" not in name}
    records: dict[tuple[str, ...], dict[str, NDArray[Any]]] = {}
    for key in arrays.keys() - parts.keys():
        *name, field = key.split(":")
        records.setdefault(tuple(name), {})[field] = arrays[key]
    for (name, *in_format_1), fields in records.items():  # type: ignore[assignment]
        read = _FORMAT_1[in_format_1[0]] if in_format_1 else _statistic
        parts[name.replace("census", "features")] = read(fields)  # type: ignore[attr-defined]
    if not parts or parts.keys() & {"operand", "moments"}:
        return next(iter(parts.values()), None)
    spans = ((name.split("/"), part) for name, part in parts.items())
    return PartialSums({(kind, int(start), int(stop)): part for (kind, start, stop), part in spans})


def _statistic(arrays: Arrays) -> Statistic:
    if "statistic" in arrays:
        kinds = {name: kind for kind, name in STORED_NAMES.items()}
        return kinds[str(arrays["statistic"])].from_arrays(arrays)
    # Earlier releases stored only these three, and did not name them.
    if "groups" not in arrays:
        return Sketch.from_arrays(arrays)
    return (FeatureMoments if "squares" in arrays else Moments).from_arrays(arrays)


def _moments_1(fields: Arrays) -> Moments:
    form = "root" if fields["is_root"] else "scatter"
    return moments_from_arrays({**fields, "count": fields["counts"], form: fields["spread"]})


def _feature_moments_1(fields: Arrays) -> FeatureMoments:
    count, mean, squares = fields["counts"], fields["mean"], fields["squares"]
    p, n = int("cross" in fields), len(squares)
    time = np.reshape(fields.get("time_mean", []), (p, *mean.shape))
    root = np.sqrt(np.reshape(fields.get("time_squares", []), (p, p, n)))
    cross = divide(np.reshape(fields.get("cross", []), (p, n)), root.reshape(p, n))
    means = Means(count.astype(float), mean, np.zeros_like(mean), time, np.zeros_like(time))
    regression = Regression(np.arange(len(count)), means, root, cross)
    return FeatureMoments(count.sum(axis=0), regression, without_trend(squares, cross))


_FORMAT_1 = {"Moments": _moments_1, "Census": _feature_moments_1}


def versions_in_format_1(identity: Identity, checkpoint: Location) -> Iterator[str]:
    """Yield what format 1 may have recorded of these inputs, if it shows them to be unchanged."""
    local = {name: x.location.stamps(x.path) or {} for name, x in sorted(identity.inputs.items())}
    files = [stamps[""] for stamps in local.values() if "" in stamps]
    arrays = [each for _, each in sorted(identity.zarr_arrays.items())]
    places = [
        (x.location, x.zarr_array.path) if isinstance(x, ZarrReader) else (locate(x.store), x.path)
        for x in arrays
    ]
    listings = [sorted(location.listing(path).items()) for location, path in places]
    if files or all(stamp.version for each in listings for _, stamp in each):
        yield digest(listings, files)
    # Through fsspec it recorded only the names of the chunks, so their times must tell.
    if isinstance(checkpoint, Folder) and len(identity.local_paths) == len(local):
        started = min(int(stamp.version) for stamp in checkpoint.listing().values())
        if all(int(x.version) <= started for each in local.values() for x in each.values()):
            yield digest([[(key, Stamp()) for key, _ in each] for each in listings], files)
