"""Keep a cluster that a command started at its size, and give up if no worker can come."""

import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import dask

from streampca._errors import PlanError
from streampca._run.scheduler import worker_wait

POLL_SECONDS = 10.0
_TRIES = 3  # For each job.
_STATUS = {  # A command, and the words by which it says that a job is over. So does silence.
    "slurm": (["squeue", "--noheader", "--jobs"], ("invalid job id",)),
    "pbs": (["qstat"], ("unknown job id", "has finished", " c ")),
    "lsf": (["bjobs", "-noheader"], ("not found", " done ", " exit ")),
}


@contextmanager
def awaiting_restarts(cluster: Any) -> Iterator[None]:
    """Let local workers restart however slowly, but not leave the command with none for ever."""
    seconds = worker_wait()

    def watch(is_done: threading.Event) -> str | None:
        last_seen = time.monotonic()
        while not is_done.wait(POLL_SECONDS):
            if cluster.scheduler_info["workers"]:
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > seconds:
                return (
                    f"Every worker process ended, and none came back in {seconds} s. If memory ran "
                    "out, use fewer workers. With a checkpoint, the same command resumes."
                )
        return None

    # Dask would close for good a worker that is away, for any reason, 15 s after it was lost.
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "52w"}), _stopped_by(watch):
        yield


def kept_up(
    cluster: Any, kind: str, n_jobs: int, progress: Callable[[], Any]
) -> AbstractContextManager[None]:
    """Replace batch jobs that end. What `progress` returns changes whenever work is saved."""

    def watch(is_done: threading.Event) -> str | None:
        jobs, joined, saved = dict[str, str](), set[str](), progress()
        stillborn = stalled = n_refused = 0
        while not is_done.wait(POLL_SECONDS):
            jobs |= {name: job.job_id for name, job in dict(cluster.workers).items() if job.job_id}
            present = {x["name"] for x in list(cluster.scheduler_info["workers"].values())}
            joined |= present
            absent = jobs.keys() - present
            # Dask cancels the job of a lost worker, maybe before the queue says that it is over.
            for name in [x for x in absent if _is_over(kind, jobs[x]) or x not in cluster.workers]:
                now, _ = progress(), jobs.pop(name)
                stillborn = 0 if name in joined or present else stillborn + 1
                stalled, saved = 1 if now != saved else stalled + 1, now
                cluster.sync(cluster.scale_down, [name])
            # A refusal may pass, and does no harm while other jobs run or wait their turn.
            if refused := refusals(cluster):
                cluster.sync(cluster.scale_down, list(refused))
            n_refused = 0 if jobs else n_refused + len(refused)
            if n_refused >= _TRIES * n_jobs:
                return (
                    f"No {kind} job is left, and {n_refused} new ones were refused: "
                    f"{refused.popitem()[1]}. With a checkpoint, the same command resumes."
                )
            if stillborn >= _TRIES * n_jobs:
                return (
                    f"{stillborn} {kind} jobs ended before their workers joined. Read their logs: "
                    "the nodes must see this Python and reach this host, perhaps by interface."
                )
            if stalled >= _TRIES * n_jobs:
                return (
                    f"{stalled} {kind} jobs ended with no work saved between them. Raise walltime "
                    "or job_memory, or give a checkpoint, from which new jobs go on."
                )
            cluster.scale(jobs=n_jobs)
        return None

    return _stopped_by(watch)


@contextmanager
def _stopped_by(watch: Callable[[threading.Event], str | None]) -> Iterator[None]:
    """Run `watch` beside the command, and raise the failure that it returns, if any."""
    is_done, failures = threading.Event(), list[str]()

    def report() -> None:
        if failure := watch(is_done):
            failures.append(failure)
            if hasattr(signal, "pthread_kill"):  # It also wakes the command from a wait.
                signal.pthread_kill(waiting, signal.SIGTERM)
            else:
                signal.raise_signal(signal.SIGTERM)

    waiting, thread = threading.get_ident(), threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    except SystemExit:  # What the command's handler makes of the signal.
        if failures:
            raise PlanError(failures[0]) from None
        raise
    finally:
        is_done.set()
        thread.join()


def refusals(cluster: Any) -> dict[str, str]:
    """Return what the queue said of each job that it would not take, by the job's name."""
    return {name: job.refusal for name, job in dict(cluster.workers).items() if not job.job_id}


def _is_over(kind: str, job_id: str) -> bool:
    command, words = _STATUS[kind]
    with suppress(OSError, subprocess.TimeoutExpired):  # A queue that is down says nothing of it.
        done = subprocess.run([*command, job_id], capture_output=True, text=True, timeout=30)
        said = (done.stdout + done.stderr).lower()
        return not said.strip() or any(word in said for word in words)
    return False
