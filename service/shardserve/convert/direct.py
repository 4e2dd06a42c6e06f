"""Serving what is not TFRecord, by converting it into the cache first.

A source's folder there is named by a hash of its paths and options, and the copy in that by a
hash of its files' sizes and times, so a change to either converts it again.
"""

import csv
import dataclasses
import hashlib
import io
import logging
import os
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from shardserve.catalog.discovery import split_source
from shardserve.settings import DatasetSettings, Settings
from shardserve.storage.cache import Cache, stamp_of
from shardserve.storage.leases import Lease, leased_shards
from shardserve_client.errors import DataError, RequestError, unknown_name

from .conversion import convert
from .kinds import labels
from .options import KINDS, Media, Options
from .output import Arrangement
from .reading import Reading, Report, readable
from .shards import Sharding
from .sources import by_split, class_folders, expand, files_in, name_of, recognise

_VERSION = 5
"""Raised whenever a conversion's result changes, so that no older copy is served."""

Reporting = Callable[[], AbstractContextManager[Report]]


def with_sources_converted(settings: Settings, reporting: Reporting) -> Settings:
    """The same settings, with every source that holds no shards replaced by its copy."""
    copies = _Copies(settings)
    if (replaced := copies.update(reporting)) == settings.sources():
        return settings
    return settings.with_copies(replaced, copies.update)


def log(message: str) -> None:
    is_loss = message.startswith(("Warning", "Skipped", "Left out"))
    logging.getLogger("shardserve").log(logging.WARNING if is_loss else logging.INFO, message)


def _logged() -> AbstractContextManager[Report]:
    return nullcontext(Report(log))


class _Source(NamedTuple):
    """Files that become one dataset."""

    name: str
    kind: str
    paths: list[Path]
    options: Options
    folder: Path


class _Copies:
    """The copies of some settings' sources, which are not evicted while this lives."""

    def __init__(self, settings: Settings, folders: Iterable[Path] = ()) -> None:
        self._settings = settings
        self._lease = Lease(settings.cache_dir)
        weakref.finalize(self, self._lease.close)
        self._hold(folders)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Copies, (self._settings, self._folders)

    def update(self, reporting: Reporting = _logged) -> list[str]:
        """Convert what is new or changed, and give the sources to serve."""
        settings = self._settings
        found = [one for given in settings.sources() for one in _find(given, settings, reporting)]
        self._hold(source.folder for source in found if isinstance(source, _Source))
        return [s if isinstance(s, str) else _copy_of(s, settings, reporting) for s in found]

    def _hold(self, folders: Iterable[Path]) -> None:
        self._folders = list(folders)
        if self._folders:
            with suppress(OSError):  # A full disk can still serve the copies that it has.
                self._lease.hold(folder / "any" for folder in self._folders)


def _find(source: str, settings: Settings, reporting: Reporting) -> Sequence[str | _Source]:
    """What there is to convert; or the source itself, if it holds shards."""
    if "://" in source:
        return [source]
    given_name, path = split_source(source)
    name = given_name or name_of(path)
    table = settings.datasets.get(name, DatasetSettings())
    kind, files = (table.kind, None) if table.kind else recognise(path)
    if kind is None:
        return [source]
    options = _options(name, kind, {"on_error": settings.on_damage, **table.options})
    paths = expand([path])
    if not isinstance(options, Media):
        paths = files or files_in(paths, options.suffixes)
    groups = by_split(paths, options)
    if given_name or len(groups) == 1:
        joined = [path for group in groups.values() for path in group]
        if len(groups) > 1:
            with reporting() as report:
                report.say(f"Warning: {name} joins the splits {', '.join(filter(None, groups))}.")
        groups = {None: joined}
    elif isinstance(options, Media) and not options.classes and not options.label_pattern:
        folders = (folder for group in groups.values() for folder in group)
        classes = sorted({name for folder in folders for name in class_folders(folder)})
        options = dataclasses.replace(options, classes=_as_flag(classes) or None)
    top = settings.cache_dir / f"converted-v{_VERSION}"
    return [
        _Source(
            f"{name}.{split}" if split else name,
            kind,
            group,
            options,
            top / _digest([repr(options), *(str(path.resolve()) for path in group)]),
        )
        for split, group in groups.items()
    ]


