"""What each solver would cost on a problem: passes, memory and time."""

from collections.abc import Iterator
from typing import NamedTuple

from streampca._run.costs import MIB, Effort, Forecast, Work, forecast
from streampca._run.plan import Problem, Resources, Strategy

# LAPACK with 32-bit integers overflows its workspace sizes beyond these, at times silently.
LARGEST_ORDER = {"covariance": 32_000, "gram": 32_000, "svd": 23_000, "randomized": 16_000}
_LARGEST_QR = 2**31 - 1
MOST_SLICES = 6
# Steps of the randomized solver on spectra such as 1/j, by (least block, blocks kept).
_USUAL_PRODUCTS = {(64, 6): 5, (40, 8): 6, (40, 3): 8}
_LAPACK_FLOPS = 10e9


class Job(NamedTuple):
    """A problem, with the options that bear on its cost."""

    problem: Problem
    resources: Resources
    k: int
    missing: str
    max_passes: int


class Candidate(NamedTuple):
    """One way to run a job."""

    solver: str
    strategy: Strategy
    passes: int
    tasks: int
    task_bytes: float
    process_bytes: float  # While a pass runs.
    driver_bytes: float
    seconds: float
    order: int  # Of the matrix handed to LAPACK.

    def peak(self, resources: Resources) -> float:
        """The forecast for a process that runs tasks."""
        return (
            self.process_bytes if resources.workers else max(self.process_bytes, self.driver_bytes)
        )

    def fits(self, resources: Resources) -> bool:
        return (
            self.order <= LARGEST_ORDER[self.solver]
            and self.peak(resources) <= resources.memory
            and self.driver_bytes <= resources.driver_memory
        )


def candidates(solver: str, job: Job, effort: Effort) -> Iterator[Candidate]:
    """Yield the ways that a solver could run, whether or not they fit."""
    if solver in ("covariance", "svd"):
        yield _moments(solver, job, effort)
    elif solver == "gram":
        for slices in range(1, MOST_SLICES + 1 if job.problem.is_direct else 2):
            yield _gram(job, effort, slices)
    else:
        for whole in ("rows", "columns", "neither"):
            for least_block, blocks_kept in _USUAL_PRODUCTS:
                yield _randomized(job, effort, whole, least_block, blocks_kept, False)
        m, n = job.problem.shape
        if n <= 8 * m:  # Wider, the loadings would dwarf the basis.
            yield _randomized(job, effort, "columns", *next(iter(_USUAL_PRODUCTS)), True)


def _sparse_share(problem: Problem) -> float:
    """The time of a sparse product over that of the dense one."""
    has_labels = problem.n_groups > 1 or problem.has_trend
    return 1 if has_labels else min(problem.density / 0.15, 1)


def _census_bytes(problem: Problem, width: int) -> float:
    return 8 * width * (2 * problem.n_groups + 1) * (1 + problem.has_trend)


def _held_bytes(problem: Problem) -> float:
    """Per-feature arrays that the driver keeps, and the graph."""
    n = problem.shape[1]
    graph = 0 if problem.is_direct else 3000 * len(problem.heights) * len(problem.widths)
    return 2 * _census_bytes(problem, n) + 40 * n + graph


def _tiles(job: Job, effort: Effort, vectors: int) -> Forecast:
    """A census, or one product with `vectors` columns, chunk by chunk."""
    width = int(job.problem.widths.max())
    state = max(_census_bytes(job.problem, width), 8 * width * vectors)
    work = Work(
        "neither", 64, (2 * vectors + 30) * _sparse_share(job.problem), state, scratch=state
    )
    return forecast(job.problem, job.resources, effort, work)


def _combine(
    solver: str,
    job: Job,
    strategy: Strategy,
    runs: list[tuple[Forecast, int]],
    *,
    held: float,
    driver: float,
    order: int,
) -> Candidate:
    """Add up passes, each run a number of times, that keep `held` bytes between them."""
    runs = [(run, times) for run, times in runs if times]
    always = _held_bytes(job.problem)
    return Candidate(
        solver,
        strategy,
        passes=sum(run.sweep.slices * times for run, times in runs),
        tasks=sum((2 * run.sweep.tasks - 1) * times for run, times in runs),
        task_bytes=max(run.task_bytes for run, _ in runs),
        process_bytes=max(run.process_bytes for run, _ in runs) + held + always,
        driver_bytes=driver + always,
        seconds=sum(run.seconds * times for run, times in runs) + order**3 * 4 / 3 / _LAPACK_FLOPS,
        order=order,
    )


