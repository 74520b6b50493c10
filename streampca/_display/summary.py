"""What a model or statistics amount to, as text for a terminal and as HTML for a notebook."""

import re
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from streampca._errors import listing
from streampca._labels.geography import latitudes, longitudes
from streampca._labels.metadata import Metadata
from streampca._labels.remembering import of_variables, steps_of
from streampca._math.modes import Modes
from streampca._math.moments import Moments

_MOST_COLUMNS = 24
_MOST_FIELDS = 6  # Whose shares of each mode are shown.
_OF_ANALYSES = ("lags", "lag", "n_fft", "windows", "pairs", "trajectories", "time_unit")
_OF_ANALYSES += ("padding", "noise")  # type: ignore[assignment]


class Summary(NamedTuple):
    title: str
    details: dict[str, str]
    table: list[list[str]]  # The first row is the header.
    warnings: list[str]

    def as_text(self, most_rows: int = 10) -> str:
        width = max(map(len, self.details)) + 2
        lines = [self.title, *(f"  {name:{width}}{value}" for name, value in self.details.items())]
        rows = self.table[: most_rows + 1]
        widths = [max(map(len, column)) for column in zip(*rows)]
        if rows:
            lines += ["", *("  " + "  ".join(map(str.rjust, x, widths)).rstrip() for x in rows)]
        if len(rows) < len(self.table):
            lines.append(f"  and {len(self.table) - len(rows):,} more modes")
        text = "\n".join([*lines, *(f"  warning: {warning}" for warning in self.warnings)])
        return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)  # No escape codes.

    def as_html(self, most_rows: int = 10) -> str:
        def row(cells: list[str], tag: str = "td") -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        details = "".join(row([name, value]) for name, value in self.details.items())
        modes = "".join(
            row(cells, "td" if i else "th") for i, cells in enumerate(self.table[: most_rows + 1])
        )
        warnings = "".join(f"<p>Warning: {escape(warning)}</p>" for warning in self.warnings)
        return (
            f"<div><b>{escape(self.title)}</b><table>{details}</table><table>{modes}"
            f"</table>{warnings}</div>"
        )


class Summarised:
    """Shown by its summary, in a terminal and in a notebook."""

    def __repr__(self) -> str:
        return self._summary().as_text()

    def _repr_html_(self) -> str:
        return self._summary().as_html()

    def _summary(self) -> Summary:
        raise NotImplementedError


def of_modes(
    kind: str,
    modes: Modes,
    metadata: Metadata,
    errors: xr.DataArray | None,
    suggested_k: str = "",
) -> Summary:
    found, options, seen = metadata.diagnostics, metadata.options, modes.baseline.seen
    title = (
        f"{kind}: {_count(len(modes.variance), 'mode')} of {modes.n_samples:,} samples × "
        f"{_count(metadata.grid.size, 'feature')}"
    )
    scaling = {
        False: [],
        True: ["standardised"],
        "field": [" and ".join(["standardised by field", *(options["field_dims"] or ())])],
        "binomial": ["binomial"],
    }[options["standardize"]]
    if options["clip"]:
        scaling.append(f"clipped at {options['clip']:g}")
    if options["feature_weights"]:
        scaling.append(f"weighted by {options['feature_weights']}")
    if options["sample_weights"]:
        scaling.append(f"samples weighted by {options['sample_weights']}")
    dropped = found.get("dropped_features", 0)
    left_out = {
        "feature{} with no values": found.get("empty_features", int((~seen).sum()) - dropped),
        "feature{} with gaps": dropped,
        "sample{} with no values": found["empty_samples"],
        "sample{} with gaps": found["dropped_samples"],
    }
    constant = int((modes.feature_variance == 0).sum())
    details = layout_details(metadata) | {
        "scaling": ", ".join(scaling),
        "scores": "whitened" if metadata.whitens else "",
        "solver": f"{found['solver']}, {_count(found['reads'], 'read')}"
        if found["reads"]
        else f"{found['solver']}, from statistics",
        "left out": ", ".join(
            f"{n:,} {what.format('s' if n > 1 else '')}" for what, n in left_out.items() if n
        ),
        "filled": _count(found["filled_values"], "gap") if found["filled_values"] else "",
        "filled from": _filling(metadata) if "filling" in found else "",
        "rounds": _rounds(*found["rounds"]) if found.get("rounds") else "",
        "constant": _count(constant, "feature") if constant else "",
        "total variance": f"{modes.total_variance:.6g}",
        "suggested k": suggested_k,
    }
    share = modes.variance / (modes.total_variance or 1)
    columns = {
        "mode": [str(mode + 1) for mode in range(len(share))],
        "variance": [f"{value:.6g}" for value in modes.variance],
        "share": [f"{value:.2%}" for value in share],
        "cumulative": [f"{value:.2%}" for value in share.cumsum()],
    }
    if errors is not None:
        columns["North error"] = [f"{value:.3g}" for value in errors.values]
        counts = errors["effective_samples"].values
        if np.isnan(counts).any():
            details["errors"] = "take every sample as independent; the scores can show how many are"
        else:
            columns["separated"] = ["yes" if x else "no" for x in errors["separated"].values]
        if (counts < modes.n_samples).any():
            columns["independent samples"] = [f"{x:.0f}" for x in counts]
    if 1 < len(metadata.grid.templates) <= _MOST_FIELDS and modes.components.size:
        for name, shares in zip(metadata.grid.templates, metadata.grid.shares(modes.components).T):
            columns[f"in {name}"] = [f"{value:.1%}" for value in shares]
    if modes.residual is not None:
        columns["residual"] = [f"{value:.1e}" for value in modes.residual]
    if modes.error_bound is not None:
        columns["error bound"] = [f"{value:.3g}" for value in modes.error_bound]
    table = [list(columns), *map(list, zip(*columns.values()))]
    return Summary(title, {k: v for k, v in details.items() if v}, table, found["warnings"])


