"""Ask a server again until it answers, and keep fewer requests in flight when it is busy."""

import enum
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Answer = TypeVar("Answer")
MOST_IN_FLIGHT = 128  # In one process. macOS allows it only 256 open files.
RETRY_SECONDS = 120
BRIEF_SECONDS = 3  # For a server that has never answered, whose address may be wrong.
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 4
# So the limit holds steady while one request in eleven is refused, and stray errors cost nothing.
_RISE_FOR_AN_ANSWER, _FALL_FOR_A_REFUSAL = 0.1, 1


class Failure(enum.Enum):
    FINAL = "Asking again would not help."
    BUSY = "The server asks for fewer requests."
    PASSING = "The server, or the connection to it, broke."
    UNREACHABLE = "There was no connection."


class _Server:
    """What this process knows of one server, whichever jobs use it."""

    def __init__(self) -> None:
        self.has_answered = False
        self._limit, self._in_flight = float(MOST_IN_FLIGHT), 0
        self._room = threading.Condition()

    def enter(self) -> None:
        with self._room:
            while self._in_flight + 1 > self._limit:
                self._room.wait()
            self._in_flight += 1

    def leave(self, failure: Failure | None) -> None:
        with self._room:
            self._in_flight -= 1
            self.has_answered |= failure is not Failure.UNREACHABLE
            if failure is Failure.BUSY:
                self._limit = max(self._limit - _FALL_FOR_A_REFUSAL, 1)
            elif failure is None:
                self._limit = min(self._limit + _RISE_FOR_AN_ANSWER, MOST_IN_FLIGHT)
            self._room.notify(2)


_servers: dict[str, _Server] = {}
_interrupted = threading.Event()
_inherited: ContextVar[threading.Event | None] = ContextVar("interrupted", default=None)


def stop_retrying() -> None:
    """End the retries that are under way. After Ctrl-C, Python would wait for them to exit."""
    global _interrupted
    earlier, _interrupted = _interrupted, threading.Event()
    earlier.set()


class Requests:
    """Requests that are made later, on other threads, and count as under way from now on."""

    def __init__(self) -> None:
        self._interrupted = _interrupted

    @contextmanager
    def making_one(self) -> Iterator[None]:
        token = _inherited.set(self._interrupted)
        try:
            yield
        finally:
            _inherited.reset(token)


class Retrying:
    """Makes the requests of one location. It travels to the workers with it."""

    def __init__(self, server: str, seconds: float, judge: Callable[[Exception], Failure]) -> None:
        self._server, self.seconds, self._judge = server, seconds, judge
        self._has_answered = False

    def __call__(self, request: Callable[[], Answer]) -> Answer:
        """Return the answer, or raise the last error once the time has run out."""
        server = _servers.get(self._server) or _servers.setdefault(self._server, _Server())
        interrupted, first_failed, wait = _inherited.get() or _interrupted, None, _FIRST_WAIT
        while True:
            failure = None
            server.enter()
            try:
                return request()
            except Exception as error:
                failure, last_error = self._judge(error), error
            finally:
                server.leave(failure)
                self._has_answered |= server.has_answered
            first_failed = first_failed or time.monotonic()
            allowed = self.seconds if self._has_answered else min(self.seconds, BRIEF_SECONDS)
            left = first_failed + allowed - time.monotonic()
            if failure is Failure.FINAL or left <= 0:
                raise last_error
            # At random, so that those that failed together do not return together.
            if interrupted.wait(min(random.uniform(wait / 2, wait), left)):
                raise last_error
            wait = min(2 * wait, _LONGEST_WAIT)
