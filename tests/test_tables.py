"""Tables: every column is a feature or is named, and columns match by name."""

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest
from helpers import assert_variances, decaying, svd_pca
from numpy.testing import assert_allclose, assert_array_equal

from streampca import FormatError, LayoutError, fit, open_data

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


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_an_id_column_and_excluded_ones(form, tmp_path):
    frame = FRAME.assign(doc=IDS, w=np.arange(30.0), kind="text")
    getattr(frame, f"to_{form}")(tmp_path / f"t.{form}", index=False)
    data = open_data(tmp_path / f"t.{form}", id_column="doc", exclude=["w", "kind"])
    assert_variances(fit(data), VARIANCES)
    assert_array_equal(fit(data, sample_weights="w").transform(data)["doc"], IDS)
    with pytest.raises(LayoutError, match="no column 'dog'.*Did you mean 'doc'"):
        open_data(tmp_path / f"t.{form}", id_column="dog")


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


@pytest.mark.parametrize(
    ("text", "cause", "advice"),
    [
        (
            FRAME.to_csv(sep=";", decimal=",", index=False),
            "semicolons",
            {"sep": ";", "decimal": ","},
        ),
        (FRAME.to_csv(decimal=",", index=False), "decimal commas", {"decimal": ","}),
        (FRAME.to_csv(sep="\t", index=False), "tabs", {"sep": "tab"}),
        ("Results\n" + FRAME.to_csv(index=False), "title", {"skiprows": "1"}),
        ("Results,,\n" + FRAME.to_csv(index=False), "title", {"skiprows": 1}),
        (FRAME.to_csv(index=False, header=False), "holds numbers", {"header": "none"}),
        (FRAME.to_csv(index=False).encode("cp1252"), "not in UTF-8", {"encoding": "cp1252"}),
        (FRAME.to_csv(index=False) + "n.d.,n.d.,n.d.\n", "such as 'n.d.'", {"na_values": "n.d."}),
    ],
    ids=range(8),
)
def test_a_spreadsheets_csv_names_its_cause_and_the_advice_works(text, cause, advice, tmp_path):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(FormatError, match=cause):
        open_data(tmp_path / "t.csv")
    assert_variances(fit(open_data(tmp_path / "t.csv", csv_options=advice)), VARIANCES)


def test_harmless_habits_of_a_csv_change_nothing(tmp_path, monkeypatch):
    lines = FRAME.to_csv().replace(",", ", ").splitlines()
    (tmp_path / "t.csv").write_bytes(
        "".join(f"{x},\r\n" for x in [*lines, ",,,"]).encode("utf-8-sig")
    )
    assert_variances(fit(open_data(tmp_path / "t.csv")), VARIANCES)
    monkeypatch.setattr("streampca._sources.csv.MOST_BYTES", 100)
    with pytest.raises(FormatError, match="to_parquet"):
        open_data(tmp_path / "t.csv")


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
