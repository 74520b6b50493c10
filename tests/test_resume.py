"""Checkpoints, and outputs that go on after a kill."""

import multiprocessing
import os
import random
import shutil
import signal
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
from helpers import (
    SOLVERS,
    CountingStore,
    calls_of,
    decaying,
    field,
    to_zarr,
)

from streampca import (
    ConvergenceWarning,
    FormatError,
    PlanError,
    accumulate,
    fit,
    load,
    open_data,
    plan,
    write,
)
from streampca._matrix.zarr_reader import ZarrReader
from streampca._options import FitOptions
from streampca._run import passes

N_CHUNKS, SEGMENT = 16, 2
SETTINGS = {"scheduler": "sync", "streampca.segment-tasks": SEGMENT}
SETTINGS |= {"streampca.tasks": N_CHUNKS, "streampca.memory-cache": False}


def make_store(folder, solver="covariance"):
    x = xr.DataArray(decaying(4096, 64, offset=280, dtype="f4"), name="x")
    if solver == "gram":
        return to_zarr(x.T.rename(dim_0="dim_1", dim_1="dim_0"), folder / "x.zarr", dim_1=256)
    return to_zarr(x, folder / "x.zarr", dim_0=256)


@pytest.fixture(autouse=True)
def a_task_for_each_chunk():
    with dask.config.set(SETTINGS):
        yield


def run_until_killed(job, folder, solver, events):
    """Do a job, logging chunk reads. SIGKILL comes at the given read, write or rename."""
    dask.config.set(SETTINGS)
    remaining = iter(range(events, -1, -1))

    def counted(function, mark="w"):
        def wrapper(*arguments, **keywords):
            if next(remaining) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            with (folder / "events").open("a") as file:
                file.write(mark)
            return function(*arguments, **keywords)

        return wrapper

    ZarrReader.decode = counted(ZarrReader.decode, "r")
    os.fsync = counted(os.fsync)
    for name in ("replace", "rename", "unlink"):
        setattr(Path, name, counted(getattr(Path, name)))
    data = open_data(folder / "x.zarr")
    if job == "fit":
        model = fit(data, n_components=3, solver=solver, checkpoint=folder / "state")
        np.save(folder / "components.npy", model.components)
    else:
        write(load(folder / "model").transform(data), folder / "out", overwrite=True)


