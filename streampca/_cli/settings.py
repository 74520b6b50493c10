"""The settings of each command. Flags and config keys are both made from these records."""

import os
import re
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from streampca._errors import PlanError
from streampca._options import (
    OF_PAIRS,
    OF_THE_READ,
    FitOptions,
    InputOptions,
    Record,
    byte_size,
    choice,
    condition_of,
    conditions,
    fraction,
    integer,
    names,
    option,
    switch,
    text,
)

RESULTS = ("patterns", "components", "covariance_maps", "correlation_maps", "mean", "variances")
RESULTS += ("explained_variance", "explained_variance_ratio", "affine")  # type: ignore[assignment]


def path(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("one path or URL")
    return value


def paths(value: Any) -> tuple[str, ...]:
    return tuple(map(path, value if isinstance(value, list | tuple) and value else [value]))


def word(value: Any) -> str:
    """dask-jobqueue pastes these into a shell script unquoted, so they may hold no shell syntax."""
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.,:@/+-]*", value, re.ASCII):
        raise ValueError("one word of letters, digits and . , : @ / + - _")
    return value


def lines(value: Any) -> tuple[str, ...]:
    items = names(value)
    if not all(isinstance(item, str) and item.isprintable() for item in items):
        raise ValueError("a list of single lines")
    return items


def comma_list(value: Any) -> list[str]:
    words = (word.strip() for each in names(value) for word in str(each).split(","))
    return [word for word in words if word]


