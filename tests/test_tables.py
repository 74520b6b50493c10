"""Tables: every column is a feature or is named, and columns match by name."""

import mmap

import dask.dataframe as dd
import ml_dtypes
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import xarray as xr
from helpers import assert_variances, decaying, field, svd_pca
from numpy.testing import assert_allclose, assert_array_equal

from streampca import FormatError, LayoutError, fit, open_data, write
from streampca._models import batches

FRAME = pd.DataFrame(decaying(30, 3, offset=5), columns=["a", "b", "länge"])
VARIANCES = svd_pca(FRAME)[0]
IDS = [f"{i:03}" for i in range(30)]


@pytest.mark.parametrize("form", ["frame", "parquet", "csv"])
def test_booleans_are_features_and_the_rest_is_named(form, tmp_path):
    frame = FRAME.assign(flag=FRAME.a > 5, kind="text")
    if form != "frame":
        getattr(frame, f"to_{form}")(tmp_path / f"t.{form}")
    with pytest.warns(UserWarning) as said:
        model = fit(frame if form == "frame" else open_data(tmp_path / f"t.{form}"))
    assert_variances(model, svd_pca(frame.drop(columns="kind"))[0])
    texts = " ".join(str(each.message) for each in said)
    assert "Left out the columns 'kind'" in texts


def in_file(suffix, save):
    def make(frame, folder):
        save(frame, folder / f"t{suffix}")
        return folder / f"t{suffix}"

    return make


def as_hugging_face_cache(frame, folder):
    table = pa.table(frame)
    for i, name in enumerate(["data-00000-of-00002", "data-00001-of-00002", "cache-1f"]):
        with pa.ipc.new_stream(folder / f"{name}.arrow", table.schema) as writer:
            writer.write_table(table[20 * i % 40 :][:20], max_chunksize=7)
    (folder / "dataset_info.json").write_text("{}")
    return folder


CONTAINERS = {
    "csv": in_file(".csv", lambda frame, path: frame.to_csv(path, index=False)),
    "parquet": in_file(".parquet", lambda frame, path: frame.to_parquet(path, row_group_size=7)),
    "feather": in_file(".feather", lambda frame, path: frame.to_feather(path, chunksize=7)),
    "polars file": in_file(".arrow", lambda frame, path: polars.from_pandas(frame).write_ipc(path)),
    "hugging face": as_hugging_face_cache,
    "pandas": lambda frame, _: frame,
    "polars": lambda frame, _: polars.from_pandas(frame),
    "arrow": lambda frame, _: pa.table(frame),
    "dask": lambda frame, _: dd.from_pandas(frame, 3),
    "dict": lambda frame, _: {name: np.array(x.tolist()) for name, x in frame.items()},
    "arrow batches": lambda frame, _: pa.table(frame).to_reader(7),
    "dict batches": lambda frame, _: (frame[i : i + 7].to_dict("list") for i in range(0, 30, 7)),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("has_vectors", [False, True])
def test_one_way_for_every_table(container, has_vectors, tmp_path):
    if has_vectors and container in ("csv", "dask"):
        pytest.skip("it has no columns of vectors")
    frame = pd.DataFrame({"emb": list(FRAME.values)}) if has_vectors else FRAME
    frame = frame.assign(doc=IDS, w=np.arange(1.0, 31), kind=["x", "y"] * 15)

    def opened(id_column="doc"):
        table = CONTAINERS[container](frame, tmp_path)
        return open_data(table, id_column=id_column, exclude=["w", "kind"])

    model = fit(opened(), sample_weights="w")
    assert_variances(model, np.linalg.eigvalsh(np.cov(FRAME.T, aweights=frame.w))[::-1])
    fitted = "emb[…]" if has_vectors else "a, b, länge"
    assert f"columns fitted  {fitted}\n  not fitted      doc, w, kind\n" in repr(model)
    for data in (opened(), frame):  # The model remembers which columns are labels.
        scores = model.transform(data)
        assert_allclose(scores, model.transform(FRAME.values), atol=1e-12)
        assert_array_equal(scores["doc"], IDS)
        assert_array_equal(scores["kind"], frame.kind)
    with pytest.raises(LayoutError, match="no column 'dog'.*Did you mean 'doc'"):
        fit(opened("dog"))


@pytest.mark.parametrize("container", ["parquet", "feather", "pandas", "polars", "arrow"])
@pytest.mark.parametrize("start", [5, 2**60])
def test_integer_ids_with_a_null_keep_their_digits(container, start, tmp_path):
    ids = [None if i == 5 else start + i for i in range(30)]
    frame = FRAME.assign(id=pd.array(ids, "Int64"), kind=[None, "x"] * 15)
    data = open_data(CONTAINERS[container](frame, tmp_path), id_column="id", exclude="kind")
    for name in ("s.parquet", "s.csv"):
        write(fit(data).transform(data), tmp_path / name)
    table = pq.read_table(tmp_path / "s.parquet")
    assert table["id"].to_pylist() == ids and table["kind"].to_pylist() == [None, "x"] * 15
    typed = pd.read_csv(tmp_path / "s.csv", dtype=str, na_filter=False)["id"]
    assert typed.tolist() == [str(x or "") for x in ids]


def test_absent_vectors_are_empty_samples_and_ragged_ones_are_refused(tmp_path):
    rows = [None, *FRAME.values.tolist()]
    pq.write_table(pa.table({"emb": rows}), tmp_path / "t.parquet")
    assert_variances(fit(open_data(tmp_path / "t.parquet")), VARIANCES)
    with pytest.raises(FormatError, match="unequal length"):
        fit(pa.table({"emb": [*rows, [1.0]]}))


def test_safetensors_of_every_float(tmp_path):
    x = FRAME.values
    tensors = {
        "f8": x,
        "f2": x.astype("f2"),
        "bf": x.astype(ml_dtypes.bfloat16),
        "i": x.astype("i1"),
    }
    safetensors.numpy.save_file(
        {k: v.copy() for k, v in tensors.items()}, tmp_path / "t.safetensors"
    )
    for name, values in tensors.items():
        data = open_data(tmp_path / "t.safetensors", variables=name)
        assert_array_equal(data, values.astype(float))
        assert_variances(fit(data, n_components=2), svd_pca(values.astype(float))[0], 1e-6)
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "t.safetensors").read_bytes()[:-9])
    with pytest.raises(FormatError, match="cut|trunc"):
        open_data(tmp_path / "cut.safetensors", variables="f8")


