"""The number of modes that probabilistic PCA finds likeliest (Minka, 2000, equation 30)."""

import numpy as np
from scipy.special import gammaln

from streampca._math.arrays import Floats

_SMALLEST = 1e-15  # A variance below it is null, as in scikit-learn.


def likeliest_rank(variances: Floats, n_samples: float) -> int:
    """`variances` are those of all the modes, in descending order."""
    n, log_m = len(variances), np.log(n_samples)
    evidence, prior, within = np.full(n, -np.inf), 0.0, 0.0
    with np.errstate(divide="ignore", invalid="ignore"):  # Equal variances leave no evidence.
        for k in range(1, min(n, int((variances >= _SMALLEST).sum()) + 1)):
            kept, last = variances[:k], variances[k - 1]
            noise = max(variances[k:].mean(), _SMALLEST)
            prior += gammaln((n - k + 1) / 2) - (n - k + 1) / 2 * np.log(np.pi) - np.log(2)
            # The Hessian has a factor for each kept mode with each later one.
            within += np.log(last - variances[k:]).sum() + np.log(1 / last - 1 / kept[:-1]).sum()
            n_angles = n * k - k * (k + 1) / 2
            hessian = within + (n - k) * np.log(1 / noise - 1 / kept).sum() + n_angles * log_m
            likelihood = -n_samples / 2 * (np.log(kept).sum() + (n - k) * np.log(noise))
            volume = (n_angles + k) / 2 * np.log(2 * np.pi) - hessian / 2 - k / 2 * log_m
            evidence[k] = prior + likelihood + volume
    return int(np.where(np.isnan(evidence), -np.inf, evidence).argmax())
