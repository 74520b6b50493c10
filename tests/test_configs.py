"""Configs as shipped, and as users type them."""

import os
import shlex
import shutil
import subprocess
import time
from contextlib import nullcontext
from pathlib import Path

import dask
import pytest
from distributed import get_client
from helpers import ROOT, assert_variances, field, live, svd_pca, to_zarr

from streampca import PlanError, load, open_data
from streampca._api import functions
from streampca._cli.cluster import job_settings
from streampca._cli.config import read_config
from streampca._cli.settings import Cluster, Settings
from streampca._store import output

PLAIN = (
    "input: data.zarr\nmodel: model.zarr\nsample_dims: [time]\ntol: 0.000001\nmemory_limit: "
    "8000000000\n"
)
ONE_JOB = shlex.split(
    "fit results/demo/data.zarr model.zarr --sample-dims time --n-components 4 "
    "--jobqueue slurm --workers 1 --job-memory 900MB"
)
needs_slurm = pytest.mark.skipif(
    "STREAMPCA_TEST_SLURM" not in os.environ, reason="run under scripts/with-slurm.sh"
)


@pytest.fixture
def expected(cli):
    """Lay out the shipped configs and the demo's data, as in a checkout."""
    shutil.copytree(ROOT / "configs", "configs")
    cli("demo", "--size", "10MB", "--folder", "results/demo")
    return svd_pca(live(open_data("results/demo/data.zarr")))[0]


@pytest.mark.slow
def test_laptop_then_transform(cli, expected):
    assert "by time.month; a trend" in cli("run", "configs/laptop.yaml").out
    assert "Dashboard: http://127.0.0.1" in cli("run", "configs/transform.yaml").err
    whitened = open_data("results/laptop/whitened.nc")
    assert whitened.std("time", ddof=1).values == pytest.approx([1, 1], rel=1e-4)
    assert open_data("results/laptop/scores.zarr").shape == (len(whitened), 4)


@pytest.mark.slow
def test_a_running_scheduler_is_joined_and_left_running(cli, expected, client):
    client.write_scheduler_file("results/scheduler.json")
    cli("run", "configs/scheduler.yaml")
    assert_variances(load("results/scheduler/model.zarr"), expected, 1e-6)
    assert client.submit(abs, -1).result() == 1


@needs_slurm
@pytest.mark.parametrize("as_batch_job", [False, True])
def test_slurm(cli, expected, as_batch_job):
    if as_batch_job:
        subprocess.run(
            ["sbatch", "--wait", ROOT / "scripts/fit.sbatch", "configs/slurm.yaml"],
            check=True,
            timeout=200,
        )
    else:
        cli("run", "configs/slurm.yaml")
    assert_variances(load("results/slurm/model.zarr"), expected, 1e-6)
    assert slurm_jobs("pending,running") == set()


@needs_slurm
def test_a_job_that_slurm_refuses_is_an_error(cli, expected):
    Path("configs/slurm.yaml").write_text(
        Path("configs/slurm.yaml").read_text() + "queue: absent\n"
    )
    assert "invalid partition" in cli("run", "configs/slurm.yaml", status=2).err.lower()


def slurm_jobs(states):
    return set(subprocess.check_output(["squeue", "-h", "-o%i", "-t", states], text=True).split())


def end_the_job():
    """As SLURM does at the walltime, once the job's worker has joined."""
    client = get_client()
    client.wait_for_workers(1, timeout=60)
    [job], workers = slurm_jobs("running"), client.nthreads().keys()
    subprocess.run(["scancel", job], check=True)
    while workers & client.nthreads().keys():
        time.sleep(0.1)


@needs_slurm
def test_a_run_outlives_its_job_and_the_next_keeps_its_place(cli, expected, monkeypatch):
    """The next is still queued when Dask gives up on the lost worker."""
    monkeypatch.setattr("streampca._cli.watchdog.POLL_SECONDS", 0.5)
    fit_data, before = functions.fit_data, slurm_jobs("all")
    monkeypatch.setattr(functions, "fit_data", lambda *given: end_the_job() or fit_data(*given))
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "6s"}):
        cli(*ONE_JOB, "--job-directives=--begin=now+8")
    assert len(slurm_jobs("all") - before) == 2
    assert_variances(load("model.zarr"), expected, 1e-6)


@needs_slurm
@pytest.mark.parametrize("queue_is_slow_to_tell", [False, True])
def test_jobs_that_save_nothing_are_an_error(queue_is_slow_to_tell, cli, expected, monkeypatch):
    monkeypatch.setattr("streampca._cli.watchdog.POLL_SECONDS", 0.5)
    if queue_is_slow_to_tell:
        monkeypatch.setattr("streampca._cli.watchdog._is_over", lambda *_: False)

    def getting_nowhere(*_):
        for _ in range(5):
            end_the_job()
        pytest.fail("Jobs were submitted without end.")

    monkeypatch.setattr(functions, "fit_data", getting_nowhere)
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "2s"}):
        assert "3 slurm jobs ended" in cli(*ONE_JOB, status=2).err


@needs_slurm
@pytest.mark.parametrize("n_refusals", [2, 99])
def test_a_refused_replacement_is_tried_again_then_an_error(n_refusals, cli, expected, monkeypatch):
    """As when the controller is down for a moment, or an account's hours run out."""
    from dask_jobqueue.slurm import SLURMJob

    monkeypatch.setattr("streampca._cli.watchdog.POLL_SECONDS", 0.5)
    fit_data, job_script = functions.fit_data, SLURMJob.job_script
    queues = {}

    def script(job):
        time.sleep(0.6)  # An answer may take longer than a poll.
        queue = queues.setdefault(job, "absent" if len(queues) < n_refusals else "compute")
        return job_script(job).replace("#SBATCH", f"#SBATCH -p {queue}\n#SBATCH", 1)

    def on_the_next_worker(*given):
        monkeypatch.setattr(SLURMJob, "job_script", script)
        end_the_job()
        get_client().wait_for_workers(1, timeout=40)
        return fit_data(*given)

    monkeypatch.setattr(functions, "fit_data", on_the_next_worker)
    if n_refusals == 2:
        cli(*ONE_JOB)
        assert [*queues.values()] == ["absent", "absent", "compute"]
        assert_variances(load("model.zarr"), expected, 1e-6)
    else:
        said = cli(*ONE_JOB, status=2).err.lower()
        assert "3 new ones were refused" in said and "invalid partition" in said


