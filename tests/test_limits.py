"""Input past a stated limit is refused at once, in a process with little memory and time."""

import subprocess
import sys

import pytest

CAPPED = """
import resource, time, warnings
import dask.array as da, h5py, netCDF4, numpy as np, xarray as xr, zarr
import streampca as sp
from streampca._cli.main import main

warnings.simplefilter("ignore")
x = np.random.default_rng(0).random((50, 5))
dated = xr.DataArray(x, {"time": np.arange(50).astype("M8[D]")}, ("time", "x"))
model = sp.fit(dated)
scores = model.transform(dated)
np.save("x.npy", x)
zarr.create_array("long.zarr", shape=(10**12, 8), chunks=(1000, 8), dtype="f4")
zarr.create_array("empty.zarr", shape=(10**8, 8), chunks=(10, 8), dtype="f4")
zarr.create_array("nan.zarr", shape=(10**6,) * 2, chunks=(1000,) * 2, dtype="f4", fill_value=np.nan)
zarr.create_array("wide.zarr", shape=(8, 10**12), chunks=(8, 10**9), dtype="f4")
with h5py.File("long.h5", "w") as file:
    file.create_dataset("x", (10**12, 8), "f4", chunks=(1000, 8))
with h5py.File("square.h5", "w") as file:
    file.create_dataset("x", (10**6, 10**6), "f4")
with netCDF4.Dataset("long.nc", "w") as file:
    file.createDimension("time", 10**12), file.createDimension("x", 8)
    file.createVariable("time", "f8", ("time",), chunksizes=(10**8,))
    file.createVariable("x0", "f4", ("time", "x"), chunksizes=(10**7, 8))
with open("long.npy", "wb") as file:
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 8)}
    np.lib.format.write_array_header_1_0(file, header)

def command(*words):
    if main(list(map(str, words))) == 2:
        raise sp.PlanError("refused")

used = next(int(x.split()[1]) for x in open("/proc/self/status") if x.startswith("VmSize"))
resource.setrlimit(resource.RLIMIT_AS, (1024 * used + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20,) * 2)
for line in CALLS:
    try:
        eval(line)
    except sp.StreamPCAError as error:
        print("refused", line, error, flush=True)
    else:
        print("taken", line, flush=True)
"""
CALLS = {
    "sp.open_data('long.zarr')": "the limit is 20,000,000",
    "sp.open_data('long.zarr', absent_chunks='ignore')": "the limit is 20,000,000",
    "sp.fit(zarr.open_array('long.zarr'))": "the limit is 500,000,000,000",
    "sp.open_data('empty.zarr')": "10,000,000 of 10,000,000 chunks",
    "sp.open_data('nan.zarr')": "holds no value",
    "sp.fit(sp.open_data('wide.zarr', absent_chunks='ignore'))": "the limit is 10,000,000,000",
    "sp.open_data('long.h5')": "the limit is 20,000,000",
    "sp.open_data('square.h5')": "holds no value",
    "sp.open_data('long.nc')": "the limit is 1,000,000,000",
    "sp.open_data('long.npy')": "truncated",
    "sp.fit(np.broadcast_to(x[0], (10**12, 5)))": "the limit is 500,000,000,000",
    "model.transform(np.broadcast_to(x[0], (10**12, 5)))": "the limit is 500,000,000,000",
    "sp.fit(dated, harmonics=10**9)": "at most 500",
    "sp.fit(dated, harmonics=500)": "1,000 terms to 50 samples",
    "sp.fit(x, n_components=10**11)": "more modes than exist",
    "sp.fit(x, ddof=10**30)": "at most",
    "sp.fit(x, max_passes=10**9)": "at most 10,000",
    "sp.fit(x, tol=10**400)": "a number",
    "sp.fit(x, memory_limit=1e300)": "at most 1 EiB",
    "sp.fit(dated, select={'x': range(10**12)})": "a slice",
    "sp.hilbert(dated, padding=10**11)": "10,000,000",
    "sp.extended(dated, lags=range(10**12))": "10,000",
    "sp.extended(dated, lags=[0, 10**11])": "lag",
    "sp.cca(dated, dated, n_pcs=10**11, n_components=10**11)": "",
    "model.bootstrap(scores, n=10**10)": "at most 100,000",
    "model.bootstrap(scores, block=10**11)": "over half",
    "model.promax(2, power=1e9)": "at most 20",
    "command('fit', 'x.npy', 'm', '--workers', 9999)": "",
    "command('fit', 'x.npy', 'm', '--threads', 10**9)": "",
    "command('accumulate', 'x.npy', 'm', '--part', '1/999999999')": "",
}


@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory as Linux does")
@pytest.mark.slow
def test_each_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    code = f"CALLS = {list(CALLS)!r}\n{CAPPED}"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    lines = done.stdout.splitlines()
    assert len(lines) == len(CALLS), (lines[-1:], done.stderr[-2000:])
    for line, (call, cause) in zip(lines, CALLS.items()):
        assert line.startswith(f"refused {call}") and cause in line.removeprefix(
            f"refused {call}"
        ), line
