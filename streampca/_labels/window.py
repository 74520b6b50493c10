"""Which samples and features a fit keeps an excerpt of, and their order in time."""

import math
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from streampca._labels.steps import step_numbers, time_coord
from streampca._labels.table import Table
from streampca._labels.times import label_values
from streampca._math.arrays import Floats, Ints
from streampca._math.excerpt import Window
from streampca._math.persistence import Clock
from streampca._math.sampling import Stretch
from streampca._math.slab import FITTED, Samples
from streampca._matrix.matrix import Matrix

_MOST_VALUES, _MEMORY_PER_VALUE = 1 << 20, 512
_MOST_SAMPLES, _FEWEST_FEATURES = 4096, 32
_MOST_STEPS = 4 * _MOST_SAMPLES  # That the breaks in a stretch add to its clock.


class _Times(NamedTuple):
    """Some steps of a few members."""

    rows: Ints  # (members, steps) of the matrix
    samples: Samples  # For each of those, ravelled.
    labels: xr.Variable | None  # Of the steps.


class ExcerptPlan(NamedTuple):
    """The first samples, and for a long record others at even intervals; of features throughout."""

    window: Window
    stretches: list[_Times]
    has_every_sample: bool

    @classmethod
    def of(cls, table: Table, x: Matrix, memory: int) -> "ExcerptPlan":
        """The excerpt takes at most 8 MiB, and a sixty-fourth of the memory."""
        n_values = min(_MOST_VALUES, memory // _MEMORY_PER_VALUE)
        shape, n = x.grid.rows.shape, x.shape[1]
        dim, name = time_coord(table.holder, table.sample_dims) or (None, None)
        if dim is None:  # Such as an image, which is taken line after line.
            axis, length = None, math.prod(shape)
        else:
            axis = table.sample_dims.index(dim)
            length = shape[axis]
        most = min(_MOST_SAMPLES, max(n_values // min(n, _FEWEST_FEATURES), 2))
        first = _first_fitted(x.samples, axis)
        if length - first <= most:
            each = [np.arange(first, length)]
        elif not x.problem.is_counted:  # Only the first rows have known places.
            each = [np.arange(most)]
        else:
            interval = (length - first) // (most // 2)
            each = [first + np.arange(most // 2), np.arange(first, length, interval)]
        n_members = min(math.prod(shape) // length, max(most // sum(map(len, each)), 1))

        stretches = []
        for steps in each:
            index = _index(shape, axis, n_members, steps)
            labels = table.holder[name].variable[steps].to_base_variable() if name else None
            samples = Samples._make(_at(values, shape, index) for values in x.samples)
            stretches.append(_Times(x.grid.rows.places(index), samples, labels))
        rows = np.unique(np.concatenate([stretch.rows.ravel() for stretch in stretches]))
        window = Window(rows, _columns(n, max(n_values // len(rows), 1)))
        return cls(window, stretches, len(rows) == (length - first) * (math.prod(shape) // length))

    def in_order(self, anomalies: list[Floats]) -> list[Stretch]:
        """Put each stretch's anomalies in the order of time, and on a clock."""
        found = []
        for (rows, _, labels), values in zip(self.stretches, anomalies):
            n_members, length = rows.shape
            steps = np.arange(length)
            if labels is not None:
                order = np.argsort(label_values(labels), kind="stable")
                values = values[(length * np.arange(n_members)[:, None] + order).ravel()]
                holder = xr.Dataset(coords={"date": ("step", labels[order].data)})
                numbers = step_numbers(holder, "date", length)
                steps = steps if numbers is None else numbers
            found.append(Stretch(values, clock_of(steps, n_members)))
        return found


def clock_of(steps: Ints, n_members: int) -> Clock:
    """Long breaks are shortened, to bound the clock's length."""
    gaps = np.diff(steps, prepend=steps[0] - 1)
    n_breaks = max(int((gaps > 1).sum()) * n_members, 1)
    return Clock.of(np.minimum(gaps, max(_MOST_STEPS // n_breaks, 2)).cumsum(), n_members)


def _first_fitted(samples: Samples, axis: int | None) -> int:
    """A base period that is read with the fitted samples may come before them."""
    if samples.mask is None or axis is None:
        return 0
    is_fitted = np.moveaxis(samples.mask & FITTED, axis, 0)
    return int(is_fitted.reshape(len(is_fitted), -1).any(axis=1).argmax())


def _index(
    shape: tuple[int, ...], axis: int | None, n_members: int, steps: Ints
) -> tuple[Ints, ...]:
    """Return the (members, steps) positions along each sample dim."""
    if axis is None:
        return np.unravel_index(steps[None], shape)
    others = (*shape[:axis], 1, *shape[axis + 1 :])
    members = np.arange(n_members) * (math.prod(others) // n_members)
    index = [*np.unravel_index(members[:, None], others)]
    index[axis] = steps[None]
    return tuple(np.broadcast_arrays(*index))


def _at(values: Any, shape: tuple[int, ...], index: tuple[Ints, ...]) -> Any:
    if values is None:
        return None
    trailing = values.shape[len(shape) :]
    return np.broadcast_to(values, (*shape, *trailing))[index].reshape(-1, *trailing)


def _columns(n: int, count: int) -> Ints:
    """One from each of `count` equal runs. Even intervals could all fall on one meridian."""
    if n <= count:
        return np.arange(n)
    edges = np.arange(count + 1) * n // count
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])
