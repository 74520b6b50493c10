"""Each quick path is seen to be taken, and gives the answer of the plain one."""

import dask.array as da
import h5py
import netCDF4
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import xarray as xr
import zarr
from helpers import (
    assert_up_to_sign,
    assert_variances,
    calls_of,
    decaying,
    field,
    svd_pca,
    to_zarr,
    without_cache,
)
from numpy.testing import assert_allclose, assert_array_equal

from streampca import FormatError, fit, load, open_data, plan
from streampca._kernels import csr_products, half
from streampca._math import lapack, symmetric
from streampca._math.slab import Slab
from streampca._matrix import codecs
from streampca._matrix.chunks import ChunkGrid
from streampca._matrix.zarr_reader import ZarrReader
from streampca._solvers import gram


@pytest.mark.parametrize("kind", ["decaying", "repeated", "low rank", "flat"])
def test_few_modes_of_a_large_matrix(kind, monkeypatch):
    order, rng = 700, np.random.default_rng(0)
    values = {
        "decaying": 1 / np.arange(1, order + 1),
        "repeated": np.append([2, 2, 2, 2], 1 / np.arange(1, order - 3)),
        "low rank": np.append([3, 2], np.zeros(order - 2)),
        "flat": 1 - np.linspace(0, 1, order) ** 3,
    }[kind]
    basis = np.linalg.qr(rng.standard_normal((order, order)))[0]
    matrix = (basis * values) @ basis.T
    monkeypatch.setattr(symmetric, "_SMALLEST_ITERATED", 100)
    solves = calls_of(monkeypatch, scipy.linalg, "eigh")
    pairs = symmetric.leading(matrix * 1e200, 3, np.finfo(float).eps)
    assert bool(solves) == (kind == "flat")
    assert_allclose(pairs.values / 1e200, values[:3], atol=1e-13)
    assert_allclose(pairs.vectors @ matrix, values[:3, None] * pairs.vectors, atol=1e-12)


@pytest.mark.parametrize("integer", ["int", "int64_t"])
def test_lapack_is_called_directly_only_with_its_own_integers(integer, monkeypatch):
    signature = lapack._signature().replace(b"int *", f"{integer} *".encode())
    if integer != "int":
        monkeypatch.setattr(lapack, "_signature", lambda: signature)
    monkeypatch.setattr(symmetric, "_SLOW_ORDER", 0)
    direct, x = calls_of(monkeypatch, symmetric, "largest_eigenpairs"), decaying(50, 9)
    assert_variances(fit(x, n_components=3), svd_pca(x)[0])
    assert bool(direct) == (integer == "int" and lapack.takes_short_integers())


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_gram_matrix_of_integers_is_refined(is_flat, monkeypatch):
    monkeypatch.setattr(gram, "_WORTH_REFINING", 0)
    reads = calls_of(monkeypatch, gram, "read_gram")
    x = (decaying(320, 900) * 300).astype("i2")
    x = np.tile(np.eye(320, dtype="i2"), 3) if is_flat else x
    model = fit(da.from_array(x, (-1, 300)), n_components=3, standardize=True, solver="gram")
    assert [each[0].precision for each in reads] == ["float32", *["float64"] * (1 + is_flat)]
    variance, components, _ = svd_pca(x, standardize=True)
    assert_variances(model, variance, 1e-12)
    if not is_flat:
        assert_up_to_sign(model.components, components[:3], 1e-7)


@pytest.mark.parametrize("dtype, atol", [("f4", 1e-4), ("f8", 1e-11)])
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.slow
def test_sparse_products_stay_sparse(dtype, atol, is_compiled, tmp_path, monkeypatch):
    if is_compiled:
        pytest.importorskip("numba")
        monkeypatch.setattr(csr_products, "_WORTH_COMPILING", 0)
    x = scipy.sparse.random_array((600, 400), density=0.03, rng=0, dtype=dtype).tolil()
    x[:, 0] = 4 + np.random.default_rng(0).standard_normal((600, 1))
    x = x.tocsr()
    with h5py.File(tmp_path / "x.h5ad", "w") as file:
        file.create_group("X").attrs.update({"encoding-type": "csr_matrix", "shape": x.shape})
        for name in ("data", "indices", "indptr"):
            file["X"][name] = getattr(x, name)
    data, (variance, _, scores) = open_data(tmp_path / "x.h5ad"), svd_pca(x.toarray())
    kernels, made_dense = (
        calls_of(monkeypatch, csr_products, "compiled"),
        calls_of(monkeypatch, Slab, "values"),
    )
    model = fit(data, n_components=1, solver="randomized", tol=atol / 100)
    assert_variances(model, variance, atol / 100)
    assert_up_to_sign(model.transform(data).T, scores.T[:1], atol)
    assert bool(kernels) == is_compiled and not made_dense


@pytest.mark.parametrize("is_derived", [False, True])
@pytest.mark.slow
def test_workers_keep_what_they_have_read(is_derived, client, tmp_path):
    def count(is_on, name="decode"):
        from streampca._matrix.zarr_reader import ZarrReader

        read = ZarrReader.plain = getattr(ZarrReader, "plain", ZarrReader.decode)

        def counted(self, *box_and_fetch):
            with (tmp_path / "reads").open("a") as file:
                file.write("r")
            return read(self, *box_and_fetch)

        setattr(ZarrReader, name, counted if is_on else read)

    x = decaying(400, 300)
    data = open_data(to_zarr(xr.DataArray(x, name="x"), tmp_path / "x.zarr", dim_0=50))
    client.run(count, True)
    try:
        model = fit(data + 1 if is_derived else data, n_components=3, solver="randomized")
    finally:
        client.run(count, False)
    assert_variances(model, svd_pca(x)[0], 1e-6)
    assert (tmp_path / "reads").read_text() == "r" * 8


