"""Measure speed and memory, as ratios taken side by side in one run.

    pip install ".[bench]"
    python scripts/benchmark.py fit --chart docs/images/benchmark.png
    python scripts/benchmark.py jobs --chart docs/images/jobs.png
    python scripts/benchmark.py buckets --chart docs/images/buckets.png
    python scripts/benchmark.py transform anomalies options formats csv sparse series batches
    python scripts/benchmark.py memory limits choices planning cluster cold
    python scripts/benchmark.py methods calibration scaling traffic gil
    python scripts/benchmark.py against --checkout ../another-commit

Linux only. Run nothing else meanwhile. The data takes about 25 GB in --folder.
"""

import argparse
import tempfile
from pathlib import Path

from bench import (
    biology,
    choices,
    cold,
    distant,
    features,
    fits,
    gil,
    jobs,
    limits,
    methods,
    scale,
    scaling,
    studies,
    tables,
)
from bench.calibration import suites as calibration
from bench.measure import Bench
from bench.workloads import WORKLOADS

SUITES = {
    "fit": fits.fit_suite,
    "jobs": jobs.jobs_suite,
    "biology": biology.biology_suite,
    "decompositions": studies.decompositions_suite,
    "groups": studies.groups_suite,
    "buckets": distant.buckets_suite,
    "cold": cold.cold_suite,
    "batches": jobs.batches_suite,
    "transform": features.transform_suite,
    "anomalies": features.anomalies_suite,
    "options": features.options_suite,
    "formats": features.formats_suite,
    "csv": tables.csv_suite,
    "sparse": features.sparse_suite,
    "series": features.series_suite,
    "methods": methods.methods_suite,
    **calibration.SUITES,
    "memory": scale.memory_suite,
    "limits": limits.limits_suite,
    "against": fits.against_suite,
    "choices": choices.choices_suite,
    "planning": scale.planning_suite,
    "cluster": scale.cluster_suite,
    "scaling": scaling.scaling_suite,
    "traffic": scaling.traffic_suite,
    "gil": gil.gil_suite,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="interleaved; the best time counts")
    parser.add_argument("--limit", type=float, default=90, help="seconds allowed for one run")
    parser.add_argument(
        "--folder", type=Path, default=Path(tempfile.gettempdir(), "streampca-benchmark")
    )
    parser.add_argument(
        "--chart", type=Path, help="draw the fit, jobs or buckets suite to this file"
    )
    parser.add_argument("--checkout", type=Path, help="another commit, for the against suite")
    parser.add_argument("--shrink", type=int, default=1, help="divide samples or trials by this")
    parser.add_argument("--latency", type=float, default=0.05, help="seconds, for the buckets")
    arguments = vars(parser.parse_args())
    suites = arguments.pop("suites")
    bench = Bench(**arguments)
    bench.folder.mkdir(parents=True, exist_ok=True)
    for name in suites:
        SUITES[name](bench)


if __name__ == "__main__":
    main()
