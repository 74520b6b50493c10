"""What a lock holds: which process is writing, and a count that rises while it lives."""

import json
import os
import socket
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_in_force: set[str] = set()  # The tokens of this process's own leases.


class Lease:
    def __init__(self) -> None:
        self.token = uuid.uuid4().hex
        self._renewals = 0
        self._writer = {
            "token": self.token,
            "host": socket.gethostname(),
            "scope": _scope(),
            "pid": os.getpid(),
            "started": _start_of(os.getpid()),
        }
        _in_force.add(self.token)

    def renewed(self) -> bytes:
        """Only the end changes and it never shrinks, so a file can be rewritten in place."""
        self._renewals += 1
        return json.dumps(self._writer | {"renewals": self._renewals}).encode()

    def end(self) -> None:
        _in_force.discard(self.token)


def writer_of(lease: bytes) -> dict[str, Any] | None:
    """Return None for anything that is not a whole lease."""
    with suppress(ValueError, TypeError, KeyError):
        writer = json.loads(lease)
        if int(writer["pid"]) > 0:
            names = {key: str(writer[key]) for key in ("token", "host", "scope")}
            return names | {"pid": int(writer["pid"]), "started": writer["started"]}
    return None


def is_alive(lease: bytes) -> bool | None:
    """Return None if that cannot be seen from here, as when the writer is on another node."""
    writer = writer_of(lease)
    if writer is None or (writer["host"], writer["scope"]) != (socket.gethostname(), _scope()):
        return None
    if writer["pid"] == os.getpid():
        return writer["token"] in _in_force
    try:
        if psutil.Process(writer["pid"]).status() == psutil.STATUS_ZOMBIE:
            return False
    except psutil.NoSuchProcess:
        return False
    except psutil.Error:
        return None
    # Another start time means that the number was used again, or only that the clock was set.
    started = _start_of(writer["pid"])
    return True if started is not None and started == writer["started"] else None


def _start_of(pid: int) -> float | None:
    with suppress(psutil.Error):
        return psutil.Process(pid).create_time()
    return None


def _scope() -> str:
    """Return where a process number means the same.

    Containers may share a host name, and one user's processes may be hidden from another.
    """
    parts = [str(os.getuid())] if hasattr(os, "getuid") else []
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return " ".join(parts)
