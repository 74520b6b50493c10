"""Apply `preprocess` and `clip` to the variables of a table, lazily."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import PlanError, listing
from streampca._labels.inputs import as_chunked
from streampca._labels.table import Table
from streampca._math.preprocessing import NEEDS_WHOLE_SAMPLES, Steps
from streampca._matrix.matrix import precision_for
from streampca._matrix.preprocessed import with_steps, within_limits

# What a survey finds of each feature, as coordinates that the model then keeps.
SHARE, MEAN, DEVIATION = "share_of_counts", "unclipped_mean", "unclipped_deviation"


def preprocess(table: Table, options: Mapping[str, Any], numbers: Mapping[str, Any]) -> Table:
    """`numbers` has the `total` and `limit` of the steps, where they are not the usual ones."""
    if not (names := tuple(options["preprocess"] or ())):
        return table
    if len(table.fields) > 1 and (whole := NEEDS_WHOLE_SAMPLES & set(names)):
        raise PlanError(
            f"preprocess={listing(sorted(whole))} adds up each sample, which has no meaning across "
            f"the variables {listing(table.fields)}. Give one variable."
        )
    fields = {}
    for name, field in table.fields.items():
        steps = Steps(names, **{key: numbers[key] for key in ("total", "limit") if key in numbers})
        if "pearson_residuals" in names:
            steps = steps._replace(shares=np.nan_to_num(_across(field, SHARE)))
        features = field.get_axis_num([x for x in field.dims if x not in table.sample_dims])
        values = with_steps(as_chunked(field), steps, features, _precision(field, options))
        fields[name] = field.copy(False, values)
        fields[name].attrs = {key: x for key, x in field.attrs.items() if key != "units"}
    return table.with_fields(fields)


def clip(table: Table, options: Mapping[str, Any]) -> Table:
    if not options["clip"]:
        return table
    fields = {}
    for name, field in table.fields.items():
        mean, reach = _across(field, MEAN), options["clip"] * _across(field, DEVIATION)
        reach = np.where(reach > 0, reach, np.inf)
        limits = np.nan_to_num(mean) - reach, np.nan_to_num(mean) + reach
        values = within_limits(as_chunked(field), *limits, _precision(field, options))
        fields[name] = field.copy(False, values)
    return table.with_fields(fields)


def _across(field: xr.DataArray, name: str) -> Any:
    return field[name].variable.set_dims(field.dims).values


def _precision(field: xr.DataArray, options: Mapping[str, Any]) -> str:
    return precision_for([field.dtype], options["precision"] == "double")
