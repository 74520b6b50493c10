"""The options of a fit: one record behind the keywords, the flags and the config keys.

Each field carries a reader that takes a Python value or the text a user typed.
"""

import json
import math
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, Self

from streampca._errors import PlanError, listing, suggestion
from streampca._secrets import scrubbed

Reader = Callable[[Any], Any]
_LARGEST_COUNT = 10**12
_MOST_LABELS = 10_000_000  # In a range that a condition spells out.
SCALINGS = ("field", "binomial")
_MAY_BE_EMPTY = ("select", "base_period", "preprocess", "covariates")
# The options that statistics keep from their read, and that no later fit can change.
OF_THE_READ = (
    "select",
    "preprocess",
    "target_sum",
    "resample",
    "average",
    "groupby",
    "detrend",
    "harmonics",
    "covariates",
    "base_period",
    "sample_weights",
    "missing",
    "precision",
)
# The options of the analyses that pair samples, which no scaling changes.
OF_PAIRS = (
    *("sample_dims", "feature_dims", "select", "resample", "average", "preprocess"),
    *("groupby", "detrend", "harmonics", "covariates", "missing", "memory_limit", "cache_dir"),
)


def integer(least: int, most: int = _LARGEST_COUNT) -> Reader:
    def read(value: Any) -> int:
        if (
            isinstance(value, str)
            and len(value) < 99
            and value.strip().removeprefix("-").replace("_", "").isdecimal()
        ):
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            raise ValueError(f"a whole number, at least {least}")
        if int(value) > most:
            raise ValueError(f"at most {most:,}")
        return int(value)

    return read


def count_or_auto(value: Any) -> int | str:
    try:
        return "auto" if isinstance(value, str) and value == "auto" else integer(1)(value)
    except ValueError as wanted:
        raise ValueError(f'{wanted}, or "auto"') from None


def number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("a number") from None


def positive(value: Any) -> float:
    if not 0 < number(value) < math.inf:
        raise ValueError("a number above 0")
    return float(value)


def fraction(value: Any) -> float:
    if isinstance(value, bool) or not 0 < number(value) <= 1:
        raise ValueError("a number above 0 and at most 1")
    return float(value)


def switch(value: Any) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def scaling_kind(value: Any) -> bool | str:
    try:
        return str(value) if str(value) in SCALINGS else switch(value)
    except ValueError:
        raise ValueError('true, false, "field" or "binomial"') from None


def total_or_median(value: Any) -> float | str:
    try:
        return "median" if str(value) == "median" else positive(value)
    except ValueError as wanted:
        raise ValueError(f'{wanted}, or "median"') from None


def choice(*allowed: str) -> Reader:
    def read(value: Any) -> str:
        if not isinstance(value, str) or value not in allowed:
            raise ValueError(f"one of {listing(allowed)}")
        return value

    return read


def names(value: Any) -> tuple[Any, ...]:
    """Read one name, or a list of them."""
    many = isinstance(value, Iterable) and not isinstance(value, str)
    items = tuple(value) if many else (value,)
    if (
        isinstance(value, Mapping)
        or not items
        or not all(isinstance(x, str | numbers.Integral) for x in items)
    ):
        raise ValueError("a name or a list of names")
    return tuple(str(item) if isinstance(item, str) else int(item) for item in items)


def steps(value: Any) -> tuple[str, ...]:
    return tuple(
        map(choice("normalize_total", "l2", "log1p", "sqrt", "pearson_residuals"), names(value))
    )


def numbers_list(value: Any) -> tuple[float, ...]:
    return tuple(map(number, value if isinstance(value, list | tuple) else [value]))


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("names with values")
    return dict(value)


def conditions(value: Any) -> dict[str, Any]:
    """Read names, each with a label, a list of labels, or a slice."""

    def read(condition: Any) -> Any:
        if isinstance(condition, Iterable) and not isinstance(condition, str | Mapping):
            if isinstance(condition, range) and len(condition[: _MOST_LABELS + 1]) > _MOST_LABELS:
                raise ValueError(f"a slice, where there are over {_MOST_LABELS:,} labels")
            is_times = getattr(getattr(condition, "dtype", None), "kind", "") in ("M", "m")
            condition = getattr(condition, "values", condition)
            if getattr(condition, "ndim", 1) == 0:
                return condition[()] if is_times else condition.item()
            return list(
                condition if is_times else getattr(condition, "tolist", lambda: condition)()
            )
        if isinstance(condition, Mapping | None) or getattr(condition, "step", None) is not None:
            raise ValueError("names, each with a label, a list, or a slice with no step")
        return condition

    return {str(name): read(condition) for name, condition in mapping(value).items()}


