"""The planner's choice, beside every solver that could have run."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from bench import fits
from bench.measure import Bench, Run
from bench.workloads import K, prepared

_SOLVERS = ("covariance", "gram", "randomized")
_HOPELESS = 4  # A solver forecast to take this many times as long as the choice is not run.


def _data(store: Path | None) -> Any:
    """Without a store, sparse noise: its flat spectrum is the worst case for iteration."""
    if store is not None:
        return fits.opened(store)
    return scipy.sparse.random_array((4000, 20_000), density=0.05, format="csr", rng=0)


def _fit(store: Path | None, **options: Any) -> Run:
    from streampca import ConvergenceWarning, fit

    warnings.simplefilter("error", ConvergenceWarning)  # Such an answer does not count.
    data = _data(store)
    return lambda: repr(fit(data, **options)).partition("solver")[2].splitlines()[0].strip()


def choices_suite(bench: Bench) -> None:
    from streampca import PlanError, plan

    stores = {name: prepared(bench.folder, name)[0] for name in bench.workloads}
    for name, store in (stores | {"sparse": None}).items():
        options = {"n_components": K if store else 50}
        chosen, cases = plan(_data(store), **options), {"auto": partial(_fit, store, **options)}
        for solver in _SOLVERS:
            try:
                seconds = plan(_data(store), solver=solver, **options).seconds
            except PlanError:
                continue
            if solver != chosen.solver and seconds < _HOPELESS * chosen.seconds + 5:
                cases[solver] = partial(_fit, store, solver=solver, **options)
        times = [getattr(x, "seconds", np.inf) for x in bench.compare(name, cases).values()]
        print(f"  the choice takes {times[0] / min(times):.2f}× the best")
