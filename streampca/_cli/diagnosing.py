"""The command that flags the samples that lie over a model's control limits."""

import math
from pathlib import Path

import xarray as xr

from streampca._cli import data as inputs
from streampca._cli.applying import chosen_modes, usage, write
from streampca._cli.cluster import running
from streampca._cli.outputs import outputs
from streampca._cli.settings import Settings
from streampca._errors import PlanError
from streampca._matrix.identity import Identity
from streampca._matrix.vouching import Watch
from streampca._models.pca_model import PCAModel
from streampca._run import scheduler
from streampca._store.files import format_of
from streampca._store.output import check_output, unfinished
from streampca._store.results import as_dataset

_HELD_BYTES = 128 << 20  # A result this small is kept, so that counting takes no second read.


def diagnostics(settings: Settings) -> None:
    model, level = chosen_modes(settings), settings.projection.level
    if not isinstance(model, PCAModel):
        raise PlanError("Only the model of a fit has diagnostics. Use transform or export.")
    limits = model.limits(level)
    if limits.to_dataarray().isnull().all():
        raise PlanError("This model has neither limit. Pass --modes, with fewer than it has.")
    data = inputs.open_as_fitted(settings, model._metadata)
    target = outputs(settings, "output")["output"]
    check_output(target, settings.arguments.overwrite)
    with running(settings.cluster, unfinished(target)):
        flagged = _with_flags(model.diagnostics(data, **usage(settings)), limits)
        if form := format_of(target):
            form.check(as_dataset(flagged), Path(target.name))
        if flagged.nbytes <= _HELD_BYTES:
            flagged = _computed(flagged)
        write(settings, flagged, target)
        over = {f"{name}_over": flagged[f"{name}_over"].sum() for name in limits}
        counts = _computed(flagged[list(limits)].count().assign(over))
    for name, limit in limits.items():
        print(_verdict(str(name), counts, flagged[name].size, float(limit), level))


def _with_flags(found: xr.Dataset, limits: xr.Dataset) -> xr.Dataset:
    flagged = found.assign_attrs(level=limits.attrs["level"])
    for name, limit in limits.items():
        is_over = (found[name].variable > float(limit)).astype("i1")
        is_over.attrs = {"long_name": f"1 where {name} is over its limit"}
        flagged[f"{name}_over"] = is_over
        if limit.notnull():
            flagged[name].attrs["limit"] = float(limit)
    return flagged


def _computed(result: xr.Dataset) -> xr.Dataset:
    """As `write` does, refuse an input that changes meanwhile."""
    identity = Identity(
        [each.data for each in result.data_vars.values() if each.chunks is not None]
    )
    scheduler.check_workers(identity.local_paths)
    with Watch(identity).over_a_job():
        return result.compute()


def _verdict(name: str, counts: xr.Dataset, n_samples: int, limit: float, level: float) -> str:
    if math.isnan(limit):
        return f"{name}: there is no limit, so no sample is flagged"
    n_over, n_judged = int(counts[f"{name}_over"]), int(counts[name])
    text = (
        f"{name}: {n_over:,} of {n_judged:,} samples are over the limit of {limit:.6g}, where "
        f"chance would give {(1 - level) * n_judged:,.1f}"
    )
    if n_judged < n_samples:
        text += f"; {n_samples - n_judged:,} more lack values, and were not judged (see --missing)"
    return text
