"""The randomized solver: block Krylov on ZᵀZ or ZZᵀ, with a read or two for each product."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from streampca._math import kernels
from streampca._math.arrays import Floats, Ints, Mask
from streampca._math.eigen import Eigenpairs
from streampca._math.krylov import Krylov, Ritz, orthonormalise
from streampca._math.modes import Features, Request
from streampca._math.state import State, assemble
from streampca._matrix.passes import Passes
from streampca._solvers.exact import modes_from_samples, survey_with_gram
from streampca._solvers.survey import Solution, Survey, drop_gappy_samples, take_survey


class Iteration(NamedTuple):
    """Where to start, and when to stop."""

    seed: int
    tol: float | None
    max_passes: int


def by_krylov(passes: Passes, request: Request, missing: str, iteration: Iteration) -> Solution:
    matrix, strategy = passes.matrix, passes.strategy
    m, n = matrix.shape
    on_samples = strategy.whole == "columns" or (strategy.whole == "neither" and m < n)
    positions = matrix.tiles.rows.positions() if on_samples else matrix.column_positions()
    start = _random_rows(iteration.seed, strategy.block, positions)

    images = None
    if strategy.whole == "columns":
        start = passes.keep(orthonormalise(start))
        survey, features, state = survey_with_gram(passes, request, missing, start.T.copy())
        images = _gram_images(passes, state, len(start), 1)
        del state
    else:
        survey, features = _survey(passes, request, missing)
        start = passes.keep(orthonormalise(start if on_samples else start * features.active))
    if features.total == 0:  # Nothing varies.
        nothing = Eigenpairs(np.zeros(0), np.zeros((0, n)), np.zeros(0))
        modes, _ = features.modes(nothing, np.zeros((0, int(features.faint.sum()))))
        return Solution(modes._replace(residual=np.zeros(len(modes.variance))), 0, survey.tally)

    products = _Products(passes, survey, features)
    multiply = products.over_samples if on_samples else products.over_features
    reads_again = on_samples and not strategy.keeps_loadings
    budget = iteration.max_passes - reads_again - (2 if strategy.whole == "neither" else 1)
    ritz, unconverged = _iterate(passes, features, multiply, start, images, iteration.tol, budget)

    k, rounding = len(unconverged), request.product_rounding
    noise = np.full(len(ritz.values), 2 * rounding * ritz.values[0])
    pairs = Eigenpairs(ritz.values, ritz.vectors, noise).leading(k)
    if reads_again:
        modes, blurred = modes_from_samples(passes, survey, features, pairs)
    elif on_samples:
        modes, blurred = features.solve_from_samples(pairs, ritz.images[:k, m:])
    else:
        on_scores = ritz.images[:k, features.faint] / products.outer_factor[features.faint]
        pairs = pairs._replace(vectors=pairs.vectors * features.active)
        modes, blurred = features.modes(pairs, on_scores)
    residual = np.zeros(len(modes.variance))
    residual[:k] = ritz.residuals(rounding)[: min(k, len(residual))]
    late = tuple(int(mode) + 1 for mode in np.flatnonzero(unconverged))
    modes = modes._replace(residual=np.where(modes.variance > 0, residual, 0))
    return Solution(modes, blurred, survey.tally, late)


def _iterate(
    passes: Passes,
    features: Features,
    multiply: Callable[[Floats], Floats],
    vectors: Floats,
    images: Floats | None,
    tol: float | None,
    last_start: int,
) -> tuple[Ritz, Mask]:
    """Grow the space until the modes converge, or `last_start` reads have been exceeded."""
    strategy = passes.strategy
    carried = passes.matrix.shape[1] * strategy.keeps_loadings
    krylov = Krylov(vectors.shape[1], strategy.block, strategy.capacity, carried)
    while True:
        ritz = krylov.extend(vectors, multiply(vectors) if images is None else images)
        k = features.kept(ritz.values)
        unconverged = ritz.unconverged(k, tol, features.request.product_rounding)
        if not unconverged.any() or passes.reads > last_start:
            return ritz, unconverged
        vectors, images = passes.keep(krylov.next_vectors(ritz)), None
        if len(vectors) == 0:
            return ritz, unconverged


def _survey(passes: Passes, request: Request, missing: str) -> tuple[Survey, Features]:
    ddof = request.scaling.ddof
    if missing == "drop_samples":
        survey = drop_gappy_samples(passes, ddof)
        if len(survey.gappy_rows):
            survey = take_survey(passes, missing)._replace(tally=survey.tally)
    else:
        survey = take_survey(passes, missing)
    return survey, Features(survey.summary, survey.tally.n_samples(missing, ddof), request)


def _gram_images(passes: Passes, state: State, count: int, scale: float) -> Floats:
    """Return rows of ZZᵀv, each followed by Cᵀv if the pass kept that."""
    m, n = passes.matrix.shape
    images = assemble(state, (m, count)).T * scale
    if not passes.strategy.keeps_loadings:
        return images
    return np.concatenate([images, assemble(state, (n, count), "loadings").T], axis=1)


def _random_rows(seed: int, count: int, positions: Ints) -> Floats:
    """Each sample or feature gets the same numbers, however the data is chunked."""
    return np.random.default_rng(seed).standard_normal((count, len(positions)))[:, positions]


class _Products:
    """Multiply rows by ZᵀZ or ZZᵀ. Z is scaled to unit norm inside, to stay in float32's range."""

    def __init__(self, passes: Passes, survey: Survey, features: Features) -> None:
        self._passes, self._anomalies, self._total = passes, survey.anomalies, features.total
        self._unit_factor = features.factor / np.sqrt(features.total)
        # A feature of no weight is kept in the images at a size that changes nothing, so
        # that its regression on the scores comes out of the same products.
        self.outer_factor = features.factor.copy()
        idle = features.faint & ~features.active
        self.outer_factor[idle] = 1e-40 * np.sqrt(features.total / survey.summary.squares[idle])

    def over_features(self, rows: Floats) -> Floats:
        m, n = self._passes.matrix.shape
        operand = (rows * self._unit_factor).T.copy()
        if self._passes.strategy.whole == "rows":
            product = self._pass(kernels.scatter_times, operand, n)
        else:
            product = self._pass(kernels.transpose_times, self._pass(kernels.times, operand, m), n)
        return product.T * (self.outer_factor * np.sqrt(self._total))

    def over_samples(self, rows: Floats) -> Floats:
        m, n = self._passes.matrix.shape
        strategy = self._passes.strategy
        if strategy.whole == "columns":
            kernel = partial(
                kernels.gram_times, factor=self._unit_factor, keeps_loadings=strategy.keeps_loadings
            )
            state = self._read(kernel, rows.T.copy())
            return _gram_images(self._passes, state, len(rows), self._total)
        operand = self._pass(kernels.transpose_times, rows.T.copy(), n)
        operand = operand * self._unit_factor[:, None] ** 2
        return self._pass(kernels.times, operand, m).T * self._total

    def _pass(self, kernel: Callable[..., State], operand: Floats, size: int) -> Floats:
        return assemble(self._read(kernel, operand), (size, operand.shape[1]))

    def _read(self, kernel: Callable[..., State], operand: Floats) -> State:
        bound = partial(kernel, anomalies=self._anomalies, matrix=operand)
        return self._passes.strips(f"read {self._passes.reads + 1}", bound)
