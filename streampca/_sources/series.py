"""Join many files into one array along their samples, in time order."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

from streampca._errors import LayoutError, listing
from streampca._fetch.ranges import Fetch, Range
from streampca._labels.geography import conflict
from streampca._labels.matching import same_values
from streampca._labels.periods import midpoint_of
from streampca._labels.times import calendar_of
from streampca._labels.units import plain_units
from streampca._math.arrays import Array, dense
from streampca._math.digest import digest
from streampca._matrix.slabs import overlaps
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks, Packed, Source, as_dask, unpacked
from streampca._run.buffers import empty_values
from streampca._sources.catalog import Catalog, Stored

_ROW_DIMS = ("sample", "obs", "dim_0")  # What readers call rows that have no other name.


class Opened(NamedTuple):
    """The chosen variables of one file, decoded, with their coordinates."""

    name: str
    fields: dict[str, Stored]
    coords: dict[str, xr.Variable]
    token: str
    catalog: Catalog  # Of the first file.

    @property
    def sizes(self) -> dict[str, int]:
        return {d: n for each in self.fields.values() for d, n in zip(each.dims, each.source.shape)}


class Joined(Source):
    """Sources end to end along one axis. With `is_new`, each is one step of a new first axis."""

    def __init__(self, parts: Sequence[Source], axis: int, is_new: bool) -> None:
        self._parts, self._axis, self._is_new = parts, axis, is_new
        self._edges = np.cumsum([0, *(1 if is_new else part.shape[axis] for part in parts)])
        shape = [1, *parts[0].shape] if is_new else list(parts[0].shape)
        shape[axis] = int(self._edges[-1])
        super().__init__(shape, np.result_type(*(part.dtype for part in parts)), is_fixed=True)
        self.inputs = tuple(parts)
        self.density = max((part.density or 0 for part in parts), default=0) or None
        self.packed_bytes = max(part.packed_bytes for part in parts)
        self.location = min(parts, key=lambda part: part.is_local).location

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        """Keep each file's own chunks, but let small files share one."""
        order = [
            axis
            for axis in reversed(range(self.ndim - self._is_new))
            if self._is_new or axis != self._axis
        ]
        if not self._is_new:
            order.append(self._axis)
        each = [((1,),) * self._is_new + part.chunks(order) for part in self._parts]
        chunks = list(each[0])
        across = math.prod(max(along) for axis, along in enumerate(chunks) if axis != self._axis)
        most, lengths = CHUNK_BYTES / 4 / self.dtype.itemsize / max(across, 1), [0]
        for length in itertools.chain.from_iterable(own[self._axis] for own in each):
            if lengths[-1] and lengths[-1] + length > most:
                lengths.append(0)
            lengths[-1] += length
        chunks[self._axis] = tuple(lengths)
        return tuple(chunks)

    def requests(self, box: Box) -> Iterator[Range]:
        return (each for part, own in self._parts_in(box) for each in part.requests(own))

    def decode(self, box: Box, fetch: Fetch) -> Array | Packed:
        blocks = tuple(part.decode(own, fetch) for part, own in self._parts_in(box))
        if not blocks:
            return np.empty([each.stop - each.start for each in box], self.dtype)
        return Packed(blocks, partial(_end_to_end, self._axis, self._is_new, self.dtype))

    def _parts_in(self, box: Box) -> Iterator[tuple[Source, Box]]:
        axis = self._axis
        for i, inside in overlaps(self._edges, box[axis]):
            yield (
                self._parts[i],
                box[1:] if self._is_new else (*box[:axis], inside, *box[axis + 1 :]),
            )


def _end_to_end(axis: int, is_new: bool, dtype: Any, parts: tuple[Any, ...], within: Box) -> Array:
    if within[axis : axis + 1] not in ((), (slice(None),)):  # It cuts across the parts.
        return _end_to_end(axis, is_new, dtype, parts, ())[within]
    blocks = [unpacked(part, within[is_new:]) for part in parts]
    blocks = [dense(block)[None] for block in blocks] if is_new else blocks
    if len(blocks) == 1:
        return blocks[0].astype(dtype, copy=False)
    if axis == 0 and all(map(scipy.sparse.issparse, blocks)):
        return scipy.sparse.vstack(blocks, format="csr", dtype=dtype)
    shape = list(blocks[0].shape)
    shape[axis] = sum(block.shape[axis] for block in blocks)
    out = empty_values(shape, dtype, "part")
    return np.concatenate([dense(block) for block in blocks], axis, out=out)


