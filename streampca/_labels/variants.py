"""Match the variants of a cohort to those of a model, by id and alleles."""

from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, warn
from streampca._labels.grid import Grid
from streampca._labels.inputs import as_chunked
from streampca._labels.table import Table, coords_on
from streampca._matrix.selecting import selected

VARIANT, ALLELES = "variant", ("allele_1", "allele_2")  # The first allele is the one counted.
_FEWEST_MATCHES = 0.2  # Of the model's variants.
_UNKNOWN = ("0", ".", "")  # The allele of which a cohort has no copy.
_OTHER_STRAND = str.maketrans("ACGT", "TGCA")
_NOT_AUTOSOMES = ("X", "Y", "XY", "MT", "M", "PAR1", "PAR2")


def has_alleles(field: xr.DataArray) -> bool:
    return VARIANT in field.indexes and all(name in field.coords for name in ALLELES)


def unique_ids(ids: Any, chromosomes: Any, positions: Any, first: Any, second: Any) -> Any:
    """A variant with no id, or with another's, is named by its place and its alleles."""
    names = pd.Series(ids, dtype=object)
    for i in np.flatnonzero(names.duplicated(keep=False) | names.isin(_UNKNOWN)):
        names.iat[i] = f"{chromosomes[i]}:{positions[i]}:" + ":".join(sorted([first[i], second[i]]))
    if names.is_unique:
        return names.to_numpy()
    repeats = names.groupby(names, sort=False).cumcount()
    return names.where(repeats == 0, names + ":" + (repeats + 1).astype(str)).to_numpy()


def of_sex_chromosomes(grid: Grid) -> list[str]:
    """In PLINK's numbers those of people are 23 to 26, but other species have more autosomes."""
    for features in grid.templates.values():
        if has_alleles(features) and "chromosome" in features.coords:
            names = pd.Index(features["chromosome"].values).astype(str)
            is_human = not (pd.to_numeric(names, errors="coerce") > 26).any()
            others = [*_NOT_AUTOSOMES, *(("23", "24", "25", "26") if is_human else ())]
            if count := names.isin(others).sum():
                return [
                    f"{count:,} variants seem to lie on sex chromosomes or mitochondria, which "
                    "plink2 leaves out. To do so too, select chromosome=1..22."
                ]
    return []


def aligned(fitted: xr.DataArray, table: Table) -> Table:
    """Return counts of the model's alleles, with gaps for the variants that the cohort lacks."""
    name, field = next(iter(table.fields.items()))
    if len(table.fields) > 1 or not (has_alleles(fitted) and has_alleles(field)):
        return table
    if all(np.array_equal(fitted[x].values, field[x].values) for x in (VARIANT, *ALLELES)):
        return table
    theirs, ours, is_swapped = _matches(fitted, field)
    absent = np.setdiff1d(np.arange(fitted.size), ours)
    axis = field.get_axis_num(VARIANT)
    values = selected(
        as_chunked(field), [theirs if i == axis else None for i in range(field.ndim)], ()
    )
    values = values.astype(np.result_type(values.dtype, np.float32))
    if is_swapped.any():
        mask = xr.Variable(VARIANT, is_swapped).set_dims(field.dims).values
        values = da.where(mask, 2 - values, values)
    if len(absent):
        shape, chunks = list(values.shape), list(values.chunks)
        shape[axis], chunks[axis] = len(absent), max(values.chunks[axis])
        values = da.concatenate(
            [values, da.full(shape, np.nan, values.dtype, chunks=tuple(chunks))], axis
        )
    labels = coords_on(fitted, [VARIANT]).isel({VARIANT: np.concatenate([ours, absent])})
    coords = {**coords_on(field, table.sample_dims).coords, **labels.coords}
    new = xr.DataArray(values, coords, field.dims, field.name, field.attrs)
    return table.holding({name: new}, lambda rest: rest.drop_dims(VARIANT, errors="ignore"))


def _matches(fitted: xr.DataArray, field: xr.DataArray) -> tuple[Any, Any, Any]:
    """Return where the matches lie in the cohort and in the model, and which are swapped."""
    ours = _found(fitted, field)
    theirs = np.flatnonzero(ours >= 0)
    ours = ours[theirs]
    a, b = (pd.Index(fitted[x].values[ours]).str.upper() for x in ALLELES)
    c, d = (pd.Index(field[x].values[theirs]).str.upper() for x in ALLELES)
    is_same, is_swapped = _agree(a, b, c, d), _agree(a, b, d, c)
    is_match = is_same ^ is_swapped
    a_across, b_across = (each.str.translate(_OTHER_STRAND) for each in (a, b))
    if (~is_match & (_agree(a_across, b_across, c, d) | _agree(a_across, b_across, d, c))).any():
        is_match &= a_across != b  # Strands differ, and for A/T or C/G that looks like a swap.
    n_matched, n_fitted = int(is_match.sum()), fitted.size
    n_swapped = int((is_match & is_swapped).sum())
    counts = (
        f"{n_matched:,} of the model's {n_fitted:,} variants match, {n_swapped:,} "
        f"of them with swapped alleles; {n_fitted - len(ours):,} are absent, and "
        f"{len(ours) - n_matched:,} have other alleles or a doubtful strand"
    )
    if n_matched < _FEWEST_MATCHES * n_fitted:
        raise LayoutError(
            f"Only {counts}. That is too few, under {_FEWEST_MATCHES:.0%}. Give both the same ids "
            "and genome build, or fit on the variants that both have."
        )
    if n_matched < n_fitted or is_swapped.any():
        warn(f"{counts}. Swapped alleles are mended, and the other variants are gaps.")
    return theirs[is_match], ours[is_match], is_swapped[is_match]


def _found(fitted: xr.DataArray, field: xr.DataArray) -> Any:
    """Return the model's number for each of the cohort's variants: by id, or else by place."""
    ids = field.indexes[VARIANT]
    found = np.where(ids.duplicated(keep=False), -1, fitted.indexes[VARIANT].get_indexer(ids))
    place = ("chromosome", "position")
    if all(name in each.coords for name in place for each in (fitted, field)):
        ours, theirs = (
            pd.MultiIndex.from_arrays([x[name].values for name in place]) for x in (fitted, field)
        )
        is_free = ~ours.duplicated(keep=False) & (fitted["position"].values > 0)
        is_free[found[found >= 0]] = False
        is_open = (found < 0) & ~theirs.duplicated(keep=False)
        if is_free.any():
            found[is_open] = np.append(np.flatnonzero(is_free), -1)[
                ours[is_free].get_indexer(theirs[is_open])
            ]
    return found


def _agree(a: pd.Index, b: pd.Index, c: pd.Index, d: pd.Index) -> Any:
    def fits(x: pd.Index, y: pd.Index) -> Any:
        return (x == y) | x.isin(_UNKNOWN) | y.isin(_UNKNOWN)

    return (
        fits(a, c) & fits(b, d) & (((a == c) & ~a.isin(_UNKNOWN)) | ((b == d) & ~b.isin(_UNKNOWN)))
    )
