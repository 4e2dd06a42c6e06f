"""Datasets with no server: the client reads frames straight from the pipeline."""

import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any

from shardserve.catalog.catalog import Catalog
from shardserve.catalog.snapshot import Snapshot
from shardserve.settings import Settings
from shardserve_client import Dataset, source, wire
from shardserve_client.errors import RequestError, UnavailableError
from shardserve_client.schedule import Step

from .job import Job
from .plan import Plan


def open_dataset(settings: Settings, name: str | None) -> Dataset:
    local = LocalSource(settings, name)
    return Dataset(local, local.snapshot(None).description)


class LocalSource:
    """Pickles as its settings; the copy finds the same index in the cache."""

    def __init__(self, settings: Settings, name: str | None) -> None:
        self._settings = settings
        self._catalog = Catalog(settings)
        self._name = _choose(self._catalog, name)
        self._catalog.start(only=self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalSource, (self._settings, self._name)

    def snapshot(self, fingerprint: str | None) -> Snapshot:
        try:
            self._catalog.wait(name=self._name)
        except KeyboardInterrupt:
            self._catalog.close()
            raise
        return self._catalog.snapshot(self._name, fingerprint)

    def job(self, plan: Plan) -> Job:
        return Job(self.snapshot(plan.view.fingerprint), plan)

    def frames(self, plan: source.Plan) -> "LocalFrames":
        return LocalFrames(self, Plan.model_validate(plan), self._settings.threads)

    def locate(self, description: source.Description, index: int) -> str:
        return str(self.snapshot(description.fingerprint).reader.place(index))


class LocalFrames:
    def __init__(self, source: LocalSource, plan: Plan, threads: int) -> None:
        self._source = source
        self._plan = plan
        self._job = source.job(plan)
        self._threads = threads
        self._aborted = threading.Event()

    def __iter__(self) -> Iterator[wire.Frame]:
        steps = self._job.steps()
        if self._plan.steps == 1:
            yield from map(self._build, steps)
            return
        pool = ThreadPoolExecutor(self._threads, "shardserve-build")
        pending: deque[Future[wire.Frame]] = deque()
        try:
            while not self._aborted.is_set():
                ahead = islice(steps, self._threads + 1 - len(pending))
                pending.extend(pool.submit(self._build, step) for step in ahead)
                if not pending:
                    return
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def abort(self) -> None:
        self._aborted.set()

    def _build(self, step: Step) -> wire.Frame:
        try:
            return self._job.build(step)
        except UnavailableError:  # The cache went bad, and is being rebuilt.
            self._job = self._source.job(self._plan)
            return self._job.build(step)


def _choose(catalog: Catalog, name: str | None) -> str:
    names = list(catalog.entries)
    matches = [n for n in names if name is None or n.endswith(f".{name}")]
    if name is not None and (name in names or not matches):
        return catalog.entry(name).name
    if len(matches) > 1:
        raise RequestError(
            f"The path holds several datasets: {', '.join(matches)}. Choose one with name=, or "
            "join them all by opening 'NAME=PATH'."
        )
    return matches[0]
