"""Values that mean missing in a file, and have arrived as data."""

import numpy as np

from streampca._math.arrays import Array, Floats, as_float, namespace, take, to_host
from streampca._math.faults import FillFound
from streampca._math.slab import Slab

SMALLEST_FILL = 1e28  # netCDF's is near 1e37, and a change of units may have divided it.
_FILLS = np.array([9.969209968386869e36, float(np.finfo(np.float32).max)])


def refuse_fill(values: Array, first_feature: int) -> None:
    """Refuse netCDF's default fill and the ends of float32. After arithmetic they show as one huge
    value that has nothing between it and a feature's others.
    """
    xp = namespace(values)
    if xp.finfo(values.dtype).bits < 32:
        return
    is_suspect = to_host(xp.any(xp.abs(values) >= SMALLEST_FILL, axis=0))
    if not is_suspect.any():
        return
    suspects = to_host(as_float(take(values, is_suspect, axis=1), "float64"))
    sizes = np.where(np.isfinite(suspects), abs(suspects), 0)
    is_fill = (abs(sizes / _FILLS[0] - 1) < 1e-6) | (abs(sizes / _FILLS[1] - 1) < 1e-6)
    largest = sizes.max(axis=0)
    is_top = (sizes >= largest * (1 - 1e-6)) & (sizes >= SMALLEST_FILL)
    others = np.where(is_top, 0, sizes).max(axis=0)
    is_fill |= is_top & (others > 0) & (others < 1e-18 * largest)
    for column in np.flatnonzero(is_fill.any(axis=0))[:1]:
        value = float(suspects[is_fill[:, column].argmax(), column])
        raise FillFound(first_feature + int(np.flatnonzero(is_suspect)[column]), value)


def refuse_cancelled(slab: Slab, squares: Floats) -> None:
    """Fills of both signs can cancel in a mean, but not in a sum of squares."""
    if squares.max(initial=0) >= SMALLEST_FILL**2:
        refuse_fill(slab.values(), slab.columns.start)


def fill_text(value: float, where: str = "") -> str:
    return (
        f"The data holds {value:.7g}{where}, which files use to mean missing. Open the file with "
        f"open_data, passing nodata={value!r} if it does not declare that value, or replace it "
        "with NaN."
    )
