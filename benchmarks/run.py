"""Run Shardserve and its peers on the same data, and print the ratios. Use a quiet machine."""

import argparse
import importlib
import sys
from pathlib import Path

import network
from harness import HERE, Options
from throughput import PEERS

USUAL_SUITES = (
    "throughput", "indexing", "training", "writing", "inspection", "cold", "concurrency"
)  # fmt: skip
OTHER_SUITES = ("gil", "slow_link", "pipelines", "against", "scale", "soak", "ray_serve", "store")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"of {', '.join(USUAL_SUITES)}; and, only if named, {', '.join(OTHER_SUITES)}",
    )
    parser.add_argument("--only", nargs="+", default=[], metavar="WORKLOAD")
    parser.add_argument("--data", type=Path, default=HERE / "data", help="written if absent")
    parser.add_argument("--seconds", type=float, default=5, help="of each timed span")
    parser.add_argument("--rounds", type=int, default=1, help="whose median is shown")
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=["service"], help="service, unless named"
    )
    parser.add_argument("--dali-python", default=sys.executable, help="an interpreter with DALI")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="for the against suite")
    args = parser.parse_args()
    suites = args.suites or USUAL_SUITES
    for unknown in set(suites) - {*USUAL_SUITES, *OTHER_SUITES}:
        parser.error(f"there is no suite {unknown!r}")
    if "against" in suites and not (args.against and (args.against / "service").is_dir()):
        parser.error("the against suite needs --against, with a checkout of Shardserve")
    if "slow_link" in suites or (
        "service" in args.peers and {"throughput", "pipelines"} & {*suites}
    ):
        network.isolate()
    args.data.mkdir(parents=True, exist_ok=True)
    options = Options(
        data=args.data.resolve(),
        seconds=args.seconds,
        rounds=args.rounds,
        only=args.only,
        peers=args.peers,
        dali_python=args.dali_python,
        against=args.against and args.against.resolve(),
    )
    for suite in suites:
        importlib.import_module(suite).run(options)
