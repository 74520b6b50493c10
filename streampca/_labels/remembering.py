"""What a model remembers of its input, and holds new data to.

The record is JSON. For each variable it has the options of `open_data`, the range that was masked,
the units, the columns that were not fitted, and the stage of an AnnData's values. Models from
before it have none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import xarray as xr

from streampca._errors import LayoutError
from streampca._labels import periods, provenance, undecoded, units
from streampca._labels.averaging import Average
from streampca._labels.grid import Grid
from streampca._labels.metadata import Metadata
from streampca._labels.table import Table
from streampca._math.preprocessing import NEEDS_WHOLE_SAMPLES
from streampca._options import FitOptions

_MOST_COLUMNS = 40
_KEPT = {"options": provenance.OPTIONS, "range": provenance.RANGE, "stage": provenance.STAGE}


def record_of(
    table: Table, grid: Grid, options: FitOptions, numbers: Mapping[str, float]
) -> dict[str, Any]:
    variables = {}
    for name, field in table.fields.items():
        found = {key: field.encoding.get(stored) for key, stored in _KEPT.items()}
        found["units"] = str(field.attrs.get("units", ""))
        found["unfitted"] = _unfitted_columns(field, grid.templates[name])
        variables[str(name)] = {key: value for key, value in found.items() if value}
    steps: dict[str, Any] = dict(numbers)
    if NEEDS_WHOLE_SAMPLES & set(options.preprocess or ()):
        # The model keeps only some features, and new samples must be added up over the same ones.
        for dim in grid.picked.keys() & table.holder.indexes.keys():
            if table.holder[dim].dtype.kind in "OU":
                steps["summed"] = {str(dim): list(map(str, table.holder.indexes[dim]))}
    has_midpoints = bool(periods.midpoint_names(table.holder))
    return {"variables": variables, "has_midpoints": has_midpoints, "steps": steps}


def average_of(metadata: Metadata) -> Average | None:
    stored = metadata.diagnostics.get("input", {}).get("average")
    return Average.from_json(stored) if stored else None


def steps_of(metadata: Metadata) -> dict[str, Any]:
    return metadata.diagnostics.get("input", {}).get("steps", {})


def _unfitted_columns(field: xr.DataArray, fitted: xr.DataArray) -> list[str]:
    if "feature" not in field.indexes or "feature" not in fitted.indexes:
        return []
    unselected = field.indexes["feature"].difference(fitted.indexes["feature"], sort=False)
    names = [*field.encoding.get(provenance.OTHER_COLUMNS, ()), *map(str, unselected)]
    if len(names) > _MOST_COLUMNS:
        names[_MOST_COLUMNS:] = [f"{len(names) - _MOST_COLUMNS:,} more"]
    return names


def of_variables(metadata: Metadata) -> dict[str, dict[str, Any]]:
    return metadata.diagnostics.get("input", {}).get("variables", {})


def opening_options(metadata: Metadata) -> dict[str, Any]:
    """Return the options that `open_data` was given for the first variable."""
    return next(iter(of_variables(metadata).values()), {}).get("options", {})


def as_fitted(table: Table, metadata: Metadata, baseline: str = "model") -> Table:
    """Mask new data as the fitted data was masked. Refuse it if it is plainly of another kind."""
    fields = {}
    for name, field in table.fields.items():
        fitted = of_variables(metadata).get(str(name), {})
        attrs = metadata.grid.templates[name].attrs
        _check_scale(field, attrs, fitted)
        if baseline == "model" or metadata.options["preprocess"]:
            _check_zero(field, attrs, fitted, metadata.options)
        refuse_second_log(field, metadata.options["preprocess"])
        fields[name] = _masked(field, fitted.get("options", {}))
    return _dated_as_fitted(table.with_fields(fields), metadata)


def differences(a: Metadata, b: Metadata) -> dict[str, tuple[Any, Any]]:
    """Return what shows that two parts with the same variables hold different kinds of data."""
    found: dict[str, tuple[Any, Any]] = {}
    for name in a.grid.templates:
        first, second = (
            x.grid.templates[name].attrs | of_variables(x).get(str(name), {}) for x in (a, b)
        )
        of = "" if name is None else f" of {name!r}"
        if units.differ(first.get("units"), second.get("units")):
            found[f"units{of}"] = (first["units"], second["units"])
        if {_is_anomaly(first), _is_anomaly(second)} == {True, False}:
            found[f"being anomalies{of}"] = (_is_anomaly(first), _is_anomaly(second))
        if "stage" in first and "stage" in second:
            found["holding raw counts"] = (first["stage"] == "counts", second["stage"] == "counts")
    if _goes_by_calendar(a):
        first, second = (x.diagnostics.get("input", {}) for x in (a, b))
        if not (first and second):  # Without a record, the groups were made from the stamps.
            ways = (first.get("has_midpoints", False), second.get("has_midpoints", False))
            found["dating periods by their middle"] = ways
    return found


def refuse_second_log(field: xr.DataArray, steps: Sequence[str] | None) -> None:
    if {"log1p", "pearson_residuals"} & set(steps or ()) and field.encoding.get(
        provenance.STAGE
    ) == "logged":
        raise LayoutError(
            'These cells are logged already, as uns["log1p"] shows, and preprocess would log them '
            'again. Pass the raw counts, as with variables="layers/counts" or "raw/X".'
        )


def _check_zero(
    field: xr.DataArray, attrs: Mapping[Any, Any], fitted: dict[str, Any], options: dict[str, Any]
) -> None:
    """Refuse data that is measured from another zero, which another baseline makes right."""
    subject = "The data" if field.name is None else repr(field.name)
    has_baselines = options["center"] and not options["preprocess"]
    own = ' A PCA also takes baseline="own", which removes the data\'s own means'
    theirs, ours = field.attrs.get("units"), fitted.get("units", attrs.get("units"))
    if _differ_by_offset(theirs, ours):
        way_out = f"{own}." if has_baselines else ""
        raise LayoutError(
            f"{subject} is in {theirs!r}, but was fitted in {ours!r}. Convert it.{way_out}"
        )
    is_anomaly, was_anomaly = _is_anomaly(field.attrs), _is_anomaly(attrs)
    if {is_anomaly, was_anomaly} == {True, False}:
        holds, held = ("anomalies" if x else "absolute values" for x in (is_anomaly, was_anomaly))
        way_out = f'{own}, or baseline="none" for anomalies.' if has_baselines else ""
        raise LayoutError(
            f"{subject} holds {holds}, by its long_name or standard_name, and the model was fitted "
            f"on {held}. Pass those, or correct the name.{way_out}"
        )


def _differ_by_offset(a: Any, b: Any) -> bool:
    return {units.plain_units(a), units.plain_units(b)} == {"K", "degC"}


def _check_scale(field: xr.DataArray, attrs: Mapping[Any, Any], fitted: dict[str, Any]) -> None:
    subject = "The data" if field.name is None else repr(field.name)
    theirs, ours = field.attrs.get("units"), fitted.get("units", attrs.get("units"))
    if units.differ(theirs, ours) and not _differ_by_offset(theirs, ours):
        raise LayoutError(
            f"{subject} is in {theirs!r}, but was fitted in {ours!r}. Convert it. If those are two "
            f"names of one unit, set its attribute units to {ours!r}."
        )
    stages = [field.encoding.get(provenance.STAGE), fitted.get("stage")]
    if all(stages) and stages.count("counts") == 1:
        kinds = [
            "raw counts" if stage == "counts" else "logged or scaled values" for stage in stages
        ]
        raise LayoutError(
            f"These cells hold {kinds[0]}, and the model was fitted on {kinds[1]}. Pass those, "
            'as with variables="layers/counts". If both are of one kind, pass the bare matrix.'
        )


def _goes_by_calendar(metadata: Metadata) -> bool:
    return bool(metadata.design.dates) or "." in (metadata.design.groupby or "")


def _is_anomaly(attrs: Mapping[Any, Any]) -> bool | None:
    names = [str(attrs[key]).lower() for key in ("standard_name", "long_name") if key in attrs]
    return any("anomal" in name for name in names) if names else None


def _masked(field: xr.DataArray, options: dict[str, Any]) -> xr.DataArray:
    """A `nodata` that the new data was opened with stands in for the model's."""
    is_told = "nodata" in field.encoding.get(provenance.OPTIONS, ())
    nodata = [] if is_told else [float(value) for value in options.get("nodata", ())]
    has_ranges = options.get("valid_range", True)
    if nodata and field.encoding.get(provenance.IS_PACKED):
        raise _opened_otherwise(f"nodata={nodata}")
    if not has_ranges and field.encoding.get(provenance.RANGE):
        raise _opened_otherwise("valid_range=False")
    return undecoded.masked(field, nodata, has_ranges)


def _opened_otherwise(option: str) -> LayoutError:
    return LayoutError(f"The fitted data was opened with {option}. Open this with it too.")


def _dated_as_fitted(table: Table, metadata: Metadata) -> Table:
    record, names = metadata.diagnostics.get("input"), periods.midpoint_names(table.holder)
    design = metadata.design
    if record is None:  # Its groups were made from the stamps, so it keeps to those.
        fields = {k: x.drop_vars(names, errors="ignore") for k, x in table.fields.items()}
        return (
            replace(table, fields=fields, holder=table.holder.drop_vars(names)) if names else table
        )
    if _goes_by_calendar(metadata):
        for field in table.fields.values():
            periods.refuse_lost_bounds(field)
        if record["has_midpoints"] and not names:
            for name in design.label_names:
                if name == design.dates or "." in name:
                    periods.refuse_stamps_between_months(table.holder, name)
    return table
