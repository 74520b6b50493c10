"""Which columns of a table are features, which are labels, and what to say of the rest.

Files, frames and batches all come here, each as its `Columns`.
"""

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from streampca._errors import LayoutError, listing, suggestion
from streampca._labels import doubts
from streampca._labels.spelling import LIKE_A_NUMBER
from streampca._options import InputOptions

MODE_HEADING = re.compile(r"mode_(\d+)")
# What pandas and Arrow call an index that has no name.
_NO_NAME = re.compile(r"Unnamed: 0|__index_level_\d+__")


class Kind(NamedTuple):
    """What a column holds."""

    dtype: np.dtype[Any] | None = None  # Of its numbers, if it has any.
    is_vectors: bool = False
    flaw: str = ""  # Numbers that it holds in a form that cannot be read, and the way out.


class Columns:
    """A table, as far as the choice of its features needs it."""

    name = "The table"
    kinds: dict[Any, Kind]
    key: Any = None  # The column that the table itself names its samples by,
    levels: Sequence[Any] = ()  # and further ones.

    def width(self, name: Any) -> int:
        """Return the length of a column's vectors."""
        raise NotImplementedError

    def head(self, names: list[Any]) -> pd.DataFrame:
        """Return the first rows of some columns."""
        raise NotImplementedError

    def labels(self, names: list[Any]) -> dict[Any, Any]:
        """Return whole columns, as they are."""
        raise NotImplementedError

    def may_hold(self, name: Any, is_named: bool) -> bool:
        """Whether a column that is no feature is small enough to go with the scores."""
        return True

    def flaws(self, names: list[Any]) -> dict[Any, str]:
        """Tell of any numbers in columns that would be left out."""
        short = [name for name in names if self.may_hold(name, False)]
        texts = self.head(short) if short else {}
        found = {name: _flaw_of_text(texts[name]) for name in short}
        return {name: self.kinds[name].flaw or found.get(name, "") for name in names}

    def doubted(self, features: list[Any]) -> list[doubts.Doubt]:
        """Floats are read only if their names are those of labels."""
        open_to_doubt = [
            name
            for name in features
            if np.dtype(self.kinds[name].dtype).kind in "iu"
            or doubts.NAMES_OF_LABELS.fullmatch(str(name))
        ]
        return doubts.of_labels(self.head(open_to_doubt)) if open_to_doubt else []


class Layout(NamedTuple):
    """A table as samples × features."""

    widths: dict[Any, int]  # Of the columns that are features.
    dtype: str
    dim: str
    features: xr.Variable  # It carries any doubts.
    labels: dict[str, Any]  # By the names of their coordinates.
    others: list[str]  # All the columns that are not features.
    warnings: list[str]


def layout_of(columns: Columns, options: InputOptions, is_strict: bool) -> Layout:
    """Unless it `is_strict`, a doubtful table opens, as a model may pick its own columns."""
    known = {str(name): name for name in columns.kinds}
    asked = [*(options.wanted or ()), *map(str, options.exclude or ()), options.id_column]
    for name in (name for name in asked if name is not None and name not in known):
        raise LayoutError(
            f"{columns.name} has no column {name!r}. It has {listing(known)}."
            f"{suggestion(name, known)}"
        )
    key = columns.key if options.id_column is None else known[options.id_column]
    excluded = [known[str(name)] for name in options.exclude or ()]
    named = dict.fromkeys([key, columns.key, *columns.levels, *excluded])
    rest = [name for name in columns.kinds if name not in named]
    found, warnings = list[doubts.Doubt](), []
    if not options.wanted and (features := _modes_among(columns, rest)):
        named |= dict.fromkeys(rest)
        if numbers := [x for x in rest[: -len(features)] if columns.kinds[x].dtype is not None]:
            warnings = [
                f"Took the columns {listing(numbers)} for labels of the scores beside them."
            ]
    elif options.wanted:
        features = [known[name] for name in options.wanted if known[name] != key]
        _require_numbers(columns, features)
    else:
        features = [name for name in rest if columns.kinds[name].dtype is not None]
        if left_out := [name for name in rest if columns.kinds[name].dtype is None]:
            warnings = [
                f"Left out the columns {listing(left_out)}, which do not hold plain numbers."
            ]
        found = _doubts(columns, features, left_out)
        for doubt in found:
            if doubt.feature is None and (is_strict or not features):
                raise LayoutError(doubt.text)
    if not features:
        raise LayoutError(
            f"{columns.name} has no numeric column among {listing(known)}. Convert the features, "
            "as with pandas.to_numeric."
        )

    widths, headings = dict.fromkeys(features, 1), list[Hashable]()
    for name in features:
        if columns.kinds[name].is_vectors:
            widths[name] = columns.width(name)
            headings += [f"{name}[{i}]" for i in range(widths[name])]
        else:
            headings.append(name)
    is_short = all(columns.kinds[name].dtype in (np.float16, np.float32) for name in features)
    others = [name for name in columns.kinds if name not in widths]
    dim = key if _is_name(key) and not _NO_NAME.fullmatch(key) else "sample"
    coords = {key: dim} if key is not None else {}
    for name in (name for name in others if _is_name(name) and name not in (key, dim)):
        if not name.startswith("__index_level_") and columns.may_hold(name, name in named):
            coords[name] = name
    labels = {coords[name]: values for name, values in columns.labels(list(coords)).items()}
    index = pd.Index(headings, tupleize_cols=False).to_numpy()
    return Layout(
        widths,
        "float32" if is_short else "float64",
        dim,
        xr.Variable("feature", index, doubts.as_attrs(found)),
        labels,
        [str(name) for name in others if not _NO_NAME.fullmatch(str(name))],
        warnings,
    )


