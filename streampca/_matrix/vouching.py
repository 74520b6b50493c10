"""The guard on all that a job reads, whoever opened it: nothing is absent, and nothing changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask.array as da
import h5py
import zarr

from streampca._errors import MissingDataError, StreamPCAError
from streampca._locations.location import Input
from streampca._matrix import unwritten
from streampca._matrix.changes import Pin
from streampca._matrix.graph import plain_origin, stored_behind, with_zarr_readers
from streampca._matrix.identity import Identity, netcdf_of
from streampca._matrix.zarr_reader import ZarrReader


def vouched(array: da.Array) -> da.Array:
    """Return the same array, but one in which no library can make up a value."""
    array = with_zarr_readers(array)
    origin = plain_origin(array)
    behind = [] if origin is None else stored_behind(origin)
    read_whole = [x for x in behind if getattr(x, "shape", None) == array.shape]
    for source in Identity([array]).sources:
        if isinstance(source, zarr.Array):  # It is inlined in the graph, where no reader can go.
            _require_chunks(ZarrReader.of(source))
        elif isinstance(source, ZarrReader):
            if any(source is each for each in read_whole):  # Others refuse as they read.
                _require_chunks(source)
        elif isinstance(source, h5py.Dataset):
            _require_written(source, Path(source.file.filename))
        elif not isinstance(source, Input):  # open_data has checked those.
            require_whole_netcdf(source)
    return array


def require_whole_netcdf(variable: Any) -> None:
    name, path = netcdf_of(variable)
    with Path(name).open("rb") as file:
        is_classic = file.read(3) == b"CDF"
    if is_classic:
        unwritten.require_whole_classic(Path(name))
    elif h5py.is_hdf5(name):
        with unwritten.opened_unlocked(name) as opened:
            _require_written(unwritten.netcdf_dataset(opened, path), Path(name))


class Watch:
    """The inputs of a job as they were at its start, or at their opening where that is known."""

    def __init__(self, identity: Identity) -> None:
        readers = [x for x in identity.sources if isinstance(x, ZarrReader) and x.is_pinned]
        # A server tells the version of all that it sends, so those reads need no watch.
        self._checks = [x.require_unchanged for x in dict.fromkeys(readers) if x.is_local]
        for source in identity.sources:
            if isinstance(source, h5py.Dataset) and source.file.mode != "r":
                source.file.flush()  # Or its own pending writes would look like a change.
        for name, each in identity.inputs.items():
            is_pinned = any(identity.zarr_arrays.get(name) is reader for reader in readers)
            if not is_pinned and each.stamp is None:
                self._checks.append(Pin(name, each.stamps).check)

    def check(self) -> None:
        for check in self._checks:
            check()

    @contextmanager
    def over_a_job(self) -> Iterator[None]:
        try:
            yield
        except StreamPCAError:
            raise
        except Exception:  # A library's own error may be all that shows of a change.
            self.check()
            raise
        self.check()


def _require_chunks(reader: ZarrReader) -> None:
    if not reader.may_fill and (absence := reader.absence):
        raise reader.unvouched(absence.describe(reader.where))


def _require_written(dataset: h5py.Dataset, file: Path) -> None:
    subject = f"{dataset.name.lstrip('/')!r} in {file}"
    unwritten.require_sources(dataset, file, subject)
    if not unwritten.fill_means_missing(dataset) and (holes := unwritten.holes_of(dataset)):
        raise MissingDataError(
            f"{holes.absence.describe(subject)} They were never written, and would read as "
            "made-up values. Open the file with open_data, which takes them as missing."
        )
