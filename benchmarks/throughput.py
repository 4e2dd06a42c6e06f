"""Records a second over HTTP with default settings, with the peers timed straight after."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from harness import Options, measure, print_table, ratio
from read_shardserve import WORKLOADS, epochs_of, time_shardserve

# name: (heading, script and flags, workloads)
PEERS = {
    "service": ("tf.data service", ("tfdata_peer.py", "--service"), tuple(WORKLOADS)),
    "tfdata": ("tf.data in process", ("tfdata_peer.py",), tuple(WORKLOADS)),
    "dali": ("DALI", ("dali_peer.py",), ("clicks", "cifar", "jpeg")),
    "grain": ("Grain", ("python_peer.py", "--loader", "grain"), ("clicks", "jpeg")),
    "tfrecord": ("tfrecord", ("python_peer.py", "--loader", "tfrecord"), ("clicks", "jpeg")),
}


def time_peer(peer: str, name: str, options: Options, *flags: str) -> dict[str, Any]:
    script, *own_flags = PEERS[peer][1]
    arguments = (options.data, name, "--seconds", options.seconds, *own_flags, *flags)
    python = {"python": options.dali_python} if peer == "dali" else {}
    return measure(script, *arguments, **python)


def compare(name: str, options: Options, peer_flags: Sequence[str]) -> Iterator[list[str]]:
    peers = [peer for peer in options.peers if name in PEERS[peer][2]]
    rounds = options.repeat(
        name,
        lambda: {
            "shardserve": time_shardserve(name, options),
            **{peer: time_peer(peer, name, options, *peer_flags) for peer in peers},
        },
    )
    theirs = {peer: [r[peer]["records_per_s"] for r in rounds] for peer in peers}
    for epoch, label in epochs_of(name).items():
        ours, *cpu = (
            [r["shardserve"][epoch][key] for r in rounds]
            for key in ("rate", "server_cpu", "client_cpu")
        )
        cells = {peer: f"{median(r):,.0f}: {ratio(ours, r)}" for peer, r in theirs.items()}
        yield [
            label,
            f"{median(ours):,.0f}",
            *(cells.get(peer, "") for peer in options.peers),
            *(f"{median(seconds):,.2f}" for seconds in cpu),
            f"{max(r['shardserve']['memory'] for r in rounds) / 1e6:.0f} MB",
        ]


def report(title: str, names: list[str], options: Options, peer_flags: Sequence[str] = ()) -> None:
    peers = (PEERS[peer][0] for peer in options.peers)
    print_table(
        f"{title}; the median ratio to each peer, and its range; CPU seconds for a million",
        ("Workload", "Shardserve", *peers, "Server CPU", "Client CPU", "Largest process"),
        (row for name in names for row in compare(name, options, peer_flags)),
    )


def run(options: Options) -> None:
    report("Records a second", options.choose(WORKLOADS), options)