def _copy_of(source: _Source, settings: Settings, reporting: Reporting) -> str:
    try:
        return f"{source.name}={_cached(source, settings, reporting)}"
    except (DataError, RequestError) as error:
        command = f"shardserve convert {source.kind}"
        hint = f" Flags are those of `{command}`, or `options` in the config file."
        raise type(error)(f"{error}{hint if ' --' in str(error) else ''}", error.code) from None


def _options(name: str, kind: str, given: Mapping[str, Any]) -> Options:
    known = [field.name for field in dataclasses.fields(KINDS[kind])]
    values = {key.replace("-", "_"): _as_flag(value) for key, value in given.items()}
    where = f"In datasets.{name}.options"
    for key in values.keys() - set(known):
        raise RequestError(f"{where}: {unknown_name(f'{kind} option', key, known)}")
    if isinstance(values.get("size"), int):
        values["size"] = str(values["size"])
    try:
        return TypeAdapter(KINDS[kind]).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{first['loc'][0]} cannot be {first['input']!r}: {first['msg'].lower()}"
        raise RequestError(f"{where}: {problem}.") from None


def _as_flag(value: Any) -> Any:
    """Lists and tables as the command line would spell them."""
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if not isinstance(value, list):
        return value
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(value)
    return text.getvalue()


def _cached(source: _Source, settings: Settings, reporting: Reporting) -> Path:
    cache = Cache(settings.cache_dir, settings.cache_size)
    paths, options, folder = source.paths, source.options, source.folder
    with cache.writing():
        folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        with cache.writing():
            folder.mkdir(exist_ok=True)
        _touch(folder)
        with readable(paths[0]):
            out = folder / _digest(_stamps(paths, options))
        warnings = folder.with_suffix(".warnings")
        with reporting() as report:
            if not any(out.glob("*.tfrecord")):
                more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
                report.say(f"Converting {paths[0]}{more} into the cache.")
                said = _convert(paths, options, out, report, settings.threads)
                with cache.writing():
                    warnings.write_text("\n".join(said), "utf-8", "backslashreplace")
                served = {shard.parent for shard in leased_shards(cache.folder)}
                for stale in set(folder.iterdir()) - {out}:
                    if stale.resolve() not in served:
                        shutil.rmtree(stale, ignore_errors=True)
                _touch(folder.parent)
                if excess := cache.count_converted():
                    report.say(
                        f"Warning: with the copy of {paths[0]}, what is in use exceeds "
                        f"--cache-size by {excess:,} bytes."
                    )
            elif warnings.exists():
                for warning in warnings.read_text("utf-8").splitlines():
                    report.say(warning)
    return out


def _touch(folder: Path) -> None:
    """Eviction goes by a source's time, and servers count again when that of all sources moves."""
    with suppress(OSError):
        os.utime(folder)


def _convert(
    paths: list[Path], options: Options, out: Path, report: Report, threads: int
) -> list[str]:
    """The conversion's warnings, which hold for every later use of its copy too."""
    warnings, say = [], report.say

    def keep(message: str) -> None:
        say(message)
        if message.startswith("Warning"):
            warnings.append(message)

    report.say = keep
    convert(
        list(map(str, paths)),
        options,
        out,
        report,
        sharding=Sharding(),
        arrangement=Arrangement(),
        threads=threads,
        overwrite=True,
        # Stored keys would change the default batches and the fingerprint that were released.
        new_reading=partial(Reading, stores_keys=False),
    )
    if report.skipped:
        keep(f"Warning: {paths[0]}: bad rows or files were skipped: {report.skipped:,}.")
    return warnings


def _stamps(paths: Iterable[Path], options: Options) -> Iterator[str]:
    for path in paths:
        files = [path]
        if isinstance(options, Media):
            quiet = Reading(Report(), skips_faults=True, threads=1, out=Path(os.devnull))
            items, classes = labels.find([path], options, quiet)
            yield from sorted(classes)
            files = [*([] if path.is_dir() else [path]), *(item.path for item in items)]
        for file in files:
            yield f"{file.absolute()}:{stamp_of(file) if file.exists() else ''}"


def _digest(parts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode(errors="surrogatepass") + b"\0")
    return digest.hexdigest()[:32]
