"""The running state of a job, kept so that the same command goes on from where it died."""

import io
import json
import re
import zipfile
from typing import Any

import numpy as np

from streampca._errors import FormatError, PathExistsError, listing
from streampca._locations.location import Folder, Location
from streampca._math.state import State, from_arrays, to_arrays

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
_OURS = re.compile(r"((pass|operand)-\d+\.\d+\.npz|checkpoint\.json)(\.partial)?")


class Checkpoint:
    """A manifest, and one array file for each pass. A new file is whole before it is named."""

    def __init__(self, location: Location, job: dict[str, Any]) -> None:
        """`job` holds all that the state depends on. A checkpoint of another job is refused."""
        self._location = location
        self._manifest = self._read_manifest() or {
            "format_version": FORMAT_VERSION,
            "job": job,
            "plan": None,
            "done": {},
        }
        stored = self._manifest["job"]
        if differing := [key for key in job if stored.get(key) != job[key]]:
            raise FormatError(
                f"The checkpoint {location.name} belongs to another job: it differs in "
                f"{listing(differing)}. Run the original command, or remove the checkpoint or "
                "choose another path to start afresh."
            )

    @property
    def plan(self) -> dict[str, Any] | None:
        return self._manifest["plan"]

    def begin(self, plan: dict[str, Any]) -> None:
        self._manifest["plan"] = plan
        self._write_manifest()

    def recall(self, name: str) -> tuple[int, State] | None:
        n_tasks = self._manifest["done"].get(name)
        if n_tasks is None:
            return None
        data = self._location.get(_file(name, n_tasks))
        try:
            with np.load(io.BytesIO(data or b""), allow_pickle=False) as arrays:
                return n_tasks, from_arrays(dict(arrays))
        except (zipfile.BadZipFile, ValueError, EOFError, KeyError, OSError, TypeError):
            raise self._damaged(_file(name, n_tasks)) from None

    def record(self, name: str, n_tasks: int, state: State) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **to_arrays(state))
        self._location.put(_file(name, n_tasks), buffer.getbuffer())
        earlier = self._manifest["done"].get(name)
        self._manifest["done"][name] = n_tasks
        self._write_manifest()
        if earlier not in (None, n_tasks):
            self._location.remove([_file(name, earlier)])

    def _read_manifest(self) -> dict[str, Any] | None:
        location = self._location
        text = location.get(MANIFEST)
        if text is None:
            is_file = isinstance(location, Folder) and location.path.is_file()
            if is_file or not all(_OURS.fullmatch(name) for name in location.entries()):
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
            raise self._damaged(MANIFEST)
        if is_newer:
            raise FormatError(f"The checkpoint {location.name} is from a newer streampca. Upgrade.")
        return manifest

    def _write_manifest(self) -> None:
        self._location.put(MANIFEST, json.dumps(self._manifest, indent=1).encode())

    def _damaged(self, key: str) -> FormatError:
        return FormatError(
            f"The checkpoint {self._location.name} is damaged: {key} cannot be read. Remove the "
            "checkpoint to start afresh."
        )


def discard_checkpoint(location: Location) -> None:
    """Remove a finished job's checkpoint, and nothing else that lies beside it."""
    ours = [key for key in location.listing() if _OURS.fullmatch(key)]
    location.remove([MANIFEST, *ours])
    if isinstance(location, Folder) and not location.entries():
        location.remove_whole()


def _file(name: str, n_tasks: int) -> str:
    return f"{name}.{n_tasks}.npz"
