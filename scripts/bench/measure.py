"""Time cases against each other, each in a fresh process."""

import multiprocessing
import resource
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Run = Callable[[], Any]  # The timed part. It returns eigenvalues, a note, or None.
Case = Callable[[], Run]  # Imports and prepares, untimed.
AFTERWARDS = ExitStack()  # What a case must close once it has been timed.
_MOST_MEMORY = 16 << 30
_FAR_BEHIND = 2.5  # A case this much slower than streampca is run only once.


class Result(NamedTuple):
    seconds: float
    peak_bytes: int
    idle_bytes: int
    bytes_read: int
    value: Any


def _counter(file: str, name: str) -> int:
    rows = dict(line.split(":") for line in Path("/proc/self", file).read_text().splitlines())
    return int(rows[name].split()[0])


def _child(case: Case, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    try:
        run = case()
        idle, read = _counter("status", "VmRSS") << 10, _counter("io", "rchar")
        pipe.send("ready")
        start = time.perf_counter()
        value = run()
        seconds = time.perf_counter() - start
        peak = _counter("status", "VmHWM") << 10
        pipe.send(Result(seconds, peak, idle, _counter("io", "rchar") - read, value))
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {str(error)[:70]}")
    finally:
        AFTERWARDS.close()


@dataclass
class Bench:
    workloads: list[str]
    rounds: int
    limit: float
    folder: Path
    chart: Path | None
    checkout: Path | None
    shrink: int
    latency: float

    def once(self, case: Case) -> Result | str:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_child, args=(case, theirs))
        process.start()
        theirs.close()
        try:
            reply = ours.recv()
            if reply == "ready":
                reply = ours.recv() if ours.poll(self.limit) else f"over {self.limit:.0f} s"
        except EOFError:
            reply = "killed"
        process.join(0 if isinstance(reply, str) else 30)
        process.kill()
        return reply

    def compare(
        self,
        title: str,
        cases: dict[str, Case],
        truth: Any = None,
        stored_bytes: int = 0,
        count_bytes: Callable[[], int] | None = None,
    ) -> dict[str, Result | str]:
        """Print each case's best time as a multiple of the first's.

        `count_bytes` gives the bytes that were read since its last call, if not from files.
        """
        best: dict[str, Result | str] = {}
        for _ in range(self.rounds):
            for name, case in cases.items():
                earlier, ours = best.get(name), best.get("streampca")
                if isinstance(earlier, str):
                    continue
                if (
                    earlier
                    and isinstance(ours, Result)
                    and earlier.seconds > _FAR_BEHIND * ours.seconds
                ):
                    continue
                result = self.once(case)
                n_bytes = count_bytes() if count_bytes else None
                if n_bytes is not None and isinstance(result, Result):
                    result = result._replace(bytes_read=n_bytes)
                if earlier is None or isinstance(result, str) or result.seconds < earlier.seconds:
                    best[name] = result
        print(f"\n{title}")
        base = getattr(next(iter(best.values())), "seconds", np.nan)
        for name, result in best.items():
            print(f"  {name:30}{_row(result, base, truth, stored_bytes)}", flush=True)
        return best


def error_of(result: Result, truth: Any) -> float:
    return float(np.abs(np.asarray(result.value) / truth - 1).max())


def _row(result: Result | str, base: float, truth: Any, stored_bytes: int) -> str:
    if isinstance(result, str):
        return result
    row = f"{result.seconds:7.2f} s {result.seconds / base:6.2f}× {result.peak_bytes >> 20:6} MiB"
    if stored_bytes:
        row += f" {result.bytes_read / stored_bytes:5.1f} reads"
    if isinstance(result.value, str):
        return f"{row}  {result.value}"
    return (
        row
        if truth is None or result.value is None
        else f"{row}  error {error_of(result, truth):.0e}"
    )
