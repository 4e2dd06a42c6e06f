"""Datasets with no server: the client reads frames straight from the pipeline."""

import threading
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import Any

from shardserve.catalog.catalog import Catalog
from shardserve.catalog.choosing import cautions, choose_dataset
from shardserve.catalog.snapshot import Snapshot
from shardserve.settings import Settings
from shardserve_client import Dataset, source, wire
from shardserve_client.errors import RequestError, UnavailableError
from shardserve_client.schedule import Step

from .job import Job
from .plan import Plan, View
from .views.resolve import Lookup, resolve


def open_dataset(settings: Settings, name: str | None) -> Dataset:
    opened = _Opened(settings, name)
    local = LocalSource(opened)
    snapshot = local.snapshot(None)
    for warning in [*opened.cautions, *(f"{snapshot.name}: {w}" for w in snapshot.warnings)]:
        warnings.warn(warning, stacklevel=3)
    refusal = snapshot.refusal()
    return Dataset(local, replace(snapshot.description, refusal=str(refusal) if refusal else None))


class _Opened:
    """Pickles as its settings; the copy finds the same index in the cache."""

    def __init__(self, settings: Settings, name: str | None) -> None:
        self.settings = settings
        self._catalog = Catalog(settings)
        self._name = choose_dataset(self._catalog, name, "name=")
        self.cautions = list(cautions(self._catalog, self._name, name))
        self._catalog.start(only=self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Opened, (self.settings, self._name)

    def snapshot(self, fingerprint: str | None) -> Snapshot:
        try:
            self._catalog.wait(name=self._name)
        except KeyboardInterrupt:
            self._catalog.close()
            raise
        return self._catalog.snapshot(self._name, fingerprint)

    def holds(self, name: str, fingerprint: str | None) -> bool:
        return name == self._name and fingerprint in (None, self.snapshot(None).fingerprint)


class LocalSource:
    """One opened dataset; or several, once they have been mixed."""

    def __init__(self, *opened: _Opened) -> None:
        self._opened = opened

    def snapshot(self, fingerprint: str | None) -> Snapshot:
        return self._opened[0].snapshot(fingerprint)

    def lookup(self, name: str, fingerprint: str | None) -> Snapshot:
        holders = (opened for opened in self._opened if opened.holds(name, fingerprint))
        return next(holders, self._opened[0]).snapshot(fingerprint)

    def frames(self, plan: source.Plan) -> "LocalFrames":
        return LocalFrames(self.lookup, Plan.model_validate(plan), self._opened[0].settings.threads)

    def count(self, question: dict[str, Any]) -> int:
        if "view" in question:
            return Job(self.lookup, Plan.model_validate(question)).count_steps()
        return resolve(View.model_validate(question), self.lookup).count

    def locate(self, description: source.Description, index: int) -> str:
        return str(self.lookup(description.name, description.fingerprint).reader.place(index))

    def join(self, other: source.Source) -> source.Source:
        if not isinstance(other, LocalSource):
            raise RequestError(source.CANNOT_JOIN)
        return LocalSource(*dict.fromkeys([*self._opened, *other._opened]))


class LocalFrames:
    def __init__(self, lookup: Lookup, plan: Plan, threads: int) -> None:
        self._lookup = lookup
        self._plan = plan
        self._threads = threads
        self._aborted = threading.Event()

    def __iter__(self) -> Iterator[wire.Frame]:
        self._job = Job(self._lookup, self._plan)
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
            self._job = Job(self._lookup, self._plan)
            return self._job.build(step)
