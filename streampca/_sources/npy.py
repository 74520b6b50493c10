"""NumPy's .npy and .npz files, and SciPy's sparse ones."""

import struct
import zipfile
from typing import IO

import scipy.sparse
from numpy.lib import format as npy_format

from streampca._errors import FormatError
from streampca._matrix.source import ArraySource
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored, nameless_dims
from streampca._sources.files import File, open_bytes
from streampca._sources.strided import Strided, c_strides


def read_npy(file: File, options: InputOptions) -> Catalog:
    with file.handle() as handle, open_bytes(handle) as opened:
        return Catalog(file.name, {"data": _array_at(file, opened, 0)}, default="data")


def read_npz(file: File, options: InputOptions) -> Catalog:
    with file.handle() as handle, open_bytes(handle) as opened:
        members = {x.filename.removesuffix(".npy"): x for x in zipfile.ZipFile(opened).infolist()}
        if {"format", "data"} <= members.keys():
            return _read_sparse(file)
        arrays = {}
        for name, member in members.items():
            if member.compress_type != zipfile.ZIP_STORED:
                raise FormatError(
                    f"{file.name} is compressed, so cannot be read in chunks. Save a dense array "
                    "as .npy, or with numpy.savez."
                )
            opened.seek(member.header_offset + 26)  # The lengths of its name and extras lie there.
            start = member.header_offset + 30 + sum(struct.unpack("<HH", opened.read(4)))
            arrays[name] = _array_at(file, opened, start)
    return Catalog(file.name, arrays)


def _read_sparse(file: File) -> Catalog:
    """It is compressed as a whole, so is held in memory. SciPy loads no pickles from it."""
    with file.local_copy() as path:
        matrix = scipy.sparse.csr_array(scipy.sparse.load_npz(path))
    matrix.check_format()
    stored = Stored(("sample", "feature"), {}, ArraySource(matrix))
    return Catalog(file.name, {"data": stored}, default="data")


def _array_at(file: File, opened: IO[bytes], start: int) -> Stored:
    opened.seek(start)
    if opened.read(1) == b"\x80":
        raise _pickled(file)
    opened.seek(start)
    is_old = npy_format.read_magic(opened) == (1, 0)
    read = npy_format.read_array_header_1_0 if is_old else npy_format.read_array_header_2_0
    shape, is_fortran, dtype = read(opened)
    if dtype.hasobject:
        raise _pickled(file)
    order = -1 if is_fortran else 1
    strides = c_strides(shape[::order], dtype.itemsize)[::order]
    return Stored(
        nameless_dims(len(shape)), {}, Strided(file, shape, dtype, opened.tell(), strides)
    )


def _pickled(file: File) -> FormatError:
    return FormatError(
        f"{file.name} holds pickled Python objects, which are never loaded. Save a numeric array "
        "with numpy.save."
    )
