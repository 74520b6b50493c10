"""`open_data`: find the files, choose the variables, decode them, and join a series."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Literal, TypedDict, Unpack, cast, overload

import xarray as xr

from streampca._errors import LayoutError, PlanError, listing, warn
from streampca._labels import periods, provenance, undecoded
from streampca._labels.areas import CELL_AREA
from streampca._labels.frames import from_frame, is_frame
from streampca._labels.inputs import combined, is_stream, require_numbers
from streampca._labels.keywords import AbsentChunks, Shaped
from streampca._locations.locate import StorageOptions, StoreLike, is_url
from streampca._locations.places import Places
from streampca._locations.secrets import without_secrets
from streampca._locations.threads import side_by_side
from streampca._math.digest import digest
from streampca._matrix.source import as_dask
from streampca._options import InputOptions
from streampca._run.progress import file_counter
from streampca._sources import cf, series
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.cell_areas import cell_area
from streampca._sources.failures import reading
from streampca._sources.files import File
from streampca._sources.finding import expand
from streampca._sources.holes import WithHoles, warning_of
from streampca._sources.parquet import refuse_versioned_table
from streampca._sources.readers import PARQUET, Format, StoreFormat, with_formats
from streampca._sources.series import Opened
from streampca._sources.zarr_stores import ZarrStore

_OPENED_AT_ONCE = 64
_MOST_WARNINGS = 12  # Each file of a long series may have its own.


_Input = StoreLike | Sequence[StoreLike] | Shaped | Mapping[str, object]


class _OpenOptions(TypedDict, total=False):
    nodata: float | Sequence[float] | None
    valid_range: bool
    concat_dim: str | None
    join: Literal["exact", "inner"]
    id_column: str | None
    exclude: str | Sequence[str] | None
    csv_options: Mapping[str, object] | None
    absent_chunks: AbsentChunks
    storage_options: StorageOptions


@overload
def open_data(
    source: Iterator[object],
    *,
    variables: str | Sequence[str] | None = None,
    **options: Unpack[_OpenOptions],
) -> Iterator[xr.DataArray]: ...
@overload
def open_data(
    source: _Input, *, variables: str, **options: Unpack[_OpenOptions]
) -> xr.DataArray: ...
@overload
def open_data(
    source: _Input,
    *,
    variables: Sequence[str] | None = None,
    **options: Unpack[_OpenOptions],
) -> xr.DataArray | xr.Dataset: ...
def open_data(
    source: _Input | Iterator[object],
    *,
    variables: str | Sequence[str] | None = None,
    nodata: float | Sequence[float] | None = None,
    valid_range: bool = True,
    concat_dim: str | None = None,
    join: Literal["exact", "inner"] = "exact",
    id_column: str | None = None,
    exclude: str | Sequence[str] | None = None,
    csv_options: Mapping[str, object] | None = None,
    absent_chunks: AbsentChunks = "auto",
    storage_options: StorageOptions = None,
) -> xr.DataArray | xr.Dataset | Iterator[xr.DataArray]:
    """Open a store, a file or a series of them lazily, with missing values as NaN.

    Parameters
    ----------
    source
        A path, a URL or a zarr store. A pattern or a list is joined in time order. Or a table
        of pandas, polars, Arrow or Dask, a dict of columns, or an iterator of such batches.
    variables
        One name gives a DataArray, and a list a Dataset. Needed if there are several candidates.
        For a table, the columns to use.
    nodata
        A sentinel that marks missing values, such as -9999, or a list of them.
    valid_range
        False keeps the values that lie outside a variable's stated range.
    concat_dim
        The dim to join files along, such as "member" or "band". It may be new.
    join
        For tables or cells whose files differ in their features, "inner" keeps those in all.
    id_column, exclude, csv_options
        For a table: the column that names samples, those that are not features, and what
        overrules the reading of a text file, such as {"encoding": "cp1252"}.
    absent_chunks
        For chunks that a zarr store or an HDF5 file lacks. "auto" refuses them unless they mean
        missing, and "raise" even then. "ignore" reads the fill value there; "warn" says so too.
    storage_options
        Endpoint, credentials and the like, for a URL.

    Returns
    -------
    DataArray or Dataset
        Lazy. It is a Dataset if `variables` is a list of arrays, or if the files hold several.
        An iterator gives an iterator.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> np.save("x.npy", np.array([[1.0, -9999.0]]))
    >>> streampca.open_data("x.npy", nodata=-9999).values.tolist()
    [[1.0, nan]]
    """
    options = InputOptions.pick(locals())
    if is_frame(source):
        return _open_frame(source, options)
    if is_stream(source):
        return (_open_frame(batch, options) for batch in cast(Iterator[object], source))
    files = _open_all(source, options)
    alike: dict[tuple[str, ...], list[Opened]] = {}
    for file in files:
        alike.setdefault(tuple(file.fields), []).append(file)
    joined = [_joined(each, options) for each in alike.values()]
    warnings = list(dict.fromkeys(warning for file in files for warning in file.catalog.warnings))
    if len(warnings) > _MOST_WARNINGS:
        warnings[_MOST_WARNINGS:] = [
            f"There are {len(warnings) - _MOST_WARNINGS:,} more notes on other files."
        ]
    parts = [_as_dataset(each, options, warnings) for each in joined]
    dataset = parts[0] if len(parts) == 1 else _merged(parts)
    is_table = files[0].catalog.is_table
    for name in () if is_table else options.wanted or ():
        if not {name, name.strip("/")} & {*dataset.variables}:
            raise LayoutError(f"No file has {name!r}. They have {listing(dataset.data_vars)}.")
    if not is_table and (id_column or exclude or csv_options):
        raise PlanError(
            "id_column, exclude and csv_options are for tables. Use variables or select."
        )
    for warning in warnings:
        warn(warning)
    names = [name for each in alike for name in each]
    is_one = len(names) == 1 and (is_table or variables is None or isinstance(variables, str))
    result = dataset[names[0]] if is_one else dataset
    is_pattern = len(files) > 1 and isinstance(source, str | os.PathLike)
    result.encoding["source"] = without_secrets(os.fspath(source)) if is_pattern else joined[0].name  # type: ignore[arg-type]
    return result


def _joined(files: list[Opened], options: InputOptions) -> Opened:
    ways = {file.catalog.join for file in files}
    if len(ways) == 1 and (own_way := ways.pop()):
        return own_way(files, options)
    if options.join != "exact" and files[1:]:
        raise PlanError(
            'join="inner" is for the named features of tables and cells. Select others.'
        )
    return series.join(files, options.concat_dim)


def _open_frame(frame: Any, options: InputOptions) -> xr.DataArray:
    if not is_frame(frame):
        raise PlanError(
            f"open_data takes an iterator of tables, not of {type(frame).__name__}. Give paths as "
            "a list, and batches of arrays straight to fit."
        )
    if unsuited := options.remembered().keys() - {"variables", "id_column", "exclude", "nodata"}:
        raise PlanError(f"{listing(sorted(unsuited))} is for files, and this is a table in memory.")
    array = from_frame(frame, options, is_strict=True)
    return undecoded.masked(array, options.nodata or (), True)


def _as_dataset(opened: Opened, options: InputOptions, warnings: list[str]) -> xr.Dataset:
    # Options at their defaults stay out of the name, which checkpoints record.
    later = [
        options.concat_dim,
        options.id_column,
        options.exclude,
        options.csv_options,
        not options.valid_range,
        *([options.join] if options.join != "exact" else []),
    ]
    given = [options.nodata, later] if any(later) else [options.nodata]
    fields = {}
    for name, x in opened.fields.items():
        x.source.warnings = warnings
        encoding = {
            **(x.encoding or {}),
            provenance.OPTIONS: options.remembered(),
            provenance.WARNINGS: warnings,
        }
        values = as_dask(x.source, digest(opened.token, name, *given))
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


def _open_all(source: Any, options: InputOptions) -> list[Opened]:
    places = Places(options.storage_options)
    first, *others = inputs = with_formats(expand(source, places), places)
    # Local files gain nothing from threads, as parsing holds the GIL.
    at_once = _OPENED_AT_ONCE if any(is_url(path) for path, _ in inputs) else 1
    if others:
        refuse_versioned_table(path for path, form in inputs if form is PARQUET)
    earlier: list[File] = []

    def opened(each: tuple[Any, Format]) -> Opened:
        path, form = each
        if isinstance(form, StoreFormat):
            with reading(without_secrets(str(path))):
                store = form.open(path, options)
                return _chosen(store, store.catalog, options, bool(others))
        file = File(path, places, len(inputs))
        with reading(file.name, file.head):
            if earlier:
                file.expect_header_of(earlier[-1])
            result = _chosen(file, form.read(file, options), options, bool(others))
        file.end_opening()
        earlier.append(file)
        return result

    # The first shows where the headers of the others lie.
    files = chain([opened(first)], side_by_side(opened, others, at_once))
    return list(file_counter(files, len(inputs)))


def _chosen(
    place: File | ZarrStore, catalog: Catalog, options: InputOptions, is_one_of_many: bool
) -> Opened:
    wanted = options.wanted
    held = [name for name in wanted or () if name.strip("/") in catalog.arrays]
    names = catalog.choose(None if catalog.is_table else (is_one_of_many and held) or wanted)
    labels, coords = dict[str, Stored](), dict(catalog.coords)
    for name in names:
        labels |= catalog.labels_of(name)
        coords |= catalog.arrays[name].coords or {}
    dims = {dim for name in names for dim in catalog.arrays[name].dims}
    coords = {name: coord for name, coord in coords.items() if set(coord.dims) <= dims}

    def label(name: str) -> xr.Variable:
        if isinstance(place, ZarrStore):
            place.check_labels(name, labels[name])
        return cf.decoded_label(labels[name])

    steps: list[Callable[[], Any]] = [partial(_field, place, catalog, x, options) for x in names]
    steps += [partial(label, name) for name in labels]
    is_distant = isinstance(place, ZarrStore) and place.location.is_distant
    results = list(side_by_side(lambda step: step(), steps, None if is_distant else 1))
    fields = {name: field for name, (field, _) in zip(names, results)}
    versions = [version for _, version in results[: len(names)]]
    coords |= dict(zip(labels, results[len(names) :]))
    if periods.are_of_periods(field.attrs for field in fields.values()):
        coords |= cf.midpoints(catalog, names[0], labels, coords)
    where = place.input.name if isinstance(place, File) and place.is_local else catalog.name
    return Opened(catalog.name, fields, coords, digest(where, wanted, versions), catalog)


def _field(
    place: File | ZarrStore, catalog: Catalog, name: str, options: InputOptions
) -> tuple[Stored, Any]:
    """Check what an array lacks. Return it decoded, and its version."""
    stored, subject = catalog.arrays[name], f"{name!r} in {catalog.name}"
    require_numbers(stored.source.dtype, subject)
    version: Any = place.check_chunks(name, stored) if isinstance(place, ZarrStore) else place.stamp
    holes = stored.source.check(subject, options.absent_chunks)
    decoding = cf.decoding_of(
        stored, options.nodata or (), subject if options.valid_range else None
    )
    encoding = {**(stored.encoding or {}), **provenance.of_decoding(decoding)}
    field = cf.decoded(stored, decoding)._replace(encoding=encoding)
    if holes is None:
        return field, version
    catalog.warnings.append(warning_of(holes, subject, stored.dims, options.absent_chunks))
    return field._replace(source=WithHoles(field.source, holes)), [version, "with holes"]
