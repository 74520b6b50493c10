"""Scores as an AnnData's obsm["X_pca"], matched to its cells by name."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, PathExistsError, listing

KEY = "X_pca"


def write_obsm(scores: Any, cells: Any, overwrite: bool) -> None:
    refuse_taken(KEY in cells.obsm, overwrite, "The AnnData")
    scores = scores["scores"] if isinstance(scores, xr.Dataset) else scores
    cells.obsm[KEY] = _matrix(scores, _rows(scores, cells.obs_names))


def refuse_taken(is_taken: bool, overwrite: bool, subject: str) -> None:
    if is_taken and not overwrite:
        raise PathExistsError(
            f"{subject} has obsm[{KEY!r}]. Replace it with overwrite=True (--overwrite)."
        )


def has_scores(path: Path) -> bool:
    import h5py

    if not path.exists():
        return False
    if not (path.is_file() and h5py.is_hdf5(path)):
        raise PathExistsError(f"{path} exists and is not an h5ad file. Choose another path.")
    with h5py.File(path) as file:
        if (
            not all(hasattr(file.get(name, {}), "keys") for name in ("obs", "obsm"))
            or "obs" not in file
        ):
            raise PathExistsError(
                f"{path} is not in AnnData's present format. Save it again with anndata's "
                "read_h5ad and write_h5ad, or write the scores to another file."
            )
        return f"obsm/{KEY}" in file


def check_h5ad(dataset: xr.Dataset, path: Path) -> Any:
    import anndata.io
    import h5py

    if "scores" not in dataset.data_vars:
        raise LayoutError(f"Only scores can go to {path.name}, not {listing(dataset.data_vars)}.")
    if not path.exists():
        return _rows(dataset["scores"], None)
    with h5py.File(path) as file:
        return _rows(dataset["scores"], anndata.io.read_elem(file["obs"]).index)


def write_h5ad(dataset: xr.Dataset, path: Path, final: Path) -> None:
    """A copy is changed and then takes the file's place, so a crash cannot spoil it."""
    import anndata
    import h5py

    scores = dataset["scores"]
    matrix, [dim] = _matrix(scores, check_h5ad(dataset, final)), set(scores.dims) - {"mode"}
    if not final.exists():
        obs = pd.DataFrame(index=scores[dim].values.astype(object).astype(str).astype(object))
        return anndata.AnnData(obs=obs, obsm={KEY: matrix}).write_h5ad(path)
    shutil.copyfile(final, path)
    with h5py.File(path, "a") as file:
        anndata.io.write_elem(file.require_group("obsm"), KEY, matrix)
    return None


def _rows(scores: xr.DataArray, names: pd.Index | None) -> Any:
    if scores.ndim != 2 or "mode" not in scores.dims:
        raise LayoutError(f"obsm takes scores of one sample dim, not {listing(scores.dims)}.")
    [dim] = set(scores.dims) - {"mode"}
    ours = scores.indexes[dim].astype(str) if dim in scores.indexes else None
    if names is None or (len(names) == scores.sizes[dim] if ours is None else ours.equals(names)):
        return slice(None)
    if ours is None or not ours.is_unique or not names.isin(ours).all():
        raise LayoutError(
            f"The {scores.sizes[dim]:,} scores are not of these {len(names):,} cells. Transform "
            "the same AnnData, or write to a new file."
        )
    return ours.get_indexer(names)


def _matrix(scores: xr.DataArray, rows: Any) -> Any:
    return np.asarray(scores.transpose(..., "mode").values[rows])
