"""What a model or statistics remember besides numbers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from streampca._labels.design import Design
from streampca._labels.grid import Grid
from streampca._labels.steps import names_time
from streampca._math.sampling import Sampling
from streampca._options import parts_of


class Deferred:
    """A measurement that is made when it is first needed. It then lets go of its excerpt."""

    def __init__(self, found: Callable[[], Sampling | None] | Sampling | None) -> None:
        self._found = found

    def __call__(self) -> Sampling | None:
        if callable(found := self._found):
            self._found = found = found()
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return Deferred, (self(),)


_UNMEASURED = Deferred(None)


@dataclass(frozen=True)
class Metadata:
    """The labels of the fitted data, the options, and what the fit found."""

    grid: Grid
    design: Design
    options: dict[str, Any]
    source: str | None
    diagnostics: dict[str, Any] = field(default_factory=dict)  # JSON values.
    sampling: Deferred = _UNMEASURED  # For the tests of chance.

    @property
    def whitens(self) -> bool:
        """Whether scores have unit variance unless the user says otherwise."""
        return bool(self.diagnostics.get("whiten"))

    @property
    def is_dated(self) -> bool:
        """Whether the samples are known to lie in time."""
        return bool(self.diagnostics.get("period")) or any(map(names_time, self.grid.sample_dims))

    @property
    def is_table(self) -> bool:
        """Whether the features are the columns of a table."""
        first, *others = self.grid.templates.values()
        return not others and first.dims == ("feature",) and "feature" in first.coords

    def n_terms(self, n_groups: int | None = None) -> int:
        """Return the degrees of freedom that the baseline takes, if it has this many groups."""
        n_groups = n_groups or self.design.n_groups
        return n_groups + len(self.design.terms) if self.options["center"] else 0

    def group_coord(self) -> dict[str, Any]:
        """Return the leading dim of group means, named as xarray's groupby would."""
        if self.design.groupby is None:
            return {}
        name = "_".join(part.rpartition(".")[2] for part in parts_of(self.design.groupby))
        is_taken = any(name in (*each.dims, *each.coords) for each in self.grid.templates.values())
        return {f"{name}_group" if is_taken else name: self.design.groups}
