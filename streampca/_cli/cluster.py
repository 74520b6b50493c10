"""Start or join the cluster that a command asks for, and close only what it started."""

import json
import logging
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, KilledWorker, LocalCluster, Status
from distributed.client import FutureCancelledError
from distributed.comm import CommClosedError

from streampca._cli.settings import Cluster
from streampca._cli.watchdog import awaiting_restarts, kept_up, refusals
from streampca._errors import PathNotFoundError, PlanError, StorageError, require
from streampca._locations.location import Location, expanded

_CONNECT_SECONDS = 5


@contextmanager
def running(cluster: Cluster, *saved: Location | None) -> Iterator[None]:
    """`saved` lists the places where the job keeps what it has done."""
    with ExitStack() as stack:
        if cluster.scheduler or cluster.scheduler_file:
            client = stack.enter_context(_join(cluster))
        elif cluster.jobqueue or cluster.workers:
            started = stack.enter_context(_queue(cluster) if cluster.jobqueue else _local(cluster))
            client = stack.enter_context(Client(started))
            if cluster.jobqueue:
                progress = partial(_saved_keys, saved)
                stack.enter_context(
                    kept_up(started, cluster.jobqueue, cluster.workers or 1, progress)
                )
            else:
                stack.enter_context(awaiting_restarts(started))
        else:
            with dask.config.set(num_workers=cluster.threads):
                yield
            return
        print(f"Dashboard: {client.dashboard_link}", file=sys.stderr)
        if not client.scheduler_info()["workers"]:
            print("Waiting for a worker to start.", file=sys.stderr)
            client.wait_for_workers(1)
        try:
            yield
        except (KilledWorker, FutureCancelledError, CommClosedError) as error:
            raise StorageError(
                f"The cluster could not finish the job: {str(error).rstrip('.')}. If workers ran "
                "out of memory, lower memory_limit. With a checkpoint, the same command resumes."
            ) from None


def _saved_keys(places: Sequence[Location | None]) -> list[set[str]]:
    with suppress(StorageError):
        return [set(place.listing()) for place in places if place]
    return []


def _join(cluster: Cluster) -> Client:
    address = cluster.scheduler
    if cluster.scheduler_file:
        try:  # Dask itself would wait for the file for ever.
            address = json.loads(expanded(cluster.scheduler_file).read_bytes())["address"]
        except (OSError, ValueError, KeyError) as error:
            raise PathNotFoundError(
                f"Cannot read the scheduler file {cluster.scheduler_file}: {error}. Start "
                "`dask scheduler --scheduler-file` first."
            ) from None
    if re.search(r"[@?]", str(address)):  # Dask's logs would quote it.
        raise PlanError(
            "A scheduler's address takes no user, password or query. Give tcp://HOST:PORT, or "
            "tls://HOST:PORT with the certificates in Dask's configuration."
        )
    try:
        return Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise StorageError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Check the address, and that it "
            "is running."
        ) from None


def _local(cluster: Cluster) -> Any:
    assert cluster.workers is not None
    settings: dict[str, Any] = {
        "n_workers": cluster.workers,
        "threads_per_worker": cluster.threads or max(CPU_COUNT // cluster.workers, 1),
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.CRITICAL,  # A task's error reaches us, and is printed once.
    }
    return LocalCluster(**settings)


def job_settings(cluster: Cluster) -> dict[str, Any]:
    """Return dask-jobqueue's arguments. It quotes nothing, so each is checked or quoted here."""
    settings = {
        "name": "streampca",
        "cores": cluster.threads or 1,
        "processes": 1,
        "memory": f"{cluster.job_memory}B",
        "queue": cluster.queue,
        "project" if cluster.jobqueue == "lsf" else "account": cluster.account,
        "walltime": _in_minutes(cluster.walltime)
        if cluster.jobqueue == "lsf"
        else cluster.walltime,
        "interface": cluster.interface,
        "job_extra_directives": list(cluster.job_directives or ()) or None,
        "python": shlex.quote(sys.executable),
    }
    return {key: value for key, value in settings.items() if value is not None}


def _in_minutes(walltime: str | None) -> str | None:
    """LSF takes hours and minutes, but no seconds."""
    if found := re.fullmatch(r"(\d+):(\d+):(\d+)", walltime or ""):
        minutes = 60 * int(found[1]) + int(found[2]) + -(-int(found[3]) // 60)
        return f"{minutes // 60:02}:{minutes % 60:02}"
    return walltime


@contextmanager
def _queue(cluster: Cluster) -> Iterator[Any]:
    jobqueue = require("dask_jobqueue", "jobqueue", "Submitting batch jobs")
    kind = getattr(jobqueue, f"{str(cluster.jobqueue).upper()}Cluster")
    command = kind.job_cls.submit_command
    if shutil.which(command) is None:
        raise PlanError(
            f"jobqueue={cluster.jobqueue} needs {command}, which is not on the PATH. Run on a "
            "login node."
        )

    class Job(kind.job_cls):  # type: ignore[name-defined]
        refusal: str | None = None

        async def start(self) -> None:
            try:
                await super().start()
            except (RuntimeError, ValueError, OSError) as error:  # Dask would only log it.
                self.refusal = str(error).rpartition("stderr:")[2].strip()
                self.status = Status.running  # Dask asserts this of every job that it starts.

        async def close(self) -> None:
            await super().close()
            self.status = Status.closed  # The cluster asserts this of jobs still referred to.

    class Queue(kind):  # type: ignore[misc, valid-type]
        numbers = count()

        def new_worker_spec(self) -> dict[str, Any]:
            # Dask would reuse a lost worker's name, then cancel the new job for that loss.
            [spec] = super().new_worker_spec().values()
            return {f"streampca-{next(self.numbers)}": spec}

    async def submitted() -> None:
        await started

    try:
        started = Queue(
            **job_settings(cluster), job_cls=Job, scheduler_options={"dashboard_address": ":0"}
        )
    except (ValueError, RuntimeError) as error:
        raise PlanError(f"Cannot set up the {cluster.jobqueue} cluster: {error}") from None
    with started:
        started.scale(jobs=cluster.workers or 1)
        started.sync(submitted)
        if refused := refusals(started):
            raise PlanError(
                f"{cluster.jobqueue} refused the job: {refused.popitem()[1]}. Check queue, "
                "account and job_memory."
            )
        yield started
