"""A text table as people save it gives the clean one's result, or a message with the cause."""

import bz2
import csv
import gzip
import io
import lzma
import tempfile
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import assert_variances, calls_of, decaying, svd_pca, traced
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from streampca import FormatError, LayoutError, PlanError, fit, open_data, write
from streampca._sources import csv as reader
from streampca._sources.csv_dialect import Dialect

pytestmark = pytest.mark.filterwarnings("ignore:(Passed over|Left out|Found no header|Took the)")
X = (decaying(30, 3, offset=5) * [1, -1, 300]).round(3)
FRAME = pd.DataFrame(X, columns=["a", "b", "länge"])
PLAIN, ROWS = FRAME.to_csv(index=False), FRAME.to_csv(index=False, header=False)
EUROPEAN = FRAME.to_csv(index=False, sep=";", decimal=",")
NAMED = FRAME.set_axis([f"site {i}" for i in range(30)])
GROUPED = FRAME.map("{:,.3f}".format)
SAVED = {
    "semicolons and decimal commas": EUROPEAN,
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "tabs and decimal commas": FRAME.to_csv(index=False, sep="\t", decimal=","),
    "bars": FRAME.to_csv(index=False, sep="|"),
    "aligned by spaces": FRAME.to_string(index=False),
    "numpy.savetxt": "# a b länge\n" + ROWS.replace(",", " "),
    "grouped digits": GROUPED.to_csv(index=False),
    "grouped by points": GROUPED.map(lambda x: x.translate({44: 46, 46: 44})).to_csv(sep=";"),
    "grouped by spaces": GROUPED.map(lambda x: x.translate({44: 0xA0, 46: 44})).to_csv(sep=";"),
    "true minus signs": PLAIN.replace("-", "−"),
    "a title": "Results\n" + PLAIN,
    "a title in a spreadsheet": "Results;;\n;;\n" + EUROPEAN,
    "a title as wide as the table": "Results, 2021, final\n\n" + PLAIN,
    "details of the export": "Exported,2021-01-01\nRows,30\n\n" + PLAIN,
    "Excel's separator line": "sep=;\n" + EUROPEAN,
    "units": PLAIN.replace("\n", "\nm,K,mm\n", 1),
    "groups above the names": "Size,,Other\n" + PLAIN,
    "empty rows": PLAIN.replace("\n", "\n\n , ,\n  \n", 4) + ",,\n,,\n",
    "R's row names": "a\tb\tlänge\n" + NAMED.to_csv(header=False, sep="\t"),
    "all in quotes": NAMED.to_csv(quoting=csv.QUOTE_ALL),
    "spaces after commas": NAMED.to_csv(quoting=csv.QUOTE_ALL).replace(",", ", "),
    "a comma after each row": "a,b,länge\n" + ROWS.replace("\n", ",\n"),
    "a comma after each line": "\ufeff" + PLAIN.replace("\n", ",\r\n"),
    "old Mac line ends": PLAIN.replace("\n", "\r"),
    "mixed line ends": PLAIN.replace("\n", "\r\n", 7).rstrip(),
    "prose": FRAME.assign(note='a long, long; note\nin "two" lines').to_csv(index=False),
    "plain prose": FRAME.assign(note="one of the many words", when="2020-01-01 00:00").to_csv(),
    "inches": "a,b,länge,size\n" + ROWS.replace("\n", ',5" disk\n'),
}


def saved(tmp_path, text, name="t.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


@pytest.fixture(params=["whole", "in blocks"])
def streamed(request, monkeypatch):
    if request.param == "in blocks":
        for name, size in {"_BLOCK_BYTES": 90, "_BLOCK_ROWS": 1, "_HELD_BYTES": 0}.items():
            monkeypatch.setattr(reader, name, size)


@pytest.mark.parametrize("form", SAVED)
def test_it_reads_as_the_clean_table(form, streamed, tmp_path):
    data = open_data(saved(tmp_path, SAVED[form], "t.txt"))
    assert_array_equal(data, X)
    assert data["feature"].values.tolist() == list(FRAME)


def test_what_is_passed_over_or_guessed_is_said(tmp_path):
    with pytest.warns(UserWarning, match="Passed over line 1, 2 .*Exported 2021"):
        open_data(saved(tmp_path, SAVED["details of the export"]))
    with pytest.warns(UserWarning, match="Found no header"):
        assert_array_equal(open_data(saved(tmp_path, ROWS)), X)


@pytest.mark.parametrize(
    ("text", "cause", "advice", "first"),
    [
        (PLAIN.encode("cp1252"), "not in UTF-8", {"encoding": "cp1252"}, X[0]),
        (PLAIN.encode("utf-16"), "not in UTF-8", {"encoding": "utf-16"}, X[0]),
        (PLAIN + "n.d.,1,1\n", "such as 'n.d.' in line 32", {"na_values": "n.d."}, X[0]),
        ("1038,77,503\n" + ROWS, "holds numbers", {"header": "0"}, X[0]),
        ("1038,77,503\n" + ROWS, "holds numbers", {"header": "none"}, [1038, 77, 503]),
        ('a,b\n"1,234",7\n"12,500",9\n', "decimals or grouped", {"thousands": ","}, [1234, 7]),
        ("a;b\n1.234;7\n987;9\n", "decimals or grouped", {"thousands": "."}, [1234, 7]),
        ("a\n20,1\n19,3\n20,25\n", "decimal comma", {"sep": ";"}, [20.1]),
        (PLAIN + "# the end\n", "'# the end'", {"comment": "#"}, X[0]),
    ],
    ids=range(9),
)
def test_what_is_ambiguous_names_its_cause_and_the_advice_works(
    text, cause, advice, first, tmp_path
):
    with pytest.raises(FormatError, match=cause):
        open_data(saved(tmp_path, text))
    assert_array_equal(open_data(tmp_path / "t.csv", csv_options=advice)[0], first)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (PLAIN + "1,2,3,4\n" + ROWS, "Line 32 .* has 4 cells"),
        (EUROPEAN.replace(";", ","), "names too few columns|has . cells"),
    ],
    ids=range(3),
)
def test_a_broken_table_is_refused(text, cause, tmp_path):
    with pytest.raises(FormatError, match=cause):
        open_data(saved(tmp_path, text))


