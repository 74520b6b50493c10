"""A column that only labels samples is never a mode, and numbers are never quietly left out."""

from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest
from helpers import assert_variances, decaying, svd_pca
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from streampca import FormatError, LayoutError, fit, open_data

X = decaying(40, 3, offset=5)
FRAME, VARIANCES = pd.DataFrame(X, columns=list("abc")), svd_pca(X)[0]
RNG = np.random.default_rng(0)
DAYS = pd.Timestamp("2001-04-20") + pd.to_timedelta(RNG.integers(0, 900, 40), "D")
LABELS = {
    "CustomerID": RNG.integers(0, 999, 40),
    "patient_id": np.where(np.arange(40) == 3, np.nan, RNG.integers(0, 9, 40)),
    "no": np.arange(1, 41),
    "X": RNG.permutation(40),
    "kept": np.sort(RNG.choice(999, 40, replace=False)),
    "when": DAYS.strftime("%Y%m%d").astype(int),
    "month": DAYS.strftime("%Y%m").astype(int),
    "seen": DAYS.values.astype("M8[s]").astype(int) + 10**8,
}


@pytest.mark.parametrize("name", LABELS)
@pytest.mark.slow
def test_labels_are_refused_until_told(name, tmp_path):
    frame = FRAME.assign(**{name: LABELS[name]})
    frame.to_csv(tmp_path / "t.csv", index=False), frame.to_parquet(tmp_path / "t.parquet")
    files = [tmp_path / "t.csv", tmp_path / "t.parquet"]
    for data in (frame, pa.table(frame), iter([frame]), *(open_data(x) * 1 for x in files)):
        with pytest.raises(LayoutError, match=f"column '{name}' holds.*If it only labels samples"):
            fit(data)
    assert_variances(model := fit(frame.set_index(name)), VARIANCES)
    for path in files:
        assert_variances(fit(open_data(path, exclude=name)), VARIANCES)
        assert_variances(fit(open_data(path).sel(feature=list("abc"))), VARIANCES)
        with pytest.warns(UserWarning, match="which the model lacks"):
            assert_allclose(model.transform(open_data(path)), model.transform(FRAME))
    if name != "patient_id":
        whole = svd_pca(frame)[0][:1]
        for path in files:
            assert_variances(fit(open_data(path, variables=list(frame)), n_components=1), whole)
        assert_variances(fit(frame, select={"feature": list(frame)}, n_components=1), whole)


def test_a_dask_table_is_looked_at_too():
    with pytest.raises(LayoutError, match="column 'no' holds consecutive numbers"):
        fit(dd.from_pandas(FRAME.assign(no=LABELS["no"]), 2))
    with pytest.raises(LayoutError, match="'vector' holds vectors"):
        fit(dd.from_pandas(FRAME, 2).map_partitions(lambda x: x.assign(vector=list(x.values))))


@given(st.integers(0, 2**32 - 1), st.sampled_from([20, 300]))
def test_measurements_are_not_doubted(seed, m):
    rng = np.random.default_rng(seed)
    names = ["acid", "grid", "BID", "heat_index", "valid", "update"]
    frame = pd.DataFrame(rng.poisson([0.5, 3, 30, 300, 2e5, 2e7], (m, 6)), columns=names)
    frame["refractive index"], frame["id"] = rng.random((2, m))
    assert_variances(fit(frame, n_components=2), svd_pca(frame)[0], 1e-10)


def test_saved_row_numbers_beside_an_id_column(tmp_path):
    FRAME.assign(name=[f"s{i}" for i in range(40)]).to_csv(tmp_path / "t.csv")
    assert_variances(fit(open_data(tmp_path / "t.csv", id_column="name")), VARIANCES)


@pytest.mark.filterwarnings("ignore:Left out the columns")
@pytest.mark.parametrize("convert", [lambda x: x, pa.table, polars.from_pandas])
def test_a_column_of_vectors_is_as_in_parquet(convert, tmp_path):
    frame = pd.DataFrame({"doc": [f"d{i}" for i in range(40)], "emb": list(X)})
    frame.to_parquet(tmp_path / "t.parquet")
    model, counted = fit(convert(frame)), convert(frame.assign(n_tokens=LABELS["CustomerID"]))
    assert_variances(model, VARIANCES)
    assert_array_equal(model.components["feature"], open_data(tmp_path / "t.parquet")["feature"])
    with pytest.raises(LayoutError, match="vectors and other numbers: 'emb', 'n_tokens'"):
        fit(counted)
    assert_allclose(model.transform(counted), model.transform(X), atol=1e-12)


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (["n.d.", *map(str, range(39))], "numbers among text such as 'n.d.'"),
        (["<0.1"] * 30 + ["2"] * 10, "'<0.1'"),
        ([list(row[: 1 + i % 3]) for i, row in enumerate(X)], "vectors of unequal length"),
        ([str(row.tolist()) for row in X], "vectors saved as text"),
    ],
)
def test_numbers_that_would_be_left_out_are_refused(column, cause, tmp_path):
    with pytest.warns(UserWarning, match="Left out"), pytest.raises(LayoutError, match=cause):
        fit(FRAME.assign(d=column))
    FRAME.assign(d=column).to_csv(tmp_path / "t.csv", index=False)
    if "unequal" not in cause:
        with pytest.raises(FormatError, match="column 'd'.*holds (text|vectors)"):
            open_data(tmp_path / "t.csv")


def test_a_last_row_of_totals_is_refused(tmp_path):
    x = decaying(30, 3, offset=50).round(2)
    pd.DataFrame(np.vstack([x, x.sum(axis=0).round(1)])).add_prefix("c").to_csv(tmp_path / "a.csv")
    with pytest.raises(FormatError, match="last row .* is the total"):
        open_data(tmp_path / "a.csv")


def test_decimals_are_numbers():
    assert_variances(fit(FRAME.assign(a=list(map(Decimal, X[:, 0])))), VARIANCES)


def test_excluded_text_goes_out_with_the_scores_unless_it_is_long(tmp_path, monkeypatch):
    monkeypatch.setattr("streampca._sources.tables._FEW_BYTES", 1000)
    kinds = np.array(["ill", "well"] * 20, object)
    essays = [f"{i} " + "word " * 99 for i in range(40)]
    FRAME.assign(kind=kinds, essay=essays).to_parquet(tmp_path / "t.parquet")
    data = open_data(tmp_path / "t.parquet", exclude=["kind", "essay"])
    scores = fit(data).transform(data)
    assert_array_equal(scores["kind"], kinds)
    assert "essay" not in scores.coords
