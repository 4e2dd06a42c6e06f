"""Datasets with no server: the client reads frames straight from the pipeline."""

import contextlib
import json
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from dataclasses import replace
from functools import partial
from typing import Any

from shardserve.catalog.catalog import Catalog
from shardserve.catalog.choosing import cautions, choose_dataset
from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.executor import executor
from shardserve.settings import Settings
from shardserve_client import Dataset
from shardserve_client.core import source, wire
from shardserve_client.core.apply import Definitions
from shardserve_client.core.plan import Plan as ClientPlan
from shardserve_client.core.plan import WireView
from shardserve_client.core.saved import LATEST, Pinned, open_pinned
from shardserve_client.core.schedule import Cursor, Step
from shardserve_client.errors import RequestError, UnavailableError

from .job import Job
from .plan import Plan, View
from .runs import Runs
from .statistics import StatisticsRequest, compute_statistics
from .transforms.job import make_job
from .transforms.pool import Transforms
from .views.resolve import resolve


def open_dataset(
    settings: Settings, name: str | None, transforms: Transforms, state: Any = None
) -> Dataset:
    opened = _Opened(settings, name, transforms)
    local = LocalSource(opened)
    snapshot = open_pinned(opened.name, None, state, opened.pin)
    for warning in [*opened.cautions, *(f"{snapshot.name}: {w}" for w in snapshot.warnings)]:
        warnings.warn(warning, stacklevel=3)
    refusal = snapshot.refusal()
    return Dataset(local, replace(snapshot.description, refusal=str(refusal) if refusal else None))


class _Opened:
    """An opened dataset. It pickles as its settings; the copy finds its index in the cache."""

    def __init__(
        self,
        settings: Settings,
        name: str | None,
        transforms: Transforms,
        pinned: Pinned = LATEST,
    ) -> None:
        self.settings, self.transforms, self._pinned = settings, transforms, pinned
        self._catalog = Catalog(settings)
        self.name = choose_dataset(self._catalog, name, "name=")
        self.cautions = list(cautions(self._catalog, self.name, name))
        self._catalog.start(only=self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Opened, (self.settings, self.name, self.transforms, self._pinned)

    def pin(self, pinned: Pinned) -> Snapshot:
        """Keep to that snapshot from now on, as do copies that are made after data has come."""
        snapshot = self._find(pinned)
        self._pinned = Pinned(snapshot.fingerprint, pinned.roster or snapshot.roster)
        return snapshot

    def snapshot(self, fingerprint: str | None) -> Snapshot:
        is_own = fingerprint in (None, self._pinned.fingerprint)
        return self._find(self._pinned if is_own else Pinned(fingerprint))

    def holds(self, name: str, fingerprint: str | None) -> bool:
        return name == self.name and fingerprint in (None, self.snapshot(None).fingerprint)

    def _find(self, pinned: Pinned) -> Snapshot:
        try:
            while True:
                self._catalog.wait(name=self.name)
                if isinstance(found := self._catalog.pinned(self.name, *pinned), Snapshot):
                    return found
                self._catalog.restore(found)
                time.sleep(0.005)
        except KeyboardInterrupt:
            self._catalog.close()
            raise


class LocalSource:
    """One opened dataset; or several, once they have been mixed."""

    def __init__(self, *opened: _Opened) -> None:
        self._opened = opened
        self._transforms = {n: t for one in reversed(opened) for n, t in one.transforms.items()}

    def snapshot(self, fingerprint: str | None) -> Snapshot:
        return self._opened[0].snapshot(fingerprint)

    def lookup(self, name: str, fingerprint: str | None) -> Snapshot:
        holders = (opened for opened in self._opened if opened.holds(name, fingerprint))
        return next(holders, self._opened[0]).snapshot(fingerprint)

    def frames(self, plan: ClientPlan) -> "LocalFrames":
        return LocalFrames(partial(make_job, self.lookup, _validated(plan), self._transforms))

    def transforms(self) -> Definitions:
        return {name: transform.definition for name, transform in self._transforms.items()}

    def count_records(self, view: WireView) -> int:
        return executor.run(partial(resolve, View.model_validate(view.document), self.lookup)).count

    def count_steps(self, plan: ClientPlan) -> int:
        validated = _validated(plan)
        return executor.run(lambda: Job(self.lookup, validated).count_steps())

    def statistics(self, request: bytes) -> Any:
        parsed = StatisticsRequest.model_validate(json.loads(request))
        return json.loads(executor.run(partial(compute_statistics, parsed, self.lookup)))

    def locate(self, description: source.Description, index: int) -> str:
        return str(self.lookup(description.name, description.fingerprint).reader.place(index))

    def join(self, other: source.Source) -> source.Source:
        if not isinstance(other, LocalSource):
            raise RequestError(source.CANNOT_JOIN)
        return LocalSource(*dict.fromkeys([*self._opened, *other._opened]))


def _validated(plan: ClientPlan) -> Plan:
    return Plan.model_validate({"view": plan.view.document, **plan.fields()})


class LocalFrames:
    """A plan's frames, built ahead on the executor."""

    def __init__(self, make_job: Callable[[], Job]) -> None:
        self._make_job = make_job
        self._aborted: Future[None] = Future()

    def __iter__(self) -> Iterator[wire.Frame]:
        task = executor.submit(self._make_job)
        try:
            if not self._wait_for(task.future):
                return
        finally:
            executor.release(task)
        self._job = task.future.result()
        with contextlib.closing(Runs(self._job, self._build)) as runs:
            while True:
                while future := runs.pending():
                    if not self._wait_for(future):
                        return
                if not (run := runs.first()):
                    return
                frames = list(run.pieces)
                if run.error:
                    yield from frames
                    raise run.error
                runs.advance()  # From here on, the stream's `prefetch_bytes` covers them.
                yield from frames

    def abort(self) -> None:
        with contextlib.suppress(InvalidStateError):
            self._aborted.set_result(None)

    def _wait_for(self, future: Future[Any]) -> bool:
        """False if the frames have been aborted."""
        wait([future, self._aborted], return_when=FIRST_COMPLETED)
        return not self._aborted.done()

    def _build(self, steps: Sequence[Step], previous: Cursor) -> tuple[list[wire.Frame], int, int]:
        try:
            frame = self._job.build(steps[0]).to_frame()
        except UnavailableError:  # The cache went bad, and is being rebuilt.
            self._job = self._make_job()
            frame = self._job.build(steps[0]).to_frame()
        return [frame], 1, frame.nbytes
