"""What a model or statistics remember besides numbers, and how that is stored."""

import json
from dataclasses import dataclass, field
from typing import Any

import xarray as xr
from numpy.typing import NDArray

from streampca._labels.design import Design
from streampca._labels.grid import Grid
from streampca._labels.packing import PerFeature, pack, unpack
from streampca._store.bundle import FORMAT_VERSION
from streampca._version import VERSION


@dataclass(frozen=True)
class Provenance:
    """The labels of the fitted data, the options, and what the fit found."""

    grid: Grid
    design: Design
    options: dict[str, Any]
    source: str | None
    facts: dict[str, Any] = field(default_factory=dict)  # JSON values.

    def to_dataset(self, kind: str, per_feature: PerFeature, others: xr.Dataset) -> xr.Dataset:
        dataset, layout = pack(self.grid, self.design, per_feature, others)
        dataset.attrs = {
            "streampca": kind,
            "format_version": FORMAT_VERSION,
            "streampca_version": VERSION,
            "source": self.source or "",
            "options": json.dumps(self.options),
            "facts": json.dumps(self.facts),
            "layout": json.dumps(layout),
        }
        return dataset

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> "tuple[Provenance, dict[str, NDArray[Any]]]":
        """Return the provenance, and the (..., n) arrays that were stored on the grid."""
        attrs = dataset.attrs
        grid, design, arrays = unpack(dataset, json.loads(attrs["layout"]))
        options, facts = json.loads(attrs["options"]), json.loads(attrs["facts"])
        return cls(grid, design, options, attrs["source"] or None, facts), arrays

    def group_coord(self) -> dict[str, Any]:
        """Return the leading dim of group means, named as xarray's groupby would."""
        if self.design.groupby is None:
            return {}
        name = self.design.groupby.rpartition(".")[2]
        is_taken = any(name in (*each.dims, *each.coords) for each in self.grid.templates.values())
        return {f"{name}_group" if is_taken else name: self.design.groups}
