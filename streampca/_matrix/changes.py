"""Notice an input that changes between its opening and the end of a job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from streampca._fetch.ranges import changed

_pins: "WeakSet[Pin]" = WeakSet()


class Pin:
    """The version of a file or a store that every read must find."""

    def __init__(self, name: str, find_version: Callable[[], Any]) -> None:
        self.name, self._find_version, self.version = name, find_version, find_version()
        _pins.add(self)

    @property
    def holds(self) -> bool:
        return bool(self._find_version() == self.version)

    def check(self) -> None:
        if not self.holds:
            raise changed(self.name)

    def renew(self) -> None:
        self.version = self._find_version()


@contextmanager
def keeping_values(name: str) -> Iterator[None]:
    """Let streampca itself add to a file, as to an h5ad, whose data stays as it was."""
    pins = [pin for pin in list(_pins) if pin.name == name and pin.holds]
    yield
    for pin in pins:
        pin.renew()
