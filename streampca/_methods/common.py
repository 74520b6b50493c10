"""The options and facts that the analyses share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

from streampca._api.redoing import Imprecise
from streampca._api.reduction import Reduction
from streampca._errors import PlanError, suggestion
from streampca._options import FitOptions, checked, integer
from streampca._run import scheduler

Result = TypeVar("Result")

_USUAL_MODES = 10


def options_of(
    shared: Mapping[str, Any], own: Mapping[str, Any] | None = None, n_fields: int = 1
) -> FitOptions:
    """A field's own conditions add to the shared ones. Fields share the memory too."""
    given, known = {**shared, **(own or {})}, [spec.name for spec in fields(FitOptions)]
    for name in (name for name in given if name not in known):
        raise PlanError(f"This analysis has no option {name!r}.{suggestion(name, known)}")
    options = FitOptions(**given)
    select = (FitOptions(select=shared.get("select")).select or {}) | (options.select or {})
    memory = (
        scheduler.resources(options.memory_limit).memory // n_fields
        if n_fields > 1
        else options.memory_limit
    )
    return replace(options, select=select, memory_limit=memory)


def mode_count(k: Any, most: int | None = None) -> int:
    if k is None:
        return min(_USUAL_MODES, most or _USUAL_MODES)
    if (k := checked("n_components", integer(1), k)) > (most or k):
        raise PlanError(
            f"n_components={k} is more than the {most:,} modes that exist. Ask for fewer."
        )
    return k


def shares_kept(shares: Sequence[float]) -> dict[str, Any]:
    """Return the facts of a result. Only n_pcs makes a share less than 1."""
    return {"variance_kept": [1.0 if x > 1 - 1e-5 else float(x) for x in shares], "warnings": []}


def precisely(analyse: Callable[..., Result], *fields: Reduction) -> Result:
    """Run an analysis; and again, on better reductions, if rounding has spoiled its modes."""
    while True:
        try:
            return analyse(*fields)
        except Imprecise as found:
            fields = tuple(x.redone(found) if x.falls_short else x for x in fields)
