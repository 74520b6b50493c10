"""Genotype calls of two bits each, as PLINK packs them. They stay so until they are multiplied."""

from collections.abc import Iterable, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from streampca._fetch.ranges import Fetch, Range
from streampca._labels.variants import ALLELES, VARIANT, unique_ids
from streampca._math.arrays import spans
from streampca._matrix.source import (
    CHUNK_BYTES,
    Box,
    Chunks,
    Packed,
    Source,
    Wrapper,
    grown_chunks,
    unpacked,
)
from streampca._run.buffers import empty_values

DIMS, MISSING = ("sample", VARIANT), -1
COUNTS = (2, MISSING, 1, 0)  # Of the first allele, for each code.
_PEOPLE_AT_ONCE = 1 << 15  # A variant's bytes lie together, so fewer would make reads too short.
_BYTES_AT_ONCE = 1 << 16  # `take` widens them to indices, which should stay in the cache.
_CODES_OF_BYTES = np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3


class Calls(Wrapper):
    """(people, variants) counts with NaN in gaps, from (variants, people / 4) bytes."""

    def __init__(self, packed: Source, n_people: int) -> None:
        super().__init__(packed, np.float32)
        self.shape, self.inputs = (n_people, packed.shape[0]), (packed,)
        people = 4 * packed.unit[1] * max(_PEOPLE_AT_ONCE // (4 * packed.unit[1]), 1)
        self.unit, self.is_fixed = (min(n_people, people), packed.unit[0]), False
        self.packed_bytes = packed.packed_bytes / 4

    def as_codes(self) -> tuple[Source, int]:
        codes = copy(self)
        codes.dtype = np.dtype(np.int8)
        return codes, MISSING

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        return grown_chunks(self.shape, self.unit, n_bytes / 4, axes or (0, 1))

    def requests(self, box: Box) -> Iterable[Range]:
        return self.array.requests(_bytes_of(box))

    def decode(self, box: Box, fetch: Fetch) -> Packed:
        people = range(box[0].start % 4, box[0].start % 4 + box[0].stop - box[0].start)
        packed = self.array.decode(_bytes_of(box), fetch)
        return Packed((packed,), partial(_unpack, people, self.dtype))


def variant_coords(
    ids: Any, chromosomes: Any, positions: Any, first: Any, second: Any
) -> dict[str, xr.Variable]:
    member, names = pd.factorize(chromosomes)
    chromosomes = np.array([str(name).removeprefix("chr") for name in names], object)[member]
    columns = {
        VARIANT: unique_ids(ids, chromosomes, positions, first, second),
        "chromosome": chromosomes,
        "position": positions,
        **dict(zip(ALLELES, (first, second))),
    }
    return {name: xr.Variable(VARIANT, values) for name, values in columns.items()}


def _bytes_of(box: Box) -> Box:
    people, variants = box
    return variants, slice(people.start // 4, -(-people.stop // 4))


def _unpack(people: range, dtype: np.dtype[Any], parts: tuple[Any], within: Box) -> Any:
    """Each byte looks up its four values as one item."""
    rows, variants = (*within, slice(None), slice(None))[:2]
    people, counts = people[rows], np.array(COUNTS, dtype)
    if dtype.kind == "f":
        counts[counts == MISSING] = np.nan
    packed = unpacked(parts[0], (variants,))[:, people.start // 4 : -(-people.stop // 4)]
    fours = counts[_CODES_OF_BYTES].view("u4" if dtype.itemsize == 1 else "c16")[:, 0]
    values = empty_values(packed.shape, fours.dtype)
    step = max(_BYTES_AT_ONCE // max(packed.shape[1], 1), 1)
    for span in spans(len(packed), step):
        np.take(fours, packed[span], out=values[span], mode="wrap")
    return values.view(dtype)[:, people.start % 4 :][:, : len(people)].T