def _moments(solver: str, job: Job, effort: Effort) -> Candidate:
    problem = job.problem
    n = problem.shape[1]
    matrix = 8 * n * n
    state = matrix + 16 * n * problem.n_groups
    if solver == "svd":
        work = Work("rows", min(4 * n, 8192), 8 * n, state, scratch=4 * matrix, slab_copies=5)
        driver = 7 * matrix + 16 * n * job.k
    else:
        scratch = matrix * (3 if problem.is_sparse else 1)
        work = Work("rows", min(4 * n, 4096), n * _sparse_share(problem) ** 2, state, scratch)
        driver = (2 + problem.has_trend) * matrix + 32 * n * job.k
    strips, tiles = forecast(problem, job.resources, effort, work), _tiles(job, effort, 0)
    strategy = Strategy(strips.sweep, tiles.sweep, "rows", effort.threads, effort.holds_segments)
    runs = [(strips, 1), (tiles, int(job.missing == "fill_mean"))]
    return _combine(solver, job, strategy, runs, held=0, driver=driver, order=n)


def _gram(job: Job, effort: Effort, slices: int) -> Candidate:
    m, n = job.problem.shape
    matrix, modes = 8 * m * m, 8 * n * job.k
    work = Work("columns", min(4 * m, 4096), m + 30, matrix, matrix / 2, 3, slices)
    strips, tiles = forecast(job.problem, job.resources, effort, work), _tiles(job, effort, job.k)
    strategy = Strategy(strips.sweep, tiles.sweep, "columns", effort.threads, effort.holds_segments)
    runs = [(strips, 1), (tiles, 1 + (job.missing == "drop_samples"))]
    driver = max(2 * matrix + 16 * m * job.k, 4 * modes)
    found = _combine("gram", job, strategy, runs, held=modes, driver=driver, order=m)
    return found if n * job.k <= _LARGEST_QR else found._replace(order=_LARGEST_QR)


def _randomized(
    job: Job, effort: Effort, whole: str, least_block: int, blocks_kept: int, keeps_loadings: bool
) -> Candidate:
    problem = job.problem
    m, n = problem.shape
    on_samples = whole == "columns" or (whole == "neither" and m < n)
    size = m if on_samples else n
    block = min(max(least_block, job.k + 20, job.k * 5 // 4), size)
    capacity = min(blocks_kept * block, size)
    vectors = 8 * size * block

    tiles = _tiles(job, effort, block)
    before = int(job.missing == "drop_samples") + (whole != "columns")  # Censuses.
    after = on_samples and not keeps_loadings
    spare = job.max_passes - before - after
    if whole == "neither":
        strips, products, reads = tiles, max(spare // 2, 1), 2
        between = 3 * 8 * max(m, n) * block
    else:
        work = Work(whole, 256, (4 * block + 30) * _sparse_share(problem), vectors, scratch=vectors)
        strips, products, reads = forecast(problem, job.resources, effort, work), max(spare, 1), 1
        between = 8 * n * (capacity + 3 * block) * keeps_loadings
    if capacity == size:  # The space is exhausted after this many.
        products = min(products, -(-size // block) + 2)
    strategy = Strategy(
        strips.sweep,
        tiles.sweep,
        whole,
        effort.threads,
        effort.holds_segments,
        block,
        capacity,
        keeps_loadings,
    )
    basis = 16 * size * capacity + 16 * capacity**2
    found = _combine(
        "randomized",
        job,
        strategy,
        [(strips, products * reads), (tiles, before + after)],
        held=basis + 2 * vectors + between,
        driver=basis + 7 * vectors + between + 32 * n * job.k,
        order=capacity,
    )
    usual = _USUAL_PRODUCTS[least_block, blocks_kept]
    seconds = strips.seconds * usual * reads
    seconds += tiles.seconds * (before + after)
    seconds += usual * 16 * size * block * capacity / (3 * _LAPACK_FLOPS)
    if n * job.k > _LARGEST_QR and on_samples:
        found = found._replace(order=_LARGEST_QR)
    return found._replace(seconds=seconds + capacity**3 / _LAPACK_FLOPS)


def streams(candidate: Candidate, problem: Problem) -> bool:
    """Whether a task holds only a small part of a large dataset."""
    m, n = problem.shape
    sweep = candidate.strategy.strips
    return m * n * problem.value_bytes <= 256 * MIB or sweep.regions >= 4
