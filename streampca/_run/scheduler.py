"""Where graphs run: on the current `distributed` client, or else on local threads."""

import os
import pkgutil
import warnings
from collections.abc import Sequence
from typing import Any

import dask
import dask.local
from dask.base import get_scheduler
from dask.system import CPU_COUNT
from distributed import Client, get_worker, warn
from distributed.system import MEMORY_LIMIT

from streampca._errors import PlanError, StorageError, listing
from streampca._kernels import gpu
from streampca._run.plan import PartitionSettings, Resources
from streampca._version import VERSION

_SHARE_OF_MACHINE = 0.6  # MEMORY_LIMIT already allows for containers and batch jobs.
_SHARE_OF_WORKER = 0.6  # Where a worker starts to spill to disk.


def current_client() -> Client | None:
    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, Client) else None


def resources(memory_limit: int | None, on_gpu: bool = False) -> Resources:
    here = int(MEMORY_LIMIT * _SHARE_OF_MACHINE)
    defaults = PartitionSettings()._asdict().items()
    partition = PartitionSettings._make(
        dask.config.get(f"streampca.{key}", x) for key, x in defaults
    )
    client = current_client()
    if client is None:
        is_serial = get_scheduler() is dask.local.get_sync
        threads = 1 if is_serial else dask.config.get("num_workers", None) or CPU_COUNT
        memory = memory_limit or here
        if on_gpu and gpu.absence() is None:
            memory = min(memory, int(gpu.free_memory() * _SHARE_OF_MACHINE))
        return Resources(memory, memory_limit or here, threads, 0, partition)
    if memory_limit is None and not client.scheduler_info()["workers"]:
        _await_worker(client)
    workers = list(client.scheduler_info(n_workers=-1)["workers"].values())
    limits = [int(w["memory_limit"] * _SHARE_OF_WORKER) for w in workers if w["memory_limit"]]
    memory = memory_limit or min(limits, default=here)
    threads = max((worker["nthreads"] for worker in workers), default=1)
    return Resources(memory, max(here, memory), threads, max(len(workers), 1), partition)


def memory_of_a_thread() -> float:
    """For a task that no plan covers, in whichever process runs it."""
    if not is_in_task():
        return float(MEMORY_LIMIT * _SHARE_OF_MACHINE / CPU_COUNT)
    worker = get_worker()
    limit = worker.memory_manager.memory_limit or MEMORY_LIMIT
    return float(limit * _SHARE_OF_WORKER / worker.state.nthreads)


def worker_wait() -> float:
    """Return the seconds for which a cluster may have no worker."""
    seconds: float = dask.config.get("streampca.worker-wait", 600)
    return seconds


def _await_worker(client: Client) -> None:
    """Only a worker can tell its memory, and an adaptive cluster starts none until it has work."""
    seconds = worker_wait()
    try:
        client.submit(int, pure=False).result(seconds)
    except TimeoutError:
        raise PlanError(
            f"No worker joined the cluster in {seconds} s. Start one, or pass memory_limit to plan "
            "without one, or raise the Dask setting streampca.worker-wait."
        ) from None


def check_workers(paths: Sequence[str] = (), needs_gpu: bool = False) -> None:
    """Make sure, before a long job, that whatever will run the tasks is able to."""
    client = current_client()
    if client is None:
        if needs_gpu and (reason := gpu.absence()):
            raise gpu.refuse(reason, "this machine")
        return
    # Only functions of the standard library can be sent before streampca is known to be there.
    probe = (pkgutil.resolve_name, "streampca._version:VERSION")
    versions = on_workers(client, *probe)
    try:
        versions["the scheduler"] = client.run_on_scheduler(*probe)
    except ImportError as error:
        versions["the scheduler"] = error
    for where, version in versions.items():
        if version != VERSION:
            found = f"streampca {version}" if isinstance(version, str) else "no streampca"
            raise PlanError(
                f"The cluster has {found} at {where}, and this process has {VERSION}. "
                "Install the same version for the scheduler and every worker."
            )
    for worker, hidden in on_workers(client, _absent, paths).items():
        if hidden:
            raise StorageError(
                f"The worker at {worker} cannot see {listing(hidden, 3)}. Use a file system "
                "that all workers share under the same path, or an object store."
            )
    for worker, reason in (on_workers(client, gpu.absence) if needs_gpu else {}).items():
        if reason:
            raise gpu.refuse(reason, f"the worker at {worker}")


def on_workers(client: Client, *call: Any) -> dict[str, Any]:
    """A worker that has just gone, as at its walltime, says nothing of the others."""
    found: dict[str, Any] = client.run(*call, on_error="return")
    return {worker: x for worker, x in found.items() if not isinstance(x, OSError)}


def _absent(paths: Sequence[str]) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]  # noqa: PTH110


def warn_driver(text: str) -> None:
    """Warn from a task, so that the user sees it even if a worker runs it."""
    if is_in_task():
        warn(text)
    else:
        warnings.warn(text, stacklevel=2)


def is_in_task() -> bool:
    try:
        return bool(get_worker().get_current_task())
    except (ValueError, KeyError):
        return False
