"""`open_data`: find the files, choose the variables, decode them, and join a series."""

import os
import warnings
from collections.abc import Container, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, PlanError, listing
from streampca._labels import periods, provenance
from streampca._labels.areas import CELL_AREA
from streampca._labels.inputs import combined, require_numbers
from streampca._locations.locate import StorageOptions, StoreLike
from streampca._locations.secrets import without_secrets
from streampca._math.digest import digest
from streampca._matrix.source import as_dask
from streampca._options import InputOptions
from streampca._sources import cf
from streampca._sources.anndata import read_annotated_zarr
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.files import File, FileSource, expand, reading
from streampca._sources.holes import WithHoles, note_on
from streampca._sources.measures import cell_area
from streampca._sources.parquet import read_parquet, refuse_versioned_table
from streampca._sources.readers import Reader, files_in
from streampca._sources.series import Opened, join
from streampca._sources.zarr_stores import ZarrStore

_MOST_NOTES = 12  # Each file of a long series may have its own.


def open_data(
    source: StoreLike | Sequence[StoreLike],
    *,
    variables: str | Sequence[str] | None = None,
    nodata: float | Sequence[float] | None = None,
    valid_range: bool = True,
    concat_dim: str | None = None,
    id_column: str | None = None,
    exclude: str | Sequence[str] | None = None,
    csv_options: Mapping[str, Any] | None = None,
    absent_chunks: str = "auto",
    storage_options: StorageOptions = None,
) -> Any:
    """Open a store, a file or a series of them lazily, with missing values as NaN.

    Parameters
    ----------
    source
        A path, a URL or a zarr store. A pattern or a list is joined in time order.
    variables
        One name gives a DataArray, and a list a Dataset. Needed if there are several candidates.
        For a table, the columns to use.
    nodata
        A sentinel that marks missing values, such as -9999, or a list of them.
    valid_range
        False keeps the values that lie outside a variable's stated range.
    concat_dim
        The dim to join files along, such as "member" or "band". It may be new.
    id_column, exclude, csv_options
        For a table: the column that names samples, those that are not features, and settings
        of `pandas.read_csv`.
    absent_chunks
        For chunks that a zarr store or an HDF5 file lacks. "auto" refuses them unless they mean
        missing, and "raise" even then. "ignore" reads the fill value there; "warn" says so too.
    storage_options
        Endpoint, credentials and the like, for a URL.
    """
    options = InputOptions.pick(locals())
    paths = [file for path in expand(source, storage_options) for file in files_in(path)]
    if len(paths) > 1:
        refuse_versioned_table(path for path, reader in paths if reader is read_parquet)
    files = [_open(path, reader, options, len(paths) > 1) for path, reader in paths]
    series: dict[tuple[str, ...], list[Opened]] = {}
    for file in files:
        series.setdefault(tuple(file.fields), []).append(file)
    joined = [join(each, concat_dim) for each in series.values()]
    notes = list(dict.fromkeys(note for file in files for note in file.catalog.notes))
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"There are {len(notes) - _MOST_NOTES:,} more notes on other files."]
    parts = [_as_dataset(each, options, notes) for each in joined]
    dataset = parts[0] if len(parts) == 1 else _merged(parts)
    is_table = files[0].catalog.is_table
    for name in () if is_table else options.wanted or ():
        if not {name, name.strip("/")} & {*dataset.variables}:
            raise LayoutError(f"No file has {name!r}. They have {listing(dataset.data_vars)}.")
    if not is_table and (id_column or exclude or csv_options):
        raise PlanError(
            "id_column, exclude and csv_options are for tables. Use variables or select."
        )
    for note in notes:
        warnings.warn(note, stacklevel=2)
    names = [name for each in series for name in each]
    is_one = len(names) == 1 and (is_table or variables is None or isinstance(variables, str))
    result = dataset[names[0]] if is_one else dataset
    is_pattern = len(files) > 1 and isinstance(source, str | os.PathLike)
    result.encoding["source"] = without_secrets(os.fspath(source)) if is_pattern else joined[0].name  # type: ignore[arg-type]
    return result


