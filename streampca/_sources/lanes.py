"""Join files of cells by the names of their genes. Each cell keeps its file."""

import os
from itertools import takewhile

import numpy as np
import xarray as xr

from streampca._errors import listing
from streampca._labels.matching import same_values
from streampca._options import InputOptions
from streampca._sources.by_name import with_same_features
from streampca._sources.series import Opened, join


def as_one_lane(files: list[Opened], options: InputOptions) -> Opened:
    if len(files) == 1 or options.concat_dim or not all("var" in file.coords for file in files):
        return join(files, options.concat_dim)
    files = with_same_features(files, "var", options.join)
    first, of_genes = (
        files[0],
        {k for x in files for k, c in x.coords.items() if c.dims == ("var",)},
    )
    own = {
        name
        for name in of_genes
        if not all(name in x.coords for x in files)
        or not all(same_values(first.coords[name].values, x.coords[name].values) for x in files[1:])
    }
    if own:
        first.catalog.warnings.append(
            f"Left out the columns {listing(sorted(own))} of var, in which the files differ."
        )
    names, lanes = _short_names([file.name for file in files]), []
    for file, name in zip(files, names):
        coords = {key: x for key, x in file.coords.items() if key not in own}
        coords.setdefault("file", xr.Variable("obs", np.full(file.sizes["obs"], name, object)))
        lanes.append(file._replace(coords=coords))
    return join(lanes, None, along="obs")


def _short_names(paths: list[str]) -> list[str]:
    """Keep the parts of each path in which they differ, such as the folders of the lanes."""
    parts = [path.replace(os.sep, "/").split("/") for path in paths]
    start = _n_shared(parts)
    stop = _n_shared([each[start:][::-1] for each in parts])
    return ["/".join(each[start : len(each) - stop]) or each[-1] for each in parts]


def _n_shared(paths: list[list[str]]) -> int:
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths))))
