"""What the commands that write records share: flags, a progress bar, and a summary."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn
from typer import Option

from shardserve.catalog.naming import printable
from shardserve.convert.output import UNSPLIT, Arrangement, parse_splits
from shardserve.convert.reading import Report
from shardserve.convert.shards import Sharding

from . import console


@dataclass(frozen=True)
class Destination:
    out: Annotated[Path, Option(metavar="DIR", help="The folder to make.")]
    split: Annotated[
        str | None, Option(metavar="NAME=FRACTION,...", help="Such as train=0.8,test=0.2.")
    ] = None
    shuffle: Annotated[bool, Option("--shuffle", help="Put the records in a random order.")] = False
    seed: Annotated[int, Option(metavar="N", help="Decides every random choice.")] = 0
    compression: Annotated[
        Literal["none", "gzip", "zlib"], Option(case_sensitive=False, help="Of each whole shard.")
    ] = "none"
    shard_size: Annotated[
        str | None, Option(metavar="BYTES", help="The most in a shard, uncompressed [256MiB].")
    ] = None
    shard_records: Annotated[
        int | None, Option(metavar="N", help="The most records in a shard.")
    ] = None
    shards: Annotated[int | None, Option(metavar="N", help="Make so many, of equal length.")] = None
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the shards that are in --out.")
    ] = False

    def arrangement(self) -> Arrangement:
        return Arrangement(parse_splits(self.split), self.shuffle, self.seed)

    def sharding(self) -> Sharding:
        return Sharding.of(self.compression, self.shard_size, self.shard_records, self.shards)


@contextlib.contextmanager
def reporting(verb: str) -> Iterator[Report]:
    errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    report = Report(lambda text: errors.print("\n".join(map(printable, text.split("\n")))))

    class Bar(Progress):
        def get_renderables(self) -> Iterable[RenderableType]:
            for task in self.task_ids:
                self.update(task, completed=report.done, total=report.total)
            return super().get_renderables()

    if not errors.is_terminal:
        yield report
        return
    columns = verb, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Bar(*columns, console=errors, transient=True) as bar:
        bar.add_task("", total=None)
        yield report


def say_written(counts: Mapping[str, int], out: Path, skipped: int = 0) -> None:
    splits = ", ".join(f"{name} {count:,}" for name, count in counts.items())
    detail = "" if list(counts) == [UNSPLIT] else f" ({splits})"
    left = f", and skipped {skipped:,}" if skipped else ""
    console.say(f"Wrote {console.counted(sum(counts.values()), 'record')}{detail} to {out}{left}.")
