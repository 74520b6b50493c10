"""Scores as plink2's .eigenvec and .eigenval: the eigenpairs of ZZᵀ over the number of variants."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels.origin import origin_of
from streampca._locations.location import Location
from streampca._math.arrays import divide, spans
from streampca._store.tables import PIECE_VALUES, label_texts

VECTORS, VALUES = ".eigenvec", ".eigenval"


def is_eigenvec(target: Location) -> bool:
    return target.name.lower().endswith(VECTORS)


def eigenval_beside(path: str) -> str:
    return path[: -len(VECTORS)] + VALUES


def as_plink(result: Any) -> tuple[xr.DataArray, xr.DataArray]:
    """The fitted people have columns of unit norm. Others are on the same scale as they."""
    origin = origin_of(result) if isinstance(result, xr.DataArray) else None
    if origin is None or "mode" not in result.coords:
        raise LayoutError(
            "An .eigenvec needs the eigenvalues of a model. Write the scores as transform gives "
            "them, or a selection of those."
        )
    modes, metadata = origin.modes, origin.metadata
    variance = xr.DataArray(
        modes.variance, {"mode": np.arange(len(modes.variance)) + 1}, name="values"
    )
    variance = variance.sel(mode=np.atleast_1d(result["mode"]))
    divisor = modes.n_samples - metadata.options["ddof"]
    is_whitened = bool(result.coords.get("whitened", False))
    norm = np.sqrt(divisor * (variance > 0 if is_whitened else variance))
    vectors = (result * norm.copy(data=divide(1, norm.values))).rename("vectors")
    is_fitted = result.size == modes.n_samples * len(variance)
    if is_fitted and result.encoding.get("source") == metadata.source:
        vectors = vectors.compute()  # Least squares moves gappy people a little.
        norm = np.sqrt((vectors**2).sum(set(vectors.dims) - {"mode"}))
        vectors = vectors / norm.where(norm > 0, 1)
    vectors.encoding = {"source": result.encoding.get("source")}
    return vectors, variance * divisor / metadata.grid.size


def people_of(dataset: xr.Dataset, path: Path) -> dict[str, list[str]]:
    [vectors, *others] = dataset.data_vars.values()
    if others or vectors.ndim != 2 or "mode" not in vectors.dims:
        raise LayoutError(
            f"{path.name} takes scores of one sample dim, not {listing(dataset.dims)}."
        )
    [dim] = set(vectors.dims) - {"mode"}
    columns = {"FID": dataset.coords.get("family_id"), "IID": dataset[dim]}
    people = {key: label_texts(x.variable) for key, x in columns.items() if x is not None}
    for name in (name for names in people.values() for name in names if len(name.split()) != 1):
        raise LayoutError(
            f"PLINK takes no id that is empty or has a space, as {name!r}. Write CSV."
        )
    return people


def write_eigenvec(dataset: xr.Dataset, path: Path, final: Path) -> None:
    people, [vectors] = pd.DataFrame(people_of(dataset, final)), dataset.data_vars.values()
    vectors = vectors.transpose(..., "mode")
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("#" + "\t".join([*people, *(f"PC{x}" for x in vectors["mode"].values)]) + "\n")
        for rows in spans(len(vectors), max(PIECE_VALUES // vectors.shape[1], 1)):
            for ids, values in zip(people.values[rows], vectors[rows].values):
                numbers = ("NA" if np.isnan(x) else f"{x:.8g}" for x in values)
                file.write("\t".join([*ids, *numbers]) + "\n")


def write_eigenval(dataset: xr.Dataset, path: Path, final: Path) -> None:
    [values] = dataset.data_vars.values()
    np.savetxt(path, values.values.ravel(), "%.8g")
