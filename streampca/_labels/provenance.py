"""How data was opened and what was said of it, which its model remembers.

It travels in a variable's encoding, which xarray keeps through a selection and drops when the
values change.
"""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from streampca._labels.cells import fingerprint
from streampca._math.arrays import dense, to_host
from streampca._matrix.decoding import Decoding

OPTIONS = "streampca_options"  # Those of `open_data` that were given.
WARNINGS = "streampca_said"  # The warnings that it gave.
RANGE = "streampca_range"  # Which values a valid range masks.
IS_PACKED = "streampca_is_packed"
OTHER_COLUMNS = "streampca_other_columns"  # Those of a table that are not features.
STAGE = "streampca_stage"  # Of an AnnData's values: "counts", "logged" or "small fractions".
CELLS = "cells"  # The fingerprint of an AnnData whose cells have no names of their own.
_LOOKED_AT = 16_384  # Values.


def of_decoding(decoding: Decoding) -> dict[str, Any]:
    found = {RANGE: decoding.range_text, IS_PACKED: decoding.is_packed}
    return {key: value for key, value in found.items() if value}


def of_cells(matrix: Any, X: Any, names: pd.Index | None, is_marked: bool) -> dict[str, Any]:
    """Describe a matrix of an AnnData. scanpy marks an X that it has logged, by uns["log1p"]."""
    found = {STAGE: _stage(_some_values(matrix), is_marked)}
    if X is not None and names is not None and names[:3].astype(str).str.isdecimal().all():
        found[CELLS] = fingerprint(X)
    return {key: value for key, value in found.items() if value}


def _some_values(matrix: Any) -> Any:
    node = getattr(matrix, "group", matrix)  # AnnData's backed sparse matrices have one.
    if not hasattr(node, "dtype"):
        return node["data"][:_LOOKED_AT]
    if scipy.sparse.issparse(matrix):
        return matrix.data[:_LOOKED_AT]
    corner = matrix[:16, : _LOOKED_AT // 16]
    return to_host(dense(corner.compute() if hasattr(corner, "compute") else corner))


def _stage(values: Any, is_marked: bool) -> str | None:
    values = np.asarray(values, float)
    values = values[np.isfinite(values) & (values != 0)]
    if values.size == 0:
        return None
    if (values == np.round(values)).all():
        return "counts" if values.min() > 0 else None
    if is_marked:
        return "logged"
    return "small fractions" if abs(values).max() < 20 else None
