"""The features that vary most for their mean (Satija et al., 2015), as scanpy chooses them."""

import numpy as np
import pandas as pd

from streampca._math.arrays import Floats, Mask

_BINS = 20


def most_variable(mean: Floats, variance: Floats, count: int) -> Mask:
    """Features that tie for the last place are all kept, and those that are constant never."""
    mean = np.where(mean == 0, 1e-12, mean)
    dispersion = pd.Series(np.log(np.where(variance > 0, variance, np.nan) / mean))
    peers = dispersion.groupby(pd.cut(np.log1p(mean), _BINS), observed=True)
    usual, spread = peers.transform("mean"), peers.transform("std")
    score = ((dispersion - usual) / spread).mask(spread.isna() & dispersion.notna(), 1)
    return (score >= score.nlargest(count).min()).to_numpy()