def join(files: list[Opened], concat_dim: str | None, along: str | None = None) -> Opened:
    """`along` is a dim that the format itself joins by, in the order given."""
    if len(files) == 1 and (concat_dim is None or concat_dim in files[0].sizes):
        return files[0]
    if concat_dim and all(getattr(file.coords.get(concat_dim), "ndim", 1) == 0 for file in files):
        members: dict[Any, list[Opened]] = {}  # Each may be a series of its own.
        for file in files:
            members.setdefault(file.coords[concat_dim].values.item(), []).append(file)
        files = [join(each, None) for each in members.values()]
    files = _with_midpoints(files)
    counts = Counter(file.token for file in files)  # Links to one file have one token.
    for file in (file for file in files if counts[file.token] > 1):
        raise LayoutError(f"{file.name} is given {counts[file.token]} times. List each file once.")
    if concat_dim is None:
        dim, key = (along, None) if along else _axis_and_key(files)
    else:
        dim, key = concat_dim, concat_dim if _is_ordering(files, concat_dim) else None
    is_new = dim not in files[0].sizes
    for other in files[1:]:
        _check_alike(files[0], other, dim)
    if key is not None:
        files = _in_order(files, key)
    fields = {}
    for name, first in files[0].fields.items():
        if is_new or dim in first.dims:
            parts = [file.fields[name].source for file in files]
            source = Joined(parts, 0 if is_new else first.dims.index(dim), is_new)
            first = first._replace(dims=(dim,) * is_new + first.dims, source=source)
        fields[name] = first
    coords = {}
    for name, first_coord in files[0].coords.items():
        each = [file.coords.get(name) for file in files]
        if any(coord is None for coord in each):
            continue
        if dim in first_coord.dims or name in (key, concat_dim):
            coords[name] = _concatenated(each, dim)
        elif first_coord.ndim or all(first_coord.equals(coord) for coord in each):
            coords[name] = first_coord
        else:
            spread = [x.set_dims({dim: file.sizes.get(dim, 1)}) for x, file in zip(each, files)]  # type: ignore[union-attr]
            coords[name] = _concatenated(spread, dim)
            if not (is_new and key is None) and not calendar_of(first_coord.values):
                files[0].catalog.warnings.append(
                    f"Joined along {dim!r} files that differ in {name!r}."
                )
    stems = np.array([PurePosixPath(file.name).stem for file in files], object)
    is_one_each = all(file.sizes.get(dim, 1) == 1 for file in files)
    if concat_dim and is_one_each and not (dim in coords and coords[dim].to_index().is_unique):
        coords[dim] = xr.Variable(dim, stems)
    elif dim in _ROW_DIMS and not is_new and dim not in coords:
        coords |= _origins(files, dim, next(iter(fields.values())).source)
    if key is not None and key != dim and dim in coords and not coords[dim].to_index().is_unique:
        coords[dim] = coords[key]  # The files' own index says nothing.
    name = f"{files[0].name} and {len(files) - 1:,} more"
    return Opened(name, fields, coords, "".join(file.token for file in files), files[0].catalog)


def _with_midpoints(files: list[Opened]) -> list[Opened]:
    """Where only some files are stamped at the end of their periods, the others' stamps serve."""
    names = {name for file in files for name in file.coords if midpoint_of(name) in file.coords}
    return [
        file._replace(
            coords=file.coords
            | {
                midpoint_of(x): file.coords.get(midpoint_of(x), file.coords[x])
                for x in names & {*file.coords}
            }
        )
        for file in files
    ]


def _is_ordering(files: list[Opened], name: str) -> bool:
    each = [file.coords.get(name) for file in files]
    if any(x is None or not (x.dtype.kind in "fiu" or calendar_of(x.values)) for x in each):
        return False
    return not all(each[0].equals(other) for other in each[1:])  # type: ignore[union-attr]


class _Origins(Source):
    """For each row of a series, the number of its file, or its number in that file."""

    def __init__(self, edges: Any, joined: Source, is_row: bool) -> None:
        super().__init__((edges[-1],), np.int64)
        self._edges, self.inputs, self._is_row = edges, (joined,), is_row

    def decode(self, box: Box, fetch: Fetch) -> Array:
        rows = np.arange(box[0].start, box[0].stop)
        files = self._edges.searchsorted(rows, "right") - 1
        return rows - self._edges[files] if self._is_row else files


def _origins(files: list[Opened], dim: str, joined: Source) -> dict[str, xr.Variable]:
    edges, names = np.cumsum([0, *(file.sizes[dim] for file in files)]), [x.name for x in files]
    lazy = {
        x: as_dask(_Origins(edges, joined, x == "row"), digest(x, edges)) for x in ("file", "row")
    }
    return {
        "file": xr.Variable(dim, lazy["file"], {"file_names": names}),
        "row": xr.Variable(dim, lazy["row"]),
    }


def _concatenated(coords: list[Any], dim: str) -> xr.Variable:
    if len({coord.dtype.kind for coord in coords}) > 1 and calendar_of(coords[0].values):
        # Dates beyond NumPy's range came as cftime; the rest must follow.
        coords = [
            coord if coord.dtype == object else coord.copy(data=_as_cftime(coord.values))
            for coord in coords
        ]
    return xr.Variable.concat(coords, dim, combine_attrs="override")


def _as_cftime(dates: Any) -> Any:
    held = xr.Dataset(coords={"time": dates.ravel()})
    return held.convert_calendar("standard", use_cftime=True)["time"].values.reshape(dates.shape)


