"""New data matched to a model: its features, and the baseline that its anomalies are about."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from streampca._errors import PlanError
from streampca._labels.band import band_passed
from streampca._labels.design import Design
from streampca._labels.matching import feature_numbers, table_on
from streampca._labels.metadata import Metadata
from streampca._labels.table import Table
from streampca._labels.variants import has_alleles
from streampca._math.arrays import Ints, Mask
from streampca._math.baseline import Baseline
from streampca._math.modes import Modes
from streampca._math.slab import Samples
from streampca._matrix.fields import cut_alike
from streampca._matrix.matrix import Matrix
from streampca._models.own_baseline import own_baseline
from streampca._options import FitOptions, checked, choice
from streampca._run import scheduler


class Usage(NamedTuple):
    """The options of `transform` that `reconstruct` and `diagnostics` share."""

    baseline: str = "model"
    missing: str = "nan"
    groupby: Any = None
    device: str = "cpu"

    @classmethod
    def of(
        cls, metadata: Metadata, baseline: str, missing: str | None, groupby: Any, device: str
    ) -> "Usage":
        options = metadata.options
        baseline = checked("baseline", choice("model", "own", "none"), baseline)
        if missing is None:
            has_gaps = options["missing"] in ("fill_mean", "iterate")
            has_gaps |= any(map(has_alleles, metadata.grid.templates.values()))  # Any cohort has.
            missing = "least_squares" if has_gaps else "nan"
        missing = checked("missing", choice("least_squares", "fill_mean", "nan"), missing)
        if baseline == "none" and options["preprocess"]:
            raise PlanError(
                'baseline="none" is for anomalies, and this model would preprocess them as if they '
                'were values. Pass the values, with baseline="model" or baseline="own".'
            )
        if baseline == "own" and not options["center"]:  # The model has no terms to fit.
            baseline = "model"
        return cls(baseline, missing, groupby, FitOptions(device=device).device)


class Labels(NamedTuple):
    """New data, with what its baseline depends on."""

    table: Table
    design: Design
    samples: Samples
    baseline: Baseline | None  # Over the table's features, if it is their own.

    @classmethod
    def of(cls, metadata: Metadata, data: Any, usage: Usage) -> "Labels":
        if usage.baseline == "none":
            table = table_on(replace(metadata, design=Design()), data, "none")
            return cls(table, Design(), Samples(), None)
        table, design, baseline = table_on(metadata, data, usage.baseline), metadata.design, None
        if usage.baseline == "own":
            _feature_numbers(metadata, table)  # A mismatch should show before the read.
            table, design, baseline = own_baseline(table, metadata, usage.groupby)
        samples = design.samples(table.holder, table.sample_dims, usage.groupby)
        return cls(table, design, samples, baseline)


class Matched(NamedTuple):
    labels: Labels
    matrix: Matrix
    features: list[Ints]  # On each field's own grid, the model's number for each feature.
    baseline: Baseline  # In the model's order. It is NaN where the model has no feature.

    @classmethod
    def of(cls, modes: Modes, metadata: Metadata, data: Any, usage: Usage) -> "Matched":
        labels, baseline = Labels.of(metadata, data, usage), modes.baseline
        features = _feature_numbers(metadata, labels.table)
        if labels.baseline is not None:
            order = np.argsort(np.concatenate([each.ravel() for each in features]))
            baseline = _where_seen(labels.baseline.take(order), baseline.seen)
        elif usage.baseline == "none":
            baseline = _where_seen(Baseline.zero(metadata.grid.size), baseline.seen)
        if band := metadata.options["band"]:
            table = band_passed(labels.table, labels.samples, baseline, features, band)
            labels = labels._replace(table=table)
        if to_gpu := usage.device == "gpu":
            scheduler.check_workers(needs_gpu=True)
        return cls(labels, by_rows(labels, metadata, to_gpu), features, baseline)

    @property
    def numbers(self) -> Ints:
        """The model's number for each column."""
        numbers = np.concatenate([each.ravel() for each in self.features])
        return numbers[self.matrix.grid.column_positions()]


def plain_missing(metadata: Metadata) -> str:
    """Return the `missing` that gives plain products, with gaps as the fit saw them."""
    return "fill_mean" if metadata.options["missing"] == "fill_mean" else "nan"


def by_rows(labels: Labels, metadata: Metadata, to_gpu: bool = False) -> Matrix:
    fields = cut_alike(labels.table.chunked(), by_rows=True)
    is_double = metadata.options["precision"] == "double"
    return Matrix(fields, labels.samples, is_double=is_double, to_gpu=to_gpu)


def _feature_numbers(metadata: Metadata, table: Table) -> list[Ints]:
    return feature_numbers(metadata.grid, table.fields, "The data is not on the model's grid")


def _where_seen(baseline: Baseline, seen: Mask) -> Baseline:
    """Under a mean of NaN a feature would be ignored. One that the data lacks must be a gap."""
    return baseline._replace(mean=np.where(seen, np.nan_to_num(baseline.mean), np.nan))
