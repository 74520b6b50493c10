"""Scores as an AnnData's obsm["X_pca"], matched to its cells by name."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, PathExistsError, listing
from streampca._labels.cells import fingerprint
from streampca._locations.hdf5_locks import on_hdf5
from streampca._store.results import cells_of, holds_value, no_value_error
from streampca._store.tables import label_texts, labels_along, plain_labels

KEY = "X_pca"
# Where scanpy keeps a PCA. Old loadings and variances beside new scores would pass for theirs.
_PCA = {"obsm": KEY, "varm": "PCs", "uns": "pca"}


def write_obsm(result: Any, cells: Any, overwrite: bool) -> None:
    taken = [group for group, key in _PCA.items() if key in getattr(cells, group)]
    _refuse_taken(taken, overwrite, "The AnnData")
    made_of, scores = cells_of(result), _scores(result, "An AnnData")
    has_matrix = made_of and not (cells.isbacked and "X" not in cells.file)
    rows = _rows(scores, cells.obs_names, made_of, cells.X if has_matrix else None)
    matrix = _matrix(scores, rows)
    if matrix.size and not holds_value(matrix):
        raise no_value_error(["scores"])
    cells.obsm[KEY] = matrix
    for group in set(taken) - {"obsm"}:
        del getattr(cells, group)[_PCA[group]]


def check_h5ad_target(path: Path, overwrite: bool) -> None:
    if path.exists():
        _refuse_taken(on_hdf5(path, _taken_in, path), overwrite, str(path))


def _refuse_taken(groups: list[str], overwrite: bool, subject: str) -> None:
    if groups and not overwrite:
        parts = " and ".join(f"{group}[{_PCA[group]!r}]" for group in groups)
        raise PathExistsError(
            f"{subject} has {parts}. With overwrite=True (--overwrite), that PCA is removed and "
            "the new scores take its place."
        )


def _taken_in(path: Path) -> list[str]:
    import h5py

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
        return [group for group, key in _PCA.items() if f"{group}/{key}" in file]


def check_h5ad(dataset: xr.Dataset, path: Path) -> Any:
    """Return the row of the scores for each cell."""
    scores = _scores(dataset, path.name)
    if not path.exists():
        return slice(None)
    labels = xr.zeros_like(scores.isel(mode=slice(0)).reset_coords(drop=True)).compute()
    return on_hdf5(path, _rows_in, path, labels, cells_of(dataset))


def _rows_in(path: Path, scores: xr.DataArray, made_of: str | None) -> Any:
    import anndata.io
    import h5py

    with h5py.File(path) as file:
        return _rows(scores, anndata.io.read_elem(file["obs"]).index, made_of, file.get("X"))


def write_h5ad(dataset: xr.Dataset, path: Path, final: Path) -> None:
    """A copy is changed and then takes the file's place, so a crash cannot spoil it."""
    scores = _scores(dataset, final.name)
    matrix = _matrix(scores, check_h5ad(dataset, final))
    if final.exists():
        shutil.copyfile(final, path)
    on_hdf5(path, _put, path, matrix, None if final.exists() else _obs(scores))


def _put(path: Path, matrix: Any, new_obs: pd.DataFrame | None) -> None:
    import anndata
    import h5py

    if new_obs is not None:
        anndata.AnnData(obs=new_obs).write_h5ad(path)
    with h5py.File(path, "a") as file:
        for name in (f"{group}/{key}" for group, key in _PCA.items()):
            if name in file:
                del file[name]
        checksum = {"fletcher32": True} if matrix.size else {}
        anndata.io.write_elem(file.require_group("obsm"), KEY, matrix, dataset_kwargs=checksum)


def _obs(scores: xr.DataArray) -> pd.DataFrame:
    dim, columns = scores.dims[0], {}
    for name in labels_along(scores, [dim]):
        labels = scores[name].variable.to_base_variable().set_dims({dim: len(scores)})
        values = np.asarray(plain_labels(labels))
        is_number = values.dtype.kind in "fiub"  # AnnData has no type for dates.
        columns[str(name)] = values if is_number else np.array(label_texts(labels), object)
    columns.pop(str(dim), None)
    return pd.DataFrame(columns, _names(scores))


def _scores(result: xr.DataArray | xr.Dataset, subject: str) -> xr.DataArray:
    """Return them as (cells, modes)."""
    if isinstance(result, xr.Dataset):
        if "scores" not in result.data_vars:
            raise LayoutError(f"{subject} takes only scores, not {listing(result.data_vars)}.")
        result = result["scores"]
    if result.ndim != 2 or "mode" not in result.dims:
        raise LayoutError(f"obsm takes scores of one sample dim, not {listing(result.dims)}.")
    return result.transpose(..., "mode")


def _names(scores: xr.DataArray) -> pd.Index:
    return pd.Index(scores.get_index(scores.dims[0]).astype(str), dtype=object).rename(None)


def _rows(scores: xr.DataArray, names: pd.Index, made_of: str | None, X: Any) -> Any:
    ours = _names(scores)
    if (_are_default(ours) or _are_default(names)) and (
        len(ours) != len(names) or (made_of and X is not None and made_of != fingerprint(X))
    ):
        raise LayoutError(
            f"The {len(ours):,} scores are not of these {len(names):,} cells, or their X has "
            'changed. Cells named "0", "1" and so on are known only by their number and their X. '
            "Transform the same AnnData, give the cells names, or write to a new file."
        )
    if ours.equals(names) or (scores.dims[0] not in scores.indexes):
        return slice(None)
    if not ours.is_unique or not names.isin(ours).all():
        raise LayoutError(
            f"The {len(ours):,} scores are not of these {len(names):,} cells. Transform the same "
            "AnnData, or write to a new file."
        )
    return ours.get_indexer(names)


def _are_default(names: pd.Index) -> bool:
    return "0" in names and names.isin(pd.RangeIndex(len(names)).astype(str)).all()


def _matrix(scores: xr.DataArray, rows: Any) -> Any:
    return np.asarray(scores.values[rows], scores.dtype.newbyteorder("="))
