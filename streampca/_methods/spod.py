"""Spectral proper orthogonal decomposition (Towne, Schmidt and Colonius, 2018)."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from streampca._api.fitting import as_model, request_for
from streampca._api.job import Job
from streampca._api.resuming import checkpoint_of
from streampca._api.surveying import surveyed
from streampca._errors import PlanError, warn
from streampca._labels.analysis import Analysis
from streampca._labels.keywords import AnalysisOptions, Data
from streampca._labels.steps import Runs
from streampca._labels.timeline import Timeline, as_trajectories
from streampca._math import eigen, products, spectra
from streampca._math.analytic import with_fixed_phase
from streampca._math.arrays import EPSILON, Floats, Ints, Mask, divide
from streampca._math.modes import Solution
from streampca._matrix.matrix import Matrix
from streampca._methods.common import mode_count, options_of, require_stored, shares_kept
from streampca._models.spectral import SPODModel
from streampca._options import checked, integer
from streampca._run import advice
from streampca._run.costs import Budget, Cost, Solver, free_pass, one_pass, total_cost
from streampca._solvers import gaps

_USUAL_MODES = 3


def spod(
    data: Data, *, n_fft: int, n_components: int | None = None, **options: Unpack[AnalysisOptions]
) -> SPODModel:
    """Find the patterns that hold most variance at each frequency.

    Parameters
    ----------
    data
        Samples at even steps of time, in one trajectory or in many, as for `tica`.
    n_fft
        The steps in each Hamming window. They overlap by half.
    n_components
        How many modes to keep at each frequency; by default, three.
    **options
        Those of `fit`, but for `solver`, `variance_fraction` and missing="iterate".

    Returns
    -------
    SPODModel
        The complex modes, on (frequency, mode).

    Examples
    --------
    >>> import numpy as np, streampca
    >>> wave = np.cos(np.subtract.outer(np.arange(256), np.arange(6)) * np.pi / 4)
    >>> streampca.spod(wave, n_fft=32).eigenvalues.sel(mode=1).idxmax().item()
    0.125
    """
    n_fft, settings = checked("n_fft", integer(4), n_fft), options_of(options)
    if settings.sample_weights is not None or settings.missing == "iterate":
        raise PlanError('spod takes neither sample_weights nor missing="iterate". Leave it out.')
    if settings.variance_fraction or settings.solver != "auto":
        raise PlanError("spod takes neither variance_fraction nor solver. Give n_components.")
    checkpoint, progress = checkpoint_of(options), options.get("progress")
    data, settings = as_trajectories(require_stored(data)), replace(settings, precision="double")
    analysis = Analysis(data, settings)
    time, n = Timeline.of(analysis.whole, "spod"), analysis.grid.size
    m = math.prod(analysis.fitted.table.sample_shape)
    count = _windows(analysis, time, n_fft, np.ones(m, bool)).shape[1]
    k = mode_count(n_components or min(_USUAL_MODES, count, n), min(count, n))
    settings = replace(settings, n_components=k)
    job = Job(
        surveyed(data, settings, checkpoint, progress) if analysis.needs_survey else analysis,
        settings,
        checkpoint,
        may_be_lazy=False,
        solver=Solver(
            "spod", spod, partial(_costs, n_fft, count), 16_000, "columns" if count <= n else "rows"
        ),
        accepted=advice.SPECTRA,
        depends_on={"n_fft": str(n_fft)},
    )
    if job.plan.passes > 6:
        warn(f"These chunks take {job.plan.passes} reads. Chunks of whole series would take three.")

    with job.running(progress) as x:
        request = request_for(job, x)
        x, totals, offered = gaps.read_counted(x, request)
        is_used = (gaps.values_per_sample(x, totals) > 0)[
            np.argsort(rows := x.grid.rows.positions())
        ]
        windows = np.argsort(rows)[_windows(job.analysis, time, n_fft, is_used)]
        anomalies, scale = gaps.anomalies(x, totals, request._replace(n_components=1), offered)
        factor = scale.factor * np.sqrt(request.scaling.restoring(scale.divisor))
        solve = _between_windows if x.passes.schedule.whole == "columns" else _between_features
        values, patterns = solve(anomalies, windows, factor, mode_count(k, windows.shape[1]))
        model = as_model(job, x, Solution.of_nothing(scale), settings)

    values[1 : (n_fft + 1) // 2] *= 2  # Each of these stands for its negative too.
    values, modes = values.ravel() / windows.shape[1], model._modes
    if (np.diff(columns := x.grid.column_positions()) < 0).any():
        patterns = patterns[:, np.argsort(columns)]
    patterns *= np.sign(modes.feature_variance)
    modes = modes._replace(
        variance=np.tile(values, 2), components=patterns * modes.factor, patterns=patterns
    )
    modes = with_fixed_phase(modes, model._metadata.grid.canonical_order())
    found = {"frequency": np.fft.rfftfreq(n_fft, time.step).repeat(k), "eigenvalues": values}
    facts = shares_kept([1]) | time.described() | {"n_fft": n_fft, "windows": windows.shape[1]}
    return SPODModel("spod", [(modes, model._metadata)], found, facts)


def _windows(analysis: Analysis, time: Timeline, n_fft: int, is_used: Mask) -> Ints:
    """Return the samples of each window, in a column."""
    table, steps = analysis.fitted.table, time.steps(analysis.positions(time.dim))
    runs = Runs.of(table.sample_shape, table.sample_dims.index(time.dim), steps, is_used).each()
    each = [run[i : i + n_fft] for run in runs for i in range(0, len(run) - n_fft + 1, n_fft // 2)]
    if not each:
        raise PlanError(
            f"n_fft={n_fft} is longer than the {max(map(len, runs)):,} unbroken steps along "
            f"{time.dim!r}. Lower it."
        )
    return np.column_stack(each)


def _leading(matrices: Any, k: int) -> tuple[Floats, Any]:
    values, vectors = map(np.array, zip(*(eigen.eigh(each, k=k) for each in matrices)))
    floor = len(matrices[0]) * EPSILON * values[:, :1] + EPSILON**2 * values.max()
    return np.where(values > floor, values, 0), vectors


def _between_windows(x: Matrix, windows: Ints, factor: Floats, k: int) -> tuple[Floats, Floats]:
    """Return the eigenvalues, and the patterns as rows of real and then imaginary parts."""
    statistic = partial(spectra.between_windows, windows=windows, factor=factor)
    [(_, gram)] = x.reduce("spectra", statistic, whole="columns").parts("spectra")
    values, vectors = _leading(gram, k)
    del gram
    weights = vectors.conj() * divide(1, np.sqrt(values))[..., None]  # Of each window.
    waves, series = (
        spectra.fourier(np.eye(len(windows))).T,
        np.zeros((x.shape[0], 2, *values.shape)),
    )
    for rows, weight in zip(windows.T, np.moveaxis(weights, 2, 0)):
        part = waves[..., None] * weight
        series[rows] += np.stack([part.real, part.imag], axis=1)
    x.passes.confirm(series := series.reshape(len(series), -1))
    totals = x.reduce("maps", partial(products.transpose_times, matrix=series))
    return values, totals.matrix((x.shape[1], series.shape[1])).T


def _between_features(x: Matrix, windows: Ints, factor: Floats, k: int) -> tuple[Floats, Floats]:
    totals = x.reduce("spectra", partial(spectra.between_features, windows=windows), whole="rows")
    total: Any = sum(part for _, part in totals.parts("spectra"))
    total += sum(spectra.cross_spectra(part[:, None].copy()) for _, part in totals.parts("window"))
    values, vectors = _leading(total * np.outer(factor, factor), k)
    patterns = (vectors * factor) @ total.mT * divide(1, values)[..., None]
    return values, np.concatenate([patterns.real, patterns.imag]).reshape(-1, len(factor))


def _costs(n_fft: int, count: int, budget: Budget) -> Iterator[Cost]:
    (m, n), n_maps = budget.problem.shape, 2 * (n_fft // 2 + 1) * budget.k
    side, is_wide = min(count, n), count <= n
    result, whole = 8 * (n_fft + 2) * side**2, "columns" if is_wide else "rows"
    held = 64 * m + 8 * n_maps * (m + n) * is_wide
    free = (free_pass(budget, n_maps * is_wide), 1 + is_wide)
    panel = 32 * (128 * m if is_wide else 16 * n_fft * n) + (12 << 20) / budget.shrink
    for reads in (
        (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64) if is_wide and budget.problem.is_direct else [1]
    ):
        work: dict[str, Any] = {"flops": 8 * side + 100, "result": result, "reads": reads}
        main = one_pass(budget, whole, shortest_slab=1024, scratch=result + panel, **work)
        cut = 0 if is_wide else 16 * n_fft * n * main.partition.tasks
        driver = 64 * m + cut + max(4 * result, 8 * n_maps * (2 * n + m * is_wide))
        method = f"it builds a {side:,} × {side:,} matrix for each frequency"
        yield total_cost(
            budget, whole, method, (main, 1), free, held=held + cut, driver=driver, order=side
        )
