"""Kaiser's varimax rotation, and the oblique promax that starts from it."""

import numpy as np

from streampca._math.arrays import Floats, divide


def varimax(loadings: Floats, normalize: bool, max_steps: int = 5000) -> tuple[Floats, bool]:
    """Return the orthogonal (k, k) rotation of (n, k) loadings, and whether it converged.

    Kaiser normalisation gives every feature's row unit length first.
    """
    lengths = np.linalg.norm(loadings, axis=1)
    loadings, lengths = loadings[lengths > 0], lengths[lengths > 0]
    rotation = np.eye(loadings.shape[1])
    if len(loadings) == 0:
        return rotation, True
    loadings = loadings / (lengths[:, None] if normalize else lengths.max())
    for _ in range(max_steps):
        rotated = loadings @ rotation
        squares = rotated**2
        gradient = loadings.T @ (rotated * (squares - squares.mean(axis=0)))
        # Where the criterion is nearly flat, plain steps can swing for ever; this damps them.
        gradient += 0.1 * np.linalg.norm(gradient, 2) * rotation
        if not gradient.any():
            return rotation, True
        left, _, right = np.linalg.svd(gradient)
        previous, rotation = rotation, left @ right
        if (change := np.abs(rotation - previous).max()) < 1e-11:
            break
    return rotation, bool(change < 1e-6)  # Such a creep would take a million steps to matter.


def promax(rotated: Floats, power: float, normalize: bool) -> Floats:
    """Return the oblique (k, k) rotation that follows varimax (Hendrickson and White, 1964).

    It is the least-squares way to the loadings raised to a power, for scores of unit variance.
    """
    lengths = np.linalg.norm(rotated, axis=1, keepdims=True)
    loadings = divide(rotated, lengths) if normalize else rotated
    target = loadings * abs(divide(loadings, abs(loadings).max(axis=0))) ** (power - 1)
    rotation = np.linalg.lstsq(loadings, target)[0]
    return rotation * np.sqrt(np.linalg.inv(rotation.T @ rotation).diagonal())
