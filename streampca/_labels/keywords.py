"""The types of the public functions' arguments, for editors and type checkers."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Literal, Protocol, TypedDict, TypeVar

import xarray as xr

from streampca._locations.locate import StorageOptions, StoreLike


class Shaped(Protocol):
    """An array or a table of any library."""

    @property
    def shape(self) -> Sequence[object]: ...


Data = Shaped | xr.Dataset | Iterable[object]
# Results on the features are Datasets if a Dataset was fitted.
Maps = TypeVar("Maps", bound=xr.DataArray | xr.Dataset, covariant=True)
Dims = Hashable | Sequence[Hashable] | None
Conditions = Mapping[str, object] | None
SampleLabels = str | Shaped | Sequence[object] | None
FeatureWeights = str | Shaped | xr.Dataset | Sequence[float] | None
Step = Literal["normalize_total", "l2", "log1p", "sqrt", "pearson_residuals"]
TargetSum = float | Literal["median"] | None
Standardize = bool | Literal["field", "binomial"]
Missing = Literal["raise", "drop_samples", "drop_features", "fill_mean", "iterate"]
Solver = Literal["auto", "covariance", "gram", "svd", "randomized", "sketch"]
Precision = Literal["auto", "double"]
Device = Literal["cpu", "gpu"]
CacheDir = str | os.PathLike[str] | Literal[False] | None
Period = Literal["day", "month", "year"] | None
AbsentChunks = Literal["auto", "raise", "warn", "ignore"]
NewBaseline = Literal["model", "own", "none"]
NewMissing = Literal["least_squares", "fill_mean", "nan"] | None


class AnomalyOptions(TypedDict, total=False):
    """What makes a field's anomalies, and how it is read."""

    sample_dims: Dims
    feature_dims: Dims
    select: Conditions
    preprocess: Step | Sequence[Step] | None
    target_sum: TargetSum
    top_features: int | None
    resample: str | None
    average: Dims
    band: Sequence[int] | None
    groupby: SampleLabels
    detrend: Dims
    harmonics: int | None
    covariates: Dims
    base_period: Conditions
    center: bool
    sample_weights: SampleLabels
    missing: Missing
    ddof: int
    precision: Precision
    seed: int
    memory_limit: int | str | None
    cache_dir: CacheDir
    device: Device


class FieldOptions(AnomalyOptions, total=False):
    """Those, and how the field is scaled and its modes are found."""

    standardize: Standardize
    field_dims: Dims
    clip: float | None
    feature_weights: FeatureWeights
    tol: float | None
    max_passes: int | None


class JobOptions(TypedDict, total=False):
    checkpoint: StoreLike | None
    progress: bool | None
    storage_options: StorageOptions


class PairOptions(JobOptions, total=False):
    """The options of `tica` and `mnf`."""

    sample_dims: Dims
    feature_dims: Dims
    select: Conditions
    resample: str | None
    average: Dims
    preprocess: Step | Sequence[Step] | None
    groupby: SampleLabels
    detrend: Dims
    harmonics: int | None
    covariates: Dims
    missing: Literal["raise", "drop_samples"]
    memory_limit: int | str | None
    cache_dir: CacheDir


class RegressionOptions(AnomalyOptions, JobOptions, total=False):
    """The options of `regress`."""


class AnalysisOptions(FieldOptions, JobOptions, total=False):
    """The options that the other analyses share with `fit`."""


class PCAOptions(AnalysisOptions, total=False):
    """The options of `fit`."""

    n_components: int | Literal["auto"] | None
    variance_fraction: float | None
    solver: Solver
