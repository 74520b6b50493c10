"""The scores of batches that come one after another, as one array."""

import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, MissingDataError, StreamPCAError

_HELD_BYTES = 64 << 20


def joined_scores(batches: Iterable[Any], scores_of: Callable[[Any], xr.DataArray]) -> xr.DataArray:
    """Scores that are many lie in a scratch file, which goes when they do."""
    labels: list[xr.DataArray] = []
    with tempfile.SpooledTemporaryFile(_HELD_BYTES, prefix="streampca-") as file:
        for number, batch in enumerate(batches, 1):
            try:
                if isinstance(batch, tuple):
                    raise LayoutError("It is a tuple. Yield the samples alone.")
                scores = scores_of(batch).as_numpy()
                scores = scores if scores.ndim > 1 else scores.expand_dims("sample")
                if not labels:
                    first = scores
                elif (scores.dims, scores.shape[1:]) != (first.dims, first.shape[1:]):
                    raise LayoutError(f"Its scores are {dict(scores.sizes)}, unlike the first's.")
            except StreamPCAError as error:
                raise type(error)(f"In batch {number:,}: {error}") from None
            file.write(scores.values.astype(first.dtype).tobytes())
            labels.append(scores.isel(mode=slice(0)).copy())
        if not labels:
            raise MissingDataError(
                "The iterator gave no samples. If it has been consumed already, make a new one."
            )
        try:
            joined = xr.concat(
                labels, first.dims[0], coords="different", compat="equals", join="exact"
            )
        except ValueError as error:
            raise LayoutError(f"The batches are not labelled alike: {error}.") from None
        shape, is_held = (len(joined), *first.shape[1:]), file.tell() <= _HELD_BYTES
        file.seek(0)
        if is_held:
            values = np.frombuffer(bytearray(file.read()), first.dtype).reshape(shape)
        else:
            values = np.memmap(file, first.dtype, "r+", shape=shape)
    coords = {name: x.variable for name, x in joined.coords.items()} | {
        "mode": first["mode"].variable
    }
    return xr.DataArray(values, coords, first.dims, "scores", first.attrs)
