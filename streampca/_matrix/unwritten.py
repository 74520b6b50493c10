"""Find what an HDF5 or netCDF file declares and does not hold. Their libraries make up values."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import netCDF4
import numpy as np

from streampca._errors import FormatError, MissingDataError
from streampca._math.arrays import Mask
from streampca._matrix.limits import chunk_counts
from streampca._matrix.manifest import Absence

_SMALL_FILE = 1 << 19
_DEEPEST_SOURCE = 8  # Virtual datasets may lead to each other, even in a circle.


class Holes(NamedTuple):
    """The chunks of a dataset that were never written."""

    is_absent: Mask
    absence: Absence


def holes_of(dataset: h5py.Dataset, shape: tuple[int, ...] | None = None) -> Holes | None:
    """A netCDF variable's `shape` may be longer than its dataset, along an unlimited dim."""
    shape = shape or dataset.shape
    if dataset.is_virtual or dataset.external or not math.prod(shape):
        return None
    unit = dataset.chunks or shape
    counts = chunk_counts(shape, unit)
    n_written = dataset.id.get_num_chunks() if dataset.chunks else dataset.id.get_storage_size()
    if n_written >= math.prod(counts):
        return None
    is_absent = np.ones(counts, bool)
    if n_written and (chunks := stored_chunks(dataset)) is not None:
        for chunk in chunks:
            is_absent[tuple(np.floor_divide(chunk.chunk_offset, unit))] = False
    elif n_written:
        for index in np.ndindex(chunk_counts(dataset.shape, unit)):
            with suppress(OSError, RuntimeError, ValueError):
                dataset.id.read_direct_chunk(tuple(np.multiply(index, unit).tolist()))
                is_absent[index] = False
    first = tuple(map(int, np.unravel_index(is_absent.argmax(), counts)))
    return Holes(is_absent, Absence(is_absent.size - n_written, first, unit, shape))


def stored_chunks(dataset: h5py.Dataset) -> list[Any] | None:
    """Return the position and the bytes of each chunk, or None if HDF5 may have mistaken them.

    In its newer format, if the one unlimited axis is not the first, it puts every chunk at the
    start of the axes before that one.
    """
    chunks: list[Any] = []
    dataset.id.chunk_iter(chunks.append)
    unlimited = [axis for axis, size in enumerate(dataset.maxshape) if size is None]
    before = slice(unlimited[0] if len(unlimited) == 1 else 0)
    may_be_wrong = math.prod(chunk_counts(dataset.maxshape[before], dataset.chunks[before])) > 1
    return None if may_be_wrong and not any(any(x.chunk_offset[before]) for x in chunks) else chunks


def has_fill(dataset: h5py.Dataset) -> bool:
    """Without one, what was never written reads as whatever was in memory."""
    return bool(dataset.id.get_create_plist().get_fill_time() != h5py.h5d.FILL_TIME_NEVER)


def declared_fills(dataset: h5py.Dataset) -> list[Any]:
    """Return the stored values that mean missing. A fill of zero is only HDF5's default."""
    if dataset.dtype.kind not in "fiu":
        return []
    attrs = (np.ravel(dataset.attrs.get(key, [])) for key in ("_FillValue", "missing_value"))
    fills = [value for values in attrs if values.dtype.kind in "fiu" for value in values]
    return [*fills, dataset.fillvalue] if dataset.fillvalue else fills


def fill_means_missing(dataset: h5py.Dataset) -> bool:
    fill = dataset.fillvalue
    return has_fill(dataset) and (fill != fill or fill in declared_fills(dataset))


