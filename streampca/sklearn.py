"""scikit-learn estimators that are exact, and stay lazy on Dask input."""

import math
import numbers
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Self, TypeAlias

import dask
import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
from numpy.typing import ArrayLike, NDArray

from streampca._api.fitting import Fitted, fit_precisely, fit_statistics
from streampca._api.job import Job
from streampca._api.streams import Stream
from streampca._errors import MissingDataError, PlanError, require
from streampca._labels.inputs import as_labelled
from streampca._labels.keywords import Shaped
from streampca._math import minka
from streampca._math.arrays import dense, divide, like, to_host
from streampca._models.pca_model import PCAModel
from streampca._options import FitOptions, checked, choice, fraction, integer
from streampca._run.advice import ESTIMATOR

require("sklearn", "sklearn", "streampca.sklearn")

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin  # noqa: E402
from sklearn.utils import check_array, check_random_state  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["PCA", "TruncatedSVD"]

Samples: TypeAlias = ArrayLike | Shaped  # Dask and sparse arrays too.
Values: TypeAlias = NDArray[np.floating] | da.Array  # The latter for Dask input.
Seed: TypeAlias = int | np.random.RandomState | None

_BATCH_VALUES = 1 << 18
# So that partial_fit can go on after fit, the covariance is chosen up to one number of features,
_FEW_FEATURES = 512
_MOST_FEATURES_KEPT = 2048  # and is kept up to another.
_FLOATS = [np.float64, np.float32]
_RESULTS = (
    *("model_", "mean_", "components_", "explained_variance_", "explained_variance_ratio_"),
    *("singular_values_", "noise_variance_", "n_samples_", "n_components_", "n_features_"),
)
# scikit-learn's and dask-ml's names for what they want, and the solver that gives it.
_SOLVERS = {
    **dict.fromkeys(["auto", "arpack"], "auto"),
    **dict.fromkeys(["svd", "tsqr"], "svd"),
    **dict.fromkeys(["covariance", "covariance_eigh"], "covariance"),
    "full": "exact",
    "gram": "gram",
    "randomized": "randomized",
}


class _Projection(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    components_: Any
    random_state: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "components_")

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _fitted(self, X: Any, wants_statistics: bool = False, **options: Any) -> Fitted:
        state = self.random_state
        seed = 0 if state is None else check_random_state(state).randint(2**31 - 1)
        precision = "auto" if X.dtype == np.float32 else "double"
        job = Job(
            X, FitOptions(**options, seed=seed, precision=precision), None, accepted=ESTIMATOR
        )
        fitted = fit_precisely(job, None, wants_statistics)
        if isinstance(X, np.ndarray) and fitted.model._metadata.diagnostics["empty_samples"]:
            raise MissingDataError("Some rows of X are all NaN. Drop them.")
        return fitted

    def _projected(self, X: Any, mean: Any, scale: Any = 1) -> Any:
        X = self._validated(X, reset=False, is_checked=False)
        dtype = np.dtype(np.float32 if X.dtype == np.float32 else float)
        project = partial(
            _project, mean=mean, components=self.components_, scale=scale, dtype=dtype
        )
        if not _is_lazy(X):
            return project(X)
        chunks = (X.chunks[0], (len(self.components_),))
        return X.rechunk({1: -1}).map_blocks(
            project, is_lazy=True, chunks=chunks, meta=np.empty((0, 0), dtype)
        )

    def _validated(self, X: Any, *, reset: bool, least: int = 1, is_checked: bool = True) -> Any:
        """Values are checked as they are used, unless `is_checked`; those on disk always are."""
        is_plain = type(X) is np.memmap or (type(X) is np.ndarray and not is_checked)
        if is_plain and X.ndim == 2 and X.dtype.kind in "fiu" and len(X) >= least:
            if reset or X.shape[1] != self.n_features_in_ or "feature_names_in_" in vars(self):
                validate_data(self, X, reset=reset, skip_check_array=True)
            return X
        if not _is_lazy(X):
            return validate_data(
                self, X, reset=reset, dtype=_FLOATS, accept_sparse="csr", ensure_min_samples=least
            )
        if X.ndim != 2:
            raise PlanError(f"X must be samples × features, not {X.ndim}-dimensional.")
        header = (
            np.empty((0, X.shape[1]))
            if isinstance(X, da.Array)
            else pd.DataFrame(columns=X.columns)
        )
        validate_data(self, header, reset=reset, skip_check_array=True)
        return as_labelled(X)[0].data


