"""Bring the files of a series to the same named features, in the order of the first."""

import numpy as np
import pandas as pd

from streampca._errors import LayoutError, listing
from streampca._matrix.selected import Selected
from streampca._sources.series import Opened


def with_same_features(files: list[Opened], dim: str) -> list[Opened]:
    names = [pd.Index(file.coords[dim].values) for file in files]
    return [
        file if own.equals(names[0]) else _reordered(file, dim, own, names[0], files[0].name)
        for file, own in zip(files, names)
    ]


def _reordered(file: Opened, dim: str, own: pd.Index, wanted: pd.Index, first: str) -> Opened:
    if len(odd := own.symmetric_difference(wanted, sort=False)):
        raise LayoutError(
            f"{first} and {file.name} differ in their features: only one has {listing(odd, 4)}. "
            "Narrow the pattern, or name the features with variables= (--variables)."
        )
    positions = np.asarray(own.get_indexer(wanted))
    fields = {
        name: x._replace(
            source=Selected(x.source, [positions if d == dim else None for d in x.dims], ())
        )
        for name, x in file.fields.items()
    }
    coords = {k: x.isel({dim: positions}, missing_dims="ignore") for k, x in file.coords.items()}
    return file._replace(fields=fields, coords=coords)
