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
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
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
    dali_python: str | None

    def wants(self, name: str) -> bool:
        return not self.only or name in self.only

    def choose(self, workloads: Iterable[str]) -> list[str]:
        """Those that were asked for, written first if they are not there yet."""
        chosen = list(filter(self.wants, workloads))
        self.require(chosen)
        return chosen

    def require(self, workloads: Iterable[str]) -> None:
        if missing := [name for name in workloads if not (self.data / name).is_dir()]:
            with tempfile.TemporaryDirectory(dir=self.data) as partial:
                command = [sys.executable, HERE / "workloads.py", partial, *missing]
                subprocess.run(command, check=True, stdout=sys.stderr)
                for name in missing:
                    Path(partial, name).rename(self.data / name)


def measure(script: str, *arguments: object, python: str = sys.executable) -> dict[str, Any]:
    """Run a script of this folder, and parse the JSON on its last line."""
    command = [python, str(HERE / script), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


@dataclass
class Server:
    url: str
    process: psutil.Process
    peak_memory: int = 0
    """Resident bytes, mapped files aside."""

    def own_memory(self) -> int:
        memory = self.process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def wait_until_ready(self) -> None:
        with httpx.Client(base_url=self.url, timeout=None, trust_env=False) as http:
            while http.get("/readyz").status_code != 200:
                time.sleep(0.1)


@contextlib.contextmanager
def serving(*arguments: object) -> Iterator[Server]:
    """A server with default settings and an empty cache, in a process of its own."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SHARDSERVE_")}
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "shardserve", "serve", *map(str, arguments)]
        command += ["--port", "0", "--cache-dir", cache]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as child:
            urls = (found[0] for line in child.stderr if (found := re.search(r"http://\S+", line)))
            server, stop = Server(next(urls), psutil.Process(child.pid)), threading.Event()

            def watch_memory() -> None:
                while not stop.wait(0.05):
                    own = server.own_memory()
                    server.peak_memory = max(server.peak_memory, own)

            watcher = threading.Thread(target=watch_memory)
            watcher.start()
            try:
                yield server
            finally:
                stop.set()
                watcher.join()
                child.terminate()


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """As Markdown, a row at a time as each is measured."""
    print(f"\n{title}\n\n| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
