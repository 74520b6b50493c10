"""What every reader returns: the arrays in a file, undecoded. Then the choice among them."""

import math
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xarray as xr

from streampca._errors import LayoutError, listing, suggestion
from streampca._labels.spelling import Notation
from streampca._labels.table import describing_names, is_bounds
from streampca._matrix.source import Source

_MESH_DIMS = ("ncol", "ncell", "cell", "nod", "station", "site", "point", "grid", "lndgrid", "loc")
_PLACES = ("lat", "lon", "latitude", "longitude", "latCell", "lonCell")


class Stored(NamedTuple):
    """One array, which has not been read."""

    dims: tuple[str, ...]
    attrs: dict[str, Any]
    source: Source
    fills: tuple[Any, ...] = ()  # Values that the format, not an attribute, marks as missing.
    coords: Mapping[str, xr.Variable] | None = None  # If it has other labels than the catalog's.
    encoding: Mapping[str, Any] | None = None  # What a model should know of it besides.


@dataclass
class Catalog:
    name: str  # Of the file, with no credentials.
    arrays: dict[str, Stored]
    coords: dict[str, xr.Variable] = field(default_factory=dict)  # Labels that need no decoding.
    default: str | None = None  # What the format itself calls the data.
    warnings: list[str] = field(default_factory=list)  # What was left out or guessed.
    is_table: bool = False  # Whether its one array is made of columns, which `variables` names.
    texts: dict[str, Any] = field(default_factory=dict)  # Labels that are yet to be given a type,
    notation: Notation = Notation()  # and how they are written.
    join: Callable[..., Any] | None = None  # What makes one of a series, if the format has a way.

    def choose(self, wanted: Sequence[str] | None) -> list[str]:
        """Return the arrays that were asked for, or else the only one that looks like data."""
        candidates = self._candidates()
        if wanted is None:
            if (
                not self.default
                and len(candidates) == 1
                and (rest := set(self._numeric()) - {*candidates})
            ):
                self.warnings.append(
                    f"Took {candidates[0]!r} for the data, and left out {listing(sorted(rest))}."
                )
            if self.default or len(candidates) == 1:
                return [self.default or candidates[0]]
            found = (
                f"several variables: {listing(candidates)}" if candidates else "no numeric variable"
            )
            raise LayoutError(
                f"{self.name} holds {found}. Choose with variables= (--variable)."
                if candidates
                else f"{self.name} holds {found}, only {listing(self.arrays)}."
            )
        names = [name if name in self.arrays else name.strip("/") for name in wanted]
        for name in names:
            if name not in self.arrays:
                raise LayoutError(
                    f"{self.name} has no variable {name!r}. It has "
                    f"{listing(candidates or self.arrays)}.{suggestion(name, self.arrays)}"
                )
        return list(dict.fromkeys(names))

    def beside(self, name: str, other: str | None) -> Stored | None:
        """Find an array that another names: in its group, or the nearest above (CF 2.7)."""
        paths = _paths_from(name, other) if other else []
        return next((self.arrays[path] for path in paths if path in self.arrays), None)

    def labels_of(self, name: str) -> dict[str, Stored]:
        """Return the arrays beside one that CF makes its coordinates."""
        stored = self.arrays[name]
        sizes = dict(zip(stored.dims, stored.source.shape))
        listed = f"{stored.attrs.get('coordinates', '')} {stored.attrs.get('grid_mapping', '')}"
        found = {}
        for label in (*stored.dims, *listed.replace(":", " ").split(), *_unlisted_places(stored)):
            other = self.beside(name, label)
            if other is None or other is stored or (label in sizes and other.dims[:1] != (label,)):
                continue
            shape = other.source.shape[: len(other.dims) - (other.source.dtype == "S1")]
            if all(sizes.get(dim) == size for dim, size in zip(other.dims, shape)):
                found[label.rpartition("/")[2]] = other
        return found

    def _numeric(self) -> dict[str, Stored]:
        attributes = [stored.attrs for stored in self.arrays.values()]
        labels = describing_names(attributes)
        labels |= {
            name for x in self.arrays.values() if len(x.dims) > 1 for name in _unlisted_places(x)
        }
        labels |= {
            word for attrs in attributes for word in str(attrs.get("coordinates", "")).split()
        }
        return {
            name: stored
            for name, stored in self.arrays.items()
            if stored.source.dtype.kind in "fiubc"
            and stored.dims
            and (short := name.rpartition("/")[2]) not in (*labels, *stored.dims)
            and not is_bounds(short, stored.dims, stored.source.shape)
        }

    def _candidates(self) -> list[str]:
        """Beside a field, a mere list of numbers is a label of some kind."""
        numeric = self._numeric()
        wide = [
            name for name, s in numeric.items() if math.prod(s.source.shape) > max(s.source.shape)
        ]
        return sorted(wide or numeric)


def with_companions(
    wanted: Sequence[str], find: Callable[[Sequence[str]], dict[str, Stored]]
) -> dict[str, Stored] | None:
    """Return only the wanted arrays and those that describe them; None if any is not found."""
    asked = {name.strip("/"): None for name in wanted}
    arrays = new = find(list(asked))
    if len(arrays) < len(asked):
        return None
    while new:
        named = (path for name, stored in new.items() for path in companions_of(name, stored))
        paths = dict.fromkeys(path for path in named if path not in asked)
        new, asked = find(list(paths)), asked | paths
        arrays = arrays | new
    return arrays


def companions_of(name: str, stored: Stored) -> list[str]:
    """Return where the coordinates, bounds and cell areas of an array might lie."""
    keys = ("coordinates", "grid_mapping", "bounds", "cell_measures")
    words = [word for key in keys for word in str(stored.attrs.get(key, "")).split()]
    names = [
        *stored.dims,
        *_unlisted_places(stored),
        *(word.rstrip(":") for word in words if word not in ("area:", "volume:")),
    ]
    return [path for other in names for path in _paths_from(name, other)]


def _unlisted_places(stored: Stored) -> tuple[str, ...]:
    """On a mesh, as in CAM-SE, the places are often plain variables that nothing points to."""
    is_mesh = any(dim.lower().startswith(_MESH_DIMS) for dim in stored.dims)
    return _PLACES if is_mesh and "coordinates" not in stored.attrs else ()


def _paths_from(name: str, other: str) -> list[str]:
    groups = name.split("/")[:-1]
    places = ("/" + "/".join(groups[:depth]) for depth in range(len(groups), -1, -1))
    return [posixpath.normpath(posixpath.join(place, other))[1:] for place in places]


def nameless_dims(ndim: int) -> tuple[str, ...]:
    return tuple(f"dim_{axis}" for axis in range(ndim))
