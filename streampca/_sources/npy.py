"""NumPy's .npy files."""

from numpy.lib import format as npy_format

from streampca._errors import FormatError
from streampca._options import InputOptions
from streampca._sources.catalog import Catalog, Stored, nameless_dims
from streampca._sources.files import File, open_bytes
from streampca._sources.strided import Strided, c_strides


def read_npy(file: File, options: InputOptions) -> Catalog:
    with file.handle() as handle, open_bytes(handle) as opened:
        if opened.read(1) == b"\x80":
            raise _pickled(file)
        opened.seek(0)
        is_old = npy_format.read_magic(opened) == (1, 0)
        read = npy_format.read_array_header_1_0 if is_old else npy_format.read_array_header_2_0
        shape, is_fortran, dtype = read(opened)
        offset = opened.tell()
    if dtype.hasobject:
        raise _pickled(file)
    order = -1 if is_fortran else 1
    source = Strided(file, shape, dtype, offset, c_strides(shape[::order], dtype.itemsize)[::order])
    stored = Stored(nameless_dims(len(shape)), {}, source)
    return Catalog(file.name, {"data": stored}, default="data")


def _pickled(file: File) -> FormatError:
    return FormatError(
        f"{file.name} holds pickled Python objects, which are never loaded. Save a numeric array "
        "with numpy.save."
    )
