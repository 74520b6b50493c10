import os

import pytest
from hypothesis import HealthCheck, settings

# No test may reach for real credentials or an instance's metadata service.
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummysecret", AWS_EC2_METADATA_DISABLED="true"
)
os.environ.setdefault("MPLBACKEND", "agg")
# Test processes run side by side, and their idle BLAS threads would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# `every_cut` holds no state, so the examples of a property may share it.
COMMON = settings(
    deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
settings.register_profile("quick", COMMON, max_examples=25, derandomize=True)
settings.register_profile("thorough", COMMON, max_examples=500)
settings.load_profile("quick")
pytest.register_assert_rewrite("helpers")


@pytest.fixture(scope="session")
def cluster():
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0", host="127.0.0.1"
    ) as started:
        yield started


@pytest.fixture
def client(cluster):
    import dask
    from distributed import Client

    # Dask closes for good a worker that is away 15 s after any death, even one in an earlier test.
    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1 day"})
    with patient, Client(cluster) as connected:
        connected.wait_for_workers(2, timeout=60)
        yield connected


@pytest.fixture(params=["as planned", pytest.param("in tiny slabs", marks=pytest.mark.slow)])
def every_cut(request, monkeypatch):
    """Run a test as planned, then with several tasks that each add up several slabs."""
    if request.param == "in tiny slabs":
        from helpers import cut_finely

        cut_finely(monkeypatch)


@pytest.fixture
def server(tmp_path):
    """A bucket on loopback. `s3://b/x` is `server.folder / "x"`, and so is `{endpoint}/b/x`."""
    from bench.bucket import serving

    (tmp_path / "bucket").mkdir()
    with serving(tmp_path / "bucket") as started:
        yield started


@pytest.fixture
def short_segments():
    import dask

    with dask.config.set({"streampca.segment-tasks": 2}):
        yield


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run the command line in this process, in an empty folder. Return what it printed."""
    from streampca._cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        found = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run
