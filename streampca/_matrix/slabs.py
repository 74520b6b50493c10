"""Cut the chunks that a task holds into slabs, sized for the cache and for BLAS."""

from collections.abc import Generator, Iterator, Sequence

import numpy as np
import scipy.sparse

from streampca._math.arrays import Array, Ints, dense, namespace, shifted, spans
from streampca._math.slab import Slab
from streampca._math.steps import Step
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
            [_part(chunks[i][j], down, along) for j, along in overlaps(column_edges, columns)]
            for i, down in overlaps(row_edges, rows)
        ]
        slab = whole._replace(
            stored=_join(pieces),
            samples=whole.samples.take(rows),
            rows=shifted(rows, whole.rows.start),
            columns=shifted(columns, whole.columns.start),
            is_copy=len(pieces) * len(pieces[0]) > 1,
            empty=empty_slab,
        )
        with whole.kernel.turn():
            for step in steps:
                slab = step(slab)
            yield slab
        del slab  # The next one reuses its memory.


def overlaps(edges: Ints, span: slice) -> Iterator[tuple[int, slice]]:
    """Yield each chunk that a span touches, and the part of it that is touched."""
    first = int(np.searchsorted(edges, span.start, side="right")) - 1
    for chunk in range(first, int(np.searchsorted(edges, span.stop))):
        start, stop = int(edges[chunk]), int(edges[chunk + 1])
        if start < stop:
            yield chunk, slice(max(span.start - start, 0), min(span.stop, stop) - start)


def _part(chunk: Array, rows: slice, columns: slice) -> Array:
    """SciPy would copy even the whole."""
    is_whole = (rows.stop - rows.start, columns.stop - columns.start) == chunk.shape
    return chunk if is_whole else chunk[rows, columns]


def _join(pieces: list[list[Array]]) -> Array:
    flat = [piece for row in pieces for piece in row]
    if len(flat) == 1:
        return flat[0]
    if all(map(scipy.sparse.issparse, flat)):
        rows = [
            row[0] if len(row) == 1 else scipy.sparse.hstack(row, format="csr") for row in pieces
        ]
        return scipy.sparse.vstack(rows, format="csr")
    xp, pieces = namespace(flat[0]), [[dense(piece) for piece in row] for row in pieces]
    if xp is not np:
        return xp.concat([xp.concat(row, axis=1) for row in pieces], axis=0)
    heights = np.cumsum([len(row[0]) for row in pieces])
    shape = (int(heights[-1]), sum(piece.shape[1] for piece in pieces[0]))
    dtype = np.result_type(*{piece.dtype for piece in flat})
    # Narrow pieces, such as bands, are laid along memory, and so are any that lie so already.
    is_by_columns = len(pieces[0]) > 1 and max(piece.shape[1] for piece in pieces[0]) < 8
    is_by_columns |= all(piece.strides[0] < piece.strides[1] for row in pieces for piece in row)
    joined = empty_slab(shape[::-1], dtype).T if is_by_columns else empty_slab(shape, dtype)
    for row, target in zip(pieces, np.split(joined, heights[:-1])):
        np.concatenate(row, axis=1, out=target)
    return joined
