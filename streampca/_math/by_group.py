"""The moments of each group of samples, or of features, from one read of them all."""

from collections.abc import Callable, Iterable

import numpy as np
import scipy.sparse

from streampca._math.arrays import Ints, take
from streampca._math.moments import Moments
from streampca._math.partial_sums import PartialSums
from streampca._math.slab import Slab


def moments_by_group(
    slabs: Iterable[Slab], *, axis: int, groups_of: Callable[[slice], Ints], k: int | None
) -> PartialSums:
    """Slabs hold whole rows. `groups_of` gives the groups of a span of rows, or of columns."""
    totals = PartialSums()
    for slab in slabs:
        groups = groups_of(slab.columns if axis else slab.rows)
        for group in np.unique(groups).tolist():
            is_in = groups == group
            if scipy.sparse.issparse(slab.stored):
                part = slab._replace(stored=slab.stored[:, is_in] if axis else slab.stored[is_in])
            else:
                part = slab._replace(stored=take(slab.stored, is_in, axis))
            part = part if axis else part._replace(samples=slab.samples.take(is_in))
            totals.put("group", slice(group, group), Moments.of([part], k=k))
    return totals
