"""Which modes are real, and how sure their variances are. No data is read."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from streampca._errors import LayoutError, PlanError, warn
from streampca._labels.metadata import Metadata
from streampca._math import bootstrap, rule_n, sampling
from streampca._math.arrays import Floats, Mask
from streampca._math.largest_eigenvalue import Spectrum
from streampca._math.modes import Modes
from streampca._math.persistence import Persistence
from streampca._math.sampling import Sampling
from streampca._models.scores import Scores
from streampca._options import checked, positive

_UNMEASURED = (
    "the fit has not measured how much its samples persist, as with statistics, batches and models "
    "of earlier releases. Give its scores, or effective_samples"
)
_FILLED = "its gaps were filled from its own modes. Go by the number that filled them best"


class Thresholds(NamedTuple):
    """The variance that noise stays below in each mode's place; NaN from where none can be told."""

    values: Floats
    significant: Mask
    doubt: str = ""  # Why any is NaN.


def measured(modes: Modes, metadata: Metadata, given: Any = None) -> Sampling | None:
    """Return what the fit found, or else what follows from a count or from scores."""
    if given is not None and np.ndim(given) == 0 and not isinstance(given, xr.Dataset):
        return sampling.of_independent(modes, checked("effective_samples", positive, given))
    own = metadata.sampling()
    if given is not None:
        return _of_scores(Scores.of(given, modes, metadata), modes, metadata, own)
    if own or (modes.total_variance and (metadata.is_dated or metadata.options["sample_weights"])):
        return own
    return sampling.of_independent(modes, modes.n_samples, metadata.n_terms())


def north_errors(modes: Modes, metadata: Metadata, given: Any) -> xr.DataArray:
    """Its values are for as many samples as are given; by default, for all that were fitted."""
    variance, k = modes.variance, len(modes.variance)
    if found := measured(modes, metadata, given):
        counts, between = (_for_each(x, k) for x in (found.effective_samples, found.between))
    else:
        counts = between = np.full(k, np.nan)
    # The mode after the last is unknown unless the fit computed it.
    values = np.append(variance, metadata.diagnostics["variances"][k:][:1])
    larger, smaller = values[:-1], values[1:]
    is_apart = larger - smaller > (larger + smaller) * np.sqrt(2 / between[: len(larger)])
    is_apart = np.concatenate([[True], is_apart, [True]])[: k + 1]
    coords = {
        "separated": ("mode", is_apart[:-1] & is_apart[1:] & (variance > 0)),
        "effective_samples": ("mode", counts),
    }
    errors = variance * np.sqrt(2 / (modes.n_samples if given is None else counts))
    attrs = {} if found else {"reason": f"No mode is called separated: {_UNMEASURED}."}
    return _per_mode(errors, "north_errors").assign_coords(coords).assign_attrs(attrs)


def thresholds(
    modes: Modes, metadata: Metadata, found: Sampling | None, level: float
) -> Thresholds:
    k = len(modes.variance)
    is_filled = metadata.options["missing"] == "iterate" and metadata.diagnostics["filled_values"]
    if found is None or is_filled:
        return Thresholds(
            np.full(k, np.nan), np.zeros(k, bool), _FILLED if is_filled else _UNMEASURED
        )
    laws, is_too_short = found.verdict
    if not laws:
        doubt = "it needs features that vary, and their variances in memory"
        return Thresholds(np.full(k, np.nan), np.zeros(k, bool), doubt)
    values, doubt = _for_each([law.quantile(level) for law in laws], k), ""
    if is_too_short and len(laws) <= k:
        values[len(laws) - 1 :] = np.nan
        doubt = (
            f"from mode {len(laws)} on, the record has so few independent samples that noise could "
            "put all of the variance in one mode. Use a longer record"
        )
    return Thresholds(values, np.logical_and.accumulate(modes.variance > values), doubt)


def rule_n_shares(modes: Modes, metadata: Metadata, given: Any, level: float) -> xr.DataArray:
    values, significant, doubt = thresholds(
        modes, metadata, measured(modes, metadata, given), level
    )
    shares = _per_mode(values / (modes.total_variance or 1), "rule_n")
    if doubt:
        shares.attrs["reason"] = f"Rule N cannot tell: {doubt}."
        warn(shares.attrs["reason"])
    return shares.assign_coords(significant=("mode", significant))


def suggestion(modes: Modes, metadata: Metadata, given: Any) -> tuple[int | None, str]:
    """Return how many modes stand above noise, if that can be told, and the same in words."""
    found = measured(modes, metadata, given)
    _, significant, doubt = thresholds(modes, metadata, found, rule_n.USUAL_LEVEL)
    count = int(significant.sum())
    if doubt and not count:
        return None, f"unknown: {doubt}"
    assert found is not None
    is_settled = count < len(significant) or metadata.options["n_components"] == "auto"
    bound = "" if is_settled and not doubt else "at least "
    taken = "" if found.is_series else ", if the samples are independent"
    return count, f"{bound}{count:,}: the modes that stand above noise by rule N{taken}"


