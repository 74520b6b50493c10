"""The read that gives the moments of whole samples, under any baseline and policy for gaps."""

from functools import partial
from typing import Any

from streampca._math.baseline import Baseline
from streampca._math.faults import GapsFound
from streampca._math.gaps import FILL_MEAN, GapPolicy
from streampca._math.moments import Moments, fitted_and_base
from streampca._math.partial_sums import PartialSums
from streampca._math.scale import Request, Scale, Scaling
from streampca._math.sketch import Sketch, Sketching
from streampca._matrix.matrix import Matrix
from streampca._solvers import gaps


def read_moments(x: Matrix, request: Request, form: Any) -> tuple[Moments, Request]:
    """The request gains the baseline of a base period, if the same read finds one."""
    if x.samples.mask is not None:
        return _with_base(x, request, form)
    return moments_of(x, request.scaling, request.gaps, form, request.n_components), request


def read_filled(x: Matrix, request: Request, form: Any) -> tuple[Any, Scale]:
    """Gaps take the baseline, which only a first read can tell."""
    filled, scale = gaps.read_anomalies(x, request)
    seen = scale.features.baseline.seen
    filled, scaling = filled.select(columns=seen), request.scaling.take(seen)
    return scatter_of(filled, scaling, form, request.n_components), scale


def about_baseline(moments: Moments, request: Request, n_groups: int) -> tuple[Any, Scale]:
    """Return the scatter of the anomalies, and what scales each feature."""
    if base := request.base:
        drops = request.gaps.drops_features
        moments = moments.within(base.checked(moments.counts, moments.regression.groups, drops))
    baseline = base.over(moments.counts.seen) if base else moments.baseline(n_groups)
    scatter = moments.about(baseline)
    features = moments.features(baseline, scatter.diagonal())
    features = features._replace(groups=base.groups) if base else features
    return scatter, gaps.scale_of(features, request)


def moments_of(
    x: Matrix,
    scaling: Scaling,
    policy: GapPolicy,
    form: Any,
    k: int | None = None,
    statistic: Any = Moments.of,
) -> Any:
    if form is Sketch:
        form = Sketching(x.passes.schedule.block, x.precision, scaling.relative())
    label = "sketch" if isinstance(form, Sketching) else "covariance"
    check = partial(_check, scaling, gaps.stops_at_gaps(x, policy))
    return x.reduce(label, partial(statistic, form=form, k=k), whole="rows", check=check)


def _with_base(x: Matrix, request: Request, form: Any) -> tuple[Moments, Request]:
    k = request.n_components
    totals = moments_of(x, request.scaling, request.gaps, form, k, fitted_and_base)
    [(_, moments)], [(_, base)] = totals.parts("fitted"), totals.parts("base")
    plain = request._replace(scaling=Scaling(), ddof=0)
    return moments, request._replace(
        base=about_baseline(base, plain, x.samples.n_groups)[1].as_base()
    )


def scatter_of(anomalies: Matrix, scaling: Scaling, form: Any, k: int | None = None) -> Any:
    """Weighted anomalies need not have a mean of zero."""
    moments = moments_of(anomalies, scaling, FILL_MEAN, form, k)
    return moments.about(Baseline.zero(anomalies.shape[1]))


def _check(scaling: Scaling, refuses_gaps: bool, found: Moments | PartialSums) -> None:
    for moments in found.values() if isinstance(found, PartialSums) else [found]:
        scaling.check(moments.counts.seen)
        if refuses_gaps and moments.counts.has_gaps:
            raise GapsFound(moments.counts, False)
