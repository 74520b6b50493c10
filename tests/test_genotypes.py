"""PLINK and VCF Zarr in, plink2's answers out, and cohorts projected on a reference."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import SOLVERS, assert_up_to_sign, assert_variances, real_file, svd_pca
from numpy.testing import assert_allclose, assert_array_equal

import streampca
from streampca import FormatError, LayoutError, PlanError, fit, open_data

pytestmark = pytest.mark.filterwarnings("ignore:2% of the values were filled")
AS_PLINK = {"standardize": "binomial", "missing": "fill_mean"}
FLAGS = ["--standardize", "binomial", "--missing", "fill_mean", "--n-components"]


def calls(m=61, n=300, seed=0, gaps=0.02):
    """Three peoples, with one variant that does not vary."""
    rng = np.random.default_rng(seed)
    shares = np.random.default_rng(9).uniform(0.03, 0.8, (3, n))
    x = rng.binomial(2, shares[np.arange(m) % 3]).astype(float)
    x[:, 5] = 0
    x[rng.random(x.shape) < gaps] = np.nan
    return x


def variants(n=300):
    columns = {"chromosome": np.arange(n) // 100 + 1, "id": [f"rs{i}" for i in range(n)], "cm": 0}
    return pd.DataFrame(columns | {"position": np.arange(n) + 1, "first": "A", "second": "G"})


def to_plink(stem, x, bim=None):
    codes = np.zeros((x.shape[1], -(-len(x) // 4) * 4), np.uint8)
    codes[:, : len(x)] = np.select([x == 2, x == 1, x == 0], [0, 2, 3], 1).T
    packed = sum(codes[:, i::4] << 2 * i for i in range(4))
    Path(f"{stem}.bed").write_bytes(b"\x6c\x1b\x01" + packed.tobytes())
    Path(f"{stem}.fam").write_text("".join(f"f{i} {i:03} 0 0 1 -9\n" for i in range(len(x))))
    bim = variants(x.shape[1]) if bim is None else bim
    bim.to_csv(f"{stem}.bim", sep="\t", header=False, index=False)
    return f"{stem}.bed"


def binomial(x):
    p = np.nanmean(x, axis=0) / 2
    return np.nan_to_num((x - 2 * p) / np.sqrt(np.where(p > 0, 2 * p * (1 - p), 1)))


@pytest.mark.parametrize("m", [60, 61, 62, 63])
def test_a_bed_file_gives_counts_of_the_first_allele(m, tmp_path):
    data = open_data(to_plink(tmp_path / "x", x := calls(m)))
    assert data.dims == ("sample", "variant")
    assert_array_equal(data, x)
    assert_array_equal(data[7:58, 100:], x[7:58, 100:])
    assert (data["sample"][7], data["family_id"][7], data["chromosome"][150]) == ("007", "f7", "2")


@pytest.mark.parametrize("solver", SOLVERS)
def test_binomial_scaling_equals_numpy(solver, tmp_path, every_cut):
    data = open_data(to_plink(tmp_path / "x", x := calls()))
    model = fit(data, n_components=2, solver=solver, precision="double", **AS_PLINK)
    variances, components, _ = svd_pca(binomial(x))
    assert_variances(model, variances, 1e-8)
    assert_up_to_sign(model.components.fillna(0), components[:2], 1e-4)
    assert not model.components[:, 5].fillna(0).any()
    model.save(tmp_path / "m.nc")
    assert_allclose(streampca.load(tmp_path / "m.nc").transform(data), model.transform(data))


def test_binomial_scaling_is_for_allele_counts():
    with pytest.raises(streampca.StreamPCAError, match="binomial"):
        fit(np.random.default_rng(0).normal(50, 1, (30, 4)), standardize="binomial")


@pytest.mark.parametrize(
    ("stem", "answer"), [("hapmap3", "plink2_meanimpute"), ("hapmap3_chr1", "chr1_meanimpute")]
)
def test_one_command_gives_the_files_of_plink2(stem, answer, cli):
    folder = real_file("genotypes")
    cli("fit", folder / f"{stem}.bed", "m.nc", *FLAGS, 10, "--scores", "x.eigenvec")
    expected = pd.read_csv(folder / "answers" / f"{answer}.eigenvec", sep="\t", dtype={0: str})
    found = pd.read_csv("x.eigenvec", sep="\t", dtype={0: str})
    assert found.columns.equals(expected.columns)
    assert found.iloc[:, :2].equals(expected.iloc[:, :2])
    assert_up_to_sign(found.values[:, 2:].T.astype(float), expected.iloc[:, 2:].T, 2e-5)
    values = np.loadtxt(folder / "answers" / f"{answer}.eigenval")
    assert_allclose(np.loadtxt("x.eigenval"), values, rtol=5e-6)  # It prints six digits.


@pytest.mark.skipif(not shutil.which("plink2"), reason="plink2 is not on the PATH")
def test_plink2_takes_the_vectors_as_covariates(cli):
    cli("fit", to_plink("x", calls()), "m.nc", *FLAGS, 3, "--scores", "x.eigenvec")
    words = "plink2 --bfile x --covar x.eigenvec --write-covar --memory 640 --out back"
    subprocess.run(words.split(), check=True, capture_output=True)
    ours, theirs = (pd.read_csv(x, sep="\t").filter(like="PC") for x in ("x.eigenvec", "back.cov"))
    assert_allclose(theirs, ours, rtol=1e-5)


def test_an_eigenval_is_not_overwritten_unasked(cli):
    Path("x.eigenval").write_text("mine")
    said = cli("fit", to_plink("x", calls()), "m.nc", *FLAGS, 3, "--scores", "x.eigenvec", status=2)
    assert "x.eigenval" in said.err
    assert Path("x.eigenval").read_text() == "mine" and not Path("m.nc").exists()


def test_a_set_for_each_chromosome_from_a_bucket(server):
    x, bim = calls(), variants()
    for number, columns in zip((1, 2, 10), np.split(np.arange(300), 3)):
        to_plink(server.folder / f"chr{number}", x[:, columns], bim.iloc[columns])
    data = open_data("s3://b/chr*.bed", storage_options=server.options)
    assert_array_equal(data["variant"], bim["id"])
    assert_variances(fit(data, n_components=2, **AS_PLINK), svd_pca(binomial(x))[0], 1e-6)


def test_sets_of_other_people_are_refused(tmp_path):
    to_plink(tmp_path / "a", calls(60))
    to_plink(tmp_path / "b", calls(64))
    with pytest.raises(LayoutError, match="same people"):
        open_data(tmp_path / "*.bed")


def lines(count):
    return lambda data: b"".join(data.splitlines(keepends=True)[:count])


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        ("bed", lambda data: data[:-9], "cut short"),
        ("bed", lambda data: data[:2] + b"\0" + data[3:], "sample-major"),
        ("bed", lambda data: b"chr1\t5\t9\n", "no PLINK 1"),
        ("bim", lines(-1), "another set"),
        ("fam", lines(-1), "more than the 61"),
        ("fam", lambda data: data + b"f x 0 0 1 -9\n", "fewer than the 63"),
        ("bim", lambda data: data[:-6], "six columns"),
    ],
)
def test_a_cut_or_mismatched_set_is_refused(suffix, change, cause, tmp_path):
    bed, path = to_plink(tmp_path / "x", calls(62).clip(max=1)), tmp_path / f"x.{suffix}"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(FormatError, match=cause):
        open_data(bed)


def test_a_set_needs_its_three_files(tmp_path):
    bed = to_plink(tmp_path / "x", calls())
    (tmp_path / "x.fam").unlink()
    with pytest.raises(FileNotFoundError, match=".fam"):
        open_data(bed)


def test_vcf_zarr_gives_the_same_calls(tmp_path):
    x, bim = calls(), variants()
    pairs = np.where(np.isnan(x.T[..., None]), -1, x.T[..., None] > [1, 0]).astype("i1")
    arrays = {
        "call_genotype": (("variants", "samples", "ploidy"), pairs),
        "variant_allele": (("variants", "alleles"), bim[["second", "first"]].to_numpy(object)),
        "variant_contig": ("variants", bim["chromosome"].to_numpy() - 1),
        "variant_position": ("variants", bim["position"].to_numpy()),
        "variant_id": ("variants", bim["id"].to_numpy(object)),
        "contig_id": ("contigs", np.array(["chr1", "chr2", "chr3"], object)),
        "sample_id": ("samples", np.array([f"{i:03}" for i in range(len(x))], object)),
    }
    chunks = {"call_genotype": {"chunks": (64, 10, 2)}}
    xr.Dataset(arrays).to_zarr(tmp_path / "x.vcz", zarr_format=2, encoding=chunks)
    data, bed = open_data(tmp_path / "x.vcz"), open_data(to_plink(tmp_path / "x", x))
    assert_array_equal(data, x)
    model = fit(bed, n_components=2, **AS_PLINK)
    assert_allclose(model.transform(data), model.transform(bed), atol=1e-4)


def test_selection_by_place_lists_frequency_and_missing_calls(cli):
    x = calls(gaps=0.04)
    people, names = np.arange(2, 61), np.arange(20, 300)
    Path("keep.txt").write_text("#FID IID\n" + "".join(f"f{i}\t{i:03}\n" for i in people))
    Path("pruned.in").write_text("".join(f"rs{i}\n" for i in names))
    asked = "sample=@keep.txt variant=@pruned.in chromosome=1..2 maf=0.2.. missing_share=..0.05"
    cli("fit", to_plink("x", x), "m.nc", *FLAGS, 2, "--select", *asked.split())
    x = x[people][:, names[names < 200]]
    p = np.nanmean(x, axis=0) / 2
    is_kept = (np.minimum(p, 1 - p) >= 0.2) & (np.isnan(x).mean(axis=0) <= 0.05)
    model = streampca.load("m.nc")
    assert 30 < model.components.sizes["variant"] == is_kept.sum() < 150
    assert_variances(model, svd_pca(binomial(x[:, is_kept]))[0], 1e-6)
    assert model.transform(open_data("x.bed")).shape == (61, 2)


def test_people_with_many_missing_calls_can_be_left_out(tmp_path):
    x = calls()
    x[:4, ::2] = np.nan
    select = {"sample_missing_share": slice(None, 0.1)}
    model = fit(open_data(to_plink(tmp_path / "x", x)), n_components=2, select=select, **AS_PLINK)
    assert_variances(model, svd_pca(binomial(x[4:]))[0], 1e-6)


def test_variants_on_sex_chromosomes_are_mentioned(tmp_path):
    bim = variants().replace({"chromosome": {3: 23}})
    with pytest.warns(UserWarning, match="100 variants seem to lie on sex chromosomes"):
        fit(open_data(to_plink(tmp_path / "x", calls(), bim)), n_components=2, **AS_PLINK)


@pytest.fixture
def reference(tmp_path):
    return fit(open_data(to_plink(tmp_path / "reference", calls())), n_components=2, **AS_PLINK)


def test_a_cohort_is_matched_by_id_and_alleles(reference, tmp_path):
    x, bim = calls(20, seed=1), variants()
    theirs = x.copy()
    theirs[:, :40] = 2 - x[:, :40]
    bim.loc[:39, ["first", "second"]] = ["G", "A"]
    bim.loc[40:46, "first"] = "C"
    bim.loc[100:119, "id"] = "."  # These are found by their place.
    order = np.random.default_rng(0).permutation(270)
    cohort = open_data(to_plink(tmp_path / "cohort", theirs[:, order], bim.iloc[order]))
    with pytest.warns(
        UserWarning, match="263 of .* 40 of them with swapped .* 30 are absent, and 7"
    ):
        found = reference.transform(cohort)
    x[:, 40:47] = x[:, 270:] = np.nan
    assert_allclose(found, reference.transform(open_data(to_plink(tmp_path / "x", x))), atol=1e-4)


def test_a_cohort_with_too_few_of_the_variants_is_refused(reference, tmp_path):
    cohort = open_data(to_plink(tmp_path / "cohort", calls(20)[:, :30]))
    with pytest.raises(LayoutError, match="Only 30 of the model's 300"):
        reference.transform(cohort)


def test_on_mixed_strands_a_palindromic_variant_is_a_gap(tmp_path):
    x, bim = calls(), variants()
    bim.loc[:9, "second"] = "T"
    model = fit(open_data(to_plink(tmp_path / "a", x, bim)), n_components=2, **AS_PLINK)
    bim.loc[:4, ["first", "second"]] = ["T", "A"]
    bim.loc[10:14, ["first", "second"]] = ["T", "C"]
    with pytest.warns(UserWarning, match="285 of .* 15 have other alleles or a doubtful strand"):
        model.transform(open_data(to_plink(tmp_path / "b", x, bim)))


def test_a_cohort_is_written_on_the_scale_of_its_reference(cli):
    x = calls(gaps=0)
    cli("fit", to_plink("all", x), "m.nc", *FLAGS, 2, "--scores", "all.eigenvec")
    cli("transform", "m.nc", to_plink("few", x[:9]), "few.eigenvec")
    few, everyone = (pd.read_csv(f"{x}.eigenvec", sep="\t").iloc[:9, 2:] for x in ("few", "all"))
    assert_allclose(few, everyone, atol=1e-6)


def test_a_survey_cannot_be_made_of_batches():
    batches = (x for x in [calls(gaps=0)])
    with pytest.raises(PlanError, match="top_features needs a read of all the samples"):
        fit(batches, top_features=5)


@pytest.mark.slow
def test_workers_unpack_the_calls(client, tmp_path):
    data = open_data(to_plink(tmp_path / "x", x := calls()))
    model = fit(data, n_components=2, select={"maf": slice(0.001, None)}, **AS_PLINK)
    assert_variances(model, svd_pca(binomial(x))[0], 1e-6)
