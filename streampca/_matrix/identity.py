"""Find the stores behind a Dask array: to read them with care, and to know when they change."""

import gc
import io
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cloudpickle
import dask.array as da
import zarr

from streampca._locations.locate import locate
from streampca._locations.location import Folder, file_stamp
from streampca._math.digest import digest
from streampca._matrix.graph import origins, with_origins
from streampca._matrix.source import Source
from streampca._matrix.zarr_reader import CheckedArray


def _inside(origin: Any, kinds: type | tuple[type, ...]) -> list[Any]:
    """Search through xarray's lazy wrappers, and ours, without relying on their attributes."""
    found, queue, seen = [], [origin], set()
    while queue:
        item = queue.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, kinds):
            found.append(item)
        is_wrapper = type(item).__module__.startswith(("xarray.", "streampca."))
        if (is_wrapper or type(item) in (dict, list, tuple)) and not isinstance(item, CheckedArray):
            queue += gc.get_referents(item)
    return found


def guarded(array: da.Array) -> da.Array:
    """Return the same array, reading every zarr array behind it through a `CheckedArray`."""
    return with_origins(array, _with_checked_arrays)


def _with_checked_arrays(origin: Any) -> Any:
    """Copy the wrappers in memory, swapping the arrays. xarray cuts `copy.deepcopy` short."""
    swaps = {id(each): CheckedArray(each) for each in _inside(origin, zarr.Array)}
    if not swaps:
        return origin

    class Packer(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            return id(item) if id(item) in swaps else None

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: Any) -> CheckedArray:
            return swaps[key]

    buffer = io.BytesIO()
    Packer(buffer).dump(origin)
    return Unpacker(io.BytesIO(buffer.getvalue())).load()


class Inputs:
    """The zarr arrays and files that some guarded Dask arrays read."""

    def __init__(self, arrays: Iterable[da.Array], source: str | None = None) -> None:
        behind = [origin for array in arrays for origin in origins(array).values()]
        self._arrays = {each.where: each for each in _inside(behind, CheckedArray)}
        files = {file for each in _inside(behind, Source) for file in each.files}
        # xarray holds the name of a netCDF file among the arguments that reopen it.
        paths = map(Path, _inside(behind, str))
        files |= {str(path) for path in paths if path.is_absolute() and path.is_file()}
        self._files = sorted(files | ({source} if source else set()))

    @property
    def names(self) -> list[str]:
        stores = [
            f"{locate(each.store).name}/{each.path}".rstrip("/") for each in self._arrays.values()
        ]
        return [*stores, *(name if "://" in name else Folder(name).name for name in self._files)]

    @property
    def local_paths(self) -> list[str]:
        """What every worker must be able to see."""
        folders = [str(each.folder) for each in self._arrays.values() if each.folder]
        return [
            *folders,
            *(name for name in self._files if Path(name).is_absolute() and Path(name).is_file()),
        ]

    def version(self) -> str:
        """Return a token that changes when a chunk or a file is rewritten."""
        chunks = [
            sorted(locate(each.store).listing(each.path).items())
            for _, each in sorted(self._arrays.items())
        ]
        files = [file_stamp(Path(name).stat()) for name in self._files if Path(name).is_file()]
        return digest(chunks, files)
