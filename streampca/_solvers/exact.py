"""The exact solvers: covariance and svd in one read, gram in two."""

from functools import partial

from streampca._math import eigen, kernels
from streampca._math.arrays import Floats
from streampca._math.baseline import Scaling
from streampca._math.eigen import Eigenpairs
from streampca._math.faults import GapsFound
from streampca._math.modes import Features, Modes, Request
from streampca._math.moments import Moments
from streampca._math.state import State, assemble
from streampca._matrix.passes import Passes
from streampca._solvers.survey import (
    Solution,
    Survey,
    Tally,
    drop_gappy_samples,
    read_survey,
    stops_at_gaps,
    take_survey,
)


def by_moments(passes: Passes, request: Request, missing: str, is_root: bool) -> Solution:
    """Reduce the samples to their means and scatter, then solve one n × n problem."""
    if missing != "fill_mean":
        moments = accumulate(passes, request.scaling, missing, is_root)
        return from_moments(moments, request, missing)
    # Gaps take the mean of all samples, which is known only after a first read.
    survey = take_survey(passes, missing)
    features = Features(
        survey.summary, survey.tally.n_samples(missing, request.scaling.ddof), request
    )
    kernel = partial(kernels.filled_moments, anomalies=survey.anomalies, is_root=is_root)
    spread = passes.strips("covariance", kernel)["moments"].spread
    return Solution(*features.solve(spread, is_root), survey.tally)


def accumulate(passes: Passes, scaling: Scaling, missing: str, is_root: bool) -> Moments:
    matrix = passes.matrix
    kernel = partial(
        kernels.moments,
        n_features=matrix.shape[1],
        n_groups=matrix.n_groups,
        has_trend=matrix.has_trend,
        is_root=is_root,
    )
    check = partial(_check_moments, scaling, stops_at_gaps(passes, missing))
    return passes.strips("covariance", kernel, check)["moments"]


def from_moments(moments: Moments, request: Request, missing: str) -> Solution:
    tally = tally_of(moments)
    n_samples = tally.n_samples(missing, request.scaling.ddof)
    summary, spread = moments.finish()
    return Solution(*Features(summary, n_samples, request).solve(spread, moments.is_root), tally)


def tally_of(moments: Moments) -> Tally:
    return Tally(moments.present, moments.n_rows, int(moments.counts.sum()))


def _check_moments(scaling: Scaling, refuse_gaps: bool, state: State) -> None:
    moments = state["moments"]
    scaling.check(moments.seen)
    tally = tally_of(moments)
    if refuse_gaps and tally.n_complete < tally.n_rows:
        raise GapsFound(*tally, False)


def by_gram(passes: Passes, request: Request, missing: str) -> Solution:
    """Solve the m × m problem between samples, then read again for the components."""
    survey, features, state = survey_with_gram(passes, request, missing, basis=None)
    gram = assemble(state, (passes.matrix.shape[0],) * 2)
    pairs = eigen.of_symmetric(gram, features.n_modes + 1, request.product_rounding)
    del gram, state
    pairs = pairs.leading(features.kept(pairs.values))
    return Solution(*modes_from_samples(passes, survey, features, pairs), survey.tally)


def survey_with_gram(
    passes: Passes, request: Request, missing: str, basis: Floats | None
) -> tuple[Survey, Features, State]:
    """Find the baseline, and ZZᵀ or ZZᵀ·basis, in one read of whole columns."""
    m, ddof = passes.matrix.shape[0], request.scaling.ddof
    before = drop_gappy_samples(passes, ddof) if missing == "drop_samples" else None
    kernel = partial(
        kernels.census_and_gram,
        n_groups=passes.matrix.n_groups,
        refuse_gaps=stops_at_gaps(passes, missing),
        scaling=request.scaling.relative(),
        basis=basis,
        keeps_loadings=passes.strategy.keeps_loadings,
    )
    state = passes.strips("gram", kernel)
    survey = read_survey(state, m)
    survey = survey._replace(tally=(before or survey).tally)
    features = Features(survey.summary, survey.tally.n_samples(missing, ddof), request)
    return survey, features, state


def modes_from_samples(
    passes: Passes, survey: Survey, features: Features, pairs: Eigenpairs
) -> tuple[Modes, int]:
    """Turn eigenvectors over samples into components, with one more read."""
    vectors = passes.keep(pairs.vectors.T.copy())
    kernel = partial(kernels.transpose_times, anomalies=survey.anomalies, matrix=vectors)
    shape = (passes.matrix.shape[1], vectors.shape[1])
    loadings = assemble(passes.tiles("components", kernel), shape)
    return features.solve_from_samples(pairs, loadings.T)
