"""The p-values of coupled modes, from the two fields' scores and with no read of their own."""

from collections.abc import Iterator
from typing import Any

import dask
import numpy as np

from streampca._api.pc_basis import PCBasis
from streampca._labels.steps import circle_of, seasons_of, time_coord
from streampca._math import coupling
from streampca._math.arrays import Floats, Ints, rows_of
from streampca._math.residuals import indicators

_SQUARES_HELD = 9  # Matrices of a short record's order.
_FEWEST_IN_BLOCKS = 256  # Samples.
_SMALL_IMAGE = 1 << 18
_LONG_MEMBER = 512  # Steps. Such members are cut into blocks together, as they may share a signal.


class Chance:
    """Making one takes the cross-covariance too, so that lazy scores are read once for both."""

    def __init__(self, a: PCBasis, b: PCBasis, rows: Ints, p: Floats, q: Floats) -> None:
        """`rows` are the second field's for each of the first's. `p` and `q` scale the modes of
        each that are combined.
        """
        self._a, self._b, self._rows = a, b, rows
        self._used = used = np.flatnonzero(a.is_used)
        self._circle = circle_of(a.table.holder, a.table.sample_dims)
        self._root = np.sqrt(a.weight) * a.is_used
        room = a.room.n_bytes  # One field's share.
        self._is_short = len(used) < _FEWEST_IN_BLOCKS or (
            len(used) <= coupling.LONGEST_SHORT and 8 * _SQUARES_HELD * len(used) ** 2 <= room
        )
        most = min(
            coupling.MOST_PCS, max(int((room / 24 / coupling.block_count(len(used))) ** 0.5), 32)
        )
        self._p, self._q = p[:most], q[:most]
        theirs = rows_of(b.scores, rows)
        if self._is_short:
            wanted = [rows_of(a.scores, used), rows_of(theirs, used)]
            self._share = 1.0  # Of the samples, in the terms.
        else:
            blocks = self._blocks()
            wanted = [self._block(a.scores, theirs, each) for each in blocks]
            self._share = sum(a.is_used[each].sum() for each in blocks) / len(used)
        self.cross, self._found = dask.compute(a.scores.T @ theirs / a.divisor, wanted)

    def p_values(self, u: Floats, v: Floats, is_whitened: bool) -> Floats:
        """`u` and `v` are the (k, r) weights of the modes on each field's scores."""
        if self._is_short:
            a, b = self._found
            x, y = a[:, : len(self._p)] * self._p, b[:, : len(self._q)] * self._q
            removed = self._removed(a @ u.T, b @ v.T)
            terms = coupling.by_frequency(x, y, a, removed, self._record())
        else:
            products, a_means, b_means = zip(*self._found)
            n_terms = max(x.n_baseline_terms for x in (self._a, self._b))
            lost = min(n_terms / len(self._used), 0.99)
            terms = coupling.by_block(products, np.array(a_means), np.array(b_means), lost)
        unit = self._a.divisor * self._share if is_whitened else None
        return coupling.p_values(terms, len(u), self._a.options.seed, unit)

    def _record(self) -> coupling.Record:
        table, used = self._a.table, self._used
        season = seasons_of(
            table.holder, table.sample_dims, self._a.analysis.fitted.in_rows().group
        )
        circle = self._circle._replace(places=self._circle.places[used])
        return coupling.Record(circle, self._root[used], None if season is None else season[used])

    def _blocks(self) -> list[Ints]:
        circle, used, table = self._circle, self._used, self._a.table
        if time_coord(table.holder, table.sample_dims):
            order = circle.places[used]
            order = order % circle.length if circle.length >= _LONG_MEMBER else order
        elif len(used) <= _SMALL_IMAGE:  # Strips would be too thin, so it is cut into tiles.
            row, column = np.divmod(used, width := table.sample_shape[-1])
            n_bands = round(coupling.block_count(len(used)) ** 0.5)
            order = row * n_bands // (row[-1] + 1) * width + column
        else:
            order = used
        if (np.diff(order) >= 0).all():  # Slices keep lazy scores in their chunks.
            return [np.arange(block[0], block[-1] + 1) for block in coupling.blocks_of(used)]
        blocks = coupling.blocks_of(used[np.argsort(order, kind="stable")])
        return [np.sort(block) for block in blocks]

    def _block(self, a: Any, b: Any, rows: Ints) -> tuple[Any, Any, Any]:
        x, y = rows_of(a, rows)[:, : len(self._p)], rows_of(b, rows)[:, : len(self._q)]
        unit = self._root[rows] / np.linalg.norm(self._root[rows])
        return (x.T @ y) * np.outer(self._p, self._q), (unit @ x) * self._p, (unit @ y) * self._q

    def _removed(self, a_modes: Floats, b_modes: Floats) -> Iterator[Floats]:
        used = self._used
        baselines = [_design(self._a, used), _design(self._b, self._rows[used])]
        yield np.hstack(baselines) * self._root[used, None]
        for pair in zip(a_modes.T, b_modes.T):
            yield np.column_stack(pair)


def _design(field: PCBasis, rows: Ints) -> Floats:
    """Return the terms of a field's baseline at some rows, as columns."""
    samples = field.analysis.fitted.in_rows().take(rows)
    columns = [indicators(samples.group, len(rows), samples.n_groups).toarray().T]
    if samples.covariates is not None:
        columns.append(samples.covariates - samples.covariates.mean(axis=0))
    return np.hstack(columns)