def test_transform_takes_batches_of_any_kind(monkeypatch):
    monkeypatch.setattr(batches, "_HELD_BYTES", 300)  # So they spill.
    model = fit(FRAME.values)
    scores = model.transform(iter(np.array_split(FRAME.values, 4)))
    assert isinstance(scores.data.base, np.memmap | mmap.mmap)
    xr.testing.assert_allclose(scores, model.transform(FRAME.values))
    data = xr.Dataset({"u": field(), "v": field(seed=1)})
    parts = [data.isel(time=slice(0, 20)), dict(data.isel(time=slice(20, None)))]
    model = fit(iter(parts), sample_dims="time", n_components=2)
    xr.testing.assert_allclose(model.transform(iter(parts)), model.transform(data))
    with pytest.raises(LayoutError, match="In batch 2: .*needs the variable 'v'"):
        model.transform(iter([data, data[["u"]]]))
    with pytest.raises(LayoutError, match="take an iterator"):
        model.reconstruct(iter(parts))


def test_columns_match_by_name_in_every_container():
    model, backwards = fit(FRAME), FRAME.iloc[:, ::-1]
    scores = model.transform(FRAME).values
    for other in (
        polars.from_pandas(backwards),
        pa.table(backwards),
        backwards.to_records(index=False),
    ):
        assert_allclose(model.transform(other), scores, atol=1e-12)
    assert_allclose(model.transform(backwards.iloc[4]), scores[4], atol=1e-12)
    with pytest.warns(UserWarning, match="'flag', which the model lacks"):
        assert_allclose(model.transform(backwards.assign(flag=True)), scores, atol=1e-12)


def test_a_partitioned_folder_has_the_rows_that_pandas_reads(tmp_path):
    FRAME.assign(year=[2000, 2001] * 15).to_parquet(
        tmp_path / "t", partition_cols=["year"], index=False
    )
    FRAME.to_parquet(tmp_path / "t/_old.parquet")
    FRAME[:0].to_parquet(tmp_path / "t/year=2000/empty.pq", index=False)
    data, theirs = open_data(tmp_path / "t"), pd.read_parquet(tmp_path / "t")
    assert_array_equal(data, theirs[FRAME.columns])
    assert_array_equal(data["year"], theirs["year"].astype(int))


def test_spark_vectors_are_not_passed_over(tmp_path):
    FRAME.assign(features=[{"type": 1, "values": [1.0, 2]}] * 30).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(LayoutError, match="vector_to_array"):
        open_data(tmp_path / "t.parquet")
