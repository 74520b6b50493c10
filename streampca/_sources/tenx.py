"""Cell Ranger's counts: an .h5 file, or a folder with matrix.mtx and its genes and barcodes."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import scipy.sparse

from streampca._errors import FormatError, PathNotFoundError, listing
from streampca._fetch.ranges import Fetch, Range
from streampca._labels import provenance
from streampca._labels.cells import distinct_genes
from streampca._labels.inputs import table_coords
from streampca._matrix.selected import Selected
from streampca._matrix.source import CHUNK_BYTES, Box, Chunks, Source, grown_chunks
from streampca._options import InputOptions
from streampca._sources.anndata import PARTS, Compressed
from streampca._sources.catalog import Catalog, Stored
from streampca._sources.contents import Contents
from streampca._sources.csv_blocks import whole_rows
from streampca._sources.files import File, FileSource
from streampca._sources.hdf5 import read_hdf5, stored_dataset
from streampca._sources.hdf5_datasets import parsed_hdf5
from streampca._sources.lanes import as_one_lane

_BLOCK_BYTES = 1 << 20
_GENES = "Gene Expression"
_TYPES = {"gene": "int32", "cell": "int32", "count": "float32"}


def read_h5(file: File, options: InputOptions) -> Catalog:
    """Any other HDF5 file, or a dataset that is named, is read as plain HDF5."""

    def counts(opened: Any) -> Catalog | None:
        groups = [
            x
            for x in opened.values()
            if all(key in getattr(x, "keys", tuple)() for key in ("barcodes", *PARTS))
        ]
        if len(groups) > 1:
            raise FormatError(
                f"{file.name} has the genomes {listing(opened)}. Read one with scanpy."
            )
        return _of_group(file, groups[0]) if groups else None

    is_10x = not options.wanted and file.name.lower().endswith(".h5")
    return (parsed_hdf5(file, counts) if is_10x else None) or read_hdf5(file, options)


def _of_group(file: File, group: Any) -> Catalog:
    def texts(path: str) -> Any:
        return group[path].asstr("utf-8")[:]

    paths = {"name": "gene_names", "gene_ids": "genes"}  # Before Cell Ranger 3.
    if "features" in group:
        paths = {
            "name": "features/name",
            "gene_ids": "features/id",
            "feature_types": "features/feature_type",
        }
    genes = pd.DataFrame({name: texts(path) for name, path in paths.items()})
    parts = {part: stored_dataset(file, group[part]).source for part in PARTS}
    source = Compressed(group["shape"][:][::-1], True, parts, file.name)
    return _catalog(file.name, source, texts("barcodes"), genes)


def read_mtx(file: File, options: InputOptions) -> Catalog:
    """Its companions may have the same prefix, as those from GEO do."""
    prefix = (
        file.path[: file.path.lower().rindex("matrix.mtx")]
        if "matrix.mtx" in file.path.lower()
        else None
    )
    if prefix is None:
        raise FormatError(f"{file.name} is read only as Cell Ranger's matrix.mtx. Save it as h5ad.")
    cells, cell_file = _beside(file, prefix, ["barcodes"])
    genes, gene_file = _beside(file, prefix, ["features", "genes"])
    genes = genes.rename(columns={0: "gene_ids", 1: "name", 2: "feature_types"}).filter(
        regex="[a-z]"
    )
    genes = genes if "name" in genes else genes.assign(name=genes["gene_ids"])
    source = _Entries(file, (len(cells), len(genes)))
    source.inputs += (cell_file.input, gene_file.input)
    return _catalog(file.name, source, cells[0].to_numpy(), genes)


def _beside(file: File, prefix: str, stems: list[str]) -> tuple[pd.DataFrame, File]:
    for path in (f"{prefix}{stem}.tsv{end}" for stem in stems for end in (".gz", "")):
        if (found := file.neighbour(path)) is not None:
            contents = Contents(found)
            text = io.BytesIO(contents.read(0, contents.size))
            return pd.read_csv(text, sep="\t", header=None, dtype=object, na_filter=False), found
    raise PathNotFoundError(f"{file.name} needs {stems[0]}.tsv or {stems[0]}.tsv.gz beside it.")


def _catalog(name: str, source: Source, barcodes: Any, genes: pd.DataFrame) -> Catalog:
    if source.shape != (len(barcodes), len(genes)):
        raise FormatError(
            f"The matrix of {name} does not suit its barcodes and genes. Copy it again."
        )
    warnings, kinds = [], genes.get("feature_types")
    if kinds is not None and (is_gene := (kinds == _GENES).to_numpy()).any() and not is_gene.all():
        warnings.append(
            f"Left out the features of {listing(kinds[~is_gene].unique())}, which are no genes."
        )
        source, genes = _Genes(source, [None, np.flatnonzero(is_gene)], ()), genes[is_gene]
    genes = genes.set_index(distinct_genes(genes["name"])).drop(columns="name")
    coords = table_coords({"obs": pd.DataFrame(index=barcodes), "var": genes})
    stored = Stored(("obs", "var"), {}, source, (), coords, {provenance.STAGE: "counts"})
    return Catalog(name, {"X": stored}, default="X", warnings=warnings, join=as_one_lane)


class _Genes(Selected):
    def check(self, subject: str, absent_chunks: str) -> None:
        self.array.check(subject, absent_chunks)


class _Entries(FileSource):
    """Lines of gene, cell and count. Opening them finds the cells that each block holds."""

    def __init__(self, file: File, shape: tuple[int, int]) -> None:
        super().__init__(file, shape, np.float32, (1, shape[1]))
        self._contents = Contents(file)
        lines = whole_rows(self._contents, 0, _BLOCK_BYTES, file.name).splitlines(keepends=True)
        n_comments = next(i for i, line in enumerate(lines) if not line.startswith(b"%"))
        n_genes, n_cells, n_entries = map(int, lines[n_comments].split())
        if (
            b"coordinate" not in lines[0]
            or b"general" not in lines[0]
            or (n_cells, n_genes) != shape
        ):
            raise FormatError(
                f"{file.name} is not a general sparse matrix of the {shape[1]:,} genes × "
                f"{shape[0]:,} barcodes beside it. Copy the three files again."
            )
        start, blocks = sum(map(len, lines[: n_comments + 1])), []
        while data := whole_rows(self._contents, start, _BLOCK_BYTES, file.name):
            if data.strip():
                [cells] = _parsed(data, ["cell"])
                blocks.append((start, start + len(data), cells.min() - 1, cells.max(), len(cells)))
            start += len(data)
        self._blocks = np.array(blocks, np.int64).reshape(-1, 5)
        if (
            self._blocks[:, 4].sum() != n_entries
            or self._blocks[:, 3].max(initial=0) > n_cells
            or (self._blocks[:, 2] < 0).any()
        ):
            raise FormatError(f"{file.name} is cut short or damaged. Copy it again.")
        self.density = n_entries / max(n_cells * n_genes, 1)
        if (self._blocks[1:, 2] < self._blocks[:-1, 3] - 1).any():
            self.unit = shape  # It is not in the order of its cells.
        if not self._contents.is_as_stored:
            self.location = None

    def chunks(self, axes: Sequence[int] | None = None, n_bytes: float = CHUNK_BYTES) -> Chunks:
        return grown_chunks(self.shape, self.unit, 2 * n_bytes / self.dtype.itemsize)

    def requests(self, box: Box) -> Iterator[Range]:
        return (x for span in self._spans(box[0]) for x in self._contents.requests(*span))

    def decode_file(self, box: Box, fetch: Fetch) -> Any:
        rows, parts = box[0], [[np.empty(0, kind) for kind in _TYPES.values()]]
        for start, stop in self._spans(rows):
            entries = _parsed(self._contents.read(start, stop, fetch), list(_TYPES))
            is_wanted = (entries[1] > rows.start) & (entries[1] <= rows.stop)
            parts.append([each[is_wanted] for each in entries])
        genes, cells, counts = map(np.concatenate, zip(*parts))
        shape = (rows.stop - rows.start, self.shape[1])
        block = scipy.sparse.csr_array((counts, (cells - 1 - rows.start, genes - 1)), shape)
        return block if box[1] == slice(0, shape[1]) else block[:, box[1]]

    def _spans(self, rows: slice) -> list[list[int]]:
        first, after = self._blocks[:, 2], self._blocks[:, 3]
        return self._blocks[(first < rows.stop) & (after > rows.start), :2].tolist()


def _parsed(data: bytes, columns: list[str]) -> list[Any]:
    table = pyarrow.csv.read_csv(
        pa.py_buffer(data),
        pyarrow.csv.ReadOptions(use_threads=False, column_names=list(_TYPES)),
        pyarrow.csv.ParseOptions(delimiter="\t" if b"\t" in data[:64] else " "),
        pyarrow.csv.ConvertOptions(column_types=_TYPES, include_columns=columns, null_values=[]),
    )
    return [np.asarray(column) for column in table.columns]
