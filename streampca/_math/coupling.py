"""How often chance would couple two fields as strongly as each mode does.

The cross-covariance is split into terms whose signs are independent if the fields are: one for each
frequency of a short record, and one for each block of a long one. Random signs give the null.
Each mode is tested without the modes before it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import scipy.fft
import scipy.linalg

from streampca._math.arrays import Floats, Ints, divide
from streampca._math.surrogates import Circle

LONGEST_SHORT = 640  # Samples. Each mode of a short record costs an eigenproblem of that order.
N_BLOCKS = 24
MOST_PCS = 200  # Of each field, that a test combines.
FEWEST_SPARE = 10  # Samples beyond the baseline and the earlier modes.
_DRAWS = 199
_ENOUGH = 20  # Draws that beat a mode, after which it is clearly not significant.
_HOPELESS = 0.5  # After a mode with this p-value, no more are tested.
_ROUNDS = 4

# The observed cross-covariance, the same under signs for its terms, and the number of those.
Terms = tuple[Floats, Callable[[Floats], Floats], int]


def p_values(each_mode: Iterable[Terms], k: int, seed: int) -> Floats:
    """Return k values that never fall. They are NaN from where the terms run out."""
    rng, found, largest = np.random.default_rng(seed), np.full(k, np.nan), 0.0
    for mode, terms in zip(range(k), each_mode):
        found[mode] = largest = max(largest, _p_value(*terms, rng))
        if largest > _HOPELESS:
            found[mode + 1 :] = 1
            break
    return found


def by_frequency(
    a: Floats, b: Floats, field: Floats, removed: Iterable[Floats], root: Floats, circle: Circle
) -> Iterator[Terms]:
    """Yield each mode's terms, for the (m, r) scores `a` and `b` of a short record.

    `field` has all the first field's scores, and `root` the roots of the weights, which all scores
    carry. `removed` yields (m, any) series: those of the baselines, and then of each mode.

    The frequencies are the eigenvectors of the first field's covariance between samples. Sines
    would not do: many features show that covariance so exactly that their edges would pass for
    coupling.
    """
    lags, gram = _lag_numbers(circle), field @ field.T
    basis = np.zeros((len(a), 0))
    for series in removed:
        lengths = np.linalg.norm(series, axis=0)
        basis = scipy.linalg.orth(np.hstack([basis, divide(series, lengths)]), 1e-9)
        if len(a) - basis.shape[1] < FEWEST_SPARE:
            return
        covariance = _stationary(_without(gram, basis), basis, root, lags)
        vectors = np.linalg.eigh(covariance)[1]
        x, y = (vectors.T @ (each - basis @ (basis.T @ each)) for each in (a, b))
        yield x.T @ y, lambda signs, x=x, y=y: (x.T * signs) @ y, len(x)  # type: ignore[misc]


def blocks_of(rows: Ints) -> list[Ints]:
    """Cut rows that are in order of time. A margin after each block keeps it from the next."""
    return [block[: len(block) - len(block) // 8] for block in np.array_split(rows, N_BLOCKS)]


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
    for mode in range(min(len(u), len(vt))):

        def signed(signs: Floats, mode: int = mode) -> Floats:
            fast = np.tensordot(signs[: len(x)], within, 1)
            return (fast + (x.T * signs[len(x) :]) @ y)[mode:, mode:]

        # Both fields lack the same directions, and with other signs each lacks the other's too.
        yield signed(np.ones(2 * len(x))) * np.sqrt(1 - lost), signed, 2 * len(x)


def _p_value(
    observed: Floats, signed: Callable[[Floats], Floats], n_terms: int, rng: np.random.Generator
) -> float:
    """Draw until the answer is clear (Besag and Clifford, 1991)."""
    size, beaten = np.linalg.norm(observed, 2) * (1 - 1e-9), 0
    for draw in range(1, _DRAWS + 1):
        beaten += _reaches(signed(rng.choice([-1.0, 1.0], n_terms)), size)
        if beaten == _ENOUGH:
            return beaten / draw
    return (beaten + 1) / (_DRAWS + 1)


def _reaches(matrix: Floats, size: float) -> bool:
    """Whether the largest singular value does. Cholesky tells that far sooner than an SVD."""
    if size == 0 or np.linalg.norm(matrix) < size:
        return size == 0
    short = (matrix if len(matrix) < matrix.shape[1] else matrix.T) / size
    return scipy.linalg.lapack.dpotrf(np.eye(len(short)) - short @ short.T)[1] != 0


def _lag_numbers(circle: Circle) -> Ints:
    """Number the pairs of samples by their distance in time, within members and between them."""
    member, time = np.divmod(circle.places, circle.length)
    return 2 * abs(time[:, None] - time) + (member[:, None] != member)


def _stationary(gram: Floats, basis: Floats, root: Floats, lags: Ints) -> Floats:
    """Return the covariance that depends only on the lag, and that is nearest to a Gram matrix
    once it has been weighted and has lost the same directions.
    """
    weights = np.outer(root, root)
    totals = np.bincount(lags.ravel(), weights.ravel() ** 2)
    by_lag, fitted = np.zeros(len(totals)), np.zeros_like(gram)
    for _ in range(_ROUNDS):
        by_lag += divide(np.bincount(lags.ravel(), ((gram - fitted) * weights).ravel()), totals)
        fitted = _without(by_lag[lags] * weights, basis)
    return fitted


def _without(matrix: Floats, basis: Floats) -> Floats:
    matrix = matrix - basis @ (basis.T @ matrix)
    matrix -= (matrix @ basis) @ basis.T
    return matrix
