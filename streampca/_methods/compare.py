"""Two models side by side."""

import xarray as xr

from streampca._errors import PlanError
from streampca._labels.inputs import Labelled
from streampca._models.comparing import comparison
from streampca._models.model import Model, RotatedModel
from streampca._models.pca_model import PCAModel


def compare(
    a: PCAModel[Labelled] | RotatedModel[Labelled], b: PCAModel[Labelled] | RotatedModel[Labelled]
) -> xr.Dataset:
    """Measure how alike the modes of two models are. `a.plot_comparison(b)` draws them.

    Parameters
    ----------
    a, b
        Models on the same grid, in any order of its labels. They may be of different levels.

    Returns
    -------
    Dataset
        `congruence`, the cosine between each pair of components, on (mode, mode_2); and the
        principal `angles` between the two spaces, in radians, from the smallest.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).standard_normal((4000, 3)) * [9, 3, 1]
    >>> a, b = (streampca.fit(half, n_components=2) for half in np.split(x, 2))
    >>> abs(streampca.compare(a, b)["congruence"].values).round(1).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    if not (isinstance(a, Model) and isinstance(b, Model)):
        raise PlanError("compare takes two models from fit, or their rotations.")
    return comparison(a._decomposition, b._decomposition)