def test_settings_are_checked(tmp_path):
    path = saved(tmp_path, "A,B,C\n" + PLAIN)
    assert open_data(path, csv_options={"skiprows": "1"})["feature"][0] == "a"
    assert open_data(path, csv_options={"skiprows": [1]})["feature"][0] == "A"
    for wrong in ({"seps": ";"}, {"sep": "ab"}, {"encoding": "zip"}, {"skiprows": [9]}):
        with pytest.raises(PlanError, match=str(*wrong)):
            open_data(path, csv_options=wrong)


@given(
    seed=st.integers(0, 999),
    style=st.sampled_from([",.", ";,", ";.", "\t.", "\t,", "|.", " .", ",,"]),
    title=st.sampled_from(["", "My table\n", "Run 7, final\n\n"]),
    has_index=st.booleans(),
    n=st.sampled_from([2, 3, 40]),
)
def test_any_separator_and_decimal_mark(seed, style, title, has_index, n, tmp_path):
    rng = np.random.default_rng(seed)
    x = (rng.standard_normal((12, n)) * 10.0 ** rng.integers(-2, 6, n)).round(rng.choice([1, 2, 5]))
    x[rng.integers(12), 1] = np.nan
    frame = pd.DataFrame(x, [f"s{i}" for i in range(12)]).add_prefix("v").rename_axis("id")
    text = frame.to_csv(sep=style[0], decimal=style[1], index=has_index, na_rep="NA")
    assert_array_equal(open_data(saved(tmp_path, title + text)), x)


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("inside.csv", data)
    return buffer.getvalue()


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst", "zip"])
def test_compressed_text(suffix, streamed, tmp_path, monkeypatch):
    compress = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zip": zipped}
    packed = compress.get(suffix, lambda x: pa.compress(x, "zstd", asbytes=True))(EUROPEAN.encode())
    copies = calls_of(monkeypatch, tempfile, "TemporaryFile")
    data = open_data(saved(tmp_path, packed, f"t.csv.{suffix}"))
    assert_variances(fit(data), svd_pca(X)[0])
    assert len(copies) == 1
    with pytest.raises(FormatError, match="Cannot read"):
        open_data(saved(tmp_path, packed[:-20], f"cut.csv.{suffix}"))


@pytest.mark.slow
def test_a_large_table_is_streamed_by_arrow_and_late_text_is_named(tmp_path, monkeypatch):
    x = decaying(2000, 20).round(4)
    rows = pd.DataFrame(x).to_csv(index=False, header=False)
    header = ",".join(f"c{j}" for j in range(20)) + "\n"
    path, slowly = saved(tmp_path, header + rows * 200), calls_of(monkeypatch, Dialect, "rows")
    with traced() as memory:
        model = fit(open_data(path), memory_limit="40MB")
    assert memory.peak < 40e6 < 200 * x.nbytes and len(slowly) == 1  # For the head.
    assert_variances(model, svd_pca(np.tile(x, (200, 1)))[0])

    data = open_data(saved(tmp_path, header + rows * 20 + "oops" + rows * 20))
    with pytest.raises(FormatError, match="'c0' .* 'oops.*' in line 40002"):
        fit(data)
    sums = ",".join(map(str, 40 * abs(x).sum(axis=0)))
    with pytest.raises(FormatError, match="is the total"):
        open_data(saved(tmp_path, header + rows.replace("-", "") * 40 + sums))