def _axis_and_key(files: list[Opened]) -> tuple[str, str | None]:
    """Return the dim to join along, and the coordinate that orders the files, if any does."""
    first = files[0]
    lead = next(iter(first.fields.values())).dims
    if first.catalog.is_table:  # Only ids can order its files. Other dates may well repeat.
        ids = [file.coords.get(lead[0]) for file in files]
        is_dated = all(
            x is not None and calendar_of(x.values) and x.to_index().is_unique for x in ids
        )
        return lead[0], lead[0] if is_dated else None
    shared = [
        name
        for name, c in first.coords.items()
        if c.ndim <= 1 and all(name in f.coords for f in files)
    ]
    dated = [
        name for name in shared if calendar_of(first.coords[name].values) not in (None, "duration")
    ]
    dated.sort(key=lambda name: (-first.coords[name].ndim, first.coords[name].dims != (name,)))

    def moves(name: str) -> bool:
        return any(not file.coords[name].equals(first.coords[name]) for file in files[1:])

    for name in sorted(dated, key=lambda name: not moves(name))[:1]:
        dims = first.coords[name].dims
        if moves(name) or (
            dims and first.coords[name].to_index().is_unique and first.coords[name].size > 1
        ):
            return str(dims[0]) if dims else name, name
        if dims:  # Every file holds the same placeholder.
            return str(dims[0]), None
    timelike = [dim for dim in lead if dim.lower().startswith("time") or dim in ("t", "step")]
    if timelike or (
        lead[:1]
        and (
            lead[0] in _ROW_DIMS
            or lead[0] not in first.coords
            or (len(lead) == 2 and "feature" in lead)
        )
    ):
        dim = (timelike or lead)[0]
        is_key = dim in shared and first.coords[dim].dtype.kind in "fiu" and moves(dim)
        return dim, dim if is_key and timelike else None
    moving = [dim for dim in lead if dim in shared and moves(dim)]
    if (
        moving[:1] == [lead[0]]
        and len(moving) == 1
        and len(lead) > 1
        and not _is_spatial(first.coords[lead[0]], lead[0])
    ):
        return lead[0], lead[0] if first.coords[lead[0]].dtype.kind in "fiu" else None
    return "file", None


def _is_spatial(coord: xr.Variable, name: str) -> bool:
    return (
        name.lower().startswith(("lat", "lon", "x", "y")) and name != "year"
    ) or "degree" in str(coord.attrs.get("units"))


def _in_order(files: list[Opened], key: str) -> list[Opened]:
    joined = _concatenated(
        [file.coords[key] for file in files], str((*files[0].coords[key].dims, key)[0])
    )
    values = np.split(joined.values, np.cumsum([file.coords[key].size for file in files])[:-1])
    order = sorted((i for i, each in enumerate(values) if len(each)), key=lambda i: values[i].min())
    times = pd.Index(np.concatenate([values[i] for i in order]))
    if not times.is_unique:
        repeated = times[times.duplicated()][0]
        holders = [files[i].name for i in order if repeated in pd.Index(values[i])]
        raise LayoutError(
            f"{key} = {repeated} occurs more than once, in {listing(holders, 3)}. Leave out the "
            'files or the steps that repeat, or if they are members, pass concat_dim="member".'
        )
    return [files[i] for i in order]


def _check_alike(first: Opened, other: Opened, dim: str) -> None:
    def describe(file: Opened) -> dict[str, Any]:
        found: dict[str, Any] = {"variables": list(file.fields)}
        for name, field in file.fields.items():
            found[f"the dims of {name!r}"] = field.dims
            found[f"the units of {name!r}"] = plain_units(field.attrs.get("units"))
        found |= {f"the length of {d!r}": size for d, size in file.sizes.items() if d != dim}
        for name, coord in file.coords.items():
            if dim in coord.dims and coord.size and name in first.coords and name in other.coords:
                found[f"the calendar of {name!r}"] = calendar_of(coord.values)
                found[f"the units of {name!r}"] = coord.attrs.get("units")
        return found

    ours, theirs = describe(first), describe(other)
    problems = [
        f"{key} ({ours[key]} and {theirs[key]})"
        for key in ours
        if key in theirs and ours[key] != theirs[key]
    ]
    grid = {name: c for name, c in first.coords.items() if c.ndim and dim not in c.dims}
    problems = problems or [
        f"the coordinate {name!r}"
        for name, coord in grid.items()
        if name not in other.coords or not same_values(coord.values, other.coords[name].values)
    ]
    scalars = (
        x
        for x, c in first.coords.items()
        if x != dim and c.ndim == getattr(other.coords.get(x), "ndim", 1) == 0
    )
    problems += filter(None, (conflict(x, first.coords[x], other.coords[x]) for x in scalars))
    if problems:
        raise LayoutError(
            f"{first.name} and {other.name} differ in {problems[0]}, so are not one series. "
            "Narrow the pattern, bring the files to one grid, or name their dim with concat_dim."
        )
