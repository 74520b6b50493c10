"""The public functions."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import dask.array as da
import numpy as np
import xarray as xr

from streampca._api.cautions import warn
from streampca._api.choosing import job_for
from streampca._api.fitting import accumulate_data, fit_data, fit_statistics, plan_statistics
from streampca._api.streams import consume, is_stream
from streampca._errors import PlanError
from streampca._labels.nearest import distances
from streampca._locations.locate import StorageOptions, StoreLike, locate
from streampca._locations.location import Location
from streampca._math.arrays import divide
from streampca._models import analyses
from streampca._models.lazy_model import LazyModel
from streampca._models.model import PCAModel
from streampca._models.statistics import Statistics
from streampca._options import FitOptions
from streampca._run.plan import Plan
from streampca._store.analysis_format import analysis_from_dataset
from streampca._store.bundle import load_bundle
from streampca._store.formats import (
    lazy_model_from_dataset,
    model_from_dataset,
    statistics_from_dataset,
)
from streampca._store.obsm import write_obsm
from streampca._store.output import write_result

DimsLike = Hashable | Sequence[Hashable] | None


def fit(
    data: Any,
    *,
    sample_dims: DimsLike = None,
    feature_dims: DimsLike = None,
    n_components: int | Literal["auto"] | None = None,
    variance_fraction: float | None = None,
    standardize: bool | str = False,
    feature_weights: Any = None,
    groupby: Any = None,
    detrend: str | None = None,
    harmonics: int | None = None,
    covariates: DimsLike = None,
    select: Mapping[str, Any] | None = None,
    sample_weights: Any = None,
    center: bool = True,
    base_period: Mapping[str, Any] | None = None,
    preprocess: str | Sequence[str] | None = None,
    missing: str = "raise",
    ddof: int = 1,
    solver: str = "auto",
    precision: str = "auto",
    tol: float | None = None,
    max_passes: int | None = None,
    seed: int = 0,
    memory_limit: int | str | None = None,
    cache_dir: str | os.PathLike[str] | Literal[False] | None = None,
    checkpoint: StoreLike | None = None,
    progress: bool | None = None,
    device: str = "cpu",
    storage_options: StorageOptions = None,
) -> PCAModel:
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
    feature_weights
        Weights on variance: "coslat", "area", a variable's name, or an array.
    groupby, detrend
        Remove the mean of each group, such as "time.month", and a trend along a coordinate.
    harmonics, covariates
        Also remove this many annual harmonics, and what these sample coordinates explain.
    select
        For each coordinate or date part, a label, a list or an inclusive slice.
    preprocess
        Steps on each sample, before any selection: "normalize_total", "l2", "log1p", "sqrt".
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
    """
    options = FitOptions.pick(locals())
    if isinstance(data, Statistics):
        return fit_statistics(data, options)
    if is_stream(data):
        return consume(data, options, checkpoint, progress).model()
    location = None if checkpoint is None else locate(checkpoint, storage_options)
    return fit_data(job_for(data, options, location), progress)[0]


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
) -> tuple[PCAModel, Any]:
    """Return the model and any scores, which are lazy unless the fit had them at no cost."""
    is_read = isinstance(data, Statistics)
    job = None if is_read else job_for(data, options, checkpoint, wants_scores=wants_scores)
    if job and orient:  # A mistake should show before the read.
        distances(job.metadata.grid, orient)
    if job and max(flip, default=0) > job.plan.n_components:
        raise PlanError(f"flip names mode {max(flip)}, and the fit seeks {job.plan.n_components}.")
    model, found = fit_data(job, progress) if job else (fit_statistics(data, options), None)
    if max(flip, default=0) > (k := len(model.explained_variance)) and job and job.chooses_modes:
        warn([f"flip names mode {max(flip)}, and only {k} stand above noise."])
    signs = model._signs_at(orient) if orient else np.ones(len(model.explained_variance))
    signs *= np.where(np.isin(model.explained_variance["mode"], flip), -1, 1)
    model = model._signed(signs) if (signs < 0).any() else model
    model = model._whitening() if whiten else model
    scores = model.transform(data, device=options.device) if wants_scores else None
    if scores is not None and found is not None:
        signs = divide(signs, np.sqrt(model.explained_variance.values)) if whiten else signs
        values = (found * signs).reshape(scores.shape).astype(scores.dtype)
        scores = scores.copy(data=da.from_array(values, (*["auto"] * (values.ndim - 1), -1)))
    return model, scores


def plan(data: Any, **options: Any) -> Plan:
    """Return what `fit` would do with the same arguments. No data is read."""
    checkpoint, storage_options = (
        options.pop(key, None) for key in ("checkpoint", "storage_options")
    )
    options.pop("progress", None)
    if isinstance(data, Statistics):
        return plan_statistics(data, FitOptions(**options))
    if is_stream(data):
        raise PlanError("An iterator cannot be planned without consuming it. Plan one batch.")
    location = None if checkpoint is None else locate(checkpoint, storage_options)
    return job_for(data, FitOptions(**options), location).plan


def accumulate(
    data: Any,
    *,
    sample_dims: DimsLike = None,
    feature_dims: DimsLike = None,
    groupby: Any = None,
    detrend: str | None = None,
    harmonics: int | None = None,
    covariates: DimsLike = None,
    select: Mapping[str, Any] | None = None,
    sample_weights: Any = None,
    center: bool = True,
    base_period: Mapping[str, Any] | None = None,
    preprocess: str | Sequence[str] | None = None,
    missing: str = "raise",
    solver: str = "auto",
    precision: str = "auto",
    memory_limit: int | str | None = None,
    cache_dir: str | os.PathLike[str] | Literal[False] | None = None,
    checkpoint: StoreLike | None = None,
    progress: bool | None = None,
    device: str = "cpu",
    storage_options: StorageOptions = None,
) -> Statistics:
    """Read the data once, and return statistics that can be merged and then fitted.

    The options are those of `fit` that bear on the pass. Give the others to `fit` later.
    """
    options = FitOptions.pick(locals())
    if is_stream(data):
        return consume(data, options, checkpoint, progress).statistics()
    location = None if checkpoint is None else locate(checkpoint, storage_options)
    return accumulate_data(data, options, location, progress)


def load(store: StoreLike, *, storage_options: StorageOptions = None) -> Any:
    """Return the model or `Statistics` that `save` wrote, from a path or a URL."""
    dataset = load_bundle(locate(store, storage_options))
    if "analysis" in dataset.attrs:
        return analyses.KINDS[dataset.attrs["analysis"]](*analysis_from_dataset(dataset))
    if dataset.attrs.get("lazy"):
        return LazyModel(*lazy_model_from_dataset(dataset))
    if dataset.attrs["streampca"] == "model":
        return PCAModel(*model_from_dataset(dataset))
    return Statistics(*statistics_from_dataset(dataset))


def write(
    result: xr.DataArray | xr.Dataset,
    store: Any,
    *,
    overwrite: bool = False,
    progress: bool | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Compute a result chunk by chunk into zarr, or into a file of the kind that its name says.

    The suffixes are .nc, .parquet, .csv, .tsv, .npy and .tif. Scores also go to the
    obsm["X_pca"] of an AnnData or an .h5ad file. Any but those may be a URL in a bucket.

    The output appears only when whole. After a crash, the same call writes what is left.
    `overwrite` replaces only an earlier result of `write`, and never an input.
    """
    if hasattr(store, "obsm"):
        return write_obsm(result, store, overwrite)
    return write_result(result, locate(store, storage_options), overwrite, progress)
