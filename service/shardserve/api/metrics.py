"""Prometheus metrics. With several workers, each writes to a shared folder, and any can add up."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from fastapi import APIRouter, Request, Response
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    disable_created_metrics,
    generate_latest,
    multiprocess,
)
from prometheus_client.core import GaugeMetricFamily

from shardserve.catalog.catalog import Entry
from shardserve.execution.meter import meter

router = APIRouter(tags=["health"])

_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

disable_created_metrics()  # type: ignore[no-untyped-call]
# No label names a dataset: any token may read these.
_own = CollectorRegistry()
records = Counter("shardserve_records", "Records put in batches.", registry=_own)
sent_bytes = Counter("shardserve_bytes", "Bytes of batches sent.", registry=_own)
stage_seconds = Counter(
    "shardserve_stage_seconds", "Time that batches spent in each stage.", ["stage"], registry=_own
)
cache_hits = Counter("shardserve_cache_hits", "Images found already decoded.", registry=_own)
cache_misses = Counter("shardserve_cache_misses", "Images that were decoded.", registry=_own)
requests = Counter("shardserve_requests", "Responses begun.", ["status"], registry=_own)
errors = Counter("shardserve_errors", "Errors, within streams too.", ["code"], registry=_own)
open_streams = Gauge(
    "shardserve_open_streams", "Streams being served.", registry=_own, multiprocess_mode="livesum"
)
_queue, _read, _decode, _encode, sending_seconds = (
    stage_seconds.labels(stage) for stage in ("queue", "read", "decode", "encode", "send")
)


def report_building(queued_seconds: float, building_seconds: float) -> None:
    """Move this thread's meter into the metrics."""
    records.inc(meter.records)
    _queue.inc(queued_seconds)
    _read.inc(meter.read_seconds)
    _encode.inc(max(0, building_seconds - meter.read_seconds - meter.decode_seconds))
    if meter.decode_seconds:
        _decode.inc(meter.decode_seconds)
        cache_hits.inc(meter.cache_hits[True])
        cache_misses.inc(meter.cache_hits[False])
    meter.reset()


@contextlib.contextmanager
def shared_by_workers() -> Iterator[None]:
    """For the process that starts them, which must do so within this."""
    with tempfile.TemporaryDirectory(prefix="shardserve-metrics-") as folder:
        os.environ[_FOLDER] = folder
        try:
            yield
        finally:
            del os.environ[_FOLDER]


def _forget_dead_workers(folder: str) -> None:
    for path in Path(folder).glob("gauge_live*.db"):
        pid = int(path.stem.rpartition("_")[2])
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            multiprocess.mark_process_dead(pid, folder)  # type: ignore[no-untyped-call]


class _Datasets:
    """A collector of the number of datasets in each status."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily("shardserve_datasets", "Datasets by status.", labels=["status"])
        statuses = [entry.status for entry in self._entries.values()]
        for status in ("indexing", "ready", "damaged", "failed"):
            family.add_metric([status], statuses.count(status))
        yield family


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_metrics(request: Request) -> Response:
    registry = CollectorRegistry()
    registry.register(_Datasets(request.state.catalog.entries))
    if folder := os.environ.get(_FOLDER):
        _forget_dead_workers(folder)
        multiprocess.MultiProcessCollector(registry, folder)  # type: ignore[no-untyped-call]
    else:
        registry.register(_own)
    return Response(generate_latest(registry), media_type=_MEDIA_TYPE)
