"""Whether a checkpoint belongs to a job."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from streampca._errors import warn
from streampca._labels.packing import jsonable
from streampca._labels.table import Table
from streampca._locations.locate import locate
from streampca._locations.location import Location
from streampca._math.digest import digest
from streampca._matrix.identity import content_token
from streampca._matrix.matrix import Matrix
from streampca._options import FitOptions
from streampca._store.checkpoint import Checkpoint
from streampca._store.checkpoint_formats import versions_in_format_1

_FREE_OPTIONS = ("memory_limit", "max_passes", "tol")  # A resumed job may change these.


def checkpoint_of(options: Mapping[str, Any]) -> Location | None:
    place = options.get("checkpoint")
    return None if place is None else locate(place, options.get("storage_options"))


def checked_key(
    checkpoint: Checkpoint, table: Table, x: Matrix, weights: Any, options: dict[str, Any]
) -> dict[str, Any]:
    """Return all that the state of a pass depends on. A checkpoint of another job is refused."""
    arrays, (group, covariates, weight) = [field.array for field in x.fields], x.samples[:3]
    content = cache(lambda i: content_token(arrays[i]))

    def data_token(version: str | None) -> str:
        """Dask's name for an array says what is done to the inputs, but not what they hold."""
        fields = table.fields.values()
        names = [x.data.name if version and x.chunks is not None else None for x in fields]
        return digest([(name, version) if name else content(i) for i, name in enumerate(names)])

    version = x.identity.version() if table.is_lazy else None
    if table.is_lazy and version is None:
        text = (
            "Nothing shows whether this input has changed, so each start with a checkpoint reads "
            "it once more to check. Files and stores opened with open_data need no such read."
        )
        warn(text)
    group = None if group is None else group.astype(np.int64)
    if covariates is not None and covariates.shape[-1] == 1:
        covariates = covariates[..., 0]  # As format 1 held it.
    labels = [weights, group, covariates, *([] if weight is None else [weight])]
    key = {
        "shape": [array.shape for array in arrays],
        "chunks": digest([array.chunks for array in arrays]),
        "weights and labels": digest(*labels),
    }
    key = _without_defaults(jsonable(key | options)) | {"data": data_token(version)}
    stored = _without_defaults(checkpoint.job or key)
    if checkpoint.is_format_1 and version:
        earlier = map(data_token, versions_in_format_1(x.identity, checkpoint.location))
        stored |= {"data": key["data"]} if stored.get("data", "") in earlier else {}
    if differing := [name for name in key | stored if key.get(name) != stored.get(name)]:
        raise checkpoint.of_another_job(differing)
    return key


def _without_defaults(key: dict[str, Any]) -> dict[str, Any]:
    """So a new option invalidates no checkpoint."""
    defaults = FitOptions().summary()
    return {
        name: value
        for name, value in key.items()
        if name not in _FREE_OPTIONS and (name, value) not in defaults.items()
    }