def _project(
    X: Any, mean: Any, components: Any, scale: Any, dtype: Any, is_lazy: bool = False
) -> Any:
    if scipy.sparse.issparse(X):
        return ((X @ components.T - components @ mean) * scale).astype(dtype)
    scores, step = np.empty((len(X), len(components)), dtype), max(_BATCH_VALUES // X.shape[1], 1)
    for start in range(0, len(X), step):
        anomalies = X[start : start + step] - np.asarray(mean, like=X)
        scores[start : start + step] = to_host(anomalies @ like(components, anomalies).T) * scale
    if not is_lazy and not np.isfinite(scores).all():
        raise MissingDataError("X holds NaN or infinity. Impute or drop those samples.")
    return scores


class PCA(_Projection):
    """Principal component analysis, with the interface of scikit-learn and dask-ml.

    Parameters
    ----------
    n_components
        A count, a share of the variance between 0 and 1, "mle" for Minka's estimate, or None
        for all modes.
    whiten
        Scale the scores to unit variance.
    svd_solver
        "auto", "full", or one of streampca's solvers.
    tol, random_state
        For the randomized solver, which iterates until it has converged.
    copy, iterated_power, n_oversamples, power_iteration_normalizer
        Accepted so that existing code runs. The input is never modified.

    Attributes
    ----------
    model_ : PCAModel
        The model behind the usual attributes.

    Examples
    --------
    >>> from streampca.sklearn import PCA
    >>> PCA(1).fit([[0, 0], [3, 4], [6, 8]]).components_.round(6).tolist()
    [[0.6, 0.8]]
    """

    def __init__(
        self,
        n_components: int | float | Literal["mle"] | None = None,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | Literal["auto"] = "auto",
        random_state: Seed = None,
        *,
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state

    def fit(self, X: Samples, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit on all of X, forgetting earlier batches. A weight of 2 counts a sample twice."""
        return self._fit(self._validated(X, reset=True, least=2), sample_weight)

    def _fit(self, X: Any, sample_weight: Any) -> Self:
        solver = _SOLVERS[checked("svd_solver", choice(*_SOLVERS), self.svd_solver)]
        if solver in ("auto", "exact") and X.shape[1] <= _FEW_FEATURES:
            solver = "covariance"
        elif solver == "exact":
            solver = "gram" if X.shape[0] < X.shape[1] else "covariance"
        self._stream: Any = None
        weight = None if sample_weight is None else np.asarray(sample_weight, float)
        weight = np.full(X.shape[0], weight) if np.isscalar(sample_weight) else weight
        options: dict[str, Any] = {
            "solver": solver,
            "tol": self.tol or None,
            "sample_weights": weight,
            "ddof": int(weight is None),
        }
        is_kept = weight is None and X.shape[1] <= _MOST_FEATURES_KEPT
        model, _, self._statistics = self._fitted(X, is_kept, **self._wanted(), **options)
        self.n_samples_seen_, self._is_single = model.n_samples, X.dtype == np.float32
        if weight is None:
            return self._adopt(model, model.n_samples)
        return self._adopt(_as_repeats(model, total := float(weight.sum())), total)

    def partial_fit(self, X: Samples, y: object = None) -> Self:
        """Add a batch of any size. The result is that of one fit on all the samples so far."""
        stream, start = getattr(self, "_stream", None), getattr(self, "_statistics", None)
        if stream is None and start is None and "model_" in vars(self):
            raise PlanError(
                "partial_fit cannot go on from this fit, which kept no covariance. That takes "
                f'svd_solver="covariance", no sample_weight, and at most {_MOST_FEATURES_KEPT:,} '
                "features. Or else give every batch, the first too, to partial_fit of a new PCA."
            )
        is_first = stream is None and start is None
        batch = self._validated(X, reset=is_first, least=1)
        self._is_single = batch.dtype == np.float32 and (is_first or self._is_single)
        if stream is None:
            solver = "covariance" if start is None else self.model_._metadata.diagnostics["solver"]
            stream = Stream(FitOptions(**self._wanted(), solver=solver), start, is_estimator=True)
            self.n_samples_seen_ = 0 if start is None else start.count
        stream.add(batch)
        self.n_samples_seen_ = (
            stream.statistics().count if _is_lazy(batch) else self.n_samples_seen_ + batch.shape[0]
        )
        self._stream, self._statistics, self._unsolved = stream, None, self._wanted()
        for name in _RESULTS:
            self.__dict__.pop(name, None)
        return self

    def __getattr__(self, name: str) -> Any:
        """After `partial_fit`, the eigenproblem waits until a result is asked for."""
        state = vars(self)
        if name not in _RESULTS or state.get("_stream") is None or self.n_samples_seen_ < 2:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        wanted = {"n_components": None} | self._unsolved
        if wanted["n_components"] and self.n_samples_seen_ < self.n_features_in_:
            wanted["n_components"] = min(wanted["n_components"], self.n_samples_seen_)
        self._adopt(model := self._stream.model(**wanted), model.n_samples)
        return state[name]

    def transform(self, X: Samples) -> Values:
        """Return the scores of X: a Dask array for Dask input."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        scale = divide(1, np.sqrt(self.explained_variance_)) if self.whiten else 1
        return self._projected(X, self._precise_mean(), scale)

    def _precise_mean(self) -> Any:
        """float32 would round a large mean by more than small scores can bear."""
        mean, precise = self.mean_, vars(self).get("_mean")  # Users may set mean_ themselves.
        return precise if mean is vars(self).get("_rounded_mean") else mean

    def inverse_transform(self, X: Samples) -> Values:
        """Return the data that scores stand for."""
        check_is_fitted(self, "model_")
        scores = as_labelled(X)[0].data if _is_lazy(X) else check_array(X, dtype=_FLOATS)
        if scores.shape[1] != self.n_components_:
            raise PlanError(
                f"X has {scores.shape[1]} columns, and the model {self.n_components_} modes."
            )
        scale = np.sqrt(self.explained_variance_)[:, None] if self.whiten else 1
        values = scores @ (scale * self.components_) + self._precise_mean()
        return values.astype(np.result_type(scores.dtype, "f4"))

    def get_covariance(self) -> NDArray[np.floating]:
        """Return the covariance of the probabilistic PCA model (Tipping and Bishop, 1999)."""
        check_is_fitted(self, "model_")
        excess = np.maximum(self.explained_variance_ - self.noise_variance_, 0)
        identity = np.eye(self.n_features_in_, dtype=excess.dtype)
        return (self.components_.T * excess) @ self.components_ + self.noise_variance_ * identity

    def get_precision(self) -> NDArray[np.floating]:
        """Return the inverse of `get_covariance`."""
        return np.linalg.inv(self.get_covariance())

    def score_samples(self, X: Samples) -> Values:
        """Return the log-likelihood of each sample under the probabilistic PCA model."""
        precision = self.get_precision()
        anomalies = dense(self._validated(X, reset=False)) - self._precise_mean()
        distance = (anomalies * (anomalies @ precision)).sum(axis=1)
        constant = self.n_features_in_ * np.log(2 * np.pi) - np.linalg.slogdet(precision)[1]
        return -(distance + constant) / 2

    def score(self, X: Samples, y: object = None) -> float:
        """Return the mean log-likelihood of the samples."""
        return float(self.score_samples(X).mean())

    def _wanted(self) -> dict[str, Any]:
        k = self.n_components
        if k is None or k == "mle":
            return {}
        if isinstance(k, numbers.Integral):
            return {"n_components": max(checked("n_components", integer(0), k), 1)}
        return {"variance_fraction": checked("n_components", fraction, k)}

    def _adopt(self, model: PCAModel, count: float) -> Self:
        """`count` is the number of samples, with their repeats."""
        mean, variance = model.mean.values, model.explained_variance.values
        if np.isnan(mean).any():
            raise MissingDataError(f"Column {np.isnan(mean).argmax()} of X is all NaN. Drop it.")
        k, most = len(variance), min(math.ceil(count), len(mean))
        if self.n_components == "mle":
            if count < len(mean):
                raise PlanError("n_components='mle' is only supported if n_samples >= n_features.")
            k = min(minka.likeliest_rank(np.pad(variance, (0, most - k)), count), k)
        elif self.n_components == 0:
            k = 0
        left = self._left_over(model) + variance[k:].sum()
        self.model_ = model.truncate(k) if 0 < k < len(variance) else model
        dtype, variance, self._mean = np.float32 if self._is_single else float, variance[:k], mean
        self.mean_ = self._rounded_mean = mean.astype(dtype)
        self.components_ = model.components.values[:k].astype(dtype)
        self.explained_variance_ = variance.astype(dtype)
        self.explained_variance_ratio_ = divide(variance, model.total_variance).astype(dtype)
        self.singular_values_ = np.sqrt(variance * (count - 1)).astype(dtype)
        self.n_samples_, self.n_components_, self.n_features_ = round(count), k, len(mean)
        self.noise_variance_ = float(left / (most - k)) if k < most else 0.0
        return self

    def _left_over(self, model: PCAModel) -> float:
        """Where the difference cancels, as in mixed units, the other modes are added up."""
        variance, total = model.explained_variance.values, model.total_variance
        kept = self._statistics if self._stream is None else self._stream.statistics()
        left = max(total - variance.sum(), 0)
        if kept is not None and left < 1e3 * kept._metadata.diagnostics["product_rounding"] * total:
            with suppress(PlanError):
                every = fit_statistics(kept, FitOptions()).explained_variance.values
                return float(every[len(variance) :].sum())
        return float(left)


def _as_repeats(model: PCAModel, count: float) -> PCAModel:
    """Return a model whose variances divide by the sum of the weights, now by that less one."""
    if count <= 1:
        raise PlanError(
            f"sample_weight counts repeats, so must add up to more than 1, not {count:g}. "
            "Multiply weights that are shares by the number of samples."
        )
    modes, factor = model._modes, count / (count - 1)
    scaled = modes._replace(
        variance=modes.variance * factor,
        feature_variance=modes.feature_variance * factor,
        total_variance=modes.total_variance * factor,
    )
    return PCAModel(model._decomposition.with_modes(scaled))


class TruncatedSVD(_Projection):
    """The SVD of data that is not centred, with scikit-learn's interface.

    Parameters
    ----------
    n_components
        How many singular vectors to keep.
    algorithm
        Either one gives a converged answer, by the solver that suits the data.
    tol, random_state
        For the randomized solver.
    n_iter, n_oversamples, power_iteration_normalizer
        Accepted so that existing code runs.

    Examples
    --------
    >>> from streampca.sklearn import TruncatedSVD
    >>> TruncatedSVD(1).fit([[3, 4], [0, 0], [6, 8]]).components_.round(6).tolist()
    [[0.6, 0.8]]
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        algorithm: str = "randomized",
        n_iter: int = 5,
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Seed = None,
        tol: float = 0.0,
    ) -> None:
        self.n_components = n_components
        self.algorithm = algorithm
        self.n_iter = n_iter
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.tol = tol

    def fit(self, X: Samples, y: object = None) -> Self:
        """Find the leading singular vectors of X."""
        checked("algorithm", choice("randomized", "arpack", "tsqr"), self.algorithm)
        return self._fit(self._validated(X, reset=True, least=2))

    def _fit(self, X: Any) -> Self:
        options: dict[str, Any] = {"n_components": self.n_components, "tol": self.tol or None}
        self.model_ = model = self._fitted(X, **options, center=False, ddof=0).model
        self.components_, squares = model.components.values, model.explained_variance.values
        self.singular_values_ = np.sqrt(squares * model.n_samples)
        mean = np.asarray(X.sum(axis=0, dtype=float)).ravel() / model.n_samples
        variance, total = (
            squares - (self.components_ @ mean) ** 2,
            model.total_variance - mean @ mean,
        )
        rounding = np.finfo(
            np.float32 if X.dtype.kind == "f" and X.dtype.itemsize <= 4 else float
        ).eps
        if (variance < 1e4 * rounding * squares).any():  # The mean has cancelled their digits.
            scores = self._projected(X, mean).astype(float)
            variance = np.asarray(scores.var(axis=0))
            total = self._fitted(X, n_components=1, ddof=0).model.total_variance
        self.explained_variance_, self.explained_variance_ratio_ = variance, divide(variance, total)
        return self

    def transform(self, X: Samples) -> Values:
        """Return X on the singular vectors: a Dask array for Dask input."""
        check_is_fitted(self)
        return self._projected(X, np.zeros(self.n_features_in_))

    def inverse_transform(self, X: Samples) -> Values:
        """Return the data that scores stand for."""
        check_is_fitted(self)
        return (as_labelled(X)[0].data if _is_lazy(X) else check_array(X)) @ self.components_


def _is_lazy(X: Any) -> bool:
    return dask.is_dask_collection(X) and not hasattr(X, "coords")
