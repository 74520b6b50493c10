"""A field as the moments of its samples, and of pairs of them: all that TICA and MNF need."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np

from streampca._api.fitting import as_model, request_for
from streampca._api.job import Job
from streampca._api.resuming import checkpoint_of
from streampca._errors import MissingDataError, PlanError
from streampca._labels.analysis import Analysis
from streampca._labels.metadata import Metadata
from streampca._math.arrays import Floats, Ints, Mask
from streampca._math.modes import Modes, Solution
from streampca._math.moments import Moments
from streampca._math.pairs import Pairing, samples_and_pairs
from streampca._math.partial_sums import PartialSums
from streampca._math.scatter import Diagonal, Scatter
from streampca._math.steps import RemoveBaseline
from streampca._matrix.matrix import Matrix
from streampca._options import OF_PAIRS, FitOptions
from streampca._run.advice import Accepted
from streampca._run.costs import Budget, Cost, Solver, one_pass, total_cost
from streampca._solvers import gaps, moments_pass


def pair_options(options: FitOptions, method: str) -> FitOptions:
    """Whitening magnifies rounding, so the products are in float64."""
    taken = (*OF_PAIRS, "n_components", "precision")
    for spec in (spec for spec in fields(options) if spec.name not in taken):
        if (value := getattr(options, spec.name)) is not None and str(value) != str(spec.default):
            why = "No scaling of the features changes it. " * ("standardize" in spec.name)
            raise PlanError(f"{method} takes no {spec.name}. {why}Leave it out.")
    if options.missing not in ("raise", "drop_samples"):
        raise PlanError(f'{method} pairs only whole samples. Pass missing="drop_samples".')
    return replace(options, precision="double", n_components=1)


def pairing_of(
    analysis: Analysis, shifts: Mapping[Hashable, int], steps: Mapping[Hashable, Ints], sums: bool
) -> Pairing:
    """`steps` numbers the samples along each shifted dim. No pair spans a jump in them."""
    table = analysis.fitted.table
    table.require_counted()
    starts = (np.flatnonzero(np.diff(steps.get(dim, ())) != 1) + 1 for dim in table.sample_dims)
    shift = tuple(shifts.get(dim, 0) for dim in table.sample_dims)
    return Pairing(table.sample_shape, shift, tuple(starts), sums)


class PairedField:
    """Its matrices are over the features that vary, in the grid's order."""

    modes: Modes  # The baseline and the scale, with no modes yet.
    metadata: Metadata
    varies: Mask
    covariance: Floats  # Of the samples, unless the sums were asked for.

    def __init__(
        self,
        method: str,
        analysis: Analysis,
        options: FitOptions,
        pairing: Pairing,
        running: Mapping[str, Any],
    ) -> None:
        """Plan it; `read` does the rest."""
        self._pairing, self._progress = pairing, running.get("progress")
        costs = partial(_costs, _most_waiting(analysis, pairing))
        self.job = Job(
            analysis,
            options,
            checkpoint_of(running),
            may_be_lazy=False,
            solver=Solver(method, samples_and_pairs, costs, 16_000, "rows"),
            accepted=Accepted(("drop_samples",)),
            depends_on={"pairs": f"{method} {pairing.shift} {pairing.n_pairs}"},
        )

    def read(self) -> None:
        """One read serves, unless pairing needs a baseline or the gaps first."""
        job, pairing = self.job, self._pairing
        with job.running(self._progress) as x:
            request, form = request_for(job, x), Diagonal if pairing.has_sums else Scatter
            totals = _read(x, "pairs", pairing, form)
            [(_, moments)] = totals.parts("samples")
            scatter, scale = moments_pass.about_baseline(moments, request, x.samples.n_groups)
            if max(pairing.shift) > 1 and moments.counts.n_complete < x.shape[0]:
                n_values = gaps.values_per_sample(x, totals)
                holes = x.grid.rows.indices(np.flatnonzero(n_values < n_values.max()))
                pairing = pairing._replace(holes=np.sort(pairing.numbers(holes)))
            self.are_anomalies = not x.samples.are_alike
            if (self.are_anomalies and any(pairing.shift)) or len(pairing.holes):
                remove = RemoveBaseline(scale.features.baseline, fills=False)
                totals = _read(x.map(remove) if self.are_anomalies else x, "again", pairing, None)
            model = as_model(job, x, Solution.of_nothing(scale), job.options)
        self.modes, self.metadata = model._modes, model._metadata
        self.varies, self._order = (
            self.modes.feature_variance > 0,
            np.argsort(x.grid.column_positions()),
        )
        self._pairs = next(totals.parts("pairs"))[1].moments
        if not self.varies.any():
            raise MissingDataError("No feature varies, so there are no modes. Check the selection.")
        if not pairing.has_sums:
            own = self.over_varying(moments._replace(scatter=scatter).reorder(self._order))
            self.covariance = own.scatter.matrix / scale.divisor

    def of_pairs(self, kind: str) -> Moments:
        """Return the moments of the "sums" or the "differences"."""
        found = next(self._pairs.parts(kind), (None, None))[1]
        return self.over_varying(found and found.reorder(self._order))

    def over_varying(self, moments: Moments | None) -> Moments:
        count, n = moments.counts.n_complete if moments else 0, int(self.varies.sum())
        if moments is None or count <= n or not moments.counts.seen[self.varies].all():
            raise MissingDataError(
                f"Only {count:,} samples or pairs have all their values, and {n:,} features need "
                "more than that. Add data, or select the features that have no gaps."
            )
        return moments.within(moments.counts._replace(present=moments.counts.present * self.varies))

    def with_maps(self, weights: Floats, patterns: Floats, variance: Floats) -> Modes:
        """scores = anomalies @ weights.T, and anomalies ≈ scores @ patterns."""
        maps = np.tile(0 * self.modes.factor, (2, len(variance), 1))
        maps[..., self.varies] = weights, patterns
        order = self.metadata.grid.canonical_order()
        largest = np.nan_to_num(abs(maps[1]))[:, order].argmax(axis=1)
        maps *= np.sign(maps[1, np.arange(len(variance)), order[largest]])[:, None]
        return self.modes._replace(variance=variance, components=maps[0], patterns=maps[1])


def _read(x: Matrix, label: str, pairing: Pairing, form: Any) -> PartialSums:
    how = {"pairing": pairing, "places_of": x.grid.rows.indices, "form": form}
    return x.reduce(label, partial(samples_and_pairs, **how), whole="rows")


def _most_waiting(analysis: Analysis, pairing: Pairing) -> int:
    """Return how many samples at either end of a run of chunks have their partners outside it."""
    field = analysis.fitted.table.chunked()[0]
    chunk = [max(along) for along in field.chunks(field.sample_axes)]
    return sum(
        by * math.prod(chunk[:dim]) * math.prod(pairing.shape[dim + 1 :])
        for dim, by in enumerate(pairing.shift)
    )


def _costs(n_waiting: int, budget: Budget) -> Iterator[Cost]:
    n = budget.problem.shape[1]
    result = 8 * n * (2 * n + 2 * n_waiting + 2 * budget.problem.n_groups)
    main = one_pass(
        budget,
        "rows",
        shortest_slab=min(4 * n, 4096),
        flops=2 * n,
        result=result,
        scratch=2 * result + 48 * n * n + (8 << 20) / budget.shrink,
        slab_copies=2 + 12 / n,
    )
    method = f"it builds two {n:,} × {n:,} matrices from pairs of whole samples"
    yield total_cost(
        budget, "rows", method, (main, 1), (main, 0), held=0, driver=96 * n * n, order=n
    )
