"""The model and the data that scores came of, for formats that hold more than the scores."""

from dataclasses import dataclass
from typing import Any, Self

import xarray as xr

from streampca._labels.metadata import Metadata
from streampca._math.modes import Modes

KEY = "streampca_origin"  # In the scores' encoding, which xarray drops when their values change.


@dataclass(frozen=True, eq=False, repr=False)
class Origin:
    modes: Modes
    metadata: Metadata
    cells: xr.DataArray | None  # All the data, if it is an AnnData's and is not held in memory.

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def origin_of(result: xr.DataArray | xr.Dataset) -> Origin | None:
    scores = result.data_vars.get("scores") if isinstance(result, xr.Dataset) else result
    return result.encoding.get(KEY) or (None if scores is None else scores.encoding.get(KEY))