def test_packed_data_is_cached_as_it_is_stored(tmp_path):
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -999}
    for i, part in enumerate([field()[:20], field()[20:]]):
        part.to_netcdf(tmp_path / f"{i}.nc", encoding={"sst": packing | {"zlib": True}})
    data, options = open_data(tmp_path / "*.nc"), {"sample_dims": "time", "solver": "gram"}
    assert plan(data, **options)._schedule.cached_bytes == 2 * data.size
    expected = fit(data.compute(), n_components=3, **options).explained_variance.values
    assert_variances(fit(data, n_components=3, **options), expected)


@pytest.mark.parametrize("solver, caches", [("gram", False), ("randomized", True), ("auto", True)])
def test_scores_cost_no_read_of_their_own(solver, caches, cli, monkeypatch):
    x = xr.DataArray(decaying(120, 100).reshape(12, 10, 100), dims=("t", "member", "f"), name="x")
    to_zarr(x, "x.zarr", member=5, f=50)
    if not caches:
        without_cache(monkeypatch)
    reads = calls_of(monkeypatch, ZarrReader, "decode")
    options = ("--feature-dims", "f", "--n-components", 3, "--solver", solver, "--standardize")
    cli("fit", "x.zarr", "model", *options, "--scores", "scores")
    assert len(reads) == (4 if caches else 8)
    xr.testing.assert_allclose(open_data("scores"), load("model").transform(x), atol=1e-10)


@pytest.mark.parametrize("dtype", ["<f4", ">i2", "u1", "<f8"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_deflated_chunks_are_inflated_outside_the_library(dtype, shuffle, tmp_path, monkeypatch):
    x = np.random.default_rng(0).uniform(0, 200, (23, 7, 5)).astype(dtype)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("g/x", data=x, chunks=(4, 3, 5), compression="gzip", shuffle=shuffle)
    encoding = {"x": {"zlib": True, "shuffle": shuffle, "chunksizes": (4, 3, 5)}}
    xr.DataArray(x.astype(dtype.strip("<>")), name="x").to_netcdf(
        tmp_path / "x.nc", encoding=encoding
    )
    inflated = calls_of(monkeypatch, codecs, "_inflate")
    for name in ("x.h5", "x.nc"):
        inflated.clear()
        assert_array_equal(open_data(tmp_path / name)[3:, 2:6], x[3:, 2:6])
        assert inflated


def test_what_we_cannot_inflate_is_left_to_the_library(tmp_path):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("t", None), file.createDimension("f", 4)
        for name, checks in (("short", False), ("holed", False), ("summed", True)):
            file.createVariable(
                name, "f4", ("t", "f"), zlib=True, fletcher32=checks, chunksizes=(2, 4)
            )
        file["short"][:2], file["holed"][4:6], file["summed"][:6] = 1, 2, 3
    data = open_data(tmp_path / "x.nc", variables=["short", "holed", "summed"]).isel(f=0)
    nan = np.nan
    assert_array_equal(data.to_dataarray(), [[1, 1, *[nan] * 4], [*[nan] * 4, 2, 2], [3] * 6])


def test_a_damaged_deflated_chunk_is_named(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        x = file.create_dataset("x", data=decaying(20, 4), chunks=(5, 4), compression="gzip")
        stored = x.id.read_direct_chunk((5, 0))[1]
        x.id.write_direct_chunk((5, 0), stored[:40] + bytes(4) + stored[44:])
    with pytest.raises(FormatError, match=r"Cannot read .*x\.h5"):
        fit(open_data(tmp_path / "x.h5"))


def test_every_float16_is_widened_as_numpy_widens_it():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    for values in (every, every[np.isfinite(every)]):
        block = values.reshape(-1, 64)
        found = half.as_single(block, np.empty)
        assert_array_equal(found.view(np.uint32), block.astype(np.float32).view(np.uint32))


def test_float16_data_is_widened_by_that_route(monkeypatch):
    calls, x = calls_of(monkeypatch, half, "as_single"), decaying(200, 8, dtype=np.float16)
    assert_variances(fit(x), svd_pca(x)[0], 1e-6)
    assert calls


@pytest.mark.parametrize("compressors", ["auto", None])
@pytest.mark.parametrize("n_features", [3, 40])
def test_small_chunks_are_read_in_runs_to_the_same_bits(
    compressors, n_features, tmp_path, monkeypatch
):
    x = decaying(1003, n_features, offset=280, dtype="f4")
    x[40:50] = 280  # This chunk is not stored.
    settings = {"chunks": (10, n_features), "fill_value": 280, "compressors": compressors}
    zarr.create_array(tmp_path / "x", data=x, **settings)
    with pytest.warns(UserWarning, match="1 of 101 chunks"):
        data = open_data(tmp_path / "x", absent_chunks="warn")
    reads = calls_of(monkeypatch, ZarrReader, "decode")
    model, n_reads = fit(data), len(reads)
    assert_variances(model, svd_pca(x)[0], 1e-6)
    monkeypatch.setattr(ChunkGrid, "reads_runs", False)
    xr.testing.assert_equal(fit(data).to_dataset(), model.to_dataset())
    assert n_reads < 40 and len(reads) == n_reads + 101
