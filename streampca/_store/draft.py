"""Write a store so that it appears whole or not at all, and replaces only our own."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from streampca._errors import PathExistsError, listing
from streampca._locations.location import TEMPORARY, Folder, Location

ROOT = "zarr.json"
MARKER = "streampca-unfinished.json"
SPARE = "streampca-spare"  # Holds a whole copy while a remote model is replaced.


def root_metadata(location: Location) -> dict[str, Any] | None:
    """Return a store's root document, which is empty if it cannot be parsed."""
    text = location.get(ROOT)
    try:
        root = None if text is None else json.loads(text)
    except ValueError:
        return {}
    return root if root is None or isinstance(root, dict) else {}


def input_name(source: Any) -> list[str]:
    """Return, as a list of one or none, the place that an `encoding["source"]` names."""
    return [] if not source else [str(source) if "://" in str(source) else Folder(source).name]


def refuse_inputs(target: Location, inputs: Iterable[str]) -> None:
    for name in inputs:
        if f"{name}/".startswith(f"{target.name}/") or target.name.startswith(f"{name}/"):
            raise PathExistsError(
                f"The output {target.name} is, holds or lies inside the input {name}. "
                "Write somewhere else."
            )


def exists_error(target: Location) -> PathExistsError:
    return PathExistsError(
        f"{target.name} exists. Choose another path, or replace it with overwrite=True "
        "(--overwrite)."
    )


def foreign_error(target: Location, kind: str, detail: str = "") -> PathExistsError:
    return PathExistsError(
        f"{target.name} exists and is not just a streampca {kind}{detail}, so it is never "
        "replaced. Choose another path, or remove it yourself."
    )


def check_target(target: Location, kind: str, overwrite: bool) -> None:
    """Raise unless a store of this kind may, and can, be written there."""
    if isinstance(target, Folder) and target.path.is_file():
        raise foreign_error(target, kind)
    entries = {name for name in target.entries() if not name.endswith(TEMPORARY)}
    root = root_metadata(target) if entries else None
    if entries and not (root is None and MARKER in entries):
        if root is None or root.get("attributes", {}).get("streampca") != kind:
            raise foreign_error(target, kind)
        ours = {ROOT, MARKER, SPARE, *(root.get("consolidated_metadata") or {}).get("metadata", ())}
        if entries - ours:
            raise foreign_error(
                target, kind, f" (it also holds {listing(sorted(entries - ours), 3)})"
            )
        if not overwrite:
            raise exists_error(target)
    if isinstance(target, Folder):
        check_draft(target)
    target.check_writable()


def check_draft(target: Folder) -> None:
    work = workplace(target)
    entries = set(work.entries()) - {MARKER + TEMPORARY}
    if work.path.is_file() or (entries and MARKER not in entries):
        raise foreign_error(work, "draft")


def workplace(target: Folder) -> Folder:
    return Folder(target.name + TEMPORARY)


class Draft:
    """A store in the making. Until it is published it has no root, so nothing opens it.

    A folder is made beside its target and renamed. A remote store is made in place.
    """

    def __init__(self, target: Location) -> None:
        self.target = target
        self.work = workplace(target) if isinstance(target, Folder) else target

    def job(self) -> str | None:
        """Return the key of the job that left this draft, if any did."""
        return _job_at(self.work)

    def was_published_by(self, job: str) -> bool:
        """Whether that job was killed with nothing left to do but remove its marker."""
        return _job_at(self.target) == job and self.target.get(ROOT) is not None

    def start(self, job: str) -> None:
        self._mark("")
        stale = [key for key in self.work.listing() if key != MARKER and not key.startswith(SPARE)]
        self.work.remove(key for key in stale if key == ROOT)
        self.work.remove(key for key in stale if key != ROOT)
        if isinstance(self.work, Folder):
            for name in set(self.work.entries()) - {MARKER}:
                Folder(self.work.path / name).remove_whole()
        self._mark(job)

    def put_all(self, files: Mapping[str, bytes]) -> None:
        for key in sorted(files, key=lambda key: key == ROOT):
            self.work.put(key, files[key])

    def publish(self) -> None:
        if isinstance(self.target, Folder) and isinstance(self.work, Folder):
            old = Folder(f"{self.target.name}.replaced{TEMPORARY}")
            old.remove_whole()
            with self.target.failing_to("write"):
                if self.target.path.exists():
                    self.target.path.rename(old.path)
                self.work.path.rename(self.target.path)
            old.remove_whole()
        self.target.remove([MARKER])

    def discard(self) -> None:
        if isinstance(self.work, Folder):
            self.work.remove_whole()

    def _mark(self, job: str) -> None:
        self.work.put(MARKER, json.dumps({"job": job}).encode())


def _job_at(location: Location) -> str | None:
    marker = location.get(MARKER)
    return None if marker is None else json.loads(marker)["job"]
