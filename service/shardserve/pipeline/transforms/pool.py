"""The pool of worker processes that have loaded the same transforms.

A task keeps its turn on the executor while a worker runs its call, so `--threads` bounds both. A
call that is overdue gives up its turn, and its worker is replaced, so a hang delays nobody else.
Workers are new interpreters: they share no locks with this one, and never import its `__main__`.
"""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from functools import lru_cache
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any, NamedTuple

from shardserve.execution.executor import executor
from shardserve_client.errors import RequestError, ShardserveError

from .call import Call, Failure, Result
from .definition import Definition

_OVERDUE_SECONDS = 1.0
_POLL_SECONDS = 0.005
_IN_WORKER = "_SHARDSERVE_TRANSFORM_WORKER"
_DEFAULTS = {
    "PYTHONHASHSEED": "0",  # Or `hash` and the order of sets would differ between workers.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1"),
}

logger = logging.getLogger("shardserve")


class Transform(NamedTuple):
    """A loaded transform."""

    definition: Definition
    pool: "Pool"


Transforms = Mapping[str, Transform]


def load_transforms(targets: Iterable[str]) -> dict[str, Transform]:
    """The transforms in those files and modules, by name."""
    if not (sources := dict.fromkeys(map(_anchored, targets))):
        return {}
    if _IN_WORKER in os.environ:
        raise RequestError(
            "a file of transforms cannot itself load transforms as it is imported. Put the rest of "
            'it under `if __name__ == "__main__":`, or move the functions to a file of their own'
        )
    pool = Pool(uuid.uuid4().hex, sources, [])
    return {definition["name"]: Transform(definition, pool) for definition in pool.load()}


def _anchored(target: str) -> str:
    is_file = target.endswith(".py") or os.sep in target
    return str(Path(target).expanduser().absolute()) if is_file else target