def _as_dataset(opened: Opened, options: InputOptions, notes: list[str]) -> xr.Dataset:
    # Options at their defaults stay out of the name, which checkpoints record.
    later = [
        options.concat_dim,
        options.id_column,
        options.exclude,
        options.csv_options,
        not options.valid_range,
    ]
    said = [options.nodata, *[later] * any(later)]
    fields = {}
    for name, x in opened.fields.items():
        x.source.notes = notes
        encoding = {
            **(x.encoding or {}),
            provenance.OPTIONS: options.remembered(),
            provenance.SAID: notes,
        }
        values = as_dask(x.source, digest(opened.token, name, *said))
        fields[name] = xr.Variable(x.dims, values, x.attrs, encoding)
    try:
        dataset = xr.Dataset(fields, {k: v for k, v in opened.coords.items() if k not in fields})
    except ValueError as error:
        raise LayoutError(
            f"The variables of {opened.name} do not share their dims: {error}."
        ) from None
    first = next(iter(fields))
    area = cell_area(opened.catalog, first, dataset[first], opened.token)
    is_new = area is not None and CELL_AREA not in dataset.variables
    return dataset.assign_coords({CELL_AREA: area}) if is_new else dataset


def _merged(parts: list[xr.Dataset]) -> xr.Dataset:
    """Files may hold a variable each."""
    fields = {name: field for part in parts for name, field in part.data_vars.items()}
    if len(fields) < sum(map(len, parts)):
        held = " and ".join(f"({listing(part.data_vars)})" for part in parts[:2])
        raise LayoutError(f"The files differ in variables: {held}. Narrow the pattern.")
    return combined(fields)


def _open(path: Any, reader: Reader | None, options: InputOptions, is_one_of_many: bool) -> Opened:
    wanted = options.wanted
    with reading(without_secrets(str(path))):
        place, catalog = _catalogued(path, reader, options)
        held = [name for name in wanted or () if name.strip("/") in catalog.arrays]
        names = catalog.choose(None if catalog.is_table else (is_one_of_many and held) or wanted)
        fields, versions, labels, coords = {}, [], dict[str, Stored](), dict(catalog.coords)
        for name in names:
            fields[name], version = _field(place, catalog, name, options)
            versions.append(version)
            labels |= catalog.labels_of(name)
            coords |= catalog.arrays[name].coords or {}
        dims = {dim for field in fields.values() for dim in field.dims}
        coords = {name: coord for name, coord in coords.items() if set(coord.dims) <= dims}
        for name, stored in labels.items():
            if isinstance(place, ZarrStore):
                place.check_labels(name, stored)
            coords[name] = cf.decoded_label(stored)
        if periods.are_of_periods(field.attrs for field in fields.values()):
            coords |= cf.midpoints(catalog, names[0], labels, coords)
    if catalog.is_table:
        coords = coords | _partition_keys(catalog.name, fields["data"], coords)
    where = place.input.name if isinstance(place, File) and place.is_local else catalog.name
    return Opened(catalog.name, fields, coords, digest(where, wanted, versions), catalog)


def _catalogued(
    path: Any, reader: Reader | None, options: InputOptions
) -> tuple[File | ZarrStore, Catalog]:
    if reader is not None:
        file = File(path, options.storage_options)
        return file, reader(file, options)
    store = ZarrStore(path, options)
    if store.is_anndata:
        store.catalog = read_annotated_zarr(store.catalog, store.group(), options.wanted)
    return store, store.catalog


def _field(
    place: File | ZarrStore, catalog: Catalog, name: str, options: InputOptions
) -> tuple[Stored, Any]:
    """Check what an array lacks. Return it decoded, and its version."""
    stored, subject, holes = catalog.arrays[name], f"{name!r} in {catalog.name}", None
    require_numbers(stored.source.dtype, subject)
    version: Any = place.check_chunks(name, stored) if isinstance(place, ZarrStore) else place.stamp
    if isinstance(stored.source, FileSource):
        holes = stored.source.check(subject, options.absent_chunks)
    decoding = cf.decoding_of(
        stored, options.nodata or (), subject if options.valid_range else None
    )
    encoding = {**(stored.encoding or {}), **provenance.of_decoding(decoding)}
    field = cf.decoded(stored, decoding)._replace(encoding=encoding)
    if holes is None:
        return field, version
    catalog.notes.append(note_on(holes, subject, stored.dims, options.absent_chunks))
    return field._replace(source=WithHoles(field.source, holes)), [version, "with holes"]


def _partition_keys(path: str, table: Stored, taken: Container[str]) -> dict[str, xr.Variable]:
    """A partitioned table has folders such as year=2001."""
    pairs = (part.split("=", 1) for part in PurePosixPath(path).parent.parts if "=" in part)
    found = {key: int(x) if x.isdecimal() else unquote(x) for key, x in pairs if key not in taken}
    dim, size = table.dims[0], table.source.shape[0]
    return {
        key: xr.Variable(dim, np.full(size, x, None if isinstance(x, int) else object))
        for key, x in found.items()
    }
