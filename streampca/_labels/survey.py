"""What some options must know of the data before a fit, and so find in a read of their own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import xarray as xr

from streampca._errors import PlanError, listing
from streampca._labels.preprocessing import DEVIATION, MEAN, SHARE
from streampca._labels.table import Table
from streampca._math.reference import ReferenceBaseline
from streampca._options import FitOptions

CHOSEN = "highly_variable"
# `select` takes these as if they were coordinates.
MAF, MISSING, SAMPLE_MISSING = MEASURES = ("maf", "missing_share", "sample_missing_share")


class Survey(NamedTuple):
    coords: Mapping[str, xr.Variable] = {}
    numbers: Mapping[str, float] = {}  # Those of the steps of `preprocess`.
    baseline: ReferenceBaseline | None = None  # What `band` filters the anomalies about.


class Surveyed(NamedTuple):
    data: Any
    survey: Survey


def measures_asked(table: Table, options: FitOptions) -> list[str]:
    return [x for x in options.select or () if x in MEASURES and x not in table.holder.coords]


def purposes(table: Table, options: FitOptions) -> list[str]:
    """Return what the first survey is for. `clip` has a second."""
    asked = {
        "top_features": options.top_features,
        'target_sum="median"': options.target_sum == "median",
        "pearson_residuals": "pearson_residuals" in (options.preprocess or ()),
    }
    return [name for name, is_asked in asked.items() if is_asked] + measures_asked(table, options)


def with_survey(table: Table, options: FitOptions, survey: Survey) -> tuple[Table, dict[str, Any]]:
    """Return the table with what was found, and the conditions on it.

    What is yet to be found has a stand-in, which is good enough to plan with.
    """
    conditions, coords = dict(options.select or {}), dict(survey.coords)
    if not (asked := purposes(table, options) + ["clip"] * bool(options.clip)):
        return table, conditions
    for other in (x for x in ("resample", "average", "band") if getattr(options, x)):
        raise PlanError(f"{asked[0]} is for raw samples, so takes no {other}. Drop one.")
    if len(table.fields) > 1:
        raise PlanError(f"{asked[0]} is for one variable, not {listing(table.fields)}. Choose one.")
    [(name, field)] = table.fields.items()
    sizes = {dim: field.sizes[dim] for dim in table.feature_dims(name)}
    ones = xr.Variable((), 1.0).set_dims(sizes)
    for measure in (x for x in measures_asked(table, options) if x not in coords):
        del conditions[measure]
    if "pearson_residuals" in asked:
        coords.setdefault(SHARE, ones)
    if options.clip:
        coords = {MEAN: ones, DEVIATION: ones} | coords
    if options.top_features and CHOSEN in coords:
        conditions[CHOSEN] = [True]
    holder = table.holder.assign_coords(coords)
    field = field.assign_coords(coords)
    field.encoding = table.fields[name].encoding
    return replace(table, holder=holder, fields={name: field}), conditions