def of_analysis(
    kind: str,
    sides: Sequence[tuple[Modes, Metadata]],
    values: Mapping[str, Any],
    diagnostics: dict[str, Any],
) -> Summary:
    details, warnings = dict[str, str](), list(diagnostics["warnings"])
    for prefix, (modes, metadata), kept in zip(
        ("left ", "right ") if sides[1:] else ("",), sides, diagnostics["variance_kept"]
    ):
        own = of_modes(kind, modes.select(slice(0, 1)), metadata, None)
        own.details["variance kept"] = "all" if kept == 1 else f"{kept:.2%}"
        details |= {prefix + name: text for name, text in own.details.items()}
        warnings += own.warnings
    details |= {
        name.replace("_", " "): str(diagnostics[name])
        for name in _OF_ANALYSES
        if diagnostics.get(name)
    }
    columns = {
        name.replace("_", " "): [f"{x:.6g}" for x in each]
        for name, each in values.items()
        if name != "offset"
    }
    rows = [[str(i), *row] for i, row in enumerate(zip(*columns.values()), 1)]
    title = f"{kind}: {_count(len(rows), 'mode')} of {sides[0][0].n_samples:,} samples"
    return Summary(title, details, [["mode", *columns], *rows], warnings)


def of_statistics(moments: Moments, metadata: Metadata, extents: list[str]) -> Summary:
    count = moments.counts.n_complete
    title = (
        f"Statistics: {_count(count, 'sample')} × {_count(len(moments.counts.present), 'feature')}"
    )
    details = layout_details(metadata) | {
        "parts": listing(extents, 4),
        "left out": f"{moments.counts.n_rows - count:,} samples with gaps"
        * (moments.counts.n_rows > count),
    }
    return Summary(
        title, {k: v for k, v in details.items() if v}, [], metadata.diagnostics.get("warnings", [])
    )


