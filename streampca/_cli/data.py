"""Open what a command reads: its input, with the weights and labels that it names, or a model."""

import warnings
from contextlib import suppress
from dataclasses import asdict, fields, replace
from itertools import combinations
from typing import Any

import numpy as np
import xarray as xr

from streampca._api.functions import load
from streampca._cli.settings import Settings
from streampca._errors import FormatError, LayoutError, PlanError, StreamPCAError
from streampca._labels.metadata import Metadata
from streampca._labels.remembering import opening_options
from streampca._labels.stored_scores import last_as_modes, with_modes
from streampca._labels.survey import MEASURES
from streampca._labels.table import as_table
from streampca._locations.locate import locate
from streampca._locations.location import Folder
from streampca._locations.places import Places
from streampca._models.labelling import as_scores
from streampca._models.statistics import Statistics, merge
from streampca._options import parts_of
from streampca._sources.finding import expand, natural_key
from streampca._sources.opening import open_data
from streampca._store import obsm
from streampca._store.bundle import is_bundle


def input_paths(settings: Settings) -> list[str]:
    arguments = settings.arguments
    given = [
        *(arguments.input or arguments.parts or ()),
        *filter(None, [arguments.left, arguments.right, arguments.index, arguments.noise]),
    ]
    return expand(given, Places(settings.input.storage_options)) if given else []


def load_model(settings: Settings) -> Any:
    model = load(settings.arguments.model, storage_options=settings.input.storage_options)
    if isinstance(model, Statistics):
        raise FormatError("These are statistics, not a model. Run `streampca fit` on them first.")
    return model


def open_scores(settings: Settings, metadata: Metadata) -> Any:
    if not (path := settings.arguments.scores):
        return None
    if path.lower().endswith(".h5ad"):
        return _opened(path, settings, f"obsm/{obsm.KEY}").rename(feature="mode")
    return as_scores(_scores_in(path, settings), metadata.grid)[0]


def input_as_scores(settings: Settings, metadata: Metadata, k: int) -> Any:
    """Return the input if it holds scores, and None if it may be data."""
    paths = input_paths(settings)
    with suppress(StreamPCAError), warnings.catch_warnings(action="ignore"):
        first = with_modes(_scores_in(paths[0], settings))
        is_narrow = first.shape[-1] <= k and first.size // len(first) % metadata.grid.size
        if "mode" in (last_as_modes(first) if is_narrow else first).dims:
            return as_scores(_scores_in(paths, settings) if paths[1:] else first, metadata.grid)[0]
    return None


def open_index(settings: Settings) -> Any:
    return _opened(settings.arguments.index, settings, settings.arguments.index_variable)


def _scores_in(source: Any, settings: Settings) -> Any:
    try:
        return _opened(source, settings, "scores")
    except LayoutError:  # Only some formats name their array.
        return _opened(source, settings, None)


def _opened(source: Any, settings: Settings, variable: str | None) -> Any:
    """The columns that are not series are their labels, so none is left out."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Left out|Took) the columns")
        return open_data(source, variables=variable, storage_options=settings.input.storage_options)


def load_statistics(settings: Settings) -> Statistics:
    parts: list[Any] = []
    for path in input_paths(settings):
        parts.append(load(path, storage_options=settings.input.storage_options))
        if not isinstance(parts[-1], Statistics):
            raise FormatError(
                f"{locate(path).name} is a model. Give statistics from `streampca accumulate`."
            )
    return merge(parts)


def open_for_fit(settings: Settings) -> tuple[Any, dict[str, Any]]:
    """Return the data or statistics, and the keywords of `fit`."""
    options = {spec.name: getattr(settings.fit, spec.name) for spec in fields(settings.fit)}
    first = locate(input_paths(settings)[0], settings.input.storage_options)
    is_ours = is_bundle(first)
    labels = [*settings.fit.label_names, *filter(None, [settings.arguments.color])]
    labels += parts_of(settings.arguments.by) if settings.arguments.by else []
    data = load_statistics(settings) if is_ours else open_input(settings, labels)
    weights = options["feature_weights"]
    if weights not in (None, "coslat"):
        options["feature_weights"] = _weights(weights, data, settings)
    return data, options


def open_as_fitted(settings: Settings, metadata: Metadata) -> Any:
    """Open new data as the model's own was opened, except where the user says otherwise."""
    grid, labels = metadata.grid, metadata.design.label_names
    fitted = fitted_options(settings, metadata)
    failures = []
    # New data need not have the old ids, or the old name for its one variable.
    optional = [
        key for key in ("exclude", "id_column", "csv_options", "variables") if key in fitted
    ]
    for dropped in (each for n in range(len(optional) + 1) for each in combinations(optional, n)):
        options = replace(settings.input, **{k: x for k, x in fitted.items() if k not in dropped})
        try:
            return open_input(settings._replace(input=options), labels, list(grid.templates))
        except (LayoutError, PlanError) as error:
            failures.append(error)
    raise failures[-1]


