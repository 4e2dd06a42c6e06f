"""What the benchmarks share: data, servers, child processes and tables."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Options:
    data: Path
    seconds: float
    rounds: int
    only: Sequence[str]
    peers: Sequence[str]
    dali_python: str
    against: Path | None

    def wants(self, name: str) -> bool:
        return not self.only or name in self.only

    def folder(self, workload: str) -> Path:
        return self.data / dataset_of(workload)

    def choose(self, workloads: Iterable[str]) -> list[str]:
        """Those that were asked for, written first if they are not there yet."""
        chosen = list(filter(self.wants, workloads))
        self.require(chosen)
        return chosen

    def require(self, workloads: Iterable[str]) -> None:
        if missing := {dataset_of(name) for name in workloads if not self.folder(name).is_dir()}:
            with tempfile.TemporaryDirectory(dir=self.data) as partial:
                command = [sys.executable, HERE / "workloads.py", partial, *missing]
                subprocess.run(command, check=True, stdout=sys.stderr)
                for name in missing:
                    Path(partial, name).rename(self.data / name)

    def repeat(self, label: str, one_round: Callable[[], dict[str, Any]]) -> list[dict[str, Any]]:
        """Each round's results, which also go to stderr as JSON lines."""
        rounds = []
        for number in range(self.rounds):
            rounds.append(one_round())
            line = json.dumps({"label": label, "round": number, **rounds[-1]})
            print(line, file=sys.stderr, flush=True)
        return rounds


def dataset_of(workload: str) -> str:
    return workload.removesuffix("_train")


def warm(folder: Path) -> None:
    """Read the files into the page cache."""
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, folder.iterdir()):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def environment(checkout: Path | None) -> dict[str, str]:
    """A child's: Shardserve's default settings, and its code from `checkout` if there is one."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith("SHARDSERVE_")}
    if checkout:
        variables["PYTHONPATH"] = f"{checkout / 'service'}{os.pathsep}{checkout / 'client'}"
    return variables


class ProcessTree:
    """A process and its descendants, and what they use. Own memory is resident and not mapped."""

    def __init__(self, pid: int) -> None:
        self.process = psutil.Process(pid)
        self.peak_memory = 0
        """Of the largest process."""
        self.peak_total_memory = 0

    def members(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def cpu_seconds(self) -> float:
        return sum(_each(self.members(), lambda process: sum(process.cpu_times()[:4])))

    def read_bytes(self) -> int:
        return sum(_each(self.members(), lambda process: process.io_counters().read_bytes))

    def own_memory(self) -> int:
        return sum(_each(self.members(), _own_memory))

    @contextlib.contextmanager
    def watching_memory(self) -> Iterator[None]:
        stop = threading.Event()

        def watch() -> None:
            while not stop.is_set():
                members = self.members()  # Listing them is too slow to do for each sample.
                for _ in range(10):
                    sizes = list(_each(members, _own_memory))
                    self.peak_memory = max([self.peak_memory, *sizes])
                    self.peak_total_memory = max(self.peak_total_memory, sum(sizes))
                    stop.wait(0.05)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            stop.set()
            watcher.join()


def _each(processes: list[psutil.Process], read: Callable[[psutil.Process], Any]) -> Iterator[Any]:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield read(process)


def _own_memory(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def measure(
    script: str, *arguments: object, python: str = sys.executable, checkout: Path | None = None
) -> dict[str, Any]:
    """Run a script of this folder: the JSON on its last line, and its processes' peak memory."""
    command = [python, str(HERE / script), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=environment(checkout), **pipes) as child:
        tree = ProcessTree(child.pid)
        with tree.watching_memory():
            output, errors = child.communicate()
    if child.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{errors}")
    return {"total_memory": tree.peak_total_memory, **json.loads(output.splitlines()[-1])}


class Server(ProcessTree):
    def __init__(self, pid: int, url: str) -> None:
        super().__init__(pid)
        self.url = url

    def wait_until_ready(self) -> None:
        with httpx.Client(base_url=self.url, timeout=None, trust_env=False) as http:
            while http.get("/readyz").status_code != 200:
                time.sleep(0.1)

    def wait_until_idle(self) -> None:
        """One worker can be ready while the others still start."""
        self.wait_until_ready()
        before = -1.0
        while (now := self.cpu_seconds()) - before > 0.015:
            before = now
            time.sleep(0.2)


@contextlib.contextmanager
def serving(*arguments: object, checkout: Path | None = None) -> Iterator[Server]:
    """A server with default settings and an empty cache, in a process of its own."""
    with tempfile.TemporaryDirectory() as cache, tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", "shardserve", "serve", *map(str, arguments)]
        command += ["--port", "0", "--cache-dir", cache]
        with subprocess.Popen(command, stderr=log, env=environment(checkout)) as child:
            try:
                while not (url := re.search(r"http://\S+(?=\s)", Path(log.name).read_text())):
                    if child.poll() is not None:
                        raise SystemExit(f"The server failed:\n{Path(log.name).read_text()}")
                    time.sleep(0.05)
                server = Server(child.pid, url[0])
                with server.watching_memory():
                    yield server
            finally:
                child.terminate()


def ratio(ours: Iterable[float], theirs: Iterable[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"**{median(ratios):.2f}x**{spread}"


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """As Markdown, a row at a time as each is measured."""
    print(f"\n{title}\n\n| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
