"""Archives as buckets hold them, each with the least that must be fetched and decoded."""

import io
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numcodecs
import numpy as np
import xarray as xr
import zarr

from bench.archives import maps, whole

Span = tuple[Path, int, int]  # A file, a start and a stop.
BOX = {"y": slice(16, 31), "x_": slice(32, 63)}
_INDEX_BYTES = 64 * 16 + 4  # A shard ends with each chunk's offset and length, and a checksum.


def _to_zarr(folder: Path, values: np.ndarray, dims: tuple[str, ...], **encoding: Any) -> None:
    coords = {dim: np.arange(size) for dim, size in zip(dims[1:], values.shape[1:])}
    version = 2 if "compressors" in encoding else 3
    xr.Dataset({"x": (dims, values)}, coords).to_zarr(
        folder / "data.zarr", encoding={"x": encoding}, zarr_format=version, consolidated=False
    )
    zarr.consolidate_metadata(folder / "data.zarr")


def _maps(folder: Path, shrink: int) -> None:
    values = whole(8192 // shrink, 256 * 256).reshape(-1, 256, 256) + 280
    blosc = numcodecs.Blosc("lz4")
    _to_zarr(folder, values, ("time", "y", "x_"), chunks=(1, 256, 256), compressors=blosc)


def _tall(folder: Path, shrink: int) -> None:
    _to_zarr(folder, whole(2**20 // shrink, 256) + 280, ("time", "f"), chunks=(8192, 256))


def _shards(folder: Path, shrink: int) -> None:
    values = whole(2**16 // shrink, 64 * 128).reshape(-1, 64, 128) + 280
    _to_zarr(folder, values, ("time", "y", "x_"), chunks=(256, 16, 32), shards=(1024, 64, 128))


def _daily(folder: Path, shrink: int) -> None:
    days = xr.date_range("2001", periods=730 // shrink)
    grid = {"lat": np.arange(360) / 2 - 89.75, "lon": np.arange(720) / 2}
    packed = {"dtype": "i2", "scale_factor": np.float32(0.01), "_FillValue": -999, "zlib": True}
    fields = (field for run in maps(len(days), 360 * 720) for field in run)
    for day, field in zip(days, fields):
        sst = xr.DataArray(field.reshape(1, 360, 720) + 15, {"time": [day], **grid}, name="x")
        encoding = {"x": packed | {"chunksizes": sst.shape}}
        sst.to_netcdf(folder / f"sst_{day:%F}.nc", encoding=encoding)


def _vectors(folder: Path, shrink: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for number, part in enumerate(np.split(whole(2**18 // shrink, 768), 64)):
        ids = [f"{number}-{row}" for row in range(len(part))]
        table = pa.table({"id": ids, "x": pa.FixedSizeListArray.from_arrays(part.ravel(), 768)})
        pq.write_table(table, folder / f"part-{number:02}.parquet", use_dictionary=False)


def _files(pattern: str) -> Callable[[Path], list[Span]]:
    return lambda folder: [(x, 0, x.stat().st_size) for x in sorted(folder.glob(pattern))]


def _chunks_in_box(folder: Path) -> list[Span]:
    spans = []
    for shard, _, size in _files("data.zarr/x/c/*/0/0")(folder):
        index = np.fromfile(shard, "<u8", 128, offset=size - _INDEX_BYTES).reshape(4, 4, 4, 2)
        spans += [(shard, start, start + length) for start, length in index[:, 1, 1].tolist()]
    return spans


def _floats(codec: Any, width: int) -> Callable[[Any], np.ndarray]:
    return lambda stored: np.frombuffer(codec.decode(stored), "f4").reshape(-1, width)


def _map_of_a_day(stored: Any) -> np.ndarray:
    import h5py

    with h5py.File(io.BytesIO(stored)) as file:
        _, deflated = file["x"].id.read_direct_chunk((0, 0, 0))
    codes = numcodecs.Shuffle(2).decode(zlib.decompress(deflated)).view("i2")
    return codes[None] * np.float32(0.01)


def _vectors_of_a_file(stored: Any) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pq.ParquetFile(pa.BufferReader(stored)).read(["x"], use_threads=False)
    return table["x"].combine_chunks().values.to_numpy().reshape(-1, 768)


class DistantArchive(NamedTuple):
    make: Callable[[Path, int], None]
    pattern: str
    spans: Callable[[Path], list[Span]]
    decode: Callable[[Any], np.ndarray]
    spans_per_product: int
    k: int = 20
    options: dict[str, Any] = {"sample_dims": "time"}  # noqa: RUF012


DISTANT_ARCHIVES = {
    "maps": DistantArchive(
        _maps,
        "data.zarr",
        _files("data.zarr/x/*.0.0"),
        _floats(numcodecs.Blosc(), 256 * 256),
        64,
        options={"sample_dims": "time", "memory_limit": "1GiB"},
    ),
    "daily": DistantArchive(_daily, "sst_*.nc", _files("sst_*.nc"), _map_of_a_day, 16),
    "shards": DistantArchive(
        _shards,
        "data.zarr",
        _chunks_in_box,
        _floats(numcodecs.Zstd(), 16 * 32),
        8,
        options={"sample_dims": "time", "select": BOX},
    ),
    "vectors": DistantArchive(
        _vectors, "part-*.parquet", _files("part-*.parquet"), _vectors_of_a_file, 1, 128, {}
    ),
    "tall": DistantArchive(
        _tall, "data.zarr", _files("data.zarr/x/c/*/0"), _floats(numcodecs.Zstd(), 256), 1
    ),
}