def attempt(job, folder, solver, events=10**6):
    """Return whether the job finished, and how many chunks it read."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["streampca._api.functions", "streampca._sources.opening", "pytest"]
    )
    (folder / "events").write_text("")
    process = context.Process(target=run_until_killed, args=(job, folder, solver, events))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode == 0, (folder / "events").read_text().count("r")


def moments(folder, count):
    """Choose among the events of the last attempt."""
    return random.Random(0).sample(range(len((folder / "events").read_text())), count)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.slow
def test_a_killed_fit_resumes_to_the_same_bits(solver, tmp_path):
    clean = fit(open_data(make_store(tmp_path, solver)), n_components=3, solver=solver)
    _, needed = attempt("fit", tmp_path, solver)
    for events in moments(tmp_path, 20 if solver == "covariance" else 7):
        shutil.rmtree(tmp_path / "state")
        (tmp_path / "components.npy").unlink()
        finished, before = attempt("fit", tmp_path, solver, events)
        assert not finished
        finished, after = attempt("fit", tmp_path, solver)
        assert finished and needed <= before + after <= needed + SEGMENT
        assert np.load(tmp_path / "components.npy").tobytes() == clean.components.values.tobytes()


@pytest.mark.slow
def test_a_killed_write_resumes_and_never_looks_whole(tmp_path):
    data = open_data(make_store(tmp_path))
    model = fit(data, n_components=3)
    model.save(tmp_path / "model")
    clean = model.transform(data).values
    attempt("write", tmp_path, None)
    for events in moments(tmp_path, 20):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        finished, before = attempt("write", tmp_path, None, events)
        assert not finished
        for name in ("out", "out.partial"):
            if (tmp_path / name / "zarr.json").exists():
                assert xr.open_zarr(tmp_path / name)["scores"].values.tobytes() == clean.tobytes()
        finished, after = attempt("write", tmp_path, None)
        assert finished and before + after <= N_CHUNKS + SEGMENT
        assert xr.open_zarr(tmp_path / "out")["scores"].values.tobytes() == clean.tobytes()
        assert not list(tmp_path.rglob("*.partial")) and not list(tmp_path.rglob("*unfinished*"))


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_whole_analysis_resumes_on_other_resources(solver, tmp_path):
    data = field(64)
    data[3, 2, 2] = np.nan
    store = CountingStore(to_zarr(data, tmp_path / "data.zarr", time=4), "sst")
    options = {
        "sample_dims": "time",
        "solver": solver,
        "n_components": 2,
        "groupby": "time.month",
        "detrend": "time",
        "feature_weights": "coslat",
        "missing": "fill_mean",
    }
    clean = fit(open_data(store), **options)
    needed, store.reads = len(store.reads), []

    store.failure = lambda n_reads: n_reads == needed - 3 and MemoryError()
    with pytest.raises(MemoryError):
        fit(open_data(store), checkpoint=tmp_path / "state", **options)
    store.failure, store.reads = None, []
    with dask.config.set({"scheduler": "threads", "streampca.segment-tasks": 5}):
        resumed = fit(
            open_data(store), checkpoint=tmp_path / "state", memory_limit="3GB", **options
        )

    assert len(store.reads) < needed
    xr.testing.assert_equal(resumed.to_dataset(), clean.to_dataset())


def test_a_checkpoint_of_other_data_or_options_is_refused(tmp_path):
    path, state = make_store(tmp_path), tmp_path / "state"
    fit(open_data(path), n_components=2, checkpoint=state)
    with pytest.raises(FormatError, match="another job.*'standardize'"):
        fit(open_data(path), n_components=2, standardize=True, checkpoint=state)
    with pytest.raises(FormatError, match="'data'"):
        fit(open_data(path) * 2, n_components=2, checkpoint=state)
    with pytest.raises(FileExistsError, match="not a checkpoint"):
        fit(np.eye(3), checkpoint=tmp_path)

    def opened():
        return xr.open_zarr(path, consolidated=False)["x"]

    accumulate(opened(), checkpoint=tmp_path / "second")
    accumulate(opened(), checkpoint=tmp_path / "second")
    shutil.copy(path / "x/c/0/0", path / "x/c/5/0")
    with pytest.raises(FormatError, match="'data'"):
        accumulate(opened(), checkpoint=tmp_path / "second")

    x = decaying(30, 3)
    fit(x, checkpoint=tmp_path / "third"), fit(x.copy(), checkpoint=tmp_path / "third")
    with pytest.raises(FormatError, match="'data'"):
        fit(x + 1e-9, checkpoint=tmp_path / "third")


def test_a_damaged_checkpoint_is_refused(tmp_path):
    x = decaying(30, 3)
    fit(x, checkpoint=tmp_path / "state")
    [state] = (tmp_path / "state").glob("*.npz")
    state.write_bytes(state.read_bytes()[:-40])
    with pytest.raises(FormatError, match="damaged"):
        fit(x, checkpoint=tmp_path / "state")


def test_the_same_command_goes_on_after_the_model_was_saved(cli, monkeypatch):
    make_store(Path())
    words = (
        "fit",
        "x.zarr",
        "model",
        "--n-components",
        2,
        "--checkpoint",
        "state",
        "--scores",
        "scores",
    )
    with monkeypatch.context() as patch:
        patch.setattr(
            "streampca._store.output._write_block", lambda *_: signal.raise_signal(signal.SIGTERM)
        )
        with pytest.raises(SystemExit):
            cli(*words)
    assert Path("model").exists() and not Path("scores").exists()
    cli(*words)
    assert sorted(path.name for path in Path().iterdir()) == ["model", "scores", "x.zarr"]
    assert "exists" in cli(*words, status=2).err


def test_a_higher_max_passes_goes_on_from_the_checkpoint(tmp_path):
    store = CountingStore(
        to_zarr(xr.DataArray(decaying(600, 600, power=0.2), name="x"), tmp_path / "x", dim_0=200)
    )
    options = {"solver": "randomized", "n_components": 10, "tol": 1e-9}
    clean = fit(open_data(store), **options)
    needed, store.reads = len(store.reads), []
    with pytest.warns(ConvergenceWarning, match="Raise max_passes"):
        fit(open_data(store), max_passes=3, checkpoint=tmp_path / "state", **options)
    resumed = fit(open_data(store), max_passes=20, checkpoint=tmp_path / "state", **options)
    assert len(store.reads) == needed > 3 * 3
    xr.testing.assert_equal(resumed.components, clean.components)


def test_a_lower_memory_limit_is_obeyed_or_refused(tmp_path, monkeypatch):
    store = CountingStore(make_store(tmp_path))
    x, state = xr.open_zarr(store, consolidated=False).x, tmp_path / "state"
    store.failure = lambda n_reads: n_reads >= 9 and MemoryError()
    with dask.config.set(scheduler="threads", num_workers=2):
        planned = plan(x)
        with pytest.raises(MemoryError):
            fit(x, checkpoint=state)
        store.failure, runs = None, calls_of(monkeypatch, passes, "run")
        least = planned.peak_bytes - planned.peak_task_bytes
        with pytest.raises(PlanError, match="planned with more memory"):
            fit(x, checkpoint=state, memory_limit=least - 1)
        fit(x, checkpoint=state, memory_limit=least)
    assert {work.threads for [work] in runs} == {1}


def test_a_new_option_invalidates_no_checkpoint(tmp_path, monkeypatch):
    x, summary = decaying(30, 3), FitOptions.summary
    model = fit(x, checkpoint=tmp_path / "state")
    monkeypatch.setattr(FitOptions, "summary", lambda self: summary(self) | {"novelty": 7})
    runs = calls_of(monkeypatch, passes, "run")
    xr.testing.assert_equal(fit(x, checkpoint=tmp_path / "state").components, model.components)
    assert not runs