def layout_details(metadata: Metadata) -> dict[str, str]:
    design = metadata.design
    variables = [
        ("" if name is None else f"{name} ")
        + f"({', '.join(f'{d}: {n}' for d, n in each.sizes.items())})"
        for name, each in metadata.grid.templates.items()
    ]
    removed = (
        f"the mean of {design.n_groups:,} groups by {design.groupby}"
        if design.groupby
        else "the mean"
    )
    units = sorted({str(x.attrs.get("units", "")) for x in metadata.grid.templates.values()})
    trend = f"a trend along {design.detrend} (in {design.trend_units(' or '.join(units))})"
    terms = [removed, trend] if design.detrend else [removed]
    if design.harmonics:
        terms.append(_count(design.harmonics, "annual harmonic"))
    terms += [
        f"the effect of {name}" for name in design.covariates if name not in design.own_trends
    ]
    if design.own_trends:
        terms.append(f"a trend for each {metadata.options['detrend'].partition(',')[2]}")
    return {
        "source": metadata.source or "",
        "opened with": _opening(metadata),
        "masked": "; ".join(
            f"{name} {each['range']}, outside its valid_range"
            for name, each in of_variables(metadata).items()
            if "range" in each
        ),
        "dated by": "the middle of each period, by its bounds"
        if metadata.diagnostics.get("input", {}).get("has_midpoints")
        else "",
        "redone": metadata.diagnostics.get("redone", ""),
        "features": "; ".join(variables),
        **(_columns(metadata) if metadata.is_table else {}),
        "samples": ", ".join(map(str, metadata.grid.sample_dims)),
        "period": " to ".join(metadata.diagnostics.get("period") or ()),
        "region": ", ".join(_region(metadata)),
        "selected": " ".join(f"{k}={v:.60}" for k, v in (metadata.options["select"] or {}).items()),
        "preprocessing": ", ".join(_preprocessing(metadata)),
        "removed": "; ".join(terms) if metadata.options["center"] else "nothing",
        "base period": " to ".join(metadata.diagnostics.get("base_period") or ())
        or " ".join(f"{k}={v:.60}" for k, v in (metadata.options["base_period"] or {}).items()),
    }


def _preprocessing(metadata: Metadata) -> Iterator[str]:
    options, total = metadata.options, steps_of(metadata).get("total")
    for step in options["preprocess"] or ():
        yield f"{step} to {total:g}" if total and step == "normalize_total" else step
    if options["resample"]:
        yield f"means over periods of {options['resample']}"
    if options["average"]:
        yield f"means over {' and '.join(map(str, options['average']))}"
    if options["band"]:
        yield "anomalies with periods of {} to {} steps".format(*options["band"])
    if options["top_features"]:
        yield f"the {metadata.grid.size:,} most variable features"


def _columns(metadata: Metadata) -> dict[str, str]:
    [features] = metadata.grid.templates.values()
    headings = (re.sub(r"\[\d+\]$", "[…]", str(x)) for x in features["feature"].values)
    names = list(dict.fromkeys(headings))
    if len(names) > _MOST_COLUMNS:
        names[_MOST_COLUMNS // 2 : -2] = [f"… {len(names) - _MOST_COLUMNS // 2 - 2:,} more …"]
    others = [name for each in of_variables(metadata).values() for name in each.get("unfitted", ())]
    return {"columns fitted": ", ".join(names), "not fitted": ", ".join(others)}


def _opening(metadata: Metadata) -> str:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            return " ".join(f"{key}={each}" for key, each in value.items())
        return listing(value, 6).replace("'", "") if isinstance(value, list) else str(value)

    given = (x.get("options", {}).items() for x in of_variables(metadata).values())
    return "; ".join(dict.fromkeys(f"{key} {text(x)}" for each in given for key, x in each))


def _region(metadata: Metadata) -> list[str]:
    field = next(iter(metadata.grid.templates.values()))
    spans = [x for x in (*latitudes(field)[:1], *longitudes(field)[:1]) if x.ndim]
    levels = [
        field[dim]
        for dim, x in metadata.grid.picked.items()
        if x.is_dropped and dim in field.coords
    ]
    return [
        *(f"{x.name} {float(x.min()):g} to {float(x.max()):g}" for x in spans),
        *(f"{x.name} {x.values}" for x in levels),
    ]


def _filling(metadata: Metadata) -> str:
    found, errors = metadata.diagnostics["filling"], []
    for (name, each), error in zip(metadata.grid.templates.items(), found["rms_error"]):
        of = f"in {name}" if len(found["rms_error"]) > 1 else ""
        size = "unknown" if error is None else f"{error:.3g} {each.attrs.get('units', '')}"
        errors.append(" ".join(f"{size} {of}".split()))
    return (
        f"{_count(found['modes'], 'mode')} of at most {found['most_modes']}; RMS error "
        f"{', '.join(errors)}, on {_count(found['held_out'], 'held-out value')}"
    )


def _rounds(count: int, change: float, has_settled: bool) -> str:
    return f"{count}, {'settled' if has_settled else 'not settled'} (last change {change:.1e})"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
