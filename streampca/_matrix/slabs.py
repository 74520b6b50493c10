"""Cut the chunks that a task holds into slabs, sized for the cache and for BLAS."""

from collections.abc import Generator, Iterator, Sequence

import numpy as np
import scipy.sparse

from streampca._math.arrays import Array, Ints, dense, namespace, spans
from streampca._math.slab import Slab
from streampca._math.steps import Step
from streampca._run import gpu
from streampca._run.buffers import empty_slab


def slabs_of(
    chunks: Sequence[Sequence[Array]], whole: Slab, axis: int, length: int, steps: Sequence[Step]
) -> Generator[Slab]:
    """Yield slabs of at most `length` along `axis` and whole across, after the steps.

    `whole` describes the grid of chunks, which is never copied into one array. The caller has
    the GPU to itself until it asks for the next slab, or closes this.
    """
    row_edges = np.cumsum([0, *(row[0].shape[0] for row in chunks)])
    column_edges = np.cumsum([0, *(chunk.shape[1] for chunk in chunks[0])])
    shape = (int(row_edges[-1]), int(column_edges[-1]))
    for span in spans(shape[axis], length) if 0 not in shape else ():
        across = slice(0, shape[1 - axis])
        rows, columns = (span, across) if axis == 0 else (across, span)
        pieces = [
            [chunks[i][j][down, along] for j, along in _overlaps(column_edges, columns)]
            for i, down in _overlaps(row_edges, rows)
        ]
        slab = whole._replace(
            stored=_join([_join(row, axis=1) for row in pieces], axis=0),
            samples=whole.samples.take(rows),
            rows=_shifted(rows, whole.rows.start),
            columns=_shifted(columns, whole.columns.start),
            is_copy=len(pieces) * len(pieces[0]) > 1,
            empty=empty_slab,
        )
        with gpu.device_lock(slab.stored):
            for step in steps:
                slab = step(slab)
            yield slab
        del slab  # The next one reuses its memory.


def _shifted(span: slice, start: int) -> slice:
    return slice(start + span.start, start + span.stop)


def _overlaps(edges: Ints, span: slice) -> Iterator[tuple[int, slice]]:
    """Yield each chunk that a span touches, and the part of it that is touched."""
    first = int(np.searchsorted(edges, span.start, side="right")) - 1
    for chunk in range(first, int(np.searchsorted(edges, span.stop))):
        start, stop = int(edges[chunk]), int(edges[chunk + 1])
        if start < stop:
            yield chunk, slice(max(span.start - start, 0), min(span.stop, stop) - start)


def _join(pieces: list[Array], axis: int) -> Array:
    if len(pieces) == 1:
        return pieces[0]
    if all(map(scipy.sparse.issparse, pieces)):
        return (scipy.sparse.hstack if axis else scipy.sparse.vstack)(pieces, format="csr")
    pieces = [dense(piece) for piece in pieces]
    return namespace(pieces[0]).concat(pieces, axis=axis)
