"""Running an export."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from shardserve.catalog.snapshot import Snapshot
from shardserve.formats import sidecar
from shardserve_client.errors import DataError, RequestError

from ..output import Arrangement
from ..reading import Report
from ..shards import Sharding, ShardSet, shard_name
from ..staging import Staging
from .choice import Choice, Numbers, Runs, in_order
from .columns import Columns
from .records import Records
from .tables import WRITERS

_RUN_BYTES, _MAX_RUN_BYTES, _MAX_RUN_RECORDS = 1 << 20, 256 << 20, 8192


def export(
    snapshot: Snapshot,
    out: Path,
    report: Report,
    *,
    choice: Choice,
    arrangement: Arrangement,
    sharding: Sharding,
    features: Sequence[str] = (),
    format: str = "tfrecord",
    overwrite: bool = False,
    inputs: Sequence[Path] = (),
) -> dict[str, int]:
    """How many records each split got. Like its shards, `inputs` are never replaced."""
    if refusal := snapshot.refusal():
        raise refusal
    if format != "tfrecord" and sharding.compression == "zlib":
        raise RequestError(f"Only TFRecord has zlib compression; {format} can have gzip.")
    source = (Records if format == "tfrecord" else Columns)(snapshot, features)
    with Staging(
        out, overwrite, [*inputs, *(shard.file.path for shard in snapshot.shards)]
    ) as staging:
        selections = choice.selections(snapshot, arrangement) if snapshot.records else {}
        counts = {name: selection.count for name, selection in selections.items()}
        report.total = sum(counts.values())
        if not report.total:
            raise DataError(f"No record of {snapshot.name!r} is left to export.")
        usual, step = _usual_size_and_step(snapshot)

        def counted(runs: Runs, count: int) -> Iterator[Numbers]:
            for run in runs.take(count):
                yield run
                report.done += len(run)

        with staging.writing():
            for name, selection in selections.items():
                runs = Runs(in_order(selection, snapshot.records, arrangement), step)
                if isinstance(source, Records):
                    with ShardSet(staging.folder, name, sharding, selection.count) as shards:
                        for run in counted(runs, selection.count):
                            shards.add(source.read(run))
                        shards.finish()
                    continue
                compresses = sharding.compression == "gzip"
                suffix = f".{format}{'.gz' if compresses and format == 'jsonl' else ''}"
                lengths = _file_lengths(selection.count, usual, sharding)
                for number, length in enumerate(lengths):
                    path = staging.folder / shard_name(name, number, len(lengths), suffix)
                    columns = map(source.read, counted(runs, length)) if length else [source.none()]
                    WRITERS[format](path, columns, compresses)
            if isinstance(source, Records):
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