@needs_slurm
def test_jobs_whose_workers_never_come_are_an_error(cli, expected, monkeypatch):
    monkeypatch.setattr("streampca._cli.watchdog.POLL_SECONDS", 1)
    monkeypatch.setattr("sys.executable", "/absent/python")
    assert "before their workers joined" in cli("run", "configs/slurm.yaml", status=2).err


@pytest.mark.slow
def test_scores_being_written_count_as_saved_work(cli, expected, cluster, monkeypatch):
    """Or a run would be given up as stalled after three walltimes of writing them."""
    monkeypatch.setattr("streampca._cli.cluster._queue", lambda _: nullcontext(cluster))
    watches, seen, write_chunks = [], [], output._write_chunks
    monkeypatch.setattr(
        "streampca._cli.cluster.kept_up", lambda *given: nullcontext(watches.append(given[-1]))
    )

    def observed(*arguments):
        seen.append(watches[0]())
        write_chunks(*arguments)
        seen.append(watches[0]())

    monkeypatch.setattr(output, "_write_chunks", observed)
    cli("run", "configs/slurm.yaml")
    assert len(seen) == 2 and seen[0] != seen[1]


@pytest.mark.parametrize("kind", ["slurm", "pbs", "lsf"])
def test_the_shipped_settings_make_a_job_script(kind):
    import dask_jobqueue

    _, values = read_config(ROOT / "configs/slurm.yaml")
    directive = "--comment=$(touch pwned); `id`"
    cluster = Settings.of(
        values | {"jobqueue": kind, "account": "a-1", "job_directives": [directive]}
    ).cluster
    job = getattr(dask_jobqueue, f"{kind.upper()}Cluster").job_cls
    extra = {"use_stdin": False, "lsf_units": "mb"} if kind == "lsf" else {}
    lines = job("tcp://127.0.0.1:1", **job_settings(cluster), **extra).job_script().splitlines()
    [launch] = [line for line in lines if line.strip() and not line.startswith("#")]
    assert shlex.split(launch)[1:3] == ["-m", "distributed.cli.dask_worker"]
    assert all(any(text in line for line in lines) for text in ("00:30", "a-1", directive))
    assert any("00:30:00" in line for line in lines) == (kind != "lsf")


@pytest.mark.parametrize("key", ["queue", "account", "walltime", "interface", "job_directives"])
def test_no_text_can_start_a_command_in_a_job_script(key):
    for text in ["a\ntouch pwned", "a\rb"] + ["a; id", "$(id)", "a b"] * (key != "job_directives"):
        with pytest.raises(PlanError, match=key):
            Cluster(jobqueue="slurm", job_memory="1GB", **{key: text})


@pytest.mark.parametrize(
    "typed",
    [
        b"\xef\xbb\xbf" + PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.encode("utf-16"),
        PLAIN.replace("0.000001", "1e-6").replace("8000000000", "8GB").encode(),
        PLAIN.replace("[time]", "time").replace("8000000000", "8 gb  # plenty").encode(),
        PLAIN.replace("data.zarr", "~/data.zarr").replace("sample_dims", "sample-dims").encode(),
        f"---\n{PLAIN}groupby: ~\nstandardize: no\nversion: 1\n".encode(),
    ],
)
def test_a_config_means_what_its_writer_meant(typed, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "plain.yaml").write_text(PLAIN)
    (tmp_path / "typed.yaml").write_bytes(typed)
    plain, found = (
        Settings.of(read_config(tmp_path / name)[1]) for name in ("plain.yaml", "typed.yaml")
    )
    assert found._replace(given=plain.given) == plain
    assert plain.arguments.input == (str(tmp_path / "data.zarr"),)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 30)}]\n" for i in range(1, 30)
)


@pytest.mark.parametrize(
    "text, message",
    [
        (PLAIN + "n_componets: 3", "Did you mean 'n_components'"),
        (PLAIN + "tol: 0.1", "line 6: 'tol' is given twice"),
        (PLAIN + "version: 2", "version 2"),
        (PLAIN + "command: fitt", "Did you mean 'fit'"),
        (PLAIN + "standardize: maybe", "true, false, "),
        (PLAIN + "groupby: !!python/object/apply:os.system [touch pwned]", "tag .* is not allowed"),
        (PLAIN + "storage_options: {secret: hunter22", "line 6"),
        ("input: data.zarr", "needs the key 'model'"),
        ("", "key: value"),
        ("a: &a [*a]", "aliases"),
        pytest.param(LAUGHS, "aliases", id="laughs"),
        pytest.param("[" * 5000, "nested too deeply", id="deep"),
        pytest.param(PLAIN + "#" * 300_000, "256 KiB", id="large"),
    ],
)
@pytest.mark.slow
def test_a_bad_config_is_refused(text, message, cli):
    import re

    to_zarr(field(), "data.zarr")
    Path("job.yaml").write_text(text)
    error = cli("run", "job.yaml", status=2).err
    assert re.search(message, error) and "hunter22" not in error
    assert sorted(path.name for path in Path().iterdir()) == ["data.zarr", "job.yaml"]
