"""Read a model or statistics that is one netCDF object, in a bucket or on a web site."""

from pathlib import Path

from streampca._locations.location import Location
from streampca._locations.threads import side_by_side

_PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 16
_END_BYTES = 256 << 10


def download(location: Location, path: Path) -> bool:
    """Return False if there is no such object."""
    first = location.fetch("", 0, _PART_BYTES)
    if first is None:
        return False
    path.write_bytes(first.data)
    size = first.stamp.size or 0

    def copy(start: int) -> None:
        # If the object goes or changes meanwhile, the copy fails its checksum.
        if part := location.fetch("", start, min(start + _PART_BYTES, size)):
            with path.open("r+b") as file:
                file.seek(start)
                file.write(part.data)

    list(side_by_side(copy, range(_PART_BYTES, size, _PART_BYTES), _PARTS_AT_ONCE))
    return True


def may_be_bundle(location: Location) -> bool:
    """Spare a large input its download. HDF5 puts our attributes near one end of the file."""
    head = location.fetch("", 0, _END_BYTES)
    if head is None or head.data[:4] != b"\x89HDF":
        return False
    size = head.stamp.size or 0
    tail = location.fetch("", size - _END_BYTES, size) if size > _END_BYTES else None
    ends = bytes(head.data) + bytes(tail.data if tail else b"")
    return b"streampca\0" in ends and b"format_version\0" in ends
