"""A zarr store that records what one read finds, since zarr fills what is lacking in silence."""

from typing import Any, NoReturn

from zarr.abc.store import Store


class Witness(Store):
    """It is no `WrapperStore`, which forwards other ways to read. Here all of them end in `get`."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, store: Store) -> None:
        super().__init__(read_only=True)
        self._store = store
        self.found: dict[str, bool] = {}  # For each key that was asked for.
        self.has_failed = False  # Whether the store itself raised, and not a codec.

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        try:
            stored = await self._store.get(key, prototype, byte_range)
        except Exception:
            self.has_failed = True
            raise
        self.found[key] = self.found.get(key, True) and stored is not None
        return stored

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    def __eq__(self, other: object) -> bool:
        return self is other

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("This store only reads chunks.")

    exists = set = delete = list = list_prefix = list_dir = _refuse  # type: ignore[assignment]
