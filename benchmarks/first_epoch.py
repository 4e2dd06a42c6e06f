"""The first epoch of images alone, with each round's peers timed straight after it."""

from collections import defaultdict
from statistics import median

from harness import Options, measure, print_table, serving
from throughput import PEERS, peer_rates


def compare(name: str, options: Options) -> list[str]:
    ratios = defaultdict(list)
    for _ in range(options.rounds):
        with serving(options.data / name) as server:
            ours = measure("images.py", "shardserve", server.url, name, 0.1)["first"]
        for peer, rate in peer_rates(name, options, with_dali=name == "jpeg").items():
            ratios[peer].append(ours / rate)
    spans = [ratios[peer] for peer in PEERS]
    return [
        name,
        *(f"**{median(r):.2f}x** ({min(r):.2f} to {max(r):.2f})" if r else "" for r in spans),
    ]


def run(options: Options) -> None:
    print_table(
        "Shardserve's first epoch over each peer: the median of the rounds, and their range",
        ("Workload", *PEERS),
        (compare(name, options) for name in options.choose(("jpeg", "video"))),
    )
