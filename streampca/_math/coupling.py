"""How often chance would couple two fields as strongly as each mode does.

The cross-covariance is split into terms whose signs are independent if the fields are: one for each
frequency of a short record, and one for each block of a long one. Random signs give the null.
Each mode is tested without the modes before it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.linalg
from scipy.sparse.linalg import LinearOperator, cg

from streampca._math.arrays import Floats, Ints, divide
from streampca._math.eigen import eigh
from streampca._math.surrogates import Circle, seasonal_deviations

LONGEST_SHORT = 640  # Samples. Each mode of a short record costs an eigenproblem of that order.
_BLOCK_SAMPLES = 160
MOST_PCS = 200  # Of each field, that a test combines.
FEWEST_SPARE = 10  # Samples beyond the baseline and the earlier modes.
_DRAWS = 199
_ENOUGH = 20  # Draws that beat a mode, after which it is clearly not significant.
_HOPELESS = 0.5  # After a mode with this p-value, no more are tested.
_ROUNDS = 20

# The terms are not quite independent, which many features would show. So a mode must beat the null
# by a factor, chosen to hold the level on the noises of the calibration.
_MARGIN_BY_FREQUENCY = 1.02
_MARGIN_BY_BLOCK = 1.1
_MARGIN_NEAR_ONE = 0.6  # More, for a correlation near 1: there a slight error of angle tells.


class Terms(NamedTuple):
    n_terms: int
    signed: Callable[[Floats], Floats]  # The cross-covariance, given a sign for each term.
    margin: float


class Record(NamedTuple):
    """What is known of the samples of a short record."""

    circle: Circle
    root: Floats  # (m,) of the weights, which all scores carry
    season: Ints | None


def p_values(each_mode: Iterable[Terms], k: int, seed: int, unit: float | None) -> Floats:
    """Return k values that never fall. They are NaN from where the terms run out.

    If the scores are whitened, `unit` is the singular value that is a correlation of 1.
    """
    rng, found, largest = np.random.default_rng(seed), np.full(k, np.nan), 0.0
    for mode, terms in zip(range(k), each_mode):
        found[mode] = largest = max(largest, _p_value(terms, unit, rng))
        if largest > _HOPELESS:
            found[mode + 1 :] = 1
            break
    return found


def by_frequency(
    a: Floats, b: Floats, field: Floats, removed: Iterable[Floats], record: Record
) -> Iterator[Terms]:
    """Yield each mode's terms, for the (m, r) scores `a` and `b` of a short record.

    `field` has all the first field's scores. `removed` yields (m, any) series: those of the
    baselines, and then of each mode.

    The frequencies are the eigenvectors of the first field's covariance between samples. Sines
    would not do: many features show that covariance so exactly that their edges would pass for
    coupling.
    """
    lags, gram = _lag_numbers(record.circle), field @ field.T
    gram /= gram.trace()  # Its square must not overflow.
    basis = np.zeros((len(a), 0))
    for series in removed:
        lengths = np.linalg.norm(series, axis=0)
        basis = scipy.linalg.orth(np.hstack([basis, divide(series, lengths)]), 1e-9)
        if len(a) - basis.shape[1] < FEWEST_SPARE:
            return
        gram = _without(gram, basis)
        covariance = _stationary(gram, basis, _deviations(gram, basis, record), lags)
        vectors = eigh(covariance)[1][::-1]
        x, y = (vectors @ (each - basis @ (basis.T @ each)) for each in (a, b))
        yield Terms(len(x), partial(_signed_product, x, y, x.T @ y), _MARGIN_BY_FREQUENCY)


def block_count(n_samples: int) -> int:
    return min(max(n_samples // _BLOCK_SAMPLES, 12), 32)


def blocks_of(rows: Ints) -> list[Ints]:
    """Cut rows that are in order of time. The end of each is left out, to part it from the next."""
    blocks = np.array_split(rows, block_count(len(rows)))
    return [block[: len(block) - len(block) // 8] for block in blocks]


def by_block(
    products: Sequence[Floats], a_means: Floats, b_means: Floats, lost: float
) -> Iterator[Terms]:
    """Yield each mode's terms, from each block's products of scores and its (blocks, r) means.

    The means are times the root of the block's weight. They carry whatever outlasts a block, so
    their terms are by frequency. `lost` is the share of the samples that the baseline took.
    """
    u, _, vt = np.linalg.svd(sum(products))
    a_means, b_means = a_means @ u, b_means @ vt.T
    within = np.empty((len(products), len(u), len(vt)))
    for block, product, a, b in zip(within, products, a_means, b_means):
        block[:] = u.T @ product @ vt.T - np.outer(a, b)
    x, y = (scipy.fft.dct(each, axis=0, norm="ortho") for each in (a_means, b_means))
    slow = x.T @ y

    def signed(mode: int, signs: Floats) -> Floats:
        fast = np.tensordot(signs[: len(x)], within, 1)
        return (fast + _signed_product(x, y, slow, signs[len(x) :]))[mode:, mode:]

    # Both fields lack the same directions, and with other signs each lacks the other's too.
    margin = _MARGIN_BY_BLOCK / np.sqrt(1 - lost)
    for mode in range(min(len(u), len(vt))):
        yield Terms(2 * len(x), partial(signed, mode), margin)


def _signed_product(x: Floats, y: Floats, product: Floats, signs: Floats) -> Floats:
    """Only the rows that change sign are multiplied again."""
    return product - 2 * (x[signs < 0].T @ y[signs < 0])


def _p_value(terms: Terms, unit: float | None, rng: np.random.Generator) -> float:
    """Draw until the answer is clear (Besag and Clifford, 1991)."""
    size, beaten = float(np.linalg.norm(terms.signed(np.ones(terms.n_terms)), 2)), 0
    # A correlation has no room above 1, so there the margin is on r/√(1 - r²).
    explained = min(size / unit, 1) ** 2 if unit else 0
    margin = terms.margin * (1 + _MARGIN_NEAR_ONE * explained)
    size *= (1 - 1e-9) / np.sqrt(explained + (1 - explained) * margin**2)
    for draw in range(1, _DRAWS + 1):
        beaten += _reaches(terms.signed(rng.choice([-1.0, 1.0], terms.n_terms)), size)
        if beaten == _ENOUGH:
            return beaten / draw
    return (beaten + 1) / (_DRAWS + 1)


def _reaches(matrix: Floats, size: float) -> bool:
    """Whether the largest singular value does. Cholesky tells that far sooner than an SVD."""
    if size == 0:
        return True
    short = (matrix if len(matrix) < matrix.shape[1] else matrix.T) / size
    if np.linalg.norm(short) < 1:
        return False
    return scipy.linalg.lapack.dpotrf(np.eye(len(short)) - short @ short.T)[1] != 0


def _lag_numbers(circle: Circle) -> Ints:
    """Number the pairs of samples by their distance in time, within members and between them."""
    member, time = np.divmod(circle.places, circle.length)
    return 2 * abs(time[:, None] - time) + (member[:, None] != member)


def _deviations(gram: Floats, basis: Floats, record: Record) -> Floats:
    """Return each sample's size: by its weight, by its season, and by as much of its own length
    as chance does not explain. Two fields that are both large at the same times would look coupled.
    """
    left = (1 - (basis**2).sum(axis=1)).clip(0.1)
    squares = gram.diagonal().clip(0) / left / record.root**2
    seasonal = seasonal_deviations(squares, np.ones(len(gram), bool), record.season)
    own = divide(squares, seasonal**2)
    own = divide(own, own.mean())
    by_chance = 2 * divide((gram**2).sum(), gram.trace() ** 2)  # The variance of those, if normal.
    trust = 1 - by_chance / own.var() if own.var() > by_chance else 0
    return record.root * seasonal * np.sqrt(1 + trust * (own - 1))


def _stationary(gram: Floats, basis: Floats, deviation: Floats, lags: Ints) -> Floats:
    """Return the covariance that depends only on the lag, and that is nearest to a Gram matrix
    once it has been scaled and has lost the same directions.
    """
    weights = np.outer(deviation, deviation)
    totals = np.bincount(lags.ravel(), weights.ravel() ** 2)

    def matrix(by_lag: Floats) -> Floats:
        return _without(by_lag[lags] * weights, basis)

    def summed(pairs: Floats) -> Floats:
        return np.asarray(np.bincount(lags.ravel(), (pairs * weights).ravel()), float)

    shape, totals = (len(totals),) * 2, np.where(totals > 0, totals, 1)
    normal = LinearOperator(shape, lambda by_lag: summed(matrix(by_lag)), dtype=float)
    scaling = LinearOperator(shape, lambda sums: sums / totals, dtype=float)
    return matrix(cg(normal, summed(gram), rtol=1e-4, maxiter=_ROUNDS, M=scaling)[0])


def _without(matrix: Floats, basis: Floats) -> Floats:
    matrix = matrix - basis @ (basis.T @ matrix)
    matrix -= (matrix @ basis) @ basis.T
    return matrix
