"""Bring the files of a series to the same named features, in the order of the first."""

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._labels.cells import distinct_genes
from streampca._matrix.selected import Selected
from streampca._sources.series import Opened


def with_same_features(files: list[Opened], dim: str, how: str) -> list[Opened]:
    names = [pd.Index(file.coords[dim].values) for file in files]
    if all(own.equals(names[0]) for own in names[1:]):
        return files
    names = [distinct_genes(own) for own in names]
    shared = names[0]
    for file, own in zip(files[1:], names[1:]):
        if how == "exact" and len(odd := own.symmetric_difference(shared, sort=False)):
            raise LayoutError(
                f"{files[0].name} and {file.name} differ in their features: only one has "
                f'{listing(odd, 4)}. To keep those that all have, pass join="inner" (--join inner).'
            )
        shared = shared[shared.isin(own)]
    if len(shared) == 0:
        raise LayoutError(
            f"No feature is in all of {files[0].name} and the others. Check their names."
        )
    if n_lost := len(set().union(*names)) - len(shared):
        files[0].catalog.warnings.append(
            f"Kept the {len(shared):,} features that all files have, and left out {n_lost:,}."
        )
    return [_reordered(file, dim, own, shared) for file, own in zip(files, names)]


def _reordered(file: Opened, dim: str, own: pd.Index, wanted: pd.Index) -> Opened:
    positions = np.asarray(own.get_indexer(wanted))
    fields = {
        name: x._replace(
            source=Selected(x.source, [positions if d == dim else None for d in x.dims], ())
        )
        for name, x in file.fields.items()
    }
    coords = {k: x.isel({dim: positions}, missing_dims="ignore") for k, x in file.coords.items()}
    coords[dim] = xr.Variable(dim, wanted.to_numpy(), coords[dim].attrs)
    return file._replace(fields=file.fields if own.equals(wanted) else fields, coords=coords)