def fitted_options(settings: Settings, metadata: Metadata) -> dict[str, Any]:
    options, grid = dict(opening_options(metadata)), metadata.grid
    features = {dim for each in grid.templates.values() for dim in each.dims}
    dim, *others = grid.sample_dims
    if features == {"feature"} and not others and dim != "sample":
        options.setdefault("id_column", str(dim))  # A table that was fitted in Python.
    paths = input_paths(settings)
    if len(paths) == 1 and options.get("concat_dim") not in features:
        options.pop("concat_dim", None)
    if metadata.source not in (*paths, *settings.arguments.input):
        # What was accepted of one store says nothing of another.
        options.pop("absent_chunks", None)
    return {key: value for key, value in options.items() if key not in settings.given}


def open_input(settings: Settings, labels: list[str], fitted: list[Any] | None = None) -> Any:
    """Open the input, adding as coordinates those `labels` that it holds as variables."""
    options = asdict(settings.input)
    variables = options.pop("variables")
    given = list(settings.arguments.input)
    # A shell sorts part-10 before part-2. The same pattern in quotes would not.
    source = _one_or_many(
        tuple(sorted(given, key=natural_key) if given == sorted(given) else given)
    )
    try:
        data = open_data(source, variables=_one_or_many(variables), **options)
    except LayoutError as ambiguous:
        if variables or not fitted or None in fitted:
            raise
        try:
            data = open_data(source, variables=fitted, **options)  # The model knows which.
        except LayoutError:
            raise ambiguous from None
    known = {*data.coords, *data.dims, *MEASURES}
    for name in {label.partition(".")[0] for label in labels} - known:
        if name in np.asarray(data.coords.get("feature", ())).tolist():
            raise LayoutError(
                f"The column {name!r} is a feature. To use it as a label, exclude it."
            )
        try:
            label = open_data(source, variables=name, **options)
        except LayoutError:
            continue  # The fit says what is lacking.
        data = data.assign_coords({name: label.variable.compute()})
    return data


def _one_or_many(names: tuple[str, ...] | None) -> Any:
    return names[0] if names and len(names) == 1 else names


def _weights(text: str, data: Any, settings: Settings) -> Any:
    if text in getattr(data, "coords", ()) or text in getattr(data, "data_vars", ()):
        return text
    if text == "area":  # A variable of that name, if the input has one.
        with suppress(FormatError, LayoutError):
            first, remote = input_paths(settings)[0], settings.input.storage_options
            return open_data(first, variables=text, storage_options=remote).compute()
        return text
    file, _, variable = text.rpartition(":")
    if not file or variable.startswith("//") or Folder(text).path.exists():
        file, variable = (text, "") if "." in text else (input_paths(settings)[0], text)
    weights: Any = open_data(
        file, variables=variable or None, storage_options=settings.input.storage_options
    )
    return weights.values if weights.dims[:1] == ("dim_0",) else weights.compute()


def select_part(data: Any, settings: Settings) -> Any:
    """Return one of N runs of whole chunks, labelled so that `merge` can tell them apart."""
    number, count = settings.arguments.part
    table = as_table(data, settings.fit)
    dim = table.sample_dims[0]
    edges = np.cumsum([0, *next(iter(table.fields.values())).chunksizes[dim]])
    edges = edges if len(edges) > count else np.arange(edges[-1] + 1)
    if len(edges) <= count:
        raise PlanError(f"{dim!r} has only {edges[-1]} entries, too few for {count} parts.")
    start, stop = (int(edges[(len(edges) - 1) * i // count]) for i in (number - 1, number))
    selected = data.isel({dim: slice(start, stop)})
    if dim in data.coords:
        return selected
    name = f"position in {data.encoding['source']}"
    return selected.assign_coords({name: xr.Variable(dim, np.arange(start, stop))})
