"""Plant modes in a synthetic field, and see how well a fit finds them."""

import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from streampca._api.functions import fit, write
from streampca._cli.cluster import running
from streampca._cli.settings import Settings
from streampca._errors import PlanError, size_text
from streampca._sources.opening import open_data

_SHAPE = (24, 48)
_DEVIATIONS = np.array([40.0, 25, 15, 9])  # Of the planted scores; the noise has 1.
_CHUNK_STEPS = 2048


def demo(settings: Settings) -> None:
    arguments = settings.arguments
    n_steps = max(arguments.size // (4 * _SHAPE[0] * _SHAPE[1]), 100)
    writing: dict[str, Any] = {"overwrite": arguments.overwrite, "progress": arguments.progress}
    with ExitStack() as stack:
        # Here and not in the system's folder, which often lives in memory.
        folder = Path(
            arguments.folder
            or stack.enter_context(tempfile.TemporaryDirectory(prefix="streampca-demo-", dir="."))
        )
        free = shutil.disk_usage(
            next(x for x in (folder, *folder.absolute().parents) if x.exists())
        ).free
        if arguments.size > free:
            raise PlanError(
                f"size is more than the {size_text(free)} that is free there. Lower it."
            )
        stack.enter_context(running(settings.cluster))
        write(_field(n_steps), folder / "data.zarr", **writing)
        data = open_data(folder / "data.zarr")
        start = time.perf_counter()
        model = fit(
            data,
            sample_dims="time",
            n_components=len(_DEVIATIONS),
            memory_limit=settings.fit.memory_limit,
            progress=arguments.progress,
        )
        seconds = time.perf_counter() - start
        model.save(folder / "model.zarr", overwrite=arguments.overwrite)
        write(model.transform(data), folder / "scores.zarr", **writing)
        scores = open_data(folder / "scores.zarr", variables="scores")[:_CHUNK_STEPS].values

    print(
        f"Fitted {n_steps:,} maps of {_SHAPE[0]} × {_SHAPE[1]} ({size_text(data.nbytes)}) in "
        f"{seconds:.1f} s.\n"
    )
    print("mode  planted variance  found variance  pattern match  score match")
    planted, found = _scores(0, len(scores)), model.explained_variance.values
    for mode, pattern in enumerate(_patterns()):
        cosine = abs(np.nansum(model.components.values[mode] * pattern))
        correlation = abs(np.corrcoef(scores[:, mode], planted[:, mode])[0, 1])
        print(
            f"{mode + 1:4}{_DEVIATIONS[mode] ** 2 + 1:18.1f}{found[mode]:16.1f}{cosine:15.4f}"
            f"{correlation:13.4f}"
        )


def _land() -> Any:
    y, x = np.indices(_SHAPE)
    return (y - 15) ** 2 + (x - 12) ** 2 < 20


def _patterns() -> Any:
    """Return orthonormal waves that are zero on land."""
    y, x = np.pi * (np.indices(_SHAPE) + 0.5) / np.reshape(_SHAPE, (2, 1, 1))
    waves = np.stack([np.sin(a * y) * np.sin(b * x) for a, b in ((1, 1), (1, 2), (2, 1), (2, 3))])
    return np.linalg.qr((waves * ~_land()).reshape(len(waves), -1).T)[0].T.reshape(waves.shape)


def _scores(chunk: int, n_steps: int) -> Any:
    return (
        np.random.default_rng([0, chunk]).standard_normal((n_steps, len(_DEVIATIONS))) * _DEVIATIONS
    )


def _planted(noise: Any, block_id: tuple[int, ...]) -> Any:
    values = np.tensordot(_scores(block_id[0], len(noise)), _patterns(), 1) + 288 + noise
    values = values.astype(np.float32)
    values[:, _land()] = np.nan
    return values


def _field(n_steps: int) -> xr.DataArray:
    noise = da.random.default_rng(1).standard_normal((n_steps, *_SHAPE), (_CHUNK_STEPS, *_SHAPE))
    values = noise.map_blocks(_planted, meta=np.empty((0, 0, 0), np.float32))
    coords = {
        "lat": np.linspace(-86.25, 86.25, _SHAPE[0]),
        "lon": np.linspace(0, 352.5, _SHAPE[1]),
        "time": np.datetime64("2000-01-01", "s") + np.arange(n_steps) * np.timedelta64(1, "h"),
    }
    return xr.DataArray(values, coords, ("time", "lat", "lon"), "temperature", {"units": "K"})
