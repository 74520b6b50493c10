"""PLINK's .bed, with the .fam and .bim beside it: one set, or one for each chromosome."""

import csv
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import FormatError, LayoutError, PathNotFoundError, PlanError
from streampca._labels.variants import ALLELES, VARIANT
from streampca._options import InputOptions
from streampca._sources.calls import DIMS, Calls, variant_coords
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.files import File
from streampca._sources.series import Joined, Opened
from streampca._sources.strided import Strided

_MAGIC = b"\x6c\x1b"
_OF_PEOPLE = ("family_id", "sample", "father", "mother", "sex", "phenotype")
_VARIANTS_CHECKED = 256


def read_bed(file: File, options: InputOptions) -> Catalog:
    if options.nodata:
        raise PlanError("A .bed file marks its own missing calls, so takes no nodata.")
    start = file.head(3)
    if not start.startswith(_MAGIC) or start[2:] != b"\x01":
        is_old = start == _MAGIC + b"\x00"
        what = "has PLINK's old sample-major layout" if is_old else "is no PLINK 1 genotype file"
        raise FormatError(f"{file.name} {what}. Convert the genotypes with plink --make-bed.")
    fam, bim = (_beside(file, suffix) for suffix in (".fam", ".bim"))
    people, variants = _table(fam, {}), _table(bim, {2: float, 3: "int64"})
    m, n, width = len(people), len(variants), -(-len(people) // 4)
    if file.size != 3 + n * width:
        raise FormatError(
            f"{file.name} has {file.size:,} bytes, and the {m:,} people of its .fam and {n:,} "
            f"variants of its .bim need {3 + n * width:,}. One of the three is cut short, or is of "
            "another set. Copy them again."
        )
    packed = Strided(file, (n, width), np.uint8, 3, (width, 1))
    packed.inputs += (fam.input, bim.input)
    _check_last_person(packed, m, file.name)
    coords = {
        name: xr.Variable("sample", people[i].to_numpy()) for i, name in enumerate(_OF_PEOPLE)
    }
    coords["sex"] = xr.Variable("sample", people[4].map({"1": 1, "2": 2}).fillna(0).to_numpy(int))
    if (numbers := pd.to_numeric(people[5], errors="coerce")).notna().any():
        coords["phenotype"] = xr.Variable("sample", numbers.to_numpy())
    coords |= variant_coords(*(variants[i].to_numpy() for i in (1, 0, 3, 4, 5)))
    coords["centimorgans"] = xr.Variable(VARIANT, variants[2].to_numpy())
    stored = Stored(DIMS, {}, Calls(packed, m))
    return Catalog(file.name, {"calls": stored}, coords, "calls", join=_side_by_side)


def _beside(file: File, suffix: str) -> File:
    path = file.path[:-4] + (suffix.upper() if file.path.endswith(".BED") else suffix)
    if (found := file.neighbour(path)) is None:
        raise PathNotFoundError(f"{file.name} needs its {suffix} file beside it. Copy that too.")
    return found


def _table(file: File, numbers: dict[int, Any]) -> pd.DataFrame:
    try:
        with file.local_copy() as path:
            kinds = dict.fromkeys(range(6), object) | numbers
            table = pd.read_csv(
                path, sep=r"\s+", header=None, dtype=kinds, na_filter=False, quoting=csv.QUOTE_NONE
            )
        if table.shape[1] == 6 and (table[5] != "").all():
            return table
        cause = "a line lacks some, or has more"
    except ValueError as error:
        cause = str(error).strip()
    raise FormatError(
        f"{file.name} is not PLINK's six columns with no header: {cause}. Copy it again."
    )


def _check_last_person(packed: Strided, n_people: int, name: str) -> None:
    """A .fam that is off by under four people suits the size, but not the last byte's padding."""
    n, width = packed.shape
    codes = packed.read(
        (slice(0, min(n, _VARIANTS_CHECKED, (1 << 20) // width + 64)), slice(0, width))
    )
    last, used = codes[:, -1].astype(int), 2 * ((n_people - 1) % 4 + 1)
    is_padding = len(last) >= 64 and not (last >> used - 2).any() and codes[:, 0].all()
    if (last >> used).any() or is_padding:
        raise FormatError(
            f"{name} has calls for {'fewer' if is_padding else 'more'} than the {n_people:,} "
            "people of its .fam. One of the two is of another set. Copy them again."
        )


def _side_by_side(files: list[Opened], options: InputOptions) -> Opened:
    first = files[0]
    if len(files) == 1:
        return first
    if options.concat_dim not in (None, VARIANT):
        raise PlanError("PLINK sets join only along their variants. Merge their people with plink.")
    for other in files[1:]:
        if not all(first.coords[x].equals(other.coords[x]) for x in _OF_PEOPLE[:2]):
            raise LayoutError(
                f"{first.name} and {other.name} do not list the same people in the same order, so "
                "are not chromosomes of one cohort. Narrow the pattern, or merge them with plink."
            )
    along = {
        name: xr.Variable.concat([file.coords[name] for file in files], VARIANT)
        for name, coord in first.coords.items()
        if coord.dims == (VARIANT,)
    }
    place = pd.DataFrame({x: along[x].values for x in (VARIANT, "chromosome", "position")})
    for name in place[VARIANT][place.duplicated()][:1]:
        raise LayoutError(f"The variant {name!r} is in several of the sets. Narrow the pattern.")
    along |= variant_coords(
        *(along[x].values for x in (VARIANT, "chromosome", "position", *ALLELES))
    )
    sources: list[Any] = [file.fields["calls"].source for file in files]
    calls = Calls(Joined([each.array for each in sources], 0, False), sources[0].shape[0])
    return first._replace(
        name=f"{first.name} and {len(files) - 1:,} more",
        fields={"calls": first.fields["calls"]._replace(source=calls)},
        coords=first.coords | along,
        token="".join(file.token for file in files),
    )
