"""What a pass returns. Any statistic merges in a tree, and is kept in a checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self, TypeVar

from numpy.typing import NDArray

Arrays = Mapping[str, NDArray[Any]]


class Statistic(Protocol):
    def merge(self, other: Self) -> Self:
        """Return that of two disjoint parts of the data. Neither is modified."""

    def to_arrays(self) -> dict[str, Any]:
        """Its keys are part of the stored format."""

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self: ...


Kind = TypeVar("Kind", bound=type[Statistic])
STORED_NAMES: dict[type[Statistic], str] = {}


def stored_as(name: str) -> Callable[[Kind], Kind]:
    """The name is part of the stored format, so that the class's own may change."""

    def register(kind: Kind) -> Kind:
        STORED_NAMES[kind] = name
        return kind

    return register
