"""Genotypes beside plink2, raw counts beside scanpy, and both at ten times the size."""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from bench.archives import made
from bench.measure import Bench, Run

VARIANTS, GENES, TIMES = 65_536, 20_000, 10
OPTIONS: dict[str, dict[str, Any]] = {
    "biobank": {"n_components": 10, "standardize": "binomial", "missing": "fill_mean"},
    "atlas": {
        "n_components": 50,
        "preprocess": ["normalize_total", "log1p"],
        "top_features": 2000,
        "standardize": True,
    },
}


def _biobank(folder: Path, shrink: int) -> None:
    """Admixed people, with 0.2% of calls missing. The large set has each of them ten times."""
    rng, people = np.random.default_rng(3), 8192 // shrink
    origins = rng.dirichlet(np.geomspace(0.3, 0.08, 12), people).T.astype("f4")
    with (folder / "small.bed").open("wb") as small, (folder / "large.bed").open("wb") as large:
        for file in (small, large):
            file.write(b"\x6c\x1b\x01")
        for _ in range(VARIANTS // 1024):
            p = (
                rng.normal(rng.uniform(0.25, 0.75, (1024, 1)), 0.08, (1024, 12)).astype("f4")
                @ origins
            )
            u = rng.random(p.shape, "f4")
            codes = (u > p * p) * np.uint8(2) + (u > p * (2 - p))
            codes.flat[rng.integers(codes.size, size=codes.size // 500)] = 1
            packed = codes[:, ::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6
            small.write(packed.tobytes())
            large.write(np.tile(packed, TIMES).tobytes())
    for stem, count in (("small", people), ("large", TIMES * people)):
        (folder / f"{stem}.fam").write_text("".join(f"0 id{i} 0 0 0 -9\n" for i in range(count)))
        rows = (f"1 rs{i} 0 {i + 1} C T\n" for i in range(VARIANTS))
        (folder / f"{stem}.bim").write_text("".join(rows))


def _atlas(folder: Path, shrink: int) -> None:
    """Cells of 64 types, with 900 counts each. The large set is the same lane ten times."""
    import anndata

    rng, cells, depth = np.random.default_rng(3), 1024 // shrink, 900
    usual, blocks = rng.normal(0, 1.5, GENES), []
    for strength in np.geomspace(1.2, 0.3, 64):
        rates = np.exp(usual + strength * rng.standard_normal(GENES))
        genes = rng.choice(GENES, cells * depth, p=rates / rates.sum())
        places = (np.arange(cells).repeat(depth), genes)
        blocks.append(scipy.sparse.csr_matrix((np.ones(len(genes), "f4"), places), (cells, GENES)))
    anndata.AnnData(scipy.sparse.vstack(blocks)).write_h5ad(folder / "small.h5ad")
    for lane in range(TIMES):
        shutil.copyfile(folder / "small.h5ad", folder / f"large{lane}.h5ad")


def streampca(folder: Path, size: str, **options: Any) -> Run:
    from streampca import fit, open_data

    pattern = folder / f"{size}*.{'bed' if folder.name == 'biobank' else 'h5ad'}"
    options |= OPTIONS[folder.name]
    return lambda: fit(open_data(pattern), **options).explained_variance.values


def plink2(folder: Path) -> Run:
    def run() -> Any:
        with tempfile.TemporaryDirectory() as out:
            words = ["plink2", "--bfile", folder / "small", "--pca", "approx", "--memory", "8000"]
            subprocess.run([*words, "--out", f"{out}/pca"], check=True, capture_output=True)
            people = (folder / "small.fam").read_text().count("\n")
            return np.loadtxt(f"{out}/pca.eigenval") * VARIANTS / (people - 1)

    return run


def scanpy(folder: Path) -> Run:
    import scanpy

    def run() -> Any:
        cells = scanpy.read_h5ad(folder / "small.h5ad")
        scanpy.pp.normalize_total(cells, target_sum=1e4)
        scanpy.pp.log1p(cells)
        scanpy.pp.highly_variable_genes(cells, n_top_genes=2000, subset=True)
        scanpy.pp.scale(cells)
        scanpy.pp.pca(cells, 50, svd_solver="covariance_eigh")
        return cells.uns["pca"]["variance"]

    return run


def biology_suite(bench: Bench) -> None:
    """The error of each tool is its distance from streampca."""
    for name, make, peer in (("biobank", _biobank, plink2), ("atlas", _atlas, scanpy)):
        folder = made(bench, name, make)
        ours = partial(streampca, folder, "small")
        truth = getattr(bench.once(ours), "value", None)
        bench.compare(name, {"streampca": ours, peer.__name__: partial(peer, folder)}, truth)
        sizes = {x: partial(streampca, folder, x, memory_limit="1GiB") for x in ("small", "large")}
        bench.compare(f"{name}, and ten times as many samples, under a limit of 1 GiB", sizes)
