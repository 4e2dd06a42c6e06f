"""The GIL share: the time for which one server process holds the GIL, over its CPU time.

One over the share is the most cores that the process can use. py-spy needs leave to trace it.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import shardserve_client as ss
from harness import Options, dataset_of, print_table, serving, warm
from read_shardserve import WORKLOADS, warm_up

SERVER_FLAGS = {
    "clicks": (),
    "wide": (),
    "cifar": (),
    "cifar_train": (),
    "jpeg_train": ("--decode-cache", 0),
}
SAMPLES_A_SECOND = 200


def sample(name: str, options: Options) -> dict[str, float]:
    warm(options.folder(name))
    seconds = max(1, round(options.seconds))
    with (
        serving(options.folder(name), "--workers", 1, *SERVER_FLAGS[name]) as server,
        ss.Client(server.url) as client,
        client.dataset(dataset_of(name)).batches(*WORKLOADS[name], epochs=None) as stream,
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryFile("w+") as log,
    ):
        warm_up(stream)
        command = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking"]
        command += ["--pid", server.process.pid, "--rate", SAMPLES_A_SECOND, "--duration", seconds]
        command += ["--format", "raw", "--output", Path(scratch, "stacks")]
        records, cpu, began = 0, server.cpu_seconds(), time.perf_counter()
        with subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as spy:
            while spy.poll() is None:
                records += len(next(stream)["id"])
        elapsed = time.perf_counter() - began
        cores = (server.cpu_seconds() - cpu) / elapsed
        log.seek(0)
        if not (counts := re.search(r"Samples: (\d+) Errors: (\d+)", report := log.read())):
            raise SystemExit(f"py-spy failed:\n{report}")
    # py-spy's start is not sampled, so each count is taken as a share of the time first.
    held, failed = (int(count) / (SAMPLES_A_SECOND * seconds) for count in counts.groups())
    return {
        "share": held / cores,
        "share_with_failed": (held + failed) / cores,
        "gil_seconds": held * elapsed / records * 1e6,
        "cores": cores,
        "samples": int(counts[1]),
    }


def compare(name: str, options: Options) -> list[str]:
    rounds = options.repeat(name, lambda: sample(name, options))
    middle = {key: median(r[key] for r in rounds) for key in rounds[0]}
    shares = [r["share"] for r in rounds]
    return [
        f"{name}, no cache" if SERVER_FLAGS[name] else name,
        f"**{middle['share']:.1%}** ({min(shares):.1%} to {max(shares):.1%})",
        f"{middle['share_with_failed']:.1%}",
        f"{middle['gil_seconds']:,.2f}",
    ]


def run(options: Options) -> None:
    print_table(
        "The GIL in one server process: the median of the rounds, and their range",
        ("Workload", "Share of CPU time", "If failed samples held it", "Seconds for a million"),
        (compare(name, options) for name in options.choose(SERVER_FLAGS)),
    )
