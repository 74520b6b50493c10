"""The public functions."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack, cast, overload

import dask.array as da
import numpy as np
import xarray as xr

from streampca._api.choosing import job_for
from streampca._api.fitting import accumulate_data, fit_data, fit_statistics, plan_statistics
from streampca._api.resuming import checkpoint_of
from streampca._api.streams import consume
from streampca._api.surveying import surveyed_job, with_survey
from streampca._errors import PlanError, warn
from streampca._labels.inputs import Labelled, is_stream
from streampca._labels.keywords import (
    CacheDir,
    Conditions,
    Data,
    Device,
    Dims,
    FeatureWeights,
    Missing,
    NewMissing,
    PCAOptions,
    Precision,
    SampleLabels,
    Shaped,
    Solver,
    Standardize,
    Step,
    TargetSum,
)
from streampca._labels.nearest import distances
from streampca._locations.locate import StorageOptions, StoreLike, locate
from streampca._locations.location import Location
from streampca._math.arrays import divide
from streampca._models.coupled import CoupledModel
from streampca._models.decomposition import Decomposition
from streampca._models.evolving import ExtendedModel, HilbertModel, POPModel
from streampca._models.lazy_decomposition import LazyDecomposition
from streampca._models.model import RotatedModel
from streampca._models.paired import MNFModel, TICAModel
from streampca._models.pca_model import PCAModel
from streampca._models.result import Result
from streampca._models.spectral import DMDModel, SPODModel
from streampca._models.statistics import Statistics
from streampca._options import FitOptions, refuse_unknown
from streampca._run.plan import Plan
from streampca._store.analysis_format import analysis_from_dataset
from streampca._store.bundle import load_bundle
from streampca._store.eigenvec import as_plink, eigenval_beside, is_eigenvec
from streampca._store.files import check_vector_column
from streampca._store.formats import (
    lazy_model_from_dataset,
    model_from_dataset,
    statistics_from_dataset,
)
from streampca._store.obsm import write_obsm
from streampca._store.output import check_output, write_result

_ANALYSES: dict[str, type[Result]] = {
    "mca": CoupledModel,
    "cca": CoupledModel,
    "extended": ExtendedModel,
    "hilbert": HilbertModel,
    "pop": POPModel,
    "tica": TICAModel,
    "mnf": MNFModel,
    "dmd": DMDModel,
    "spod": SPODModel,
}


@overload
def fit(data: xr.Dataset, **options: Unpack[PCAOptions]) -> PCAModel[xr.Dataset]: ...  # type: ignore[overload-overlap]
@overload
def fit(data: Shaped, **options: Unpack[PCAOptions]) -> PCAModel[xr.DataArray]: ...
@overload
def fit(data: Data | Statistics, **options: Unpack[PCAOptions]) -> PCAModel[Labelled]: ...
def fit(
    data: Data | Statistics,
    *,
    sample_dims: Dims = None,
    feature_dims: Dims = None,
    n_components: int | Literal["auto"] | None = None,
    variance_fraction: float | None = None,
    standardize: Standardize = False,
    field_dims: Dims = None,
    clip: float | None = None,
    feature_weights: FeatureWeights = None,
    groupby: SampleLabels = None,
    detrend: Dims = None,
    harmonics: int | None = None,
    covariates: Dims = None,
    select: Conditions = None,
    sample_weights: SampleLabels = None,
    center: bool = True,
    base_period: Conditions = None,
    preprocess: Step | Sequence[Step] | None = None,
    target_sum: TargetSum = None,
    top_features: int | None = None,
    resample: str | None = None,
    average: Dims = None,
    band: Sequence[int] | None = None,
    missing: Missing = "raise",
    ddof: int = 1,
    solver: Solver = "auto",
    precision: Precision = "auto",
    tol: float | None = None,
    max_passes: int | None = None,
    seed: int = 0,
    memory_limit: int | str | None = None,
    cache_dir: CacheDir = None,
    checkpoint: StoreLike | None = None,
    progress: bool | None = None,
    device: Device = "cpu",
    storage_options: StorageOptions = None,
) -> PCAModel[Labelled]:
    """Find the principal components of data of any size.

    The job runs on the current Dask client, or on local threads if there is none.

    Parameters
    ----------
    data
        A DataArray, Dataset or DataFrame; a Dask, NumPy, zarr, CuPy or SciPy sparse array; an
        iterator of batches of samples, which is consumed once; or `Statistics`.
    sample_dims, feature_dims
        One of them: names, or axis numbers. 2-D data with neither is samples × features.
    n_components, variance_fraction
        How many modes to keep, or the share of variance to reach. With both, the first is a cap.
        n_components="auto" keeps those that stand above noise, by the test of `rule_n`.
    standardize
        Scale each feature to unit variance; or with "field", each variable as a whole.
        "binomial" divides counts of an allele by √(2p(1-p)), for p half their mean.
    field_dims
        With standardize="field": each label of these dims, such as "level", is a field of its own.
    clip
        Limit standardised values to this size, and centre them again. It costs one more read.
    feature_weights
        Weights on variance: "coslat", "area", a variable's name, or an array.
    groupby, detrend
        Remove the mean of each group, such as "time.month" or ["member", "time.month"]; and a
        trend along a coordinate, or with ["time", "member"] one for each member.
    harmonics, covariates
        Also remove this many annual harmonics, and what these sample coordinates explain.
    select
        For each coordinate or date part, a label, a list or an inclusive slice.
    preprocess
        Steps on each sample, before any selection: "normalize_total", "l2", "log1p", "sqrt";
        or "pearson_residuals" alone.
    target_sum
        What "normalize_total" scales each sample to: by default 10,000; or their "median".
    top_features
        Keep the most variable features, as scanpy's `highly_variable_genes` chooses them. That,
        the median and Pearson residuals share one more read.
    resample
        Fit the means over periods, such as "QS-DEC". A period that lacks a sample is left out.
    average
        Fit the means over these feature dims, weighted by `feature_weights`.
    band
        Keep the anomalies' periods between these two numbers of steps. It costs one more read.
    base_period
        Fit the baseline on the samples that meet these conditions, whatever `select` says.
    center
        False removes no baseline, which gives the truncated SVD.
    sample_weights
        An array, or a coordinate's name, as `aweights` of `numpy.cov`.
    missing
        For scattered gaps: "raise", "drop_samples", "drop_features", "fill_mean" or "iterate".
        Features and samples with no value at all are always left out.
    ddof
        Variances divide by the sample count less this.
    solver
        "auto", "covariance", "svd", "gram", "randomized" or "sketch". `plan` shows the choice.
    precision
        "double" multiplies float32 input in float64, as a fit on a GPU always does.
    tol, max_passes, seed
        For the randomized solver: the largest relative residual, the most passes, and the start.
    memory_limit
        Bytes, or text such as "8GB", for this process or for each worker.
    cache_dir
        Where later passes find what the first fetched. By default, for data in a bucket, each
        process's scratch folder, if that is a disk with room. False keeps nothing on disk.
    checkpoint, storage_options
        A folder or URL for the running state, and how to reach it. The same call resumes from it.
    progress
        Show a bar on standard error. By default, for long jobs at a terminal.
    device
        "gpu" moves each chunk to the GPU as it is read.

    Returns
    -------
    PCAModel
        The modes, labelled like the data.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.array([[2, 0], [-2, 0], [0, 1], [0, -1]])
    >>> streampca.fit(x).explained_variance_ratio.values.round(6).tolist()
    [0.8, 0.2]
    """
    options = FitOptions.pick(locals())
    if isinstance(data, Statistics):
        return fit_statistics(data, options)
    if is_stream(data):
        return consume(data, options, checkpoint, progress).model()
    return fit_data(surveyed_job(data, options, checkpoint_of(locals()), progress), progress)[0]


def fit_and_score(
    data: Any,
    options: FitOptions,
    checkpoint: Location | None,
    progress: bool | None,
    *,
    wants_scores: bool,
    orient: Mapping[str, Any] | None = None,
    flip: Sequence[int] = (),
    whiten: bool = False,
    missing: NewMissing = None,
) -> tuple[PCAModel, Any]:
    """Return the model and any scores, which are lazy unless the fit had them at no cost."""
    is_read = isinstance(data, Statistics)
    job = None if is_read else job_for(data, options, checkpoint, wants_scores=wants_scores)
    if job and orient:  # A mistake should show before the read.
        distances(job.metadata.grid, orient)
    if job and max(flip, default=0) > job.plan.n_components:
        raise PlanError(f"flip names mode {max(flip)}, and the fit seeks {job.plan.n_components}.")
    if job and job.analysis.needs_survey:
        job = surveyed_job(data, options, checkpoint, progress, wants_scores=wants_scores)
    model, found = fit_data(job, progress) if job else (fit_statistics(data, options), None)
    if max(flip, default=0) > (k := len(model.explained_variance)) and job and job.chooses_modes:
        warn(f"flip names mode {max(flip)}, and only {k} stand above noise.")
    signs = model._signs_at(orient) if orient else np.ones(len(model.explained_variance))
    signs *= np.where(np.isin(model.explained_variance["mode"], flip), -1, 1)
    model = model._signed(signs) if (signs < 0).any() else model
    model = model._whitening() if whiten else model
    scores = model.transform(data, missing=missing, device=options.device) if wants_scores else None
    if scores is not None and found is not None:
        signs = divide(signs, np.sqrt(model.explained_variance.values)) if whiten else signs
        values = (found * signs).reshape(scores.shape).astype(scores.dtype)
        scores = scores.copy(data=da.from_array(values, (*["auto"] * (values.ndim - 1), -1)))
    return model, scores


def plan(data: Data | Statistics, **options: Unpack[PCAOptions]) -> Plan:
    """Tell what `fit` would do. No data is read.

    Parameters
    ----------
    data
        As in `fit`, but not an iterator.
    **options
        Those of `fit`.

    Returns
    -------
    Plan
        The solver, and forecasts of its reads, time and memory.

    Examples
    --------
    >>> import dask.array as da, streampca
    >>> plan = streampca.plan(da.ones((10**9, 100), chunks=(10**5, 100)), n_components=5)
    >>> plan.solver, plan.passes
    ('covariance', 1)
    """
    refuse_unknown(options, PCAOptions.__annotations__, "plan")
    if isinstance(data, Statistics):
        return plan_statistics(data, FitOptions.pick(options))
    if is_stream(data):
        raise PlanError("An iterator cannot be planned without consuming it. Plan one batch.")
    return with_survey(job_for(data, FitOptions.pick(options), checkpoint_of(options)))


def accumulate(
    data: Data,
    *,
    sample_dims: Dims = None,
    feature_dims: Dims = None,
    groupby: SampleLabels = None,
    detrend: Dims = None,
    harmonics: int | None = None,
    covariates: Dims = None,
    select: Conditions = None,
    sample_weights: SampleLabels = None,
    center: bool = True,
    preprocess: Step | Sequence[Step] | None = None,
    target_sum: float | None = None,
    resample: str | None = None,
    average: Dims = None,
    base_period: Conditions = None,
    missing: Literal["raise", "drop_samples", "drop_features"] = "raise",
    solver: Literal["auto", "covariance", "svd", "sketch"] = "auto",
    precision: Precision = "auto",
    memory_limit: int | str | None = None,
    cache_dir: CacheDir = None,
    checkpoint: StoreLike | None = None,
    progress: bool | None = None,
    device: Device = "cpu",
    storage_options: StorageOptions = None,
) -> Statistics:
    """Read the data once, for statistics that can be merged and then fitted.

    Parameters
    ----------
    data
        As in `fit`. So are the options, which are those that bear on the read. Give the others
        to `fit` later.

    Returns
    -------
    Statistics
        The counts, means and scatter of the samples.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> streampca.accumulate(np.array([[1, 10], [3, 30]])).mean.values.tolist()
    [2.0, 20.0]
    """
    options = FitOptions.pick(locals())
    if is_stream(data):
        return consume(data, options, checkpoint, progress).statistics()
    return accumulate_data(data, options, checkpoint_of(locals()), progress)


def load(
    store: StoreLike, *, storage_options: StorageOptions = None
) -> (
    PCAModel[Labelled]
    | RotatedModel[Labelled]
    | CoupledModel
    | ExtendedModel
    | HilbertModel
    | POPModel
    | TICAModel
    | MNFModel
    | DMDModel
    | SPODModel
    | Statistics
):
    """Open what `save` wrote, with this release or an earlier one.

    Parameters
    ----------
    store
        A path, a URL or a zarr store.
    storage_options
        Endpoint, credentials and the like, for a URL.

    Returns
    -------
    model or Statistics
        Of the class that was saved.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> streampca.fit(np.eye(4)).save("model.zarr")
    >>> streampca.load("model.zarr").n_samples
    4
    """
    dataset = load_bundle(locate(store, storage_options))
    if "analysis" in dataset.attrs:
        return cast(Any, _ANALYSES[dataset.attrs["analysis"]](*analysis_from_dataset(dataset)))
    if dataset.attrs["streampca"] != "model":
        return Statistics(*statistics_from_dataset(dataset))
    if dataset.attrs.get("lazy"):
        return PCAModel(LazyDecomposition(*lazy_model_from_dataset(dataset)))
    decomposition = Decomposition(*model_from_dataset(dataset))
    return RotatedModel(decomposition) if decomposition.modes.rotation else PCAModel(decomposition)


def write(
    result: xr.DataArray | xr.Dataset,
    store: StoreLike | Shaped,
    *,
    vector_column: str | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Compute a result chunk by chunk, and store it.

    The output appears only when it is whole. After a crash, the same call writes what is left.

    Parameters
    ----------
    result
        Scores, a reconstruction, or any other labelled array.
    store
        A path or a bucket's URL. It becomes zarr, unless it ends in .nc, .parquet, .csv, .tsv,
        .npy, .npz, .safetensors or .tif. Scores also go, with their loadings, to an AnnData or a
        local .h5ad file; or to plink2's .eigenvec, with its .eigenval beside it.
    vector_column
        For Parquet: one column of this name holds each sample's values, as a list of fixed size.
    overwrite
        Replace an earlier result of `write`. An input is never replaced.
    progress
        Show a bar on standard error. By default, for long jobs at a terminal.
    storage_options
        Endpoint, credentials and the like, for a URL.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).random((20, 4))
    >>> streampca.write(streampca.fit(x, n_components=2).transform(x), "scores.npy")
    >>> np.load("scores.npy").shape
    (20, 2)
    """
    if hasattr(store, "obsm"):
        check_vector_column(None, vector_column)
        return write_obsm(result, store, overwrite)
    target = locate(cast(StoreLike, store), storage_options)
    if not is_eigenvec(target):
        return write_result(result, target, overwrite, progress, vector_column=vector_column)
    vectors, values = as_plink(result)
    beside = locate(eigenval_beside(os.fspath(cast(str, store))), storage_options)
    check_output(beside, overwrite)
    write_result(vectors, target, overwrite, progress, vector_column=vector_column)
    return write_result(values, beside, overwrite, False)
