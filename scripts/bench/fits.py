"""A plain fit, beside the floor and the peers."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numcodecs import Zstd
from threadpoolctl import threadpool_limits

from bench.measure import Bench, Result, Run, error_of
from bench.workloads import WORKLOADS, K, chunk_files, prepared, stored_bytes


def opened(store: Path) -> xr.DataArray:
    return xr.open_zarr(store, consolidated=False)["x"]


def on_every_core(work: Callable[[Any], None], items: Sequence[Any]) -> None:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool, threadpool_limits(1):
        for _ in pool.map(work, items):
            pass


def decoded(path: Path) -> np.ndarray:
    return np.frombuffer(Zstd().decode(path.read_bytes()), np.float32)


def floor(store: Path) -> Run:
    """One read and the one product that cannot be avoided. It is a limit, not a PCA."""
    shape, chunks = WORKLOADS[store.stem]

    def multiply(path: Path) -> None:
        if min(shape) <= 4096:
            block = decoded(path).reshape(-1, min(shape))
            np.matmul(block.T, block)
        else:  # One step of an iterative solver, on 32 vectors.
            block = decoded(path).reshape(chunks)
            np.matmul(block.T, block @ np.ones((chunks[1], 32), np.float32))

    return partial(on_every_core, multiply, chunk_files(store))


def streampca(store: Path, **options: Any) -> Run:
    from streampca import fit

    return lambda: fit(opened(store), n_components=K, **options).explained_variance.values


def scikit_learn(store: Path) -> Run:
    from sklearn.decomposition import PCA

    return lambda: PCA(K, random_state=0).fit(opened(store).values).explained_variance_


def dask_ml(store: Path) -> Run:
    from dask_ml.decomposition import PCA

    is_tall = WORKLOADS[store.stem][0][1] <= 256
    model = PCA(K, svd_solver="full" if is_tall else "randomized", iterated_power=2, random_state=0)
    is_square = store.stem == "square"  # It needs one axis in one chunk.
    return lambda: (
        model.fit(opened(store).data.rechunk(("auto", -1) if is_square else {})).explained_variance_
    )


def xeofs(store: Path) -> Run:
    from xeofs.single import EOF

    def run() -> Any:
        data = opened(store)
        data = data.assign_coords(sample=data["sample"].values, feature=data["feature"].values)
        return EOF(K, random_state=0).fit(data, "sample").explained_variance().values

    return run


def dask_cov(store: Path) -> Run:
    import dask.array as da

    return lambda: np.linalg.eigvalsh(da.cov(opened(store).data.T).compute())[::-1][:K]


CONTENDERS = {
    "floor": floor,
    "streampca": streampca,
    "scikit-learn, in memory": scikit_learn,
    "dask-ml": dask_ml,
    "xeofs": xeofs,
    "dask.array.cov": dask_cov,
}


def fit_suite(bench: Bench) -> None:
    tables = {}
    for name in bench.workloads:
        store, truth = prepared(bench.folder, name)
        (m, n), _ = WORKLOADS[name]
        cases = {
            who: partial(case, store)
            for who, case in CONTENDERS.items()
            if case is not dask_cov or n <= 4096
        }
        tables[f"{name}: {m:,} × {n:,}"] = (
            bench.compare(name, cases, truth, stored_bytes(store)),
            truth,
        )
    if bench.chart:
        caption = "Time to fit 10 modes, as a multiple of a bare read and product."
        draw(tables, bench.chart, "floor", caption)


def _from_checkout(checkout: Path, store: Path) -> Run:
    sys.path.insert(0, str(checkout))
    run = streampca(store)
    assert Path(sys.modules["streampca"].__path__[0]).parent == checkout
    return run


def against_suite(bench: Bench) -> None:
    if bench.checkout is None:
        raise SystemExit("Give --checkout, the folder of the commit to compare with.")
    for name in bench.workloads:
        store, truth = prepared(bench.folder, name)
        cases = {
            "the other commit": partial(_from_checkout, bench.checkout.resolve(), store),
            "this one": partial(streampca, store),
        }
        bench.compare(name, cases, truth, stored_bytes(store))


def draw(
    tables: dict[str, tuple[dict[str, Result | str], Any]], path: Path, unit: str, caption: str
) -> None:
    from matplotlib.figure import Figure

    rows = -(-len(tables) // 2)
    figure = Figure(figsize=(10, 1.75 * rows + 0.4), layout="constrained")
    for i, (title, (results, truth)) in enumerate(tables.items(), 1):
        axes, base = figure.add_subplot(rows, 2, i), results[unit]
        results.pop("floor", None)
        assert isinstance(base, Result)
        ratios = [
            r.seconds / base.seconds if isinstance(r, Result) else 0 for r in results.values()
        ]
        notes = [
            f"{ratio:.1f}×, error {error_of(r, truth):.0e}"
            if isinstance(r, Result)
            else r.partition(":")[0]
            for ratio, r in zip(ratios, results.values())
        ]
        bars = axes.barh(list(results), ratios, color=["#b2182b"] + ["#9aa5b1"] * len(results))
        axes.bar_label(bars, notes, padding=3, fontsize="small")
        axes.set(xlim=(0, max(ratios) * 1.5), xticks=[])
        axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(
        f"{caption} Shorter is better.",
        fontsize="medium",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
