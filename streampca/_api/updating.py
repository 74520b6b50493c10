"""Add to statistics the samples that they lack, and to scores the dates that they lack."""

import re
from dataclasses import replace
from typing import Any

import cftime
import numpy as np
import xarray as xr

from streampca._api.fitting import accumulate_data
from streampca._errors import LayoutError, PlanError
from streampca._labels.analysis import Analysis
from streampca._labels.conditions import NothingSelected
from streampca._labels.coverage import codes_of
from streampca._labels.lookup import date_names
from streampca._labels.metadata import Metadata
from streampca._labels.times import label_values
from streampca._locations.location import Location
from streampca._models.statistics import Statistics, merge
from streampca._options import FitOptions, recorded_conditions


def recorded_options(metadata: Metadata, names: list[str]) -> dict[str, Any]:
    found = {name: metadata.options[name] for name in names}
    for name, value in found.items():
        if value == "an array":
            raise PlanError(f"{name} was given as an array, which is not kept. Give it again.")
        if isinstance(value, dict):
            found[name] = recorded_conditions(value)
    return found


def with_new_samples(
    old: Statistics | None,
    data: Any,
    options: FitOptions,
    checkpoint: Location | None,
    progress: bool | None,
) -> Statistics:
    """Samples are known by their labels, so those that were read before are not read again."""
    has_base = old is not None and old._base is not None
    try:
        analysis = Analysis(
            data, replace(options, base_period=None) if has_base else options, is_part=True
        )
    except NothingSelected:
        if old is None:
            raise
        return old
    table = analysis.fitted.table
    _dates(table.holder, table.sample_dims)
    if old is None:
        return accumulate_data(analysis, options, checkpoint, progress)
    is_new = xr.Variable((), True)
    for part in old._coverage:
        is_new = is_new & ~part.holds(table)
    if not is_new.any():
        return old
    return merge([old, accumulate_data(analysis.narrowed(is_new), options, checkpoint, progress)])


def extended_scores(old: xr.DataArray, new: xr.DataArray) -> xr.DataArray:
    """The earlier rows stay as they are. The result is in memory."""
    name = _dates(new, new.dims[:-1])
    if name not in old.coords or set(old.dims) != set(new.dims):
        raise LayoutError(
            f"The earlier scores have no {name!r} to extend. Write them to a new file."
        )
    old = _in_calendar_of(label_values(new[name])[0], old, name)
    [dim], known = new[name].dims, codes_of(label_values(old[name]))
    new = new.isel({dim: ~np.isin(codes_of(label_values(new[name])), known)})
    try:
        old, new = xr.align(old.transpose(*new.dims), new, join="exact", exclude=[dim])
    except ValueError:
        raise LayoutError(
            "The earlier scores have other modes or members. Write a new file."
        ) from None
    shared = [key for key, x in new.coords.items() if dim not in x.dims or key in old.coords]
    coords = {key: new[key].variable for key in shared}
    for key in (key for key, x in coords.items() if dim in x.dims):
        coords[key] = xr.Variable.concat(
            [x[key].variable.to_base_variable() for x in (old, new)], dim
        )
    values = np.concatenate([old.values, new.values], new.get_axis_num(dim))
    return xr.DataArray(values, coords, new.dims, new.name, new.attrs).sortby(name)


def _in_calendar_of(date: Any, scores: xr.DataArray, name: str) -> xr.DataArray:
    """A table keeps the dates of a model's own calendar only as text."""
    if not isinstance(date, cftime.datetime) or isinstance(scores[name].values[0], type(date)):
        return scores
    parts = (re.findall(r"\d+", str(label))[:6] for label in scores[name].values)
    kind: Any = type(date)
    dates = np.array([kind(*map(int, each)) for each in parts])
    return scores.assign_coords({name: (scores[name].dims, dates)})


def _dates(holder: Any, dims: Any) -> str:
    for name in (name for name in date_names(holder, dims) if holder[name].ndim == 1):
        return name
    raise LayoutError("An update knows samples by their dates, and these have none. Use merge.")
