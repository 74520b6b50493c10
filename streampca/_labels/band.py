"""Keep a band of periods in the anomalies."""

from collections.abc import Sequence

import dask.array as da
import numpy as np

from streampca._labels.steps import even_time
from streampca._labels.table import Table
from streampca._math.arrays import Ints
from streampca._math.baseline import Baseline
from streampca._math.slab import Samples
from streampca._matrix.projection import expand
from streampca._matrix.smoothing import filtered, lanczos_weights


def band_passed(
    table: Table, samples: Samples, baseline: Baseline, features: list[Ints], band: Sequence[int]
) -> Table:
    """Return the baseline plus the filtered anomalies, from which all later steps go on as usual.

    `features` has the baseline's number for each feature, on each variable's own grid.
    """
    axis = table.sample_dims.index(even_time(table.holder, table.sample_dims, "band"))
    baseline, fields = baseline._replace(mean=np.nan_to_num(baseline.mean), low=None), {}
    n_dims, no_modes = len(table.sample_dims), np.zeros((1, baseline.mean.shape[1]))

    def baseline_like(values: da.Array, numbers: Ints) -> da.Array:
        no_scores = da.zeros((*table.sample_shape, 1), chunks=(*values.chunks[:n_dims], 1))
        return expand(no_scores, values.chunks[n_dims:], numbers, samples, baseline, no_modes)

    for (name, labelled), field, numbers in zip(table.fields.items(), table.chunked(), features):
        order = (*field.sample_axes, *field.feature_axes)
        values = field.array.transpose(order)
        anomalies = filtered(values - baseline_like(values, numbers), axis, lanczos_weights(*band))
        usual = baseline_like(anomalies, numbers)  # The filter may have changed the chunks.
        fields[name] = labelled.copy(
            False, (anomalies + usual).transpose(*np.argsort(order).tolist())
        )
    return table.with_fields(fields)
