"""Measure rates over the grid, and find each one's worst cell."""

import warnings
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

# One trial's outcomes by name: 0 or 1, a share, or NaN where the answer was "too short to tell".
Trial = Callable[[Any, np.random.Generator], dict[str, float]]
_RECHECKED = 3  # Cells at each end of each rate.


class Calibration(NamedTuple):
    trial: Trial
    cells: Sequence[Any]
    targets: dict[str, tuple[float, float]]  # The lowest and highest rate allowed.
    screening: int  # Trials in every cell,
    rechecking: int  # and fresh ones in the cells that did worst,
    hardest: Sequence[Any] = ()  # and in these, which a few trials might not single out.


class Rate(NamedTuple):
    value: float  # Among the trials that gave an answer.
    answered: float


def rates(trial: Trial, cell: Any, trials: int, seed: int = 0) -> dict[str, Rate]:
    rng = np.random.default_rng([seed, zlib.crc32(str(cell).encode())])
    with warnings.catch_warnings(), threadpool_limits(1):
        warnings.simplefilter("ignore")
        outcomes = [trial(cell, rng) for _ in range(trials)]
        columns = {name: np.array([each[name] for each in outcomes], float) for name in outcomes[0]}
        return {
            name: Rate(float(np.nanmean(x)), float(np.mean(~np.isnan(x))))
            for name, x in columns.items()
        }


def report(calibration: Calibration, shrink: int = 1) -> None:
    """The worst of many cells is partly bad luck, so it is measured again with other seeds."""
    trial, cells, targets, *counts, hardest = calibration
    screening, rechecking = (max(count // shrink, 1) for count in counts)
    with ProcessPoolExecutor() as pool:
        first = dict(zip(cells, pool.map(partial(rates, trial, trials=screening), cells)))
        worst = {
            name: [*dict.fromkeys([*_worst(first, name, *target), *hardest])]
            for name, target in targets.items()
        }
        chosen = list(dict.fromkeys(cell for each in worst.values() for cell in each))
        again = partial(rates, trial, trials=rechecking, seed=1)
        second = dict(zip(chosen, pool.map(again, chosen)))
    for name, (low, high) in targets.items():
        found = [each[name] for each in first.values() if name in each]
        print(
            f"\n{name}: target {low:.1%} to {high:.1%}; mean of {len(found)} cells "
            f"{np.nanmean([x.value for x in found]):.1%}, in {screening} trials each; "
            f"{np.mean([x.answered for x in found]):.1%} answered"
        )
        for cell in worst[name]:
            rate = second[cell][name]
            verdict = "" if low <= rate.value <= high else "  MISSED"
            print(
                f"  {cell!s:60}{first[cell][name].value:7.1%}, then {rate.value:6.1%} in "
                f"{rechecking} trials; {rate.answered:.0%} answered{verdict}",
                flush=True,
            )


def _worst(found: dict[Any, dict[str, Rate]], name: str, low: float, high: float) -> list[Any]:
    answered = [cell for cell, each in found.items() if name in each and each[name].answered >= 0.5]
    ranked = sorted(answered, key=lambda cell: found[cell][name].value)
    lowest = ranked[:_RECHECKED] if low > 0 else []
    highest = ranked[-_RECHECKED:] if high < 1 else []
    return list(dict.fromkeys(lowest + highest))