def condition_of(labels: Any) -> Any:
    """Read A..B as a range, and A,B as a list."""
    if not isinstance(labels, str):
        return labels
    if ".." in labels:
        return slice(*(end.strip() or None for end in labels.split("..", 1)))
    each = [label.strip() for label in labels.split(",") if label.strip()]
    return each if "," in labels else labels.strip()


def recorded_conditions(texts: Mapping[str, str] | None) -> dict[str, Any]:
    """Undo what `FitOptions.summary` does to conditions."""
    return {name: condition_of(each) for name, each in (texts or {}).items()}


def condition_text(condition: Any) -> str:
    if isinstance(condition, slice):
        return "..".join(
            "" if end is None else str(end) for end in (condition.start, condition.stop)
        )
    return ",".join(map(str, condition)) if isinstance(condition, list) else str(condition)


def text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("one name")
    return value


def folder_or_false(value: Any) -> str | bool | None:
    """True is the default folder."""
    if str(value).lower() in ("true", "false"):
        return None if switch(value) else False
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "://" in str(value):
        raise ValueError("a local folder, or false")
    return os.fspath(value)


def byte_size(value: Any) -> int:
    from dask.utils import parse_bytes  # Late, so that --help does not wait for Dask.

    try:
        size = parse_bytes(value) if isinstance(value, str) else float(value)
    except (TypeError, ValueError, OverflowError):
        size = 0
    if 2**60 < size < math.inf:
        raise ValueError("at most 1 EiB")
    if not 1 <= size < math.inf or (isinstance(value, str) and not any(map(str.isdigit, value))):
        raise ValueError("a size in bytes, or one such as 8GB or 512 MiB")
    return int(size)


def name_or_array(value: Any) -> Any:
    """Leave arrays for the layer that knows the grid; refuse what cannot be one."""
    if isinstance(value, bool | numbers.Number | dict):
        raise ValueError("a name or an array")
    return value


def joined_names(value: Any) -> str:
    """Several names are kept as one text, which `parts_of` takes apart."""
    return text(",".join(map(text, value)) if isinstance(value, list | tuple) else value)


def parts_of(name: str) -> list[str]:
    return [part.strip() for part in name.split(",")]


def names_or_array(value: Any) -> Any:
    """Labels that all differ would leave no variance, so a list of such texts holds names."""
    is_text = isinstance(value, list | tuple) and all(isinstance(x, str) for x in value)
    return (
        joined_names(value) if is_text and len(set(value)) == len(value) else name_or_array(value)
    )


def two_periods(value: Any) -> tuple[int, ...]:
    given = parts_of(value) if isinstance(value, str) else value
    with suppress(ValueError, TypeError):
        if len(found := tuple(map(integer(2, 10**6), given))) == 2 and found[0] < found[1]:
            return found
    raise ValueError("two whole numbers of steps from 2, the shorter first, such as 20,100")


def checked(name: str, read: Reader, value: Any) -> Any:
    try:
        return read(value)
    except ValueError as wanted:
        got = "" if name == "storage_options" else f", not {scrubbed(repr(value)):.80}"
        is_share = name == "n_components" and str(value).lstrip("0").startswith(".")
        hint = f" For a share of the variance, pass variance_fraction={value}." if is_share else ""
        raise PlanError(f"{name} must be {wanted}{got}.{hint}") from None


def refuse_unknown(given: Iterable[str], known: Collection[str], taker: str) -> None:
    for name in given:
        if name not in known:
            raise PlanError(f"{taker} has no option {name!r}.{suggestion(name, known)}")


def option(default: Any, read: Reader, description: str, metavar: str = "") -> Any:
    """Declare a field of a `Record`."""
    metadata = {"read": read, "help": description, "metavar": metavar}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Record:
    """A record whose fields are read and checked when it is made."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if spec.name in _MAY_BE_EMPTY and isinstance(value, list | tuple | dict) and not value:
                object.__setattr__(self, spec.name, value := None)
            if value is None and spec.default is None:
                continue
            object.__setattr__(self, spec.name, checked(spec.name, spec.metadata["read"], value))

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Make the record from those of the values that are its fields."""
        return cls(**{spec.name: values[spec.name] for spec in fields(cls) if spec.name in values})


