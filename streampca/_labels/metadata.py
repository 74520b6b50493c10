"""What a model or statistics remember besides numbers."""

from dataclasses import dataclass, field
from typing import Any

from streampca._labels.design import Design
from streampca._labels.grid import Grid


@dataclass(frozen=True)
class Metadata:
    """The labels of the fitted data, the options, and what the fit found."""

    grid: Grid
    design: Design
    options: dict[str, Any]
    source: str | None
    findings: dict[str, Any] = field(default_factory=dict)  # JSON values.

    @property
    def whitens(self) -> bool:
        """Whether scores have unit variance unless the user says otherwise."""
        return bool(self.findings.get("whiten"))

    def group_coord(self) -> dict[str, Any]:
        """Return the leading dim of group means, named as xarray's groupby would."""
        if self.design.groupby is None:
            return {}
        name = self.design.groupby.rpartition(".")[2]
        is_taken = any(name in (*each.dims, *each.coords) for each in self.grid.templates.values())
        return {f"{name}_group" if is_taken else name: self.design.groups}
