"""What distance costs a job: waits, bytes in flight, and fetching the same bytes again."""

import math

from streampca._fetch.prefetch import AHEAD_BYTES
from streampca._locations.retrying import MOST_IN_FLIGHT
from streampca._run.plan import Problem, Resources, Traffic

USUAL_LATENCY = 0.05
_RATE_OF_A_REQUEST, _RATE_OF_A_PROCESS = 70e6, 1.25e9  # Bytes a second.
# The processor's own work to receive them.
_SECONDS_PER_BYTE, _SECONDS_PER_REQUEST = 1e-9, 3e-4
_SECONDS_PER_BYTE_ON_DISK = 0.5e-9
# A bucket is shared and paid for, so in a choice each byte that comes again counts as this.
PRICE_PER_BYTE_FETCHED_AGAIN = 10e-9
_SHARE_OF_MEMORY = 1 / 8
_UNEVENNESS = 0.05  # The share of a task by which threads usually differ at the end of a pass.
_LONGEST_TASK = 10  # Seconds.


def most_ahead(memory: float) -> float:
    """Return what a task may fetch ahead, given the memory of its thread."""
    return min(AHEAD_BYTES, _SHARE_OF_MEMORY * memory)


def ahead_bytes(traffic: Traffic, memory: int, threads: int) -> float:
    """Return what each task of a pass will fetch ahead."""
    most = min(most_ahead(memory / threads), traffic.n_bytes / threads)
    if traffic.is_distant:  # Small requests are limited by their number.
        size = traffic.n_bytes / max(traffic.requests, 1)
        most = min(most, size * max(4 * MOST_IN_FLIGHT / threads, MOST_IN_FLIGHT))
    return most if traffic.is_fetched_ahead else 0


def share_on_disk(problem: Problem, resources: Resources, is_read_by_all: bool) -> float:
    """Return how much of the data a process can keep, of what it reads."""
    processes = 1 if is_read_by_all else max(resources.workers, 1)
    return min(problem.disk_bytes * processes / max(problem.traffic.n_bytes, 1), 1)


def processor_seconds(traffic: Traffic, fetches: float, from_disk: float) -> float:
    """Both counts are in reads of all the data."""
    on_disk = traffic.n_bytes * _SECONDS_PER_BYTE_ON_DISK * (from_disk + bool(from_disk))
    one = traffic.n_bytes * _SECONDS_PER_BYTE + traffic.requests * _SECONDS_PER_REQUEST
    return on_disk + fetches * one * traffic.is_distant


def first_wait(traffic: Traffic, latency: float) -> float:
    """Return the seconds for one request, which a task waits when it starts."""
    return latency + traffic.n_bytes / max(traffic.requests, 1) / _RATE_OF_A_REQUEST


def wire_seconds(
    traffic: Traffic, latency: float, ahead: float, threads: int, processes: int
) -> float:
    """Return the time of one read, if the processors kept up. Each process has `threads` busy."""
    size = traffic.n_bytes / max(traffic.requests, 1)
    in_flight = min(threads * (1 + ahead // max(size, 1)), MOST_IN_FLIGHT)
    waiting = traffic.requests * first_wait(traffic, latency) / in_flight
    return max(waiting, traffic.n_bytes / _RATE_OF_A_PROCESS) / processes


def tasks_for_a_thread(traffic: Traffic, seconds: float, has_checkpoint: bool) -> int:
    """Each task starts with a wait, and a long one may end alone. Balance the two losses."""
    balanced = math.sqrt(seconds * _UNEVENNESS / first_wait(traffic, USUAL_LATENCY))
    return max(round(balanced), math.ceil(seconds / _LONGEST_TASK), 4 if has_checkpoint else 1)
