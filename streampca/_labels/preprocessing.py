"""Apply `preprocess` to the variables of a table, lazily."""

from collections.abc import Sequence

from streampca._errors import PlanError, listing
from streampca._labels.inputs import as_chunked
from streampca._labels.table import Table
from streampca._math.preprocessing import NEEDS_WHOLE_SAMPLES
from streampca._matrix.matrix import precision_for
from streampca._matrix.preprocessed import with_steps


def preprocess(table: Table, steps: Sequence[str] | None, precision: str) -> Table:
    if not steps:
        return table
    if len(table.fields) > 1 and (whole := NEEDS_WHOLE_SAMPLES & set(steps)):
        raise PlanError(
            f"preprocess={listing(sorted(whole))} adds up each sample, which has no meaning across "
            f"the variables {listing(table.fields)}. Give one variable."
        )
    fields = {}
    for name, field in table.fields.items():
        features = field.get_axis_num([x for x in field.dims if x not in table.sample_dims])
        dtype = precision_for([field.dtype], precision == "double")
        fields[name] = field.copy(False, with_steps(as_chunked(field), steps, features, dtype))
        fields[name].attrs = {key: x for key, x in field.attrs.items() if key != "units"}
    return table.with_fields(fields)
