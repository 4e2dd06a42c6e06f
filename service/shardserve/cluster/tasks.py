"""Running functions on a Ray cluster whose nodes see the same files as this process."""

import contextlib
import logging
import os
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardserve import __version__
from shardserve_client.errors import DataError, RequestError, ShardserveError, UnavailableError

Item = TypeVar("Item")
Result = TypeVar("Result")

_CONNECT_SECONDS = 10
_MIN_AHEAD = 4
"""Tasks that wait are also what makes an autoscaler add nodes."""


@contextlib.contextmanager
def connect(address: str) -> Iterator["Cluster"]:
    """Joins a running cluster, and never starts one. A process that has joined stays joined.

    Meanwhile standard output goes to standard error: Ray prints its notices there, such as that of
    a node's death, and they would corrupt a command's JSON.
    """
    with contextlib.redirect_stdout(sys.stderr), _joined(address) as cluster:
        yield cluster


@contextlib.contextmanager
def _joined(address: str) -> Iterator["Cluster"]:
    if ray.is_initialized():
        yield Cluster()
        return
    if address != "auto":
        _require_listener(address)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError) as error:
        raise UnavailableError(
            f"Cannot join the Ray cluster at {address}: {_summary(error)}"
        ) from None
    try:
        cluster = Cluster()
        cluster.require_same_version()
        yield cluster
    finally:
        ray.shutdown()


def _require_listener(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme not in ("", "ray") or not parts.hostname or not parts.port:
            raise ValueError
    except ValueError:
        raise RequestError(
            f"--ray is a running cluster's HOST:PORT or ray://HOST:PORT, or auto; not {address!r}."
        ) from None
    try:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except OSError as error:
        reason = error.strerror or error
        raise UnavailableError(f"No Ray cluster responds at {address}: {reason}.") from None


class Cluster:
    """A joined Ray cluster. A task runs again if its node dies, so it must be repeatable."""

    def __init__(self) -> None:
        self._folder = Path.cwd()

    @property
    def width(self) -> int:
        """How many tasks to keep submitted."""
        return max(_MIN_AHEAD, 2 * int(ray.cluster_resources().get("CPU", 0)))

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """In order, and only a little ahead of the caller."""
        tasks = (_call.remote(self._folder, (work, item)) for item in items)
        return map(fetch, self._ahead(tasks))

    def map_streams(
        self, work: Callable[[Item], Iterator[Any]], items: Iterable[Item]
    ) -> Iterator[list[Any]]:
        """For each item, what to `fetch`. It waits in Ray's store, which spills to disk."""
        tasks = (_stream.remote(self._folder, (work, item)) for item in items)
        return map(list, self._ahead(tasks))

    def require_same_version(self) -> None:
        for node, version in self._on_every_node(_version_probe()):
            if version != __version__:
                has = f"Shardserve {version}" if version else "no Shardserve"
                raise RequestError(f"The Ray node {node} has {has}, and needs {__version__}.")

    def require_visible(self, paths: Sequence[Path]) -> None:
        wanted = [path.absolute() for path in paths]
        for node, missing in self._on_every_node(lambda: [p for p in wanted if not p.exists()]):
            if missing:
                raise DataError(
                    f"The Ray node {node} cannot see {missing[0]}; every node needs the data at "
                    "the same path.",
                    "unreadable",
                )

    def _on_every_node(self, work: Callable[[], Result]) -> list[tuple[str, Result]]:
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        tasks = [
            ray.remote(work)
            .options(
                num_cpus=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True),
            )
            .remote()
            for node in nodes
        ]
        return [(n["NodeManagerAddress"], fetch(t)) for n, t in zip(nodes, tasks, strict=True)]

    def _ahead(self, tasks: Iterator[Any]) -> Iterator[Any]:
        pending: deque[Any] = deque()
        width = self.width
        for number, task in enumerate(tasks, 1):
            pending.append(task)
            if number % width == 0:  # The cluster may have grown.
                width = self.width
            while len(pending) >= width:
                yield pending.popleft()
        while pending:
            yield pending.popleft()


def fetch(reference: Any) -> Any:
    """A task's result; or its error, as it would have been raised here."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ShardserveError):
            raise error.cause from None
        raise ShardserveError(f"A task failed on the Ray cluster: {error.cause!r}.") from error
    except ray.exceptions.RayError as error:
        raise UnavailableError(f"The Ray cluster failed: {_summary(error)}") from error


def _summary(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def _version_probe() -> Callable[[], str | None]:
    def version() -> str | None:  # A nested function is sent whole, and needs no import to run.
        try:
            import shardserve
        except ImportError:
            return None
        return shardserve.__version__

    return version


def _working_in(folder: Path) -> contextlib.AbstractContextManager[None]:
    """A relative path must mean what it does to the caller, or nothing."""
    return contextlib.chdir(folder if folder.is_dir() else os.sep)


# The work and its item come as one argument, so that what they share is still shared.
def _call_here(folder: Path, job: tuple[Callable[[Any], Any], Any]) -> Any:
    with _working_in(folder):
        return job[0](job[1])


def _stream_here(folder: Path, job: tuple[Callable[[Any], Iterator[Any]], Any]) -> Iterator[Any]:
    with _working_in(folder):
        yield from job[0](job[1])


_call = ray.remote(scheduling_strategy="SPREAD")(_call_here)
_stream = ray.remote(scheduling_strategy="SPREAD")(_stream_here)
