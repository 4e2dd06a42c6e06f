"""Run Shardserve and its peers on the same data, and print the ratios. Use a quiet machine."""

import argparse
import importlib
import importlib.util
import sys
from pathlib import Path

from harness import HERE, Options

USUAL_SUITES = (
    "throughput", "indexing", "images", "training", "writing", "inspection", "cold", "concurrency"
)  # fmt: skip
LONG_SUITES = ("first_epoch", "scale", "soak")
SUITES = USUAL_SUITES + LONG_SUITES


def has_dali() -> bool:
    return all(map(importlib.util.find_spec, ["nvidia", "nvidia.dali"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"of {', '.join(USUAL_SUITES)}; and, only if named, {' and '.join(LONG_SUITES)}",
    )
    parser.add_argument("--only", nargs="+", default=[], metavar="WORKLOAD")
    parser.add_argument("--data", type=Path, default=HERE / "data", help="written if absent")
    parser.add_argument("--seconds", type=float, default=5, help="of each timed span")
    parser.add_argument("--rounds", type=int, default=1, help="whose median is shown")
    parser.add_argument(
        "--dali-python",
        default=sys.executable if has_dali() else None,
        help="an interpreter that has DALI, which is left out if there is none",
    )
    args = parser.parse_args()
    for unknown in set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown!r}")
    args.data.mkdir(parents=True, exist_ok=True)
    options = Options(args.data.resolve(), args.seconds, args.rounds, args.only, args.dali_python)
    for suite in args.suites or USUAL_SUITES:
        importlib.import_module(suite).run(options)
