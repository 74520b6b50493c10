"""What the readers of tables share, and what makes the tables of a series alike."""

from collections.abc import Iterable
from pathlib import PurePosixPath
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from streampca._errors import FormatError
from streampca._labels import provenance
from streampca._labels.columns import Layout
from streampca._labels.text_labels import AMBIGUITY, heading_coords, label_coords
from streampca._math.arrays import Floats
from streampca._matrix.source import Source
from streampca._options import InputOptions
from streampca._sources.by_name import with_same_features
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.files import File
from streampca._sources.series import Opened, join

# Labels are held in memory, which whole documents could not be. So a column is carried if it has
_LONGEST_LABEL = 128  # short cells,
_MOST_ROWS = 4_000_000  # and the user has named it or the series has few rows;
_FEW_BYTES = 16 << 20  # or if it is small in any case.


def catalog_of(file: File, layout: Layout, source: Source) -> Catalog:
    coords = {name: xr.Variable(layout.dim, values) for name, values in layout.labels.items()}
    coords["feature"] = layout.features
    # A partitioned table has folders such as year=2001.
    for part in PurePosixPath(file.name).parent.parts:
        key, is_pair, text = part.partition("=")
        if is_pair and key not in (*coords, *layout.others):
            is_number = text.isdecimal() and str(int(text)) == text
            label = np.array(int(text)) if is_number else np.array(unquote(text), object)
            coords[key] = xr.Variable(layout.dim, np.full(source.shape[0], label, label.dtype))
    encoding = {provenance.OTHER_COLUMNS: layout.others}
    stored = Stored((layout.dim, "feature"), {}, source, encoding=encoding)
    return Catalog(
        file.name,
        {"data": stored},
        coords,
        "data",
        layout.warnings,
        is_table=True,
        join=_as_one_table,
    )


def may_hold(file: File, n_rows: float, cell_bytes: float, is_named: bool) -> bool:
    n_rows *= file.n_in_series
    is_short = cell_bytes <= _LONGEST_LABEL and (is_named or n_rows <= _MOST_ROWS)
    return bool(is_short or n_rows * cell_bytes <= _FEW_BYTES)


def gathered(lengths: Iterable[int], most: float) -> tuple[int, ...]:
    """Return the lengths of chunks of whole blocks."""
    chunks = [0]
    for length in lengths:
        if chunks[-1] and chunks[-1] + length > most:
            chunks.append(0)
        chunks[-1] += length
    return tuple(chunks)


def refuse_totals(name: str, last_rows: Floats, n_rows: int) -> None:
    """A spreadsheet's last row often sums the others, and would be the first mode."""
    if len(last_rows) < 5:
        return
    others = last_rows[:-1]
    sums = np.nansum(others, axis=0) * (n_rows - 1) / len(others)
    tolerance = 1e-3 if len(last_rows) == n_rows else 0.5  # Only an estimate is at hand.
    is_sum = np.isclose(last_rows[-1], sums, rtol=tolerance, atol=0) & (sums != 0)
    is_sum[is_sum] = np.count_nonzero(others[:, is_sum], axis=0) > 2
    if len(last_rows) < n_rows:
        is_sum &= abs(last_rows[-1]) > 10 * np.fmax.reduce(abs(others))
    if 2 * is_sum.sum() > len(sums):
        raise FormatError(
            f"The last row of {name} is the total of the others, and would count as a "
            "sample. Delete it; or if it is a sample, move it up."
        )


def _as_one_table(files: list[Opened], options: InputOptions) -> Opened:
    files = [file for file in files if file.fields["data"].source.shape[0]] or files[:1]
    table = join(
        with_same_features(_with_text_labels(files), "feature", options.join), options.concat_dim
    )
    numbers = heading_coords(table.coords["feature"].to_base_variable(), table.catalog.notation)
    return table._replace(coords=table.coords | numbers)


def _with_text_labels(files: list[Opened]) -> list[Opened]:
    """All the files together show whether a column is numbers or dates, and in what order."""
    first = files[0].catalog
    dim, edges = (
        files[0].fields["data"].dims[0],
        np.cumsum([0, *(x.sizes[x.fields["data"].dims[0]] for x in files)]),
    )
    coords: dict[str, xr.Variable] = {}
    for name in (x for x in list(first.texts) if all(x in file.catalog.texts for file in files)):
        texts = pa.chunked_array(
            [x for file in files for x in file.catalog.texts.pop(name).chunks], pa.string()
        )
        # Our own files keep a spreadsheet from running text as a formula by this mark.
        if pc.any(pc.starts_with(texts, "'")).as_py():
            texts = pc.replace_substring_regex(texts, r"^'( *[-=+@\t\r\n])", r"\1")
        coords |= label_coords(name, dim, texts, first.notation)
        if ambiguity := coords[name].attrs.get(AMBIGUITY):
            first.warnings.append(ambiguity)
    return [
        file._replace(coords=file.coords | {name: x[start:stop] for name, x in coords.items()})
        for file, start, stop in zip(files, edges, edges[1:])
    ]