def resample(
    modes: Modes, metadata: Metadata, given: Any, n: int, block: int | None, seed: int
) -> xr.Dataset:
    scores, options = Scores.of(given, modes, metadata), metadata.options
    if scores.weight is None:
        raise LayoutError(
            f"The samples were weighted by {options['sample_weights']}, which the scores lack. "
            "Fit with the weights as a coordinate."
        )
    is_there = ~np.isnan(scores.values).any(axis=-1)
    values, weight = scores.values[is_there], scores.weight[is_there]
    if block and block > len(values) / 2:
        raise PlanError(f"block={block} is over half of the {len(values):,} samples. Shorten it.")
    each = [] if block else _persistence(scores, modes, metadata)
    attrs: dict[str, Any] = {"block": block or bootstrap.block_length(each, len(values))}
    center = options["center"] and not options["base_period"]
    variances, congruence = bootstrap.resampled(
        values, weight, n, attrs["block"], seed, options["ddof"], center
    )
    if not block:
        count = weight.sum() ** 2 / (weight @ weight)
        damping = np.ones(len(each))
        if options["standardize"] is True and modes.components.size:
            damping = bootstrap.damping_by_standardising(modes)
        unbiased = _unbiased(modes, metadata, each, count)
        freedom = max(count - metadata.n_terms(), 1)
        variances = bootstrap.corrected(variances, modes.variance, unbiased, each, freedom, damping)
    if (lost := np.flatnonzero(np.isnan(variances[0]))).size:
        congruence[:, lost] = np.nan
        attrs["reason"] = (
            f"The bootstrap is NaN for {len(lost)} of the modes, from mode {lost[0] + 1}: their "
            f"scores persist so long that the record holds under {bootstrap.FEWEST_SAMPLES} "
            "independent samples. Use a longer record, or remove a trend or a cycle in the fit."
        )
        warn(attrs["reason"])
    dims = ("member", "mode")
    return xr.Dataset(
        {"explained_variance": (dims, variances), "congruence": (dims, congruence)},
        {"member": np.arange(1, n + 1), "mode": np.arange(1, values.shape[1] + 1)},
        attrs,
    )


def _persistence(scores: Scores, modes: Modes, metadata: Metadata) -> list[Persistence]:
    own, k = metadata.sampling(), len(modes.variance)
    if own and not own.is_series:
        return [Persistence()] * k
    each = sampling.persistences(scores.stretch(), *_noise(modes, own))
    return each + each[-1:] * (k - len(each))


def _unbiased(modes: Modes, metadata: Metadata, each: list[Persistence], count: float) -> Floats:
    """Take out the later modes' share in each variance, and put back what the baseline took."""
    of_mean, of_variance, _ = np.transpose(each)
    own = metadata.sampling()
    shared = np.minimum(of_variance, own.noise.of_variance if own and own.noise else 1)
    later = (modes.total_variance - modes.variance.cumsum()).clip(0)
    variance = np.maximum(modes.variance - later * shared / count, modes.variance / 2)
    if metadata.options["base_period"] or not metadata.options["center"]:
        return variance
    if metadata.options["standardize"]:  # The features' own variances lost as much.
        return variance
    n_slow = 1 + (metadata.design.detrend is not None)
    kept = max(count - metadata.n_terms(), 1) / (count - metadata.options["ddof"])
    return variance / kept * (1 + n_slow * (of_mean - 1) / count)


def _of_scores(scores: Scores, modes: Modes, metadata: Metadata, own: Sampling | None) -> Sampling:
    """A fit sees the noise itself, so its verdict stands. Scores show only their own modes."""
    count = sampling.spare_samples(modes.n_samples, metadata.n_terms())
    if scores.weight is not None:
        weight = scores.weight[~np.isnan(scores.values[..., 0])]
        count *= weight.mean() ** 2 / (weight**2).mean()
    each, between = sampling.effective_samples(scores.stretch(), count, *_noise(modes, own))
    if own and own.is_series:
        return own._replace(effective_samples=each, between=between)

    def between_samples(j: int) -> rule_n.Samples:
        return rule_n.Samples(Spectrum.flat(min(each[j:] or each[-1:])))

    return Sampling(rule_n.judge(modes, between_samples), each, between, True, None)


def _noise(modes: Modes, own: Sampling | None) -> tuple[Persistence | None, int]:
    """Return the noise's persistence, and how many modes stand above it."""
    return (own.noise, own.verdict.n_above(modes.variance)) if own else (None, 0)


def _for_each(values: list[float], k: int) -> Floats:
    """The last value holds for all later modes."""
    return np.pad(values[:k], (0, max(k - len(values), 0)), mode="edge").astype(float)


def _per_mode(values: Floats, name: str) -> xr.DataArray:
    return xr.DataArray(values, {"mode": np.arange(1, len(values) + 1)}, "mode", name)
