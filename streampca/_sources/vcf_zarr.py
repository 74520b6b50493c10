"""VCF Zarr, as bio2zarr and sgkit write it: counts of each variant's first alternative allele."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from streampca._errors import FormatError
from streampca._fetch.ranges import Fetch, Range
from streampca._matrix.source import Box, Source, Wrapper, unpacked
from streampca._sources import cf
from streampca._sources.calls import COUNTS, DIMS, MISSING, Calls, variant_coords
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.zarr_stores import ZarrStore

GENOTYPES = "call_genotype"
_PADDING = -2  # Stands for the second allele of a haploid call.


def read_vcf_zarr(store: ZarrStore) -> Catalog:
    arrays, name = store.catalog.arrays, store.name

    def labels(key: str) -> Any:
        if key not in arrays:
            raise FormatError(f"{name} lacks {key!r}, which VCF Zarr has. Convert it again.")
        store.check_labels(key, arrays[key])
        return cf.decoded_label(arrays[key]._replace(attrs={})).values

    genotypes = arrays[GENOTYPES].source
    if genotypes.ndim != 3 or genotypes.shape[2] > 2:
        raise FormatError(f"{name} is not diploid. Add up its {GENOTYPES} in xarray, and fit that.")
    alleles = labels("variant_allele").astype(object)
    ids = labels("variant_id") if "variant_id" in arrays else np.full(len(alleles), ".")
    alternative = alleles[:, 1] if alleles.shape[1] > 1 else np.full(len(alleles), ".", object)
    chromosomes = labels("contig_id")[labels("variant_contig")]
    coords = variant_coords(
        ids, chromosomes, labels("variant_position"), alternative, alleles[:, 0]
    )
    coords["sample"] = xr.Variable("sample", labels("sample_id").astype(object))
    warnings = store.catalog.warnings
    if n_more := int((alleles[:, 2:] != "").any(axis=1).sum()):
        warnings.append(
            f"{n_more:,} variants have a third allele. Calls with it are taken as missing."
        )
    stored = Stored(DIMS, {}, Calls(_Packed(genotypes), genotypes.shape[1]))
    return Catalog(name, {"calls": stored}, coords, "calls", warnings)


class _Packed(Wrapper):
    """The genotypes as PLINK's bytes. A haploid call counts twice, as it does there."""

    def __init__(self, genotypes: Source) -> None:
        super().__init__(genotypes, np.uint8)
        (n, m, _), (variants, people, _) = genotypes.shape, genotypes.unit
        self.shape, self.ndim, self.inputs = (n, -(-m // 4)), 2, (genotypes,)
        self.unit = (variants, self.shape[1] if people >= m else int(np.lcm(people, 4)) // 4)

    def requests(self, box: Box) -> Iterable[Range]:
        return self.array.requests(self._genotypes_of(box))

    def decode(self, box: Box, fetch: Fetch) -> Any:
        calls = unpacked(self.array.decode(self._genotypes_of(box), fetch))
        first, second = calls[..., 0], calls[..., -1]
        second = np.where(second == _PADDING, first, second)
        counts = np.where((first | second) >> 1 == 0, first + second, MISSING)
        codes = np.zeros((len(calls), 4 * (box[1].stop - box[1].start)), np.uint8)
        codes[:, : calls.shape[1]] = np.array(
            [COUNTS.index(x) for x in (0, 1, 2, MISSING)], np.uint8
        )[counts]
        return codes[:, ::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6

    def _genotypes_of(self, box: Box) -> Box:
        _, m, ploidy = self.array.shape
        return box[0], slice(4 * box[1].start, min(4 * box[1].stop, m)), slice(0, ploidy)
