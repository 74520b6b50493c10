"""What scanpy keeps of a PCA beside its scores: loadings, variances and the genes that it used."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import warn
from streampca._labels.cells import distinct_genes
from streampca._labels.origin import Origin
from streampca._labels.survey import CHOSEN
from streampca._math.arrays import Floats, Mask


class Loadings(NamedTuple):
    components: Floats  # (genes, modes), with zero for the genes that were not fitted
    is_fitted: Mask
    summary: dict[str, Any]  # uns["pca"]


def fitted_genes(origin: Origin | None) -> xr.DataArray | None:
    """Return the model's features, if they are genes and their loadings are at hand."""
    if origin is None or not origin.modes.components.size:
        return None
    first, *others = origin.metadata.grid.templates.values()
    return first if first.dims == ("var",) and "var" in first.indexes and not others else None


def loadings_on(genes: pd.Index, origin: Origin | None, scores: xr.DataArray) -> Loadings | None:
    if (fitted := fitted_genes(origin)) is None or origin is None:
        return None
    ours, picked = fitted.indexes["var"], origin.metadata.grid.picked.get("var")
    if picked and len(genes) == picked.size and genes[picked.positions].equals(ours):
        rows = picked.positions  # That holds even where names repeat.
    else:
        rows = distinct_genes(genes).get_indexer(distinct_genes(ours))
    if (rows < 0).any():
        warn(f"Wrote no loadings, as var lacks {(rows < 0).sum():,} of the fitted genes.")
        return None
    modes, numbers = origin.modes, scores["mode"].values - 1
    components, is_fitted = np.zeros((len(genes), len(numbers))), np.zeros(len(genes), bool)
    components[rows], is_fitted[rows] = np.nan_to_num(modes.components[numbers].T), True
    params: dict[str, Any] = {"zero_center": origin.metadata.options["center"]}
    params["use_highly_variable"] = not is_fitted.all()
    if params["use_highly_variable"]:
        params["mask_var"] = CHOSEN
    variance = modes.variance[numbers]
    shares = variance / (modes.total_variance or 1)
    return Loadings(
        components, is_fitted, {"params": params, "variance": variance, "variance_ratio": shares}
    )
