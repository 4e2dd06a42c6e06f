"""Running a conversion: a kind's reader on one side, and an Output on the other."""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path

from shardserve_client.errors import DataError

from .options import KINDS, Boxes, Media, Options
from .output import Arrangement, Output
from .reading import Reading, Report
from .shards import Sharding
from .sources import annotations_in, expand, files_in
from .staging import Staging


def convert(
    sources: Sequence[str],
    options: Options,
    out: Path,
    report: Report,
    *,
    sharding: Sharding,
    arrangement: Arrangement,
    threads: int,
    overwrite: bool = False,
    new_reading: Callable[[Report, bool, int, Path], Reading] = Reading,
) -> dict[str, int]:
    """How many records each split got.

    A kind's module has `read(paths, options, reading)`, which yields lists of records.
    """
    kind = next(name for name, kind in KINDS.items() if type(options) is kind)
    read = importlib.import_module(f"{__package__}.kinds.{kind}").read
    paths = expand(sources)
    if isinstance(options, Boxes):
        paths = annotations_in(paths)
    elif not isinstance(options, Media):
        paths = files_in(paths, options.suffixes)
    staging = Staging(out, overwrite, paths)
    output = Output(staging, sharding, arrangement)
    reading = new_reading(report, options.on_error == "skip", threads, staging.out)
    try:
        with contextlib.closing(read(paths, options, reading)) as chunks:
            for records in chunks:
                output.add(records)
        if not reading.encoder.records:
            valid = " valid" if report.skipped else ""
            raise DataError(f"There are no{valid} records in {', '.join(sources)}.")
        with staging.writing():
            for name, text in reading.sidecars.items():
                (staging.folder / name).write_text(text, "utf-8")
        return output.commit(reading.encoder.specs(), reading.encoder.class_names)
    finally:
        output.discard()