def require_sources(dataset: h5py.Dataset, own: Path, subject: str, depth: int = 0) -> list[Path]:
    """Refuse a dataset in the file `own` if other files lack its values. Return those files."""
    if dataset.external:
        return _external_files(dataset, subject)
    if not dataset.is_virtual:
        return []
    files = []
    for part in dataset.virtual_sources():
        name = own.name if part.file_name == "." else part.file_name
        places = (own.parent / name, Path(name), own.parent / Path(name).name)
        path = next((place for place in places if place.is_file()), None)
        gone = _unvouched(subject, f"its source {part.dset_name!r} in {name} is gone")
        if path is None or depth > _DEEPEST_SOURCE:
            raise gone
        with opened_unlocked(path) as file:
            if (source := file.get(part.dset_name)) is None:
                raise gone
            # A source's own fill comes through, and the virtual dataset must know it too.
            is_declared = fill_means_missing(source) and (
                source.fillvalue != source.fillvalue or source.fillvalue in declared_fills(dataset)
            )
            if _is_shorter(source, part) or (holes_of(source) and not is_declared):
                raise _unvouched(subject, f"its source {part.dset_name!r} in {name} is incomplete")
            files += [path, *require_sources(source, path, subject, depth + 1)]
    if not fill_means_missing(dataset) and (n_left := dataset.size - _n_mapped(dataset)) > 0:
        raise _unvouched(subject, f"{n_left:,} of its values are mapped to no source")
    return files


@contextmanager
def opened_unlocked(path: Any) -> Iterator[h5py.File]:
    """Open a path or a file object. HDF5 locks only paths, which its user may hold already."""
    if isinstance(path, str | Path):
        with Path(path).open("rb") as handle, h5py.File(handle) as file:
            yield file
    else:
        with h5py.File(path) as file:
            yield file


def netcdf_dataset(file: h5py.File, path: str) -> h5py.Dataset:
    """netCDF renames a variable that has the name of a dim and is not its coordinate."""
    group, _, name = path.rpartition("/")
    renamed = f"{group}/_nc4_non_coord_{name}"
    return file[renamed if renamed in file else path]


def require_whole_classic(path: Path) -> None:
    """The library reads zeros past the end of a netCDF 3 file, but objects if it is in memory."""

    def last_values(image: Any) -> list[bytes]:
        with netCDF4.Dataset(path, memory=image) as dataset:
            dataset.set_auto_maskandscale(False)
            return [
                np.asarray(x[(-1,) * x.ndim]).tobytes()
                for x in dataset.variables.values()
                if x.size
            ]

    is_whole = True
    try:
        if path.stat().st_size > _SMALL_FILE:
            last_values(np.memmap(path, mode="r"))
        else:  # The header is read in blocks, which may pass the end, so pad it in two ways.
            a, b = (last_values(path.read_bytes() + byte * _SMALL_FILE) for byte in (b"\0", b"\1"))
            is_whole = a == b
    except (RuntimeError, PermissionError):
        is_whole = False
    if not is_whole:
        raise FormatError(
            f"{path} is truncated: it is shorter than its header says. Copy it again."
        )


def _is_shorter(source: h5py.Dataset, part: Any) -> bool:
    if part.src_space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return bool(source.size < part.vspace.get_select_npoints())
    return any(
        end >= size for end, size in zip(part.src_space.get_select_bounds()[1], source.shape)
    )


def _n_mapped(dataset: h5py.Dataset) -> int:
    """Count each value once, as the parts may overlap."""
    union = None
    for space in (part.vspace for part in dataset.virtual_sources()):
        if space.get_select_type() == h5py.h5s.SEL_ALL:
            return int(dataset.size)
        union = space if union is None else union.combine_select(space, h5py.h5s.SELECT_OR)
    return 0 if union is None else int(union.get_select_npoints())


def _external_files(dataset: h5py.Dataset, subject: str) -> list[Path]:
    """Raw files, which HDF5 looks for from the working folder, and pads with zeros."""
    n_left = dataset.nbytes
    for name, offset, size in dataset.external:
        n_wanted = min(size, n_left)
        if not Path(name).is_file() or Path(name).stat().st_size < offset + n_wanted:
            raise _unvouched(subject, f"its external file {name} is gone or cut short")
        n_left -= n_wanted
    return [Path(name) for name, _, _ in dataset.external]


def _unvouched(subject: str, cause: str) -> MissingDataError:
    return MissingDataError(
        f"{subject} lies in other files, and {cause}. HDF5 would make up values there. Restore "
        'the files; or, if the fill is meant, open it with open_data and absent_chunks="ignore".'
    )