def _modes_among(columns: Columns, names: list[Any]) -> list[Any]:
    """A table of scores, as `write` makes it, ends in a column for each mode."""
    modes = [
        x for x in names if MODE_HEADING.fullmatch(str(x)) and columns.kinds[x].dtype is not None
    ]
    return modes if modes == names[len(names) - len(modes) :] else []


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and name not in ("feature", "mode")


def _require_numbers(columns: Columns, features: list[Any]) -> None:
    others = [name for name in features if columns.kinds[name].dtype is None]
    for name, flaw in columns.flaws(others).items():
        raise LayoutError(
            f"The column {name!r} of {columns.name} holds "
            f"{flaw or 'no numbers or lists of them. To label samples, pass id_column='}."
        )


def _doubts(columns: Columns, features: list[Any], left_out: list[Any]) -> list[doubts.Doubt]:
    found = [
        doubts.Doubt(
            None, f"The column {name!r} would be left out, as it holds {flaw}; or exclude it."
        )
        for name, flaw in columns.flaws(left_out).items()
        if flaw
    ]
    vectors = [name for name in features if columns.kinds[name].is_vectors]
    numbers = [name for name in features if name not in vectors]
    if vectors and len(features) > 1:
        text = (
            f"{columns.name} holds vectors and other numbers: {listing(vectors + numbers)}. Choose "
            "among these candidates with variables= (--variable) of open_data, or name a column "
            "of ids with id_column= (--id-column)."
        )
        found.append(doubts.Doubt(None, text))
    return found + columns.doubted(numbers)


def _flaw_of_text(column: pd.Series) -> str:
    texts = column.dropna()
    if len(texts) == 0 or not isinstance(texts.iloc[0], str | float | int):
        return ""
    texts = texts.astype(str).str.strip()
    if doubts.VECTOR_AS_TEXT.match(texts.iloc[0]):
        return "vectors saved as text. Parse them into lists, or save the table as Parquet"
    is_text = pd.to_numeric(texts, errors="coerce").isna().to_numpy()
    if is_text.any() and is_spoiled(texts.tolist()):
        return (
            f"numbers among text such as {texts[is_text].iloc[0]!r}. Convert it, as with "
            'pandas.to_numeric(errors="coerce")'
        )
    return ""


def is_spoiled(texts: Sequence[str]) -> bool:
    """Whether a column with some text is meant as numbers: most are, or all but a mark or two."""
    if re.fullmatch(r"\d{1,4}\.\d\d?\.\d{1,4}", texts[0]):  # A date, or a version.
        return False
    words = [text for text in texts if not LIKE_A_NUMBER.fullmatch(text)]
    fractions = {text for text in texts if re.fullmatch(r"-?\d+[.,]\d+", text)}
    return 2 * len(words) <= len(texts) or (len(set(words)) <= 2 and len(fractions) >= 3)