class _Worker:
    """A worker process, with this end of its pipes."""

    def __init__(self, sources: Mapping[str, str | None]) -> None:
        self.has_loaded = self.is_overdue = False
        self.is_idle = True
        self.connection, theirs = Pipe()
        self._progress, progress = Pipe(duplex=False)
        lifeline, self._lifeline = Pipe(duplex=False)
        self._rows_begun = 0
        path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
        with theirs, progress, lifeline:
            passed = [pipe.fileno() for pipe in (theirs, progress, lifeline)]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", f"{__package__}.worker", *map(str, passed)],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                env={**_DEFAULTS, **os.environ, "PYTHONPATH": path, _IN_WORKER: "1"},
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )
        with contextlib.suppress(OSError):
            self.connection.send(sources)

    def receive_definitions(self) -> tuple[list[Definition], dict[str, str | None]]:
        try:
            found, detail = self.connection.recv()
        except (EOFError, OSError):
            raise RequestError(f"The process that loads transforms {self.ending()}.") from None
        if isinstance(found, str):
            if detail:
                logger.error("%s\n%s", found, detail.rstrip())
            raise RequestError(found)
        self.has_loaded = True
        return found, detail

    def send(self, call: Call) -> None:
        self._rows_begun = 0
        self.connection.send_bytes(pickle.dumps(call, 4))  # Under 5, arrays may come read-only.

    def wait_for_reply(self, timeout: float) -> bool:
        """False once a row has taken `timeout` seconds."""
        with contextlib.suppress(OSError, ValueError):  # It has been closed meanwhile.
            while ready := wait([self.connection, self._progress], timeout):
                if self.connection in ready:
                    return True
                self.current_row()
                self.connection.poll(_POLL_SECONDS)
        return False

    def current_row(self) -> int:
        while self._progress.poll() and (begun := os.read(self._progress.fileno(), 1 << 16)):
            self._rows_begun += len(begun)
        return max(0, self._rows_begun - 1)

    def ending(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if (code := self.process.wait(_OVERDUE_SECONDS)) < 0:
                return f"was ended by signal {-code} ({signal.strsignal(-code)})"
            return f"exited with status {code}"
        return "stopped responding"

    def kill(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def close(self) -> None:
        self.kill()
        for pipe in (self.connection, self._progress, self._lifeline):
            pipe.close()


class Pool:
    """Workers, started as they are needed. A forked or unpickled copy starts its own."""

    def __init__(
        self, key: str, sources: dict[str, str | None], definitions: list[Definition]
    ) -> None:
        self.key, self._sources, self._definitions = key, sources, definitions
        self._lock = threading.Lock()
        self._workers: list[_Worker] = []
        weakref.finalize(self, _kill_all, self._workers)
        _pools.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (pickle.dumps((self.key, self._sources, self._definitions)),)

    def load(self) -> list[Definition]:
        self._workers.append(worker := _Worker(self._sources))
        try:
            self._definitions, self._sources = worker.receive_definitions()
        except BaseException:
            self.stop()
            raise
        return self._definitions

    def stop(self) -> None:
        _kill_all(self._workers)

    def run(self, call: Call) -> Result:
        worker, result = self._take(), None
        try:
            if not worker.has_loaded:
                self._require_same(worker)
            try:
                worker.send(call)
                if self._wait(worker, timeout := call.definition["timeout"]):
                    reply: Result = worker.connection.recv()
                    worker.current_row()  # Empties the pipe.
                    return (result := reply)
                problem = f"took longer than its timeout of {timeout:g} seconds"
            except (EOFError, OSError):
                problem = f"crashed: its process {worker.ending()}"
            return Result(call.forms, failures=[Failure(worker.current_row(), problem)])
        finally:
            if result is None:  # Nothing else stops a function.
                self._discard(worker)
            else:
                worker.is_overdue, worker.is_idle = False, True

    def _take(self) -> _Worker:
        """An idle worker. Until one has started, the task holds none, so it may be paused."""
        while True:
            with self._lock:
                for worker in [worker for worker in self._workers if worker.is_idle]:
                    has_spoken = worker.connection.poll()
                    if worker.has_loaded and has_spoken:  # It died between two calls.
                        self._workers.remove(worker)
                        worker.close()
                    elif worker.has_loaded or has_spoken:
                        worker.is_idle = False
                        return worker
                if sum(not w.is_overdue for w in self._workers) < executor.settings.threads:
                    self._workers.append(_Worker(self._sources))
            time.sleep(_POLL_SECONDS)
            executor.checkpoint()

    def _require_same(self, worker: _Worker) -> None:
        try:
            definitions = worker.receive_definitions()[0]
        except RequestError as error:
            raise ShardserveError(str(error), "transform_failed") from None
        if definitions != self._definitions:
            raise ShardserveError(
                "A module that the transforms import has changed them since they were loaded. "
                "Restart the server, or open the dataset again.",
                "transform_failed",
            )

    def _wait(self, worker: _Worker, timeout: float) -> bool:
        if worker.connection.poll(_OVERDUE_SECONDS):
            return True
        executor.require_permit(Pool)
        worker.is_overdue, replied = True, Future[bool]()
        executor.checkpoint()  # A task that is already released would not be woken.
        watch = threading.Thread(
            target=lambda: replied.set_result(worker.wait_for_reply(timeout)), daemon=True
        )
        watch.start()
        try:
            executor.wait_for(replied)
        except BaseException:
            worker.kill()  # So that the thread ends before its pipes are closed.
            watch.join(_OVERDUE_SECONDS)
            raise
        return replied.result()

    def _discard(self, worker: _Worker) -> None:
        worker.close()
        with self._lock, contextlib.suppress(ValueError):
            self._workers.remove(worker)


def _kill_all(workers: list[_Worker]) -> None:
    while workers:
        workers.pop().close()


@lru_cache(maxsize=4)
def _unpickled(state: bytes) -> Pool:
    """Kept, so that the tasks which a Ray process runs one after another share their workers."""
    return Pool(*pickle.loads(state))


def _leave_workers_to_parent() -> None:
    for pool in _pools:
        pool._lock = threading.Lock()
        while pool._workers:
            worker = pool._workers.pop()
            worker.process.returncode = 0  # So that it is neither killed nor waited for.
            worker.close()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_workers_to_parent)