def place(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    pairs = [pair.split("=", 1) for pair in comma_list(value)]
    if not all(len(pair) == 2 for pair in pairs):
        raise ValueError("names with labels, as in lat=38,lon=-9")
    return {name.strip(): label.strip() for name, label in pairs}


def mode_numbers(value: Any) -> tuple[int, ...]:
    return tuple(map(integer(1), comma_list(value)))


def results(value: Any) -> tuple[str, ...]:
    return tuple(comma_list(value))


def step_counts(value: Any) -> tuple[int, ...]:
    """An analysis that takes no negative lag refuses it."""
    return tuple(map(integer(-(10**12)), comma_list(value)))


def part(value: Any) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", str(value))
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise ValueError("I/N, with I from 1 to N")
    return int(found[1]), int(found[2])


@dataclass(frozen=True)
class Cluster(Record):
    """Where the job runs. With none of these, on this machine's threads."""

    workers: int | None = option(
        None, integer(1, 100_000), "start this many worker processes, or queue jobs", "N"
    )
    threads: int | None = option(
        None, integer(1, 4096), "threads here, or in each worker started", "N"
    )
    scheduler: str | None = option(None, text, "join a running Dask scheduler", "ADDRESS")
    scheduler_file: str | None = option(
        None, path, "join the scheduler that wrote this file", "FILE"
    )
    jobqueue: str | None = option(
        None, choice("slurm", "pbs", "lsf"), "submit the workers as batch jobs", "slurm|pbs|lsf"
    )
    job_memory: int | None = option(None, byte_size, "memory to request for each job", "SIZE")
    queue: str | None = option(None, word, "queue or partition of the jobs", "NAME")
    account: str | None = option(None, word, "account that the jobs are charged to", "NAME")
    walltime: str | None = option(None, word, "time limit of each job, such as 02:00:00", "TIME")
    interface: str | None = option(
        None, word, "network interface of the cluster, such as ib0", "NAME"
    )
    job_directives: Any = option(None, lines, "more directives for the job script", "LINE")

    def __post_init__(self) -> None:
        super().__post_init__()
        joined = [name for name in ("scheduler", "scheduler_file") if getattr(self, name)]
        started = [name for name in ("jobqueue", "workers", "threads") if getattr(self, name)]
        if len(joined) + bool(started) > 1:
            raise PlanError(
                f"Give {joined[0]} or {(joined + started)[1]}, not both: one cluster is used."
            )
        of_jobs = ("job_memory", "queue", "account", "walltime", "interface", "job_directives")
        for name in of_jobs:
            if getattr(self, name) and not self.jobqueue:
                raise PlanError(
                    f"{name} describes batch jobs. Give jobqueue too: slurm, pbs or lsf."
                )
        most = 4 * (os.cpu_count() or 1) + 16
        if not self.jobqueue and (self.workers or 0) > most:
            raise PlanError(
                f"workers must be at most {most:,} on this machine, as each is a process. For "
                "more, give jobqueue or scheduler."
            )
        if self.jobqueue and not self.job_memory:
            raise PlanError("jobqueue needs job_memory, the memory of each job, such as 16GB.")


@dataclass(frozen=True)
class Arguments(Record):
    """Every setting that belongs to no other record. A command uses some of them."""

    input: Any = option(None, paths, "a store, file or URL; or a pattern or several files", "INPUT")
    model: str = option(None, path, "the model: a zarr store, or a .nc file", "MODEL")
    output: str = option(
        None, path, "a zarr store, or a .nc, .parquet, .csv, .npy, .tif or .h5ad file", "OUTPUT"
    )
    statistics: str = option(None, path, "the statistics to write: a zarr store", "STATISTICS")
    parts: Any = option(None, paths, "statistics from accumulate, or a pattern", "PART")
    scores: str | None = option(
        None, path, "the scores, in any OUTPUT format: fit writes them, report plots them", "STORE"
    )
    vector_column: str | None = option(
        None, text, "write each sample's values to Parquet as one list, under this name", "NAME"
    )
    color: str | None = option(
        None, text, "the label that colours the scores in a report, such as species", "NAME"
    )
    report: str | None = option(None, path, "the HTML page to write", "FILE")
    checkpoint: str | None = option(
        None, path, "keep the running state here; the same command then resumes", "FOLDER"
    )
    part: Any = option(
        None, part, "read only the I-th of N runs of samples, for a job array", "I/N"
    )
    modes: int | None = option(None, integer(1), "use only the first K modes (a report: 4)", "K")
    varimax: int | None = option(None, integer(1), "rotate the first K modes", "K")
    promax: int | None = option(None, integer(1), "rotate the first K modes obliquely", "K")
    what: Any = option(
        None, results, f"what to write: {', '.join(RESULTS)} (default: patterns)", "NAME"
    )
    level: Any = option(
        None, place, "the level that a report draws, such as plev=500", "NAME=LABEL"
    )
    left: str | None = option(None, path, "the first field: a store, file or pattern", "LEFT")
    right: str | None = option(None, path, "the second field", "RIGHT")
    left_variables: Any = option(None, names, "the first field's variables", "NAME")
    right_variables: Any = option(None, names, "the second field's variables", "NAME")
    left_select: Any = option(None, conditions, "select, for the first field", "NAME=LABELS")
    right_select: Any = option(None, conditions, "select, for the second field", "NAME=LABELS")
    side: str | None = option(
        None, choice("left", "right"), "which field of an MCA or a CCA the input is", "left|right"
    )
    index: str = option(None, path, "the series to regress on, such as scores", "INDEX")
    index_variable: str | None = option(None, text, "the index's variable", "NAME")
    match: str | None = option(
        None, choice("day", "month", "year"), "pair samples by this period", "day|month|year"
    )
    n_pcs: Any = option(None, mode_numbers, "keep this many of each field's own modes", "N")
    lags: Any = option(None, step_counts, "lags in steps, such as 0,3,6 (extended: 0,1)", "LAG")
    lag: int = option(None, integer(1), "the steps between the samples of a pair", "N")
    rank: int = option(None, integer(1), "how many singular vectors, and so modes", "N")
    n_fft: int = option(None, integer(4), "the steps in each window", "N")
    noise: str | None = option(None, path, "a sample of noise, in the same bands", "FILE")
    by: str = option(None, text, "fit a model for each label of this, such as time.month", "LABEL")
    other: str = option(None, path, "the model to compare it with", "OTHER")
    padding: int = option(
        0, integer(0, 10_000_000), "zeros after each series, against wrapping round", "N"
    )
    orient: Any = option(
        None, place, "make every mode positive here, as in lat=38,lon=-9", "NAME=LABEL"
    )
    flip: Any = option(None, mode_numbers, "negate these modes, after any orient", "MODE")
    effective_samples: int | None = option(
        None,
        integer(1),
        "independent samples, for North's rule and rule N (default: measured)",
        "N",
    )
    whiten: bool | None = option(
        None, switch, "scale the scores to unit variance, as the model then remembers"
    )
    json: bool = option(False, switch, "print JSON, for programs")
    overwrite: bool = option(False, switch, "replace an earlier output of streampca")
    progress: bool = option(True, switch, "show progress on standard error")
    verbose: bool = option(False, switch, "log each choice of solver, kernel, precision and cache")
    size: int = option(64 << 20, byte_size, "size of the synthetic data (default: 64MiB)", "SIZE")
    folder: str | None = option(None, path, "keep the data and results here", "FOLDER")


@dataclass(frozen=True)
class Projection(Record):
    """How a model is applied to data. `missing` and `level` mean other things to other commands."""

    baseline: str = option(
        "model",
        choice("model", "own", "none"),
        "remove the model's baseline, the same terms fitted to the input, or none from anomalies",
        "model|own|none",
    )
    missing: str | None = option(
        None,
        choice("least_squares", "fill_mean", "nan"),
        "for a sample with gaps (default: least_squares if the fit filled gaps, or else nan)",
        "least_squares|fill_mean|nan",
    )
    level: float = option(
        0.99, fraction, "the share of normal samples that stay below each limit", "P"
    )


def _conditions(key: str, given: Any) -> dict[str, Any]:
    """Read NAME=A..B and NAME=A,B. In a config's own lists, each item is one label."""
    if not isinstance(given, dict):
        pairs = [
            str(each).partition("=") for each in (given if isinstance(given, list) else [given])
        ]
        given = {name.strip(): labels for name, _, labels in pairs}
        if len(given) < len(pairs) or not all(given.values()):
            raise PlanError(f"Write each {key} as NAME=LABEL, NAME=A,B or NAME=A..B, once a name.")

    return {name: condition_of(_from_file(name, labels)) for name, labels in given.items()}


def _from_file(name: str, labels: Any) -> Any:
    """@FILE has a label on each line. People may follow their families, as for plink's --keep."""
    if not (isinstance(labels, str) and labels.startswith("@")):
        return labels
    try:
        text = Path(labels[1:]).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise PlanError(f"Cannot read the labels in {labels[1:]}: {error}.") from None
    lines = [line.strip() for line in text.splitlines() if line.strip() and line[0] != "#"]
    return [line.split()[:2][-1] for line in lines] if name == "sample" else lines


class Settings(NamedTuple):
    arguments: Arguments
    input: InputOptions
    fit: FitOptions
    cluster: Cluster
    projection: Projection
    given: frozenset[str]  # The keys that the user set, whose values a model does not override.

    @classmethod
    def of(cls, values: dict[str, Any], command: str = "fit") -> "Settings":
        typed = (key for key in values if SPECS[key].metadata["read"] is conditions)
        values = values | {key: _conditions(key, values[key]) for key in typed}
        own = {key: x for key, x in values.items() if key in _own_specs(command)}
        others = {key: x for key, x in values.items() if key not in own}
        records: list[Any] = [record.pick(others) for record in _RECORDS]
        return cls._make([*records, Projection(**own), frozenset(values)])


class Command(NamedTuple):
    summary: str
    example: str
    positional: tuple[str, ...]
    optional: tuple[str, ...]


def _names(record: type[Record]) -> tuple[str, ...]:
    return tuple(spec.name for spec in fields(record))


def specs_of(command: str) -> dict[str, Field[Any]]:
    """Return what each key means to a command."""
    return SPECS | _own_specs(command)


def _own_specs(command: str) -> dict[str, Field[Any]]:
    is_applying = command in ("transform", "reconstruct", "diagnostics")
    return {spec.name: spec for spec in fields(Projection)} if is_applying else {}


_RECORDS = (Arguments, InputOptions, FitOptions, Cluster)
SPECS: dict[str, Field[Any]] = {
    spec.name: spec for each in (Projection, *_RECORDS) for spec in fields(each)
}
SECTIONS = dict(zip(("options", "input", "analysis", "cluster"), map(_names, _RECORDS)))
SECTIONS["analysis"] += ("baseline",)
_INPUT, _FIT, _CLUSTER = map(_names, _RECORDS[1:])
OF_PASS = ("sample_dims", "feature_dims", *OF_THE_READ, "center", "solver")
_WRITING = ("overwrite", "progress", "verbose")
_PROJECTING = ("baseline", "missing", *_WRITING, *_INPUT, "device", *_CLUSTER)
_APPLYING = ("modes", "varimax", "promax", *_PROJECTING)
_OF_ANALYSES = tuple(name for name in _FIT if name not in ("variance_fraction", "solver"))
_ANALYSING = ("report", "level", "checkpoint", *_WRITING, *_INPUT, *_OF_ANALYSES, *_CLUSTER)
_WITH_NO_MODE_COUNT = tuple(name for name in _ANALYSING if name != "n_components")
_PAIRING = tuple(x for x in _ANALYSING if x not in _FIT or x in (*OF_PAIRS, "n_components"))
OF_SOLVE = (
    "n_components",
    "variance_fraction",
    "standardize",
    "field_dims",
    "feature_weights",
    "ddof",
)
_OF_JOBS = ("checkpoint", *_WRITING, *_INPUT, *_CLUSTER)

COMMANDS = {
    "fit": Command(
        "find the modes of a dataset, or of merged statistics, and save the model",
        "fit 'sst_*.nc' model.zarr --sample-dims time --n-components 10 --feature-weights coslat",
        ("input", "model"),
        (
            "scores",
            "vector_column",
            "report",
            "color",
            "checkpoint",
            "level",
            "whiten",
            "orient",
            "flip",
            *_WRITING,
            *_INPUT,
            *_FIT,
            *_CLUSTER,
        ),
    ),
    "transform": Command(
        "project data onto a model, and write the variable `scores`",
        "transform model.zarr new.zarr scores.zarr",
        ("model", "input", "output"),
        ("whiten", "side", "vector_column", *_APPLYING),
    ),
    "reconstruct": Command(
        "write the part of the data that a model explains, fill its gaps, or undo transform",
        "reconstruct model.zarr data.zarr smooth.nc --modes 3",
        ("model", "input", "output"),
        ("vector_column", *_APPLYING),
    ),
    "diagnostics": Command(
        "write each sample's squared residual and Hotelling's T2, and flag those over the limits",
        "diagnostics model.zarr new.zarr flags.csv --level 0.99",
        ("model", "input", "output"),
        ("level", "modes", *_PROJECTING),
    ),
    "export": Command(
        "write a model's maps or variances, or the affine map to its scores",
        "export model.zarr maps.nc --what covariance_maps --varimax 4",
        ("model", "output"),
        ("what", "whiten", "modes", "varimax", "promax", *_WRITING, "storage_options"),
    ),
    "plan": Command(
        "show the solver, reads and memory that a fit would take; no data is read",
        "plan data.zarr --sample-dims time --n-components 10 --memory-limit 8GB",
        ("input",),
        ("json", *_INPUT, *_FIT, *_CLUSTER),
    ),
    "info": Command(
        "describe a model or statistics",
        "info model.zarr",
        ("model",),
        ("json", "scores", "effective_samples", "storage_options"),
    ),
    "report": Command(
        "write a model's plots and tables as one HTML page (default: beside the model)",
        "report model.zarr --scores scores.zarr --report modes.html",
        ("model",),
        (
            "scores",
            "report",
            "color",
            "modes",
            "varimax",
            "promax",
            "level",
            "effective_samples",
            "overwrite",
            "storage_options",
        ),
    ),
    "accumulate": Command(
        "read data once, and save statistics to merge and fit later",
        "accumulate data.zarr part3.zarr --sample-dims time --part 3/10",
        ("input", "statistics"),
        (
            "part",
            "checkpoint",
            *_WRITING,
            *_INPUT,
            *OF_PASS,
            "memory_limit",
            "cache_dir",
            "device",
            *_CLUSTER,
        ),
    ),
    "merge": Command(
        "merge the statistics of disjoint samples; `fit` takes the result as its input",
        "merge part*.zarr total.zarr",
        ("parts", "statistics"),
        ("overwrite", "storage_options"),
    ),
    "regress": Command(
        "regress a field's anomalies on each series of an index, with p-values",
        "regress 'rain_*.nc' scores.nc maps.nc --sample-dims time --groupby time.month",
        ("input", "index", "output"),
        ("index_variable", "lags", "match", *_WITH_NO_MODE_COUNT),
    ),
    **{
        name: Command(
            f"find the pairs of patterns of two fields that {verb} most",
            f"{name} sst.nc rain.nc model.zarr --sample-dims time --n-components 3 --n-pcs 10",
            ("left", "right", "model"),
            (
                "n_pcs",
                "match",
                "left_variables",
                "right_variables",
                "left_select",
                "right_select",
                *_ANALYSING,
            ),
        )
        for name, verb in (("mca", "covary"), ("cca", "correlate"))
    },
    "extended": Command(
        "find the modes of a field beside its later selves",
        "extended sst.nc model.zarr --sample-dims time --lags 0,3,6",
        ("input", "model"),
        ("lags", "n_pcs", *_ANALYSING),
    ),
    "hilbert": Command(
        "find complex modes, which can travel",
        "hilbert sst.nc model.zarr --sample-dims time --n-components 3",
        ("input", "model"),
        ("padding", "n_pcs", *_ANALYSING),
    ),
    "pop": Command(
        "find principal oscillation patterns, with their periods and damping times",
        "pop sst.nc model.zarr --sample-dims time --n-pcs 6",
        ("input", "model"),
        ("n_pcs", *_WITH_NO_MODE_COUNT),
    ),
    "mnf": Command(
        "find the combinations of bands that stand highest above the noise",
        "mnf scene.hdr model.nc --n-components 10 --report scene.html",
        ("input", "model"),
        ("noise", "scores", *_PAIRING),
    ),
    "tica": Command(
        "find the slowest combinations of features, over one trajectory or many",
        "tica 'run*.npy' model.nc --lag 10 --scores slow.parquet",
        ("input", "model"),
        ("lag", "scores", *_PAIRING),
    ),
    "dmd": Command(
        "find dynamic modes, with their frequencies and growth rates",
        "dmd flow.nc model.nc --sample-dims time --rank 10",
        ("input", "model"),
        ("rank", "n_pcs", "scores", *_WITH_NO_MODE_COUNT),
    ),
    "spod": Command(
        "find the modes that hold most variance at each frequency",
        "spod flow.nc model.nc --sample-dims time --n-fft 128",
        ("input", "model"),
        ("n_fft", *_ANALYSING),
    ),
    "fit-by": Command(
        "fit a model to each month, member or level, in the reads of one fit",
        "fit-by 'sst_*.nc' 'month-{}.nc' --by time.month --sample-dims time --n-components 3",
        ("input", "model"),
        ("by", *_FIT, *_OF_JOBS),
    ),
    "compare": Command(
        "show how alike the modes of two models are",
        "compare observed.nc simulated.nc --report both.html",
        ("model", "other"),
        ("report", "modes", "level", "overwrite", "storage_options"),
    ),
    "update": Command(
        "add new samples to statistics, fit them again, and extend the scores",
        "update 'sst_*.nc' statistics.zarr model.nc --scores index.csv",
        ("input", "statistics", "model"),
        (
            "scores",
            "orient",
            "whiten",
            *OF_PASS,
            *OF_SOLVE,
            "memory_limit",
            "cache_dir",
            "device",
            *_OF_JOBS,
        ),
    ),
    "demo": Command(
        "write a field with planted modes, fit it, project it, and check the result",
        "demo --size 20GB --memory-limit 1GB",
        (),
        ("size", "folder", *_WRITING, "memory_limit", "workers", "threads"),
    ),
}
