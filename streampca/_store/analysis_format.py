"""The other analyses as stored: a model for each field, under a prefix, and per-mode values."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from streampca._labels.metadata import Metadata
from streampca._math.arrays import Floats
from streampca._math.modes import Modes
from streampca._store.formats import model_from_dataset, model_to_dataset

_PREFIXES = ("left_", "right_")
_IN_FORMAT_2 = ("mca", "cca", "extended", "hilbert", "pop")


def analysis_to_dataset(
    kind: str,
    sides: Sequence[tuple[Modes, Metadata]],
    values: Mapping[str, Floats],
    diagnostics: dict[str, Any],
) -> xr.Dataset:
    variables: dict[str, Any] = {name: ("mode", each) for name, each in values.items()}
    attrs: dict[str, Any] = {
        "streampca": "model",
        "format_version": 2 if kind in _IN_FORMAT_2 else 3,
        "analysis": kind,
        "facts": json.dumps(diagnostics),
    }
    for prefix, side in zip(_PREFIXES, sides):
        dataset = model_to_dataset(*side)
        attrs["format_version"] = max(attrs["format_version"], dataset.attrs["format_version"])
        attrs[f"{prefix}attributes"] = json.dumps(dataset.attrs)
        for name, each in dataset.variables.items():
            variables[f"{prefix}{name}"] = (
                [f"{prefix}{d}" for d in each.dims],
                each.values,
                each.attrs,
            )
    return xr.Dataset(variables, attrs=attrs | {"values": json.dumps(list(values))})


def analysis_from_dataset(dataset: xr.Dataset) -> tuple[Any, ...]:
    sides, attrs = [], dataset.attrs
    for prefix in (prefix for prefix in _PREFIXES if f"{prefix}attributes" in attrs):
        own = {
            str(name).removeprefix(prefix): (
                [str(d).removeprefix(prefix) for d in x.dims],
                x.values,
                x.attrs,
            )
            for name, x in dataset.variables.items()
            if str(name).startswith(prefix)
        }
        sides.append(
            model_from_dataset(xr.Dataset(own, attrs=json.loads(attrs[f"{prefix}attributes"])))
        )
    values = {name: dataset[name].values for name in json.loads(attrs["values"])}
    return attrs["analysis"], sides, values, json.loads(attrs["facts"])