@pytest.mark.slow
def test_workers_read_compressed_text_themselves(client, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_HELD_BYTES", 0)
    data = open_data(saved(tmp_path, gzip.compress(EUROPEAN.encode()), "t.csv.gz"))
    assert_variances(fit(data), svd_pca(X)[0])


MONTHS = pd.date_range("2001-01-13", periods=30, freq=pd.DateOffset(months=1))


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y", "%B %d, %Y"),
        *("%d-%b-%Y", "%Y%m%d", "%Y%m", "%Y-%m", "%b %Y", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p"),
        "%Y-%m-%dT%H:%M:%S+09:00",
    ],
)
@pytest.mark.parametrize("role", ["id_column", "exclude"])
def test_dates_are_dates_and_go_out_as_they_came(spelling, role, tmp_path):
    typed = MONTHS.strftime(spelling)
    path = saved(tmp_path, FRAME.assign(date=typed).to_csv(index=False))
    data = open_data(path, **{role: "date"})
    model = fit(data, select={"date": slice("2001", "2002")}, groupby="date.season")
    part, seasons = FRAME[:24], MONTHS[:24].month % 12 // 3
    assert_variances(model, svd_pca(part - part.groupby(seasons).transform("mean"))[0])
    write(model.transform(data), tmp_path / "s.csv")
    assert_array_equal(pd.read_csv(tmp_path / "s.csv", dtype=str)["date"], typed)


@pytest.mark.parametrize(
    ("spelling", "cause", "advice"),
    [
        ("%d/%m/%Y", "day or its month", {"dayfirst": "true"}),
        ("%m/%d/%Y", "day or its month", {"dayfirst": False}),
        ("%d/%m/%y", "two digits", {"date_format": "%d/%m/%y"}),
    ],
)
def test_ambiguous_dates_are_refused_where_they_would_count(spelling, cause, advice, tmp_path):
    dates = MONTHS - pd.Timedelta(days=10)
    path = saved(tmp_path, FRAME.assign(date=dates.strftime(spelling)).to_csv(index=False))
    with pytest.warns(UserWarning, match=cause):
        data = open_data(path, id_column="date")
    assert fit(data).n_samples == 30
    for use in ({"detrend": "date"}, {"select": {"date": slice("2001", "2002")}}):
        with pytest.raises(LayoutError, match=cause):
            fit(data, **use)
    assert_array_equal(open_data(path, id_column="date", csv_options=advice)["date"], dates)


def test_labels_go_out_as_they_came_in(streamed, tmp_path):
    labels = {
        "zip": ["00501", "12345", "00007"],
        "country": ["NA", "None", "DE"],
        "long": [str(2**63 + 1), "", "9007199254740993"],
        "version": ["1.10", "1.1", "-2.50"],
        "count": ["7", "", "NA"],
        "said": ['"hi", he said', "two\nlines", "=1+1"],
        "flag": ["TRUE", "FALSE", "TRUE"],
    }
    frame = FRAME.assign(**{name: values * 10 for name, values in labels.items()})
    data = open_data(saved(tmp_path, frame.to_csv(index=False)), exclude=list(labels))
    assert data["version"].dtype == float and data["flag"].dtype == bool
    write(fit(data).transform(data), tmp_path / "s.csv")
    written = pd.read_csv(tmp_path / "s.csv", dtype=str, na_filter=False).replace("'=1+1", "=1+1")
    assert written[list(labels)].equals(frame[list(labels)])
    assert not any("typed" in name for name in written)
    assert_array_equal(open_data(tmp_path / "s.csv")["said"], frame["said"])
    with pytest.raises(LayoutError, match="'zip' holds codes with leading zeros"):
        fit(open_data(saved(tmp_path, frame[["a", "zip"]].to_csv(index=False))))


@pytest.mark.parametrize("index", [None, "sample", ""])
def test_numeric_headings_are_numbers(index, tmp_path):
    x, waves = decaying(30, 6, offset=1), ["900.0", "902.50", "905", "907.5", "910", "912.5"]
    frame = pd.DataFrame(x, [f"s{i}" for i in range(30)], waves).rename_axis(index)
    data = open_data(saved(tmp_path, frame.to_csv(index=index is not None)))
    assert_variances(fit(data, select={"feature": slice(901, 910)}), svd_pca(x[:, 1:5])[0])
    model = fit(data)
    assert_allclose(model.transform(frame.iloc[:, ::-1]), model.transform(x), atol=1e-12)
    assert_allclose(fit(frame).transform(data), model.transform(x), atol=1e-12)
    write(model.reconstruct(data), tmp_path / "again.csv")
    assert list(pd.read_csv(tmp_path / "again.csv"))[-6:] == waves


def test_files_join_by_name_and_tell_their_dates_together(tmp_path):
    days = pd.date_range("2021-03-01", periods=30)
    frame = FRAME.assign(day=days.strftime("%d/%m/%Y"))
    saved(tmp_path, frame[10:].to_csv(index=False, sep=";", decimal=","), "t1.csv")
    saved(tmp_path, frame.iloc[:10, ::-1].to_csv(index=False), "t2.csv")
    saved(tmp_path, frame[:0].to_csv(index=False), "t3.csv")
    data = open_data(tmp_path / "t?.csv", id_column="day")
    assert_array_equal(data, X)
    assert_array_equal(data["day"], days)
    saved(tmp_path, frame.rename(columns={"b": "B"}).to_csv(index=False), "t4.csv")
    with pytest.raises(LayoutError, match="only one has 'B', 'b'"):
        open_data(tmp_path / "t?.csv", id_column="day")
