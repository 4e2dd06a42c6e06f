"""Records a second over HTTP, beside tf.data and DALI."""

from collections import defaultdict
from statistics import median

from harness import Options, measure, print_table, serving

WORKLOADS = ("clicks", "clicks_gzip", "tokens", "wide", "cifar")
DALI_WORKLOADS = ("clicks", "cifar")
PEERS = ("tf.data service", "tf.data", "DALI")


def peer_rates(name: str, options: Options, with_dali: bool) -> dict[str, float]:
    arguments = (options.data, name, "--seconds", options.seconds)
    results = [
        measure("tfdata_peer.py", *arguments, "--service"),
        measure("tfdata_peer.py", *arguments),
    ]
    if with_dali and options.dali_python:
        results.append(measure("dali_peer.py", *arguments, python=options.dali_python))
    return {result["peer"]: result["records_per_s"] for result in results}


def compare(name: str, options: Options) -> list[str]:
    rates, memory = defaultdict(list), 0
    for _ in range(options.rounds):
        with serving(options.data / name) as server:
            ours = measure("read_shardserve.py", server.url, name, "--seconds", options.seconds)
        memory = max(memory, server.peak_memory)
        rates["Shardserve"].append(ours["records_per_s"])
        socket = measure("bare_socket.py", options.seconds)
        rates["wire"].append(ours["bytes_per_s"])
        rates["socket"].append(socket["bytes_per_s"])
        for peer, rate in peer_rates(name, options, name in DALI_WORKLOADS).items():
            rates[peer].append(rate)
    rate = median(rates["Shardserve"])
    peers = [median(rates[peer]) if rates[peer] else None for peer in PEERS]
    cells = [f"{peer:,.0f} (**{rate / peer:.1f}x**)" if peer else "" for peer in peers]
    wire, socket = median(rates["wire"]), median(rates["socket"])
    share = f"{wire / 1e9:.2f} of {socket / 1e9:.1f} GB/s (**{wire / socket:.0%}**)"
    return [name, f"{rate:,.0f}", *cells, share, f"{memory / 1e6:.0f} MB"]


def run(options: Options) -> None:
    print_table(
        "Records a second, and Shardserve's ratio to each peer",
        ("Workload", "Shardserve", *PEERS, "Share of a bare socket", "Server memory"),
        (compare(name, options) for name in options.choose(WORKLOADS)),
    )
