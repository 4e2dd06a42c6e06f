"""One replica under Ray Serve beside `shardserve serve`, with the CPU seconds of each process.

Ray listens on every address and asks cloud metadata services about its machine, so both servers
run in a network namespace with only loopback. Their processes end with their process namespace.
"""

import argparse
import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil

import network
import shardserve_client as ss
from harness import Options, environment, measure, print_table, ratio, serving, warm
from read_shardserve import DECODED, WORKLOADS, Reading, epochs_of, read_for, warm_up

NAMES = ("clicks", "cifar", "jpeg")
ROLES = {
    "server": ("shardserve serve", "ray::ServeReplica"),
    "proxy": ("ray::ProxyActor", "haproxy"),
}
"""Parts of their command lines. Any other process is the rest of Ray."""
COLUMNS = ("server", "proxy", "rest", "client")


def cpu_by_role() -> Counter[str]:
    """Of every process in the namespace."""
    seconds: Counter[str] = Counter()
    for process in psutil.process_iter(["cmdline", "cpu_times"]):
        command = " ".join((process.info["cmdline"] or [])[:4])
        roles = (role for role, marks in ROLES.items() if any(mark in command for mark in marks))
        role = "client" if process.pid == os.getpid() else next(roles, "rest")
        seconds[role] += sum(process.info["cpu_times"][:2])
    return seconds


def timed(read: Callable[[], int]) -> Reading:
    """The rate of what `read` counts, and each role's CPU seconds for a million."""
    before, began = cpu_by_role(), time.perf_counter()
    count = read()
    rate, used = count / (time.perf_counter() - began), cpu_by_role() - before
    return {"rate": rate, **{role: used[role] / count * 1e6 for role in COLUMNS}}


def read_workload(url: str, name: str, seconds: float) -> dict[str, Reading]:
    readings = {}
    with ss.Client(url) as client:
        dataset = client.dataset(name)

        def read_epoch(epoch: int) -> int:
            return sum(len(batch["id"]) for batch in dataset.batches(*WORKLOADS[name], epoch=epoch))

        if name in DECODED:
            readings["first"] = timed(partial(read_epoch, 0))
            readings["second"] = timed(partial(read_epoch, 1))
        with dataset.batches(*WORKLOADS[name], epoch=2, epochs=None) as stream:
            warm_up(stream)
            readings["later"] = timed(partial(read_for, stream, seconds))
    return readings


@contextlib.contextmanager
def serving_alone(folders: list[Path]) -> Iterator[str]:
    with serving(*folders, "--workers", 1) as server:
        server.wait_until_idle()
        yield server.url


@contextlib.contextmanager
def serving_on_ray(folders: list[Path]) -> Iterator[str]:
    """A cluster of one node, whose one replica has the threads that `shardserve serve` would."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32)
    )
    import ray  # It reads those variables as it is imported.
    from ray import serve

    from shardserve.cluster import application
    from shardserve.settings import load_settings

    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        threads = load_settings().threads
        settings = {"paths": list(map(str, folders)), "cache_dir": f"{folder}/cache"}
        settings |= {"no_auth": True, "threads": threads, "deployment": {"num_replicas": 1}}
        ray.init(
            "local",
            num_cpus=threads,
            object_store_memory=1 << 30,
            include_dashboard=False,
            log_to_driver=False,
            _temp_dir=folder,
        )
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": 8000})
            serve.run(application(settings))
            yield "http://127.0.0.1:8000"
        finally:
            ray.shutdown()


def one_round(folders: list[Path], seconds: float) -> dict[str, Any]:
    """Each host's readings of each workload. Every workload has a new client."""
    if os.getpid() != 1 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("This needs namespaces of its own: run it as `run.py ray_serve`.")
    network.configure("ip", "link", "set", "lo", "up")
    found: dict[str, Any] = {}
    for host, start in {"alone": serving_alone, "ray": serving_on_ray}.items():
        with start(folders) as url:
            for folder in folders:
                warm(folder)
                read = measure("ray_serve.py", folder, "--url", url, "--seconds", seconds)
                found.setdefault(folder.name, {})[host] = read["readings"]
    return found


def in_namespaces(folders: list[Path], seconds: float) -> dict[str, Any]:
    unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    command = [*unshare, sys.executable, __file__, *map(str, folders), "--seconds", str(seconds)]
    child = subprocess.run(command, capture_output=True, text=True, env=environment(None))
    if child.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{child.stderr}")
    return json.loads(child.stdout.splitlines()[-1])


def rows(name: str, rounds: list[dict[str, Any]]) -> Iterator[list[str]]:
    for epoch, label in epochs_of(name).items():
        alone, on_ray = ([r[name][host][epoch] for r in rounds] for host in ("alone", "ray"))
        rates = [[reading["rate"] for reading in host] for host in (on_ray, alone)]
        yield [
            label,
            f"{median(rates[1]):,.0f}",
            f"{median(rates[0]):,.0f}: {ratio(*rates)}",
            *(f"{median(r[role] for r in alone):,.2f}" for role in ("server", "client")),
            *(f"{median(r[role] for r in on_ray):,.2f}" for role in COLUMNS),
        ]


def run(options: Options) -> None:
    if not (names := options.choose(NAMES)):
        return
    folders = list(map(options.folder, names))
    rounds = options.repeat("ray_serve", partial(in_namespaces, folders, options.seconds))
    alone = ("Server CPU", "Its client")
    on_ray = ("Replica CPU", "Proxy", "Rest of Ray", "Their client")
    print_table(
        "Records a second, and Ray Serve's share of the rate; CPU seconds for a million",
        ("Workload", "`shardserve serve`", "Ray Serve", *alone, *on_ray),
        (row for name in names for row in rows(name, rounds)),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--url", help="be the client of this server, for the first folder")
    parser.add_argument("--seconds", type=float, default=5)
    args = parser.parse_args()
    if args.url:
        print(json.dumps({"readings": read_workload(args.url, args.folders[0].name, args.seconds)}))
    else:
        print(json.dumps(one_round(args.folders, args.seconds)))