@dataclass(frozen=True)
class InputOptions(Record):
    """How to open the input."""

    variables: Any = option(None, names, "variables to use, if the input holds several", "NAME")
    nodata: Any = option(None, numbers_list, "a value that means missing, such as -9999", "VALUE")
    valid_range: bool = option(True, switch, "mask values outside a variable's valid range")
    concat_dim: str | None = option(None, text, "join files along this dim, old or new", "DIM")
    join: str = option(
        "exact",
        choice("exact", "inner"),
        "inner keeps the features that all files have",
        "exact|inner",
    )
    id_column: str | None = option(None, text, "the column of a table that names samples", "NAME")
    exclude: Any = option(None, names, "columns of a table that are not features", "NAME")
    csv_options: Any = option(
        None, mapping, "how to read CSV, such as 'sep=;' decimal=, skiprows=1", "KEY=VALUE"
    )
    absent_chunks: str = option(
        "auto",
        choice("auto", "raise", "warn", "ignore"),
        "chunks that zarr or HDF5 lacks: auto refuses them, unless they mean missing",
        "auto|raise|warn|ignore",
    )
    storage_options: Any = option(
        None, mapping, "a setting for URLs, such as anon=true; may be repeated", "KEY=VALUE"
    )

    @property
    def wanted(self) -> list[str] | None:
        return self.variables and [str(name) for name in self.variables]

    def remembered(self) -> dict[str, Any]:
        """Return those that were given, as JSON values. A model never holds storage options."""
        found = {}
        for spec in fields(self):
            value = getattr(self, spec.name)
            if spec.name == "nodata" and value is not None:
                found[spec.name] = [x if math.isfinite(x) else str(x) for x in value]
            elif spec.name != "storage_options" and value != spec.default:
                found[spec.name] = value
        return json.loads(json.dumps(found, default=list))


