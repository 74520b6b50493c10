"""Send chunks behind the tasks that made them, so that no thread waits for a distant store."""

import asyncio
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from streampca._locations.retrying import stop_retrying
from streampca._locations.threads import request_pool
from streampca._run.scheduler import current_client, is_in_task

_MOST_BYTES = 128 << 20  # Waiting or in flight, in one process.
_LEAST_CHARGE = 256 << 10  # So that tiny chunks cannot queue without end.
Put = Callable[[str, bytes], None]


class _Queue:
    """One process's part of an outbox."""

    def __init__(self) -> None:
        self.n_unsent, self.is_closed, self.is_abandoned = 0, False, False
        self.error: Exception | None = None
        self.stored: dict[str, int] = {}


_changed = threading.Condition()
_queues: dict[str, _Queue] = {}
_held_bytes = 0


class Outbox:
    """Travels with the tasks. A worker may die with chunks unsent, so a listing must follow."""

    def __init__(self) -> None:
        self._token, self._pid = uuid.uuid4().hex, os.getpid()

    def send(self, put: Put, key: str, data: bytes) -> None:
        """Raise the error of an earlier put, if there was one."""
        global _held_bytes
        is_driver = self._pid == os.getpid() and self._token in _queues
        if not (is_driver or is_in_task()):  # Nobody could ask this process to finish.
            return put(key, data)
        charge = max(len(data), _LEAST_CHARGE)
        with _changed:
            queue = _queues.setdefault(self._token, _Queue())
            if queue.error:
                raise queue.error
            if queue.is_closed:  # This task has outlived its job.
                return None
            queue.n_unsent += 1
            if has_room := _held_bytes + charge <= _MOST_BYTES:
                _held_bytes += charge
        if has_room:
            request_pool().submit(_deliver, queue, put, key, data, charge)
        else:  # The task waits instead, which slows the compute to the speed of the store.
            _deliver(queue, put, key, data, 0)
        return None

    @contextmanager
    def emptied(self) -> Iterator[dict[str, int]]:
        """Wait at the end for the puts of every process, so that none outlives the lock.

        Yield a record of the size of each key that this process stores.
        """
        queue = _queues[self._token] = _Queue()
        try:
            yield queue.stored
        except BaseException as error:
            # What was computed is kept for a resume, unless the user wants an end now.
            with suppress(Exception):
                self._close(abandons=not isinstance(error, Exception))
            raise
        self._close(abandons=False)

    def _close(self, abandons: bool) -> None:
        errors = [_drain(self._token, abandons)]
        if client := current_client():
            answers = client.run(_drain_on_worker, self._token, abandons, on_error="return")
            # A worker that has gone answers with an error, and not with a list of them.
            errors += [answer[0] for answer in answers.values() if isinstance(answer, list)]
        for error in filter(None, errors):
            raise error


def _deliver(queue: _Queue, put: Put, key: str, data: bytes, charge: int) -> None:
    global _held_bytes
    try:
        if not (queue.error or queue.is_abandoned):
            put(key, data)
            queue.stored[key] = len(data)
    except Exception as error:
        queue.error = queue.error or error
    finally:
        with _changed:
            queue.n_unsent -= 1
            _held_bytes -= charge
            _changed.notify_all()


def _drain(token: str, abandons: bool) -> Exception | None:
    with _changed:
        queue = _queues.setdefault(token, _Queue())
        queue.is_closed, queue.is_abandoned = True, abandons
        try:
            if abandons:
                stop_retrying()
            _changed.wait_for(lambda: not queue.n_unsent)
        except (KeyboardInterrupt, SystemExit):
            queue.is_abandoned = True
            stop_retrying()
            raise
        # Only the fact that it is closed stays in memory.
        error, queue.error, queue.stored = queue.error, None, {}
    return error


async def _drain_on_worker(token: str, abandons: bool) -> list[Exception | None]:
    """Dask runs this on the worker's event loop, which must not be blocked."""
    return [await asyncio.to_thread(_drain, token, abandons)]
