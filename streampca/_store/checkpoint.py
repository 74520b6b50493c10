"""The running state of a job, kept so that the same command goes on from where it died."""

import io
import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from streampca._errors import FormatError, PathExistsError, listing
from streampca._locations.location import Folder, Location
from streampca._locations.lock import confirm_lock, guarded, is_lock, one_writer, refuse_website
from streampca._run.plan import Plan
from streampca._store import checkpoint_formats as formats

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
_OURS = re.compile(
    r"((stage|redo)-[a-z0-9]+\.)*((pass|operand)-\d+\.\d+\.npz|checkpoint\.json)(\.partial)?"
)


class Checkpoint:
    """A manifest, and one array file for each pass. A new file is whole before it is named."""

    def __init__(self, location: Location, stage: str = "", redo: str = "") -> None:
        """Each stage of an analysis, and a fit that is redone, has a state under its own name."""
        names = {"stage": stage, "redo": redo}
        self.location = location
        self._prefix = "".join(f"{kind}-{name}." for kind, name in names.items() if name)
        self._manifest_name = self._prefix + MANIFEST
        self._manifest = self._read_manifest() or {"job": None, "plan": None, "done": {}}
        self.job: dict[str, Any] | None = self._manifest["job"]
        self.is_format_1 = self._manifest.get("format_version") == 1
        self.plan: Plan | None = None  # If any work was done by it.
        if self._manifest["done"]:
            try:
                self.plan = formats.plan_from_json(self._manifest["plan"])
            except (KeyError, TypeError, ValueError):
                raise self._damaged(self._manifest_name) from None

    def begin(self, job: dict[str, Any], plan: Plan) -> None:
        """`job` holds all that the state depends on."""
        stored = formats.plan_to_json(self.plan or plan)
        self._manifest |= {"format_version": FORMAT_VERSION, "job": job, "plan": stored}
        self._write_manifest()

    def of_another_job(self, differing: list[str]) -> FormatError:
        return FormatError(
            f"The checkpoint {self.location.name} belongs to another job: it differs in "
            f"{listing(differing)}. Run the original command, or remove the checkpoint or "
            "choose another path to start afresh."
        )

    def recall(self, kind: str, number: int) -> tuple[int, Any] | None:
        name = f"{kind}-{number}"
        if (n_tasks := self._manifest["done"].get(name)) is None:
            return None
        data = self.location.get(self._file(name, n_tasks))
        try:
            with np.load(io.BytesIO(data or b""), allow_pickle=False) as arrays:
                return n_tasks, formats.result_from_arrays(dict(arrays))
        except (zipfile.BadZipFile, ValueError, EOFError, KeyError, OSError, TypeError):
            raise self._damaged(self._file(name, n_tasks)) from None

    def record(self, kind: str, number: int, n_tasks: int, result: Any) -> None:
        confirm_lock(self.location)
        name, done = f"{kind}-{number}", self._manifest["done"]
        earlier = {key: n for key, n in done.items() if int(key.partition("-")[2]) < number}
        if done.get(name) == n_tasks:  # Its file is about to hold something else.
            self._keep_only(earlier)
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **formats.result_to_arrays(result))
        self.location.put(self._file(name, n_tasks), buffer.getbuffer())
        self._keep_only(earlier | {name: n_tasks})

    def _keep_only(self, done: dict[str, int]) -> None:
        stale = self._manifest["done"].items() - done.items()
        self._manifest["done"] = done
        self._write_manifest()
        self.location.remove([self._file(*entry) for entry in stale])

    def _read_manifest(self) -> dict[str, Any] | None:
        location = self.location
        text = location.get(self._manifest_name)
        if text is None:
            is_file = isinstance(location, Folder) and location.path.is_file()
            if is_file or not (self._prefix or _holds_only_ours(location)):
                raise PathExistsError(
                    f"{location.name} exists and is not a checkpoint. Choose a new or empty folder."
                )
            return None
        try:
            manifest = json.loads(text)
            is_newer = manifest["format_version"] > FORMAT_VERSION
            is_whole = is_newer or all(
                isinstance(manifest[k], dict) for k in ("job", "plan", "done")
            )
        except (ValueError, KeyError, TypeError):
            is_whole = False
        if not is_whole:
            raise self._damaged(self._manifest_name)
        if is_newer:
            raise FormatError(f"The checkpoint {location.name} is from a newer streampca. Upgrade.")
        return manifest

    def _write_manifest(self) -> None:
        self.location.put(self._manifest_name, json.dumps(self._manifest, indent=1).encode())

    def _file(self, name: str, n_tasks: int) -> str:
        return f"{self._prefix}{name}.{n_tasks}.npz"

    def _damaged(self, key: str) -> FormatError:
        return FormatError(
            f"The checkpoint {self.location.name} is damaged: {key} cannot be read. Remove the "
            "checkpoint to start afresh."
        )


def _holds_only_ours(location: Location) -> bool:
    return all(is_lock(name) or _OURS.fullmatch(name) for name in location.entries())


@contextmanager
def holding(location: Location, stage: str = "", redo: str = "") -> Iterator[Checkpoint]:
    refuse_website(location)
    Checkpoint(location)  # What is not a checkpoint is refused before a lock is put in it.
    with one_writer(location, inside=True):
        yield Checkpoint(guarded(location, location), stage, redo)


def discard_checkpoint(location: Location) -> None:
    """Remove a finished job's checkpoint, and nothing else that lies beside it."""
    ours = [key for key in location.listing() if _OURS.fullmatch(key)]
    location.remove(sorted(ours))  # The manifest goes first.
    if isinstance(location, Folder) and all(map(is_lock, location.entries())):
        location.remove_whole()
