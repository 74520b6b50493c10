"""The share of a threaded fit's processor time that holds the GIL, as py-spy samples it."""

import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from signal import SIGINT

from bench import archives, fits, jobs
from bench.measure import Bench, Case, Run
from bench.workloads import prepared

_RATE = 100  # Samples a second. More would take the cores from the threads that hold the GIL.
_LEAST_SECONDS = 20  # Short fits are repeated, to be sampled often enough.


def _sampled(case: Case) -> Run:
    fit = case()

    def run() -> str:
        with tempfile.TemporaryDirectory() as folder:
            words = f"py-spy record --gil --nonblocking -r {_RATE} -f raw -p {os.getpid()} -o out"
            with subprocess.Popen(words.split(), cwd=folder, stdout=subprocess.PIPE) as spy:
                spy.stdout.readline()  # It has attached.
                start, used = time.perf_counter(), time.process_time()
                while time.perf_counter() - start < _LEAST_SECONDS:
                    fit()
                used = time.process_time() - used
                spy.send_signal(SIGINT)
                spy.stdout.read()
            stacks = Path(folder, "out").read_text().splitlines()
        samples = sum(int(line.rpartition(" ")[2]) for line in stacks)
        return f"{samples / _RATE / used:.1%} of the processor time; {samples} samples"

    return run


def gil_suite(bench: Bench) -> None:
    cases = {"tall": partial(fits.streampca, prepared(bench.folder, "tall")[0])}
    cases |= {x: partial(jobs.streampca, archives.made(bench, x)) for x in ("reanalysis", "ocean")}
    for name, case in cases.items():
        result = bench.once(partial(_sampled, case))
        print(f"{name:12}holds the GIL for {getattr(result, 'value', result)}", flush=True)
