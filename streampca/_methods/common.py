"""The options and diagnostics that the analyses share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from streampca._api.pc_basis import PCBasis
from streampca._api.redoing import Imprecise
from streampca._errors import PlanError
from streampca._labels.inputs import is_stream
from streampca._labels.keywords import JobOptions
from streampca._models.statistics import Statistics
from streampca._options import FitOptions, checked, integer, refuse_unknown
from streampca._run import scheduler

Result = TypeVar("Result")

_USUAL_MODES = 10
_MOST_LAGS = 10_000


def options_of(
    shared: Mapping[str, Any], own: Mapping[str, Any] | None = None, n_fields: int = 1
) -> FitOptions:
    """A field's own conditions add to the shared ones. Fields share the memory too."""
    known = [spec.name for spec in fields(FitOptions)]
    refuse_unknown(shared, [*known, *JobOptions.__annotations__], "This analysis")
    refuse_unknown(own or (), known, "A field")
    options = FitOptions.pick({**shared, **(own or {})})
    select = (FitOptions(select=shared.get("select")).select or {}) | (options.select or {})
    memory = (
        scheduler.resources(options.memory_limit).memory // n_fields
        if n_fields > 1
        else options.memory_limit
    )
    return replace(options, select=select, memory_limit=memory)


def require_stored(data: Any) -> Any:
    if isinstance(data, Statistics) or is_stream(data):
        raise PlanError(
            "This analysis needs the samples themselves, in their order. Pass an array."
        )
    return data


def mode_count(k: Any, most: int | None = None) -> int:
    if k is None:
        return min(_USUAL_MODES, most or _USUAL_MODES)
    if (k := checked("n_components", integer(1), k)) > (most or k):
        raise PlanError(
            f"n_components={k} is more than the {most:,} modes that exist. Ask for fewer."
        )
    return k


def checked_lags(lags: Any, least: int = 0) -> list[int]:
    """Count them first: a range may be too long to lay out."""
    given = lags if isinstance(lags, range) else np.atleast_1d(lags)
    if len(given[: _MOST_LAGS + 1]) > _MOST_LAGS:
        raise PlanError(f"lags may hold at most {_MOST_LAGS:,} numbers of steps. Use fewer.")
    found = [checked("lags", integer(least), lag) for lag in np.asarray(given).tolist()]
    if not found or len(set(found)) < len(found):
        raise PlanError("lags must be distinct numbers of steps, such as [0, 1, 2].")
    return found


def shares_kept(shares: Sequence[float]) -> dict[str, Any]:
    """Return the diagnostics of a result. Only n_pcs makes a share less than 1."""
    return {"variance_kept": [1.0 if x > 1 - 1e-5 else float(x) for x in shares], "warnings": []}


def precisely(analyse: Callable[..., Result], *fields: PCBasis) -> Result:
    """Run an analysis; and again, on better reductions, if rounding has spoiled its modes."""
    while True:
        try:
            return analyse(*fields)
        except Imprecise as found:
            fields = tuple(x.redone(found) if x.falls_short else x for x in fields)
