"""CSV and TSV, read whole by pandas. Nothing is guessed: an odd file gets a message."""

import re
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import FormatError, PlanError, listing, size_text
from streampca._fetch.ranges import Fetch
from streampca._labels import doubts
from streampca._labels.columns import from_frame, require_columns, spoiled
from streampca._matrix.source import Box
from streampca._options import InputOptions, checked, integer
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.files import File, FileSource

# From 3.1 pandas always reads floats exactly, and warns of this option.
_IS_OLD_PANDAS = [int(part) for part in pd.__version__.split(".")[:2]] < [3, 1]
_EXACT_FLOATS = {"float_precision": "round_trip"} if _IS_OLD_PANDAS else {}
MOST_BYTES = 1 << 30
_SETTINGS = (
    "sep",
    "decimal",
    "thousands",
    "skiprows",
    "header",
    "encoding",
    "na_values",
    "comment",
)
_PASS = "Pass csv_options (--csv-options)"
ID_ADVICE = (
    "If it only labels samples, pass id_column= (--id-column) or exclude= (--exclude). If it is a "
    "feature, name the features with variables= (--variables)."
)


class _Values(FileSource):
    def __init__(self, file: File, values: Any) -> None:
        super().__init__(file, values.shape, values.dtype)
        self._values, self.packed_bytes, self.location = values, 0, None

    def decode(self, box: Box, fetch: Fetch) -> Any:
        """The file was read whole, so it may change or go."""
        return self._values[box]


def read_csv(file: File, options: InputOptions) -> Catalog:
    frame, key = _frame(file, options), options.id_column
    named = [*(options.wanted or ()), *map(str, options.exclude or ())]
    require_columns([*named, *filter(None, [key])], frame.columns, file.name)
    if key is None and frame.columns[0] == "Unnamed: 0":
        key = "Unnamed: 0"
    elif "Unnamed: 0" in frame.columns[:1] and key != "Unnamed: 0":
        named.append("Unnamed: 0")
    if key is not None:  # pandas and R write row names under no heading.
        frame = frame.set_index(key).rename_axis(None if key == "Unnamed: 0" else key)
    kept = options.wanted or [name for name in frame.columns if name not in named]
    for name in (name for name in kept if name != key and frame[name].dtype.kind == "O"):
        if doubts.VECTOR_AS_TEXT.match(str(next(iter(frame[name].dropna()), ""))):
            raise FormatError(
                f"The column {name!r} of {file.name} holds vectors as text. Save the table as "
                "Parquet, with a column of lists; or exclude the column."
            )
        if (value := spoiled(frame[name])) or options.wanted:
            raise FormatError(
                f"The column {name!r} of {file.name} holds text, such as "
                f"{value or frame[name].iloc[0]!r}. {_PASS} decimal=, for decimal commas, "
                "thousands=, for grouped digits, or na_values=TEXT for a mark of absence; or "
                "exclude the column."
            )
    array = from_frame(frame[[name for name in kept if name != key]], ID_ADVICE)
    _refuse_totals(file, array.values)
    coords = {str(name): coord.variable.to_base_variable() for name, coord in array.coords.items()}
    if options.wanted:  # Then nothing is in doubt.
        coords["feature"].attrs.clear()
    [dim, _] = dims = tuple(map(str, array.dims))
    rest = (name for name in frame.columns if name not in (*kept, *coords, "mode"))
    coords |= {name: xr.Variable(dim, frame[name].to_numpy()) for name in rest}
    stored = Stored(dims, {}, _Values(file, array.values))
    return Catalog(file.name, {"data": stored}, coords, "data", array.encoding["notes"], True)


