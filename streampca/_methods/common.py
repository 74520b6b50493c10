"""The options and cautions that the analyses share."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from streampca._errors import PlanError, suggestion
from streampca._options import FitOptions, checked, integer
from streampca._run import scheduler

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


def shares_kept(shares: Sequence[float], is_asked: bool) -> dict[str, Any]:
    """Return the facts of a result. A cut that the user did not ask for is a warning."""
    kept, notes = [1.0 if share > 1 - 1e-5 else float(share) for share in shares], []
    if min(kept) < 1 and not is_asked:
        notes.append(
            f"Not all modes fit in memory, so this is the analysis of the leading ones, which hold "
            f"{' and '.join(f'{x:.1%}' for x in kept)} of the variance. Raise memory_limit, or "
            "choose n_pcs."
        )
        warnings.warn(notes[0], stacklevel=4)
    return {"variance_kept": kept, "warnings": notes}
