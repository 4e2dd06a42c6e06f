"""Running an export: which records go to each split, in what order, and into which files."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from shardserve.catalog.snapshot import Snapshot
from shardserve.execution.executor import executor
from shardserve.execution.parallel import ordered_map
from shardserve.formats import sidecar
from shardserve.pipeline.permutation import permute
from shardserve.pipeline.transforms.chain import Chain
from shardserve.pipeline.views import Op, Sample, Selection, Split, Where, select
from shardserve_client.core.columns import Array
from shardserve_client.errors import DataError, RequestError

from ..output import UNSPLIT, Arrangement
from ..reading import Report
from ..shards import Sharding, ShardSet, shard_name
from ..staging import Staging
from .applied import Applied, Map
from .columns import Columns
from .serialized import Records
from .tabular import WRITERS

_BLOCK = 1 << 18
_RUN_BYTES, _MAX_RUN_BYTES, _MAX_RUN_RECORDS = 1 << 20, 256 << 20, 8192


@dataclass(frozen=True)
class Filter:
    """The records to export: those of the client's `where`, then `sample`, then `split`."""

    where: str | None = None
    sample: float | None = None
    among: str | None = None
    by: str | None = None

    def __post_init__(self) -> None:
        if self.among is not None and self.sample is None:
            raise RequestError("--among needs --sample.")
        if self.sample is not None and not 0 <= self.sample <= 1:
            raise RequestError(f"--sample is a fraction from 0 to 1, not {self.sample:g}.")

    def selections(self, snapshot: Snapshot, arrangement: Arrangement) -> dict[str, Selection]:
        ops: list[Op] = [] if self.where is None else [Where(expression=self.where)]
        if self.sample is not None:
            ops.append(Sample(fraction=self.sample, among=self.among, seed=arrangement.seed))
        if not arrangement.splits:
            if self.by is not None:
                raise RequestError("--by needs --split.")
            return {UNSPLIT: select(snapshot, ops)}
        weights, seed = list(arrangement.splits.values()), arrangement.seed
        return {
            name: select(snapshot, [*ops, Split(weights=weights, part=part, by=self.by, seed=seed)])
            for part, name in enumerate(arrangement.splits)
        }


def _in_order(selection: Selection, stored: int, arrangement: Arrangement) -> Iterator[Array]:
    """Blocks of record numbers: shuffled, or as they are stored."""
    count = selection.count
    blocks = (np.arange(at, min(at + _BLOCK, count)) for at in range(0, count, _BLOCK))
    if arrangement.shuffle:
        yield from (selection.records(permute(b, count, arrangement.seed, 0)) for b in blocks)
    elif not arrangement.splits:
        yield from map(selection.records, blocks)
    else:
        is_chosen = np.zeros(stored, bool)
        for block in blocks:
            is_chosen[selection.records(block)] = True
        for at in range(0, stored, _BLOCK):
            yield np.flatnonzero(is_chosen[at : at + _BLOCK]) + at


class _RunReader:
    """A reader of blocks of record numbers, in runs of at most `step`."""

    def __init__(self, blocks: Iterator[Array], step: int) -> None:
        self._blocks, self._step = blocks, step
        self._held: Array = np.empty(0, np.int64)

    def take(self, count: int) -> Iterator[Array]:
        while count:
            while not len(self._held):
                self._held = next(self._blocks)
            run = self._held[: min(count, self._step)]
            self._held, count = self._held[len(run) :], count - len(run)
            yield run


def export(
    snapshot: Snapshot,
    out: Path,
    report: Report,
    *,
    filter: Filter,
    arrangement: Arrangement,
    sharding: Sharding,
    features: Sequence[str] = (),
    format: str = "tfrecord",
    overwrite: bool = False,
    inputs: Sequence[Path] = (),
    chain: Chain | None = None,
    map_batches: Map | None = None,
) -> dict[str, int]:
    """How many records each split got. Like its shards, `inputs` are never replaced.

    With a `chain`, its results are written. `map_batches` spreads that work over a cluster.
    """
    if refusal := snapshot.refusal():
        raise refusal
    if format != "tfrecord" and sharding.compression == "zlib":
        raise RequestError(f"Only TFRecord has zlib compression; {format} can have gzip.")
    if not features and (keys := list(snapshot.partition_keys.values)):
        report.say(f"Left out the partition keys {', '.join(keys)}; name them in --features.")
    source: Applied | Records | Columns
    if chain is None:
        source = (Records if format == "tfrecord" else Columns)(snapshot, features)
    elif format == "tfrecord":
        on_every_thread = partial(ordered_map, most=executor.settings.threads)
        source = Applied(chain, snapshot, features, map_batches or on_every_thread)
    else:
        raise RequestError(f"--apply writes TFRecord shards; export those in turn as {format}.")
    with Staging(
        out, overwrite, [*inputs, *(shard.file.path for shard in snapshot.shards)]
    ) as staging:
        selections = filter.selections(snapshot, arrangement) if snapshot.records else {}
        counts = {name: selection.count for name, selection in selections.items()}
        report.total = sum(counts.values())
        if not report.total:
            raise DataError(f"No record of {snapshot.name!r} is left to export.")
        usual, step = _usual_size_and_step(snapshot)

        def counted(runs: _RunReader, count: int) -> Iterator[Array]:
            for run in runs.take(count):
                yield run
                report.done += len(run)

        with staging.writing():
            for name, selection in selections.items():
                blocks = _in_order(selection, snapshot.records, arrangement)
                runs = _RunReader(blocks, step)
                if not isinstance(source, Columns):
                    if isinstance(source, Applied):
                        batches = source.read(blocks, step, report)
                    else:
                        batches = map(source.read, counted(runs, selection.count))
                    counts[name] = 0
                    with ShardSet(staging.folder, name, sharding, selection.count) as shards:
                        for records in batches:
                            shards.add(records)
                            counts[name] += len(records)
                        shards.finish()
                    continue
                compresses = sharding.compression == "gzip"
                suffix = f".{format}{'.gz' if compresses and format == 'jsonl' else ''}"
                lengths = _file_lengths(selection.count, usual, sharding)
                for number, length in enumerate(lengths):
                    path = staging.folder / shard_name(name, number, len(lengths), suffix)
                    columns = map(source.read, counted(runs, length)) if length else [source.none()]
                    WRITERS[format](path, columns, compresses)
            if not isinstance(source, Columns):
                document = source.sidecar(list(arrangement.splits))
                (staging.folder / sidecar.NAME).write_bytes(document)
        staging.commit()
    return counts


def _usual_size_and_step(snapshot: Snapshot) -> tuple[int, int]:
    """A record's size, and how many to read at once, even if they are the largest."""
    summaries = [shard.summary for shard in snapshot.shards if shard.summary.records]
    largest = max(summary.record_sizes[1] for summary in summaries) + 1
    usual = sum(shard.size for shard in snapshot.shards) // snapshot.records + 1
    return usual, max(1, min(_RUN_BYTES // usual, _MAX_RUN_BYTES // largest, _MAX_RUN_RECORDS))


def _file_lengths(total: int, usual_size: int, sharding: Sharding) -> list[int]:
    """A shard's size is judged by what its records take as TFRecord."""
    if sharding.count:
        return [sharding.quota(number, total) or 0 for number in range(sharding.count)]
    by_size = sharding.size // usual_size if sharding.size else math.inf
    most = max(1, int(min(by_size, sharding.records or math.inf)))
    return [min(most, total - start) for start in range(0, total, most)] or [0]