@dataclass(frozen=True)
class FitOptions(Record):
    """What to fit, and how."""

    sample_dims: Any = option(
        None, names, "dims that index samples: names or axis numbers, such as time", "DIM"
    )
    feature_dims: Any = option(None, names, "dims that index features, instead", "DIM")
    select: Any = option(
        None, conditions, "what to keep, such as lat=20..80 or time.month=12,1,2", "NAME=LABELS"
    )
    resample: str | None = option(
        None, text, "take means over periods, such as QS-DEC for seasons", "PERIOD"
    )
    average: Any = option(None, names, "take the weighted mean over these feature dims", "DIM")
    band: Any = option(
        None,
        two_periods,
        "keep the anomalies' periods between these numbers of steps",
        "SHORT,LONG",
    )
    preprocess: Any = option(
        None,
        steps,
        "steps on each sample, in order: normalize_total, l2, log1p, sqrt; or pearson_residuals",
        "STEP",
    )
    target_sum: Any = option(
        None, total_or_median, "what normalize_total scales to (default: 10000)", "SUM|median"
    )
    top_features: int | None = option(
        None, integer(1), "keep the most variable features, as scanpy chooses genes", "N"
    )
    n_components: Any = option(
        None,
        count_or_auto,
        "modes to keep, or auto for those above noise (default: all that fit in memory)",
        "K|auto",
    )
    variance_fraction: float | None = option(
        None, fraction, "keep the fewest modes that explain this share of the variance", "F"
    )
    standardize: bool | str = option(
        False,
        scaling_kind,
        "scale each feature to unit variance; or each variable; or allele counts",
        "field|binomial",
    )
    field_dims: Any = option(
        None, names, "each label of these dims, such as level, is standardised as a field", "DIM"
    )
    clip: float | None = option(
        None, positive, "limit standardised values to this size, and centre them again", "SIZE"
    )
    feature_weights: Any = option(
        None,
        name_or_array,
        "weights on variance: coslat, area, a variable of the input, or FILE:VARIABLE",
        "WEIGHTS",
    )
    sample_weights: Any = option(
        None, name_or_array, "weigh the samples by this variable of the input", "NAME"
    )
    groupby: Any = option(
        None, names_or_array, "remove the mean of each group, such as member,time.month", "LABEL"
    )
    detrend: str | None = option(
        None,
        joined_names,
        "remove a linear trend along this; time,member gives one for each",
        "COORDINATE",
    )
    harmonics: int | None = option(None, integer(0, 500), "remove this many annual harmonics", "N")
    covariates: Any = option(None, names, "remove what these sample coordinates explain", "NAME")
    base_period: Any = option(
        None,
        conditions,
        "fit the baseline on these samples, such as time=1981..2010",
        "NAME=LABELS",
    )
    center: bool = option(True, switch, "remove the mean; without it, a truncated SVD")
    missing: str = option(
        "raise",
        choice("raise", "drop_samples", "drop_features", "fill_mean", "iterate"),
        "what to do about scattered gaps",
        "raise|drop_samples|drop_features|fill_mean|iterate",
    )
    ddof: int = option(1, integer(0), "variances divide by the sample count less this", "N")
    solver: str = option(
        "auto",
        choice("auto", "covariance", "gram", "svd", "randomized", "sketch"),
        "the method; auto picks by shape, chunks and memory",
        "auto|covariance|gram|svd|randomized|sketch",
    )
    precision: str = option(
        "auto",
        choice("auto", "double"),
        "double multiplies float32 input in float64",
        "auto|double",
    )
    tol: float | None = option(
        None, fraction, "randomized: largest relative residual; iterate: largest change", "TOL"
    )
    max_passes: int | None = option(
        None,
        integer(2, 10_000),
        "randomized: most passes (default: 20); iterate: most rounds (50)",
        "N",
    )
    seed: int = option(
        0,
        integer(0, 2**128 - 1),
        "randomized: seed of the starting vectors; iterate: of the values held out",
        "N",
    )
    memory_limit: int | None = option(
        None, byte_size, "memory for this process, or for each worker, such as 8GB", "SIZE"
    )
    cache_dir: Any = option(
        None,
        folder_or_false,
        "where later passes find what the first fetched; false for nowhere (default: scratch)",
        "FOLDER|false",
    )
    device: Any = option("cpu", choice("cpu", "gpu"), "where blocks are multiplied", "cpu|gpu")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sample_dims is not None and self.feature_dims is not None:
            raise PlanError("Give sample_dims or feature_dims, not both: each implies the other.")
        if self.n_components == "auto" and self.variance_fraction:
            raise PlanError('Give n_components="auto" or variance_fraction, not both.')
        if self.missing == "iterate" and (
            self.n_components in (None, "auto") or self.variance_fraction
        ):
            raise PlanError(
                'missing="iterate" needs a number of modes to keep. Give n_components as one, '
                "and no variance_fraction."
            )
        self._check_baseline()
        given = self.preprocess or ()
        if self.target_sum is not None and given.count("normalize_total") != 1:
            raise PlanError('target_sum is for preprocess="normalize_total". Give that step, once.')
        if len(given) > 1 and "pearson_residuals" in given:
            raise PlanError("pearson_residuals takes raw counts, and replaces the other steps.")
        if self.target_sum == "median" and given[:1] != ("normalize_total",):
            raise PlanError('target_sum="median" is of the raw totals. Put normalize_total first.')
        if self.clip and self.standardize is not True:
            raise PlanError("clip limits standardised values. Give standardize=True too.")
        if self.field_dims and self.standardize != "field":
            raise PlanError('field_dims is for standardize="field". Give that too.')
        if self.band and self.sample_weights is not None:
            raise PlanError("band filters along even steps, so takes no sample_weights. Drop one.")

    def _check_baseline(self) -> None:
        about_the_mean = "clip" if self.clip else ""
        if self.standardize == "binomial":
            about_the_mean = 'standardize="binomial"'
        if about_the_mean and not self.center:
            raise PlanError(f"{about_the_mean} is about the mean, so takes no center=False.")
        for name in ("groupby", "detrend", "harmonics", "covariates", "base_period"):
            if (value := getattr(self, name)) is None or str(value) == "0":
                continue
            if not self.center:
                raise PlanError(f"center=False removes no baseline, so takes no {name}. Drop one.")
            if about_the_mean:
                raise PlanError(
                    f"{about_the_mean} is about one mean, so takes no {name}. Drop one."
                )

    @property
    def label_names(self) -> list[str]:
        """The variables that describe the data, and so are not part of it."""
        given = (
            self.sample_weights,
            self.groupby,
            self.detrend,
            *(self.covariates or ()),
            *(self.select or ()),
            *(self.base_period or ()),
        )
        found = [name for name in given if isinstance(name, str)]
        return list(dict.fromkeys([*found, *(part for name in found for part in parts_of(name))]))

    @property
    def most_passes(self) -> int:
        """Under missing="iterate", max_passes counts rounds instead."""
        return 20 if self.missing == "iterate" else self.max_passes or 20

    @property
    def most_rounds(self) -> int:
        return self.max_passes or 50

    def summary(self) -> dict[str, Any]:
        """Return the options as JSON values, with arrays reduced to a word."""

        def plain(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: condition_text(each) for name, each in value.items()}
            if isinstance(value, tuple) and all(isinstance(item, str | int) for item in value):
                return list(value)
            return value if isinstance(value, str | int | float | None) else "an array"

        recorded = (spec.name for spec in fields(self) if spec.name != "cache_dir")
        return {name: plain(getattr(self, name)) for name in recorded}
