"""Tell apart genes that share a name, and cells that have only the names "0", "1" and so on."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import NDArray

from streampca._math.arrays import dense, to_host
from streampca._math.digest import digest

# Whole rows of a CSC matrix would cost a read of all of it, so the columns are cut too.
_CORNER = 256


def distinct_genes(names: Any) -> pd.Index:
    """Repeats gain -1, -2 and so on, as scanpy gives them."""
    names = pd.Series(np.asarray(names, object))
    while not names.is_unique:
        repeats = names.groupby(names, sort=False).cumcount()
        names = names.where(repeats == 0, names.astype(str) + "-" + repeats.astype(str))
    return pd.Index(names, dtype=object)


def fingerprint(X: Any) -> str:
    """Hash the shape of a matrix, and the non-zero values of its first rows and columns.

    It may be dense or sparse, in memory, backed, lazy, or a node of h5py or zarr.
    """
    node = getattr(X, "group", X)  # AnnData's backed sparse matrices have one.
    if hasattr(node, "attrs") and not hasattr(node, "dtype"):
        shape = node.attrs["shape" if "shape" in node.attrs else "h5sparse_shape"]
        corner = _stored_corner(node, *shape)
    else:
        shape = X.shape
        corner = (X.tocsr() if getattr(X, "format", "") in ("coo", "bsr", "dia") else X)[
            :_CORNER, :_CORNER
        ]
        corner = to_host(dense(corner.compute() if hasattr(corner, "compute") else corner))
    with np.errstate(over="ignore"):  # A copy in another precision is of the same cells.
        values = np.nan_to_num(np.asarray(corner).astype("<f4")).ravel()
    places = np.flatnonzero(values)
    return digest([int(n) for n in shape], places.astype("<i8"), values[places])


def _stored_corner(group: Any, n_rows: int, n_columns: int) -> NDArray[Any]:
    is_csr = "csr" in str(group.attrs.get("encoding-type", group.attrs.get("h5sparse_format")))
    n_lines, length = (n_rows, n_columns) if is_csr else (n_columns, n_rows)
    starts = group["indptr"][: min(n_lines, _CORNER) + 1].astype(np.int64)
    data, indices = (group[name][: int(starts[-1])] for name in ("data", "indices"))
    lines = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    kept, shape = indices < _CORNER, (len(starts) - 1, min(length, _CORNER))
    values = data[kept].astype(float)
    corner = scipy.sparse.coo_array((values, (lines[kept], indices[kept])), shape).toarray()
    return corner if is_csr else corner.T