def _frame(file: File, options: InputOptions) -> pd.DataFrame:
    if file.size > MOST_BYTES:
        raise FormatError(
            f"{file.name} is text of over {size_text(MOST_BYTES)}, which cannot be read in chunks. "
            "Convert it once, as with dask.dataframe.read_csv(path).to_parquet(folder)."
        )
    given = {key: _setting(key, value) for key, value in (options.csv_options or {}).items()}
    settings = {"sep": "\t" if ".tsv" in file.name.lower()[-8:] else ",", **given}
    try:
        with file.local_copy() as path:
            frame = pd.read_csv(
                path,
                index_col=False if _has_trailing_separators(path, settings) else None,
                converters={options.id_column: str} if options.id_column else None,
                skipinitialspace=True,
                low_memory=False,
                **_EXACT_FLOATS,
                **settings,
            )
    except UnicodeError:
        raise FormatError(
            f"{file.name} is not in {given.get('encoding', 'UTF-8')}. {_PASS} encoding=cp1252 or "
            "encoding=utf-16, as the program that saved it had it."
        ) from None
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise FormatError(
            f"{file.name} is not one table: {str(error).strip()}. {_PASS} skiprows=N if a "
            "title stands above the header, or 'sep=;' decimal=, if semicolons part the columns."
        ) from None
    frame = frame.rename(columns=lambda name: str(name).strip())
    is_spare = frame.columns.str.startswith("Unnamed: ") & frame.isna().all().to_numpy()
    frame = frame.loc[:, ~is_spare]
    _check_header(file, frame, "header" in given)
    return frame


def _refuse_totals(file: File, values: Any) -> None:
    """A spreadsheet's last row often sums the others, and would be the first mode."""
    if len(values) < 5:
        return
    sums = np.nansum(values[:-1], axis=0, dtype=float)
    is_sum = np.isclose(values[-1], sums, rtol=1e-3, atol=0) & (sums != 0)
    is_sum[is_sum] = np.count_nonzero(values[:-1, is_sum], axis=0) > 2
    if 2 * is_sum.sum() > len(sums):
        raise FormatError(
            f"The last row of {file.name} is the total of the others, and would count as a "
            "sample. Delete it; or if it is a sample, move it up."
        )


def _has_trailing_separators(path: str, settings: dict[str, Any]) -> bool:
    """If rows are longer than the header, as R's are, pandas takes their first value for a name."""
    head = pd.read_csv(path, nrows=100, dtype=str, na_filter=False, **settings)
    is_longer = not isinstance(head.index, pd.RangeIndex)
    return is_longer and bool((head.iloc[:, -1].str.strip() == "").all())


def _setting(key: str, value: Any) -> Any:
    if key not in _SETTINGS:
        raise PlanError(f"csv_options has no key {key!r}. It takes {listing(_SETTINGS)}.")
    if key in ("skiprows", "header") and isinstance(value, str | int):
        is_none = key == "header" and str(value).lower() in ("none", "null", "false")
        return None if is_none else checked(key, integer(0, 1_000_000), value)
    return "\t" if key == "sep" and value in ("tab", "\\t") else value


def _check_header(file: File, frame: pd.DataFrame, is_declared: bool) -> None:
    names = list(frame.columns)
    for mark, word, setting in (
        (";", "semicolons", "'sep=;'"),
        ("\t", "tabs", "sep=tab"),
        ("|", "bars", "'sep=|'"),
    ):
        if len(names) == 1 and mark in f"{names[0]}{frame.head(3).values}".replace("\\t", "\t"):
            raise FormatError(
                f"The columns of {file.name} are parted by {word}. {_PASS} {setting}, with "
                "decimal=, if it has decimal commas."
            )
    is_blank = [name.startswith("Unnamed: ") for name in names]
    has_extra = frame.index.nlevels > 1 or (
        len(names) == 1 and not isinstance(frame.index, pd.RangeIndex)
    )
    if has_extra or (len(names) > 1 and all(is_blank[1:])):
        raise FormatError(
            f"The first line of {file.name} names too few columns, so may be a title. {_PASS} "
            "skiprows=N, for the lines above the header."
        )
    if (
        not is_declared
        and sum(bool(re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?(\.\d+)?", x, re.I)) for x in names)
        > len(names) / 2
    ):
        raise FormatError(
            f"The first line of {file.name} holds numbers. {_PASS} header=none if they are a "
            "sample, or header=0 if they name the columns."
        )
