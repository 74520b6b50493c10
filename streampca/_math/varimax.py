"""Kaiser's varimax rotation."""

import numpy as np

from streampca._math.arrays import Floats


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
        if np.abs(rotation - previous).max() < 1e-11:
            return rotation, True
    return rotation, False
