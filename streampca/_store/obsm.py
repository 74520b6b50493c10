"""Scores as an AnnData's obsm["X_pca"], matched to its cells by name, with their loadings."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, PathExistsError, listing
from streampca._labels.cells import fingerprint
from streampca._labels.origin import Origin, origin_of
from streampca._labels.survey import CHOSEN
from streampca._locations.hdf5_locks import on_hdf5
from streampca._math.arrays import spans
from streampca._store.new_h5ad import create, names_of
from streampca._store.results import cells_of, holds_value, no_value_error
from streampca._store.scanpy_pca import Loadings, loadings_on
from streampca._store.tables import PIECE_VALUES

KEY = "X_pca"
# Where scanpy keeps a PCA. Old loadings and variances beside new scores would pass for theirs.
_PCA = {"obsm": KEY, "varm": "PCs", "uns": "pca"}


def write_obsm(result: Any, cells: Any, overwrite: bool) -> None:
    taken = [group for group, key in _PCA.items() if key in getattr(cells, group)]
    _refuse_taken(taken, overwrite, "The AnnData")
    made_of, scores = cells_of(result), _scores(result, "An AnnData")
    has_matrix = made_of and not (cells.isbacked and "X" not in cells.file)
    rows = _rows(scores, cells.obs_names, made_of, cells.X if has_matrix else None)
    loadings = loadings_on(cells.var_names, origin_of(result), scores)
    if not overwrite:
        _refuse_other_genes(loadings, cells.var, "The AnnData")
    matrix = _matrix(scores, rows)
    if matrix.size and not holds_value(matrix):
        raise no_value_error(["scores"])
    cells.obsm[KEY] = matrix
    for group in set(taken) - {"obsm"}:
        del getattr(cells, group)[_PCA[group]]
    if loadings:
        cells.varm["PCs"], cells.uns["pca"] = loadings.components, loadings.summary
        if not loadings.is_fitted.all():
            cells.var[CHOSEN] = loadings.is_fitted


def check_h5ad_target(path: Path, overwrite: bool) -> None:
    if path.exists():
        _refuse_taken(on_hdf5(path, _taken_in, path), overwrite, str(path))


def require_free_genes(path: Path, overwrite: bool) -> None:
    """A fit that will choose genes cannot yet tell whether they are those that a file names."""
    if not overwrite and path.exists() and CHOSEN in on_hdf5(path, _read_table, path, "var"):
        raise _other_genes(str(path))


def _refuse_other_genes(loadings: Loadings | None, genes: pd.DataFrame, subject: str) -> None:
    is_chosen = loadings and not loadings.is_fitted.all() and CHOSEN in genes
    if loadings and is_chosen and not np.array_equal(genes[CHOSEN], loadings.is_fitted):
        raise _other_genes(subject)


def _other_genes(subject: str) -> PathExistsError:
    return PathExistsError(
        f"{subject} has its own var[{CHOSEN!r}]. With overwrite=True (--overwrite), the fitted "
        f"genes take their place. To fit those instead, select {CHOSEN}=true."
    )


def _read_table(path: Path, name: str) -> pd.DataFrame:
    import anndata.io
    import h5py

    with h5py.File(path) as file:
        return anndata.io.read_elem(file[name]) if name in file else pd.DataFrame()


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
            not all(hasattr(file.get(name, {}), "keys") for name in ("obs", "obsm", "var", "varm"))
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
    if (origin := origin_of(dataset)) and not dataset.encoding.get("overwrite"):
        genes = on_hdf5(path, _read_table, path, "var")
        _refuse_other_genes(loadings_on(genes.index, origin, scores), genes, str(path))
    labels = xr.zeros_like(scores.isel(mode=slice(0)).reset_coords(drop=True)).compute()
    return on_hdf5(path, _rows_in, path, labels, cells_of(dataset))


def _rows_in(path: Path, scores: xr.DataArray, made_of: str | None) -> Any:
    import anndata.io
    import h5py

    with h5py.File(path) as file:
        return _rows(scores, anndata.io.read_elem(file["obs"]).index, made_of, file.get("X"))


def write_h5ad(dataset: xr.Dataset, path: Path, final: Path) -> None:
    """A copy is changed and then takes the file's place, so a crash cannot spoil it."""
    scores, rows, origin = (
        _scores(dataset, final.name),
        check_h5ad(dataset, final),
        origin_of(dataset),
    )
    if final.exists():
        shutil.copyfile(final, path)
    else:
        on_hdf5(path, create, path, scores, origin)
    on_hdf5(path, _put, path, scores, rows, origin)


def _put(path: Path, scores: xr.DataArray, rows: Any, origin: Origin | None) -> None:
    import h5py
    from anndata.io import read_elem, write_elem

    with h5py.File(path, "a") as file:
        for name in (f"{group}/{key}" for group, key in _PCA.items()):
            if name in file:
                del file[name]
        places, k = np.arange(len(scores))[rows], scores.shape[1]
        checksum = {"fletcher32": True} if places.size * k else {}
        dtype = scores.dtype.newbyteorder("=")
        stored = file.require_group("obsm").create_dataset(KEY, (len(places), k), dtype, **checksum)
        stored.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
        for span in spans(len(places), max(PIECE_VALUES // max(k, 1), 1)):
            stored[span] = _matrix(scores, span if isinstance(rows, slice) else places[span])

        genes = read_elem(file["var"]) if "var" in file else pd.DataFrame()
        if loadings := loadings_on(genes.index, origin, scores):
            write_elem(file.require_group("varm"), "PCs", loadings.components)
            write_elem(file.require_group("uns"), "pca", loadings.summary)
            if not loadings.is_fitted.all():  # The other columns stay as they are stored.
                write_elem(file["var"], CHOSEN, loadings.is_fitted)
                file["var"].attrs["column-order"] = list(dict.fromkeys([*genes, CHOSEN]))


def _scores(result: xr.DataArray | xr.Dataset, subject: str) -> xr.DataArray:
    """Return them as (cells, modes)."""
    if isinstance(result, xr.Dataset):
        if "scores" not in result.data_vars:
            raise LayoutError(f"{subject} takes only scores, not {listing(result.data_vars)}.")
        result = result["scores"]
    if result.ndim != 2 or "mode" not in result.dims:
        raise LayoutError(f"obsm takes scores of one sample dim, not {listing(result.dims)}.")
    return result.transpose(..., "mode")


def _rows(scores: xr.DataArray, names: pd.Index, made_of: str | None, X: Any) -> Any:
    ours = names_of(scores, scores.dims[0])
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
    return np.asarray(scores.variable[rows].to_numpy(), scores.dtype.newbyteorder("="))
