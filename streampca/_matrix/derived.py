"""Chunks that Dask computes from others: what that takes, and how to keep it small.

In `x - x.mean(0)` every chunk waits for the mean, so Dask holds all of x. Computed first, the
mean costs one more read, and x streams.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from graphlib import TopologicalSorter
from typing import Any

import dask.array as da
from dask.optimization import cull
from dask.task_spec import DataNode

from streampca._matrix.graph import Layer, layers, optimized_graph, with_layers
from streampca._run.execution import Work, run


class Derived:
    """The Dask arrays of a job. Making one computes nothing."""

    def __init__(self, arrays: Sequence[da.Array], memory: int, is_in_segments: bool) -> None:
        self._arrays, self._graph = list(arrays), dict[Any, Any]()
        self._layers = {name: x for array in arrays for name, x in layers(array).items()}
        self.source_bytes = self._source_bytes(())
        self.reductions: list[list[str]] = []  # Those in each list are computed in one read.
        self.held_bytes = 0.0
        if self.source_bytes > memory / 8 or is_in_segments:
            rounds = self._find_reductions(min(array.nbytes for array in arrays) / 4)
            names = [name for each in rounds for name in each]
            held = sum(self._layers[name].n_bytes for name in names)
            if names and held <= memory / 4 and self._source_bytes(names) < self.source_bytes:
                self.reductions, self.held_bytes = rounds, held
                self.source_bytes = self._source_bytes(names)

    def graph(self) -> dict[Any, Any]:
        """Return the graph of every chunk. The first call computes the reductions."""
        if not self._graph:
            arrays = self._arrays
            for names in self.reductions:
                graphs = {name: layer for x in arrays for name, layer in x.dask.layers.items()}
                keys = [key for name in names for key in graphs[name] if key[0] == name]
                done: dict[str, Any] = {name: {} for name in names}
                for key, value in zip(keys, run(Work(optimized_graph(arrays, keys), keys))[0]):
                    done[key[0]][key] = DataNode(key, value)
                arrays = [with_layers(array, done) for array in arrays]
            self._graph = optimized_graph(arrays)
        return self._graph

    def _source_bytes(self, computed: Collection[str]) -> float:
        """Return the most that Dask must hold of any one array to compute a chunk."""
        sizes = [0.0]
        for array in (x for x in self._arrays if len(x.dask.layers) > 2 and x.size > 0):
            for index in {tuple(n * i // 2 - (i == 2) for n in array.numblocks) for i in (1, 2)}:
                key = (array.name, *index)
                graph = dict(array.dask.cull({key}))
                graph |= {each: None for each in graph if each[0] in computed}
                needed = Counter(each[0] for each in cull(graph, [key])[0])
                sizes += [
                    _held(self._layers[name], count, array.npartitions)
                    for name, count in needed.items()
                    if name in self._layers
                ]
        return max(sizes)

    def _find_reductions(self, small: float) -> list[list[str]]:
        """Return the small arrays that are made from large ones and go into large ones."""
        found = self._layers
        order = list(TopologicalSorter({n: x.parents for n, x in found.items()}).static_order())
        is_large = {name: layer.n_bytes > small for name, layer in found.items()}
        feeds_large: set[str] = set()
        for name in reversed(order):
            if is_large[name] or (found[name].shape is None and name in feeds_large):
                feeds_large |= found[name].parents
        rounds: dict[int, list[str]] = {}
        waits, from_large = dict[str, int](), dict[str, bool]()
        for name in order:
            parents = found[name].parents
            waits[name] = max((waits[parent] for parent in parents), default=0)
            from_large[name] = is_large[name] or any(from_large[parent] for parent in parents)
            is_small = found[name].shape is not None and not is_large[name]
            if is_small and from_large[name] and name in feeds_large:
                rounds.setdefault(waits[name], []).append(name)
                waits[name], from_large[name] = waits[name] + 1, False
        return [rounds[number] for number in sorted(rounds)]


def _held(layer: Layer, n_needed: int, n_results: int) -> float:
    """Chunks that only one result needs pass through a few at a time. Shared ones pile up."""
    if not layer.chunk_bytes > 0:
        return 0
    is_shared = n_needed * n_results > 1.5 * math.ceil(layer.n_bytes / layer.chunk_bytes)
    return min(layer.chunk_bytes * (n_needed if is_shared else min(n_needed, 2)), layer.n_bytes)
