"""Exporting the results of transforms, as new records."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardserve.catalog.snapshot import Snapshot
from shardserve.formats import sidecar
from shardserve.pipeline.job import Job
from shardserve.pipeline.plan import Apply, Plan, View
from shardserve.pipeline.transforms.call import Failure
from shardserve.pipeline.transforms.chain import Chain, report, unpadded
from shardserve.pipeline.transforms.job import probe, shape
from shardserve.pipeline.views import Indices
from shardserve_client import Apply as ClientApply
from shardserve_client import Batch, Tensor
from shardserve_client.core.columns import Array
from shardserve_client.errors import RequestError

from ..encoder import Encoder
from ..reading import Report

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""Calls a function on each item, in parallel, and gives the results in order."""

_BATCH_ROWS = 256


def parse_apply(text: str) -> Apply:
    """`NAME`, or `NAME={"option": value}`."""
    name, _, given = text.partition("=")
    try:
        options = json.loads(given or "{}")
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise RequestError(f"""--apply is NAME, or NAME='{{"option": 1}}' in JSON; not {text}.""")
    return Apply(**vars(ClientApply(name, **options)))


class _Encoded(NamedTuple):
    """The records of a batch's valid rows."""

    records: list[bytes]
    encoder: Encoder
    failures: list[Failure]
    unchanged: set[str]
    """The labels that the transforms have left as they were."""


class Applied:
    """A reader of the records that transforms make of stored ones."""

    def __init__(self, chain: Chain, snapshot: Snapshot, features: Sequence[str], map: Map) -> None:
        self._chain, self._snapshot, self._map = chain, snapshot, map
        self._plan = Plan(
            view=View(dataset=snapshot.name), features=list(features) or None, seed=chain.seed
        )
        self._encoder = Encoder()
        self._labels = {name for name, feature in snapshot.schema.items() if feature.class_names}
        self._blocks = 0

    def read(self, blocks: Iterator[Array], most: int, progress: Report) -> Iterator[list[bytes]]:
        """The records of those record numbers, in batches of at most `most`."""
        waiting: deque[tuple[Batch, Callable[[int], str]]] = deque()

        def inputs() -> Iterator[tuple[Batch, Array, dict[str, Any]]]:
            for block in filter(len, blocks):
                job = self._job(block, min(most, _BATCH_ROWS))
                builder = job.builder()
                for step in job.steps():
                    _, batch, _, fills, locate = shape(job, builder, step)
                    waiting.append((batch, locate))
                    # As in the dataset's first unshuffled epoch, whatever is chosen of it.
                    yield batch, np.stack([np.zeros_like(batch.indices), batch.indices], 1), fills

        for encoded in self._map(partial(_encode, self._chain, frozenset(self._labels)), inputs()):
            batch, locate = waiting.popleft()
            report(batch, encoded.failures, locate)
            self._encoder.absorb(encoded.encoder)
            self._encoder.given_specs |= encoded.encoder.given_specs
            self._labels &= encoded.unchanged
            progress.done += len(batch.mask)
            progress.skipped += len(batch.mask) - len(encoded.records)
            yield encoded.records

    def sidecar(self, splits: Sequence[str]) -> bytes:
        schema = self._snapshot.schema
        names = {name: schema[name].class_names or [] for name in sorted(self._labels)}
        return sidecar.serialize(self._encoder.specs(), names, splits)

    def _job(self, numbers: Array, rows: int) -> Job:
        view = View(dataset=self._snapshot.name, ops=[Indices(indices=numbers.astype(np.int64))])
        # Each block is an epoch, so that a spec's random crops do not repeat.
        order = {"shuffle": False, "batch_size": rows, "epoch": self._blocks}
        plan = self._plan.model_copy(update={"view": view, **order})
        if not self._blocks:
            probe(self._chain, self._snapshot, plan)
        self._blocks += 1
        return Job(self._snapshot, plan)


def _encode(
    chain: Chain, labels: frozenset[str], inputs: tuple[Batch, Array, dict[str, Any]]
) -> _Encoded:
    given, encoder = inputs[0], Encoder()
    batch, failures = chain.apply(*inputs)
    if any(failure.is_fatal for failure in failures):
        return _Encoded([], encoder, failures, set())
    columns = {}
    for name, column in batch.items():
        form = chain.profiles[-1].forms.get(name)
        if form and form.kind == "arrays":
            encoder.given_specs[name] = Tensor()
        elif form and form.kind == "padded":
            column = unpadded(column, batch.lengths[name])
        columns[name] = column[batch.mask]
    records = [record for some in encoder.batches(columns) for record in some]
    unchanged = {
        name
        for name in labels & columns.keys() & given.keys()
        if given[name][batch.mask].tolist() == columns[name].tolist()
    }
    return _Encoded(records, encoder, failures, unchanged)
