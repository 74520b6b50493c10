"""Speed up the rounds of filling, by carrying the modes on the way that they last moved."""

import numpy as np

from streampca._math.arrays import Floats, divide
from streampca._math.baseline import Baseline
from streampca._math.modes import Modes


def change(old: Modes, new: Modes) -> float:
    """Return the relative distance between the covariances that two sets of modes explain."""
    overlap = _overlap(old, new)
    a, b = (each.variance / (new.variance[0] or 1) for each in (old, new))
    return (abs(float(a @ a + b @ b - 2 * a @ overlap**2 @ b)) / float(b @ b or 1)) ** 0.5


def carried_on(old: Modes, new: Modes, share: float) -> Modes:
    """Return the modes and the baseline that lie beyond `new` by a share of the step from `old`.

    Modes of like variance turn freely among themselves, so the old are first turned to the new.
    """
    if not np.array_equal(old.baseline.seen, new.baseline.seen) or not new.variance.all():
        return new
    before, after = (np.sqrt(each.variance)[:, None] for each in (old, new))
    left, _, right = np.linalg.svd(after * _overlap(new, old) * before.T, full_matrices=False)
    loadings = (1 + share) * after * new.patterns
    # A mode that the old ones lack stays as it is.
    lacking = np.eye(len(left)) - left @ left.T
    loadings -= share * (
        (left @ right * before.T) @ old.patterns + (lacking * after.T) @ new.patterns
    )

    in_z = np.nan_to_num(loadings * new.factor)
    turn, deviation, _ = np.linalg.svd(in_z, full_matrices=False)
    patterns = divide(turn.T @ loadings, deviation[:, None])
    return new._replace(
        variance=deviation**2,
        components=patterns * new.factor,
        patterns=patterns,
        baseline=_carried_baseline(old.baseline, new.baseline, share),
    )


def _carried_baseline(old: Baseline, new: Baseline, share: float) -> Baseline:
    old_mean = old.mean + (new.origin - old.origin) @ old.slope
    return new._replace(
        mean=new.mean + share * (new.mean - old_mean),
        slope=new.slope + share * (new.slope - old.slope),
    )


def _overlap(a: Modes, b: Modes) -> Floats:
    return np.nan_to_num(a.components) @ np.nan_to_num(b.components).T
