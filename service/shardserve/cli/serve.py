"""`shardserve serve`, which runs the server."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from shardserve import __version__, native
from shardserve.catalog.catalog import Catalog, Entry
from shardserve.catalog.snapshot import Snapshot
from shardserve.pipeline.transforms.pool import load_transforms
from shardserve.settings import Settings, load_settings
from shardserve_client.errors import DataError

from . import console, options
from .datasets import converted, say_problems, say_skipped, unlisted_leaves


def serve(
    paths: options.Paths = None,
    host: options.Host = None,
    port: options.Port = None,
    config: options.Config = None,
    cache_dir: options.CacheDir = None,
    cache_size: options.CacheSize = None,
    on_damage: options.OnDamage = None,
    threads: options.Threads = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="Server processes [one for each 6 cores].")
    ] = None,
    stream_memory: Annotated[
        str | None, Option(metavar="BYTES", help="For batches built ahead [an eighth of memory].")
    ] = None,
    batch_memory: Annotated[
        str | None,
        Option(metavar="BYTES", help="The most for one batch [a quarter of memory, up to 4GiB]."),
    ] = None,
    decode_cache: Annotated[
        str | None,
        Option(metavar="BYTES", help="For decoded images [a quarter of memory, up to 4GiB]."),
    ] = None,
    min_fetch_size: Annotated[
        str | None,
        Option(metavar="BYTES", help="Shuffle records so large straight from a store [16kB]."),
    ] = None,
    stall_seconds: Annotated[
        float | None, Option(metavar="N", help="Drop a reader that pauses for so long [60].")
    ] = None,
    max_streams: Annotated[
        int | None, Option(metavar="N", help="Open streams [2048 in each worker].")
    ] = None,
    reload_seconds: Annotated[
        float | None,
        Option(metavar="N", help="Look for changed shards so often, and on SIGHUP; 0 only then."),
    ] = None,
    log_format: Annotated[Literal["text", "json"] | None, Option(help="[text]")] = None,
    no_auth: Annotated[
        bool | None, Option("--no-auth", help="Serve beyond loopback with no SHARDSERVE_TOKEN.")
    ] = None,
    tls_cert: Annotated[
        Path | None, Option(metavar="FILE", help="A PEM certificate chain.")
    ] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="Its private key.")] = None,
    transforms: options.Transforms = None,
    anonymous: options.Anonymous = None,
) -> None:
    """Serve shards over HTTP. Each flag is also a SHARDSERVE_* variable and a config key."""
    run_server(load_settings(**locals()))


def run_server(settings: Settings, when_indexed: Callable[[str], None] | None = None) -> None:
    """Serve until stopped. `when_indexed` runs on another thread, and is given the URL."""
    from shardserve.api import logs, server  # FastAPI is slower to import than `count` is to run.

    logs.configure(settings.log_format)
    if settings.log_format == "json":
        console.say_through(logs.logger)
    with server.listen(settings) as listener:
        load_transforms(settings.transforms)  # So that a bad file is the first thing said.
        catalog = Catalog(converted(settings))
        if all(shard.is_empty for e in catalog.entries.values() for shard in e.found.shards):
            raise DataError(f"There are no records in {', '.join(settings.sources())}.")
        catalog.on_indexed = partial(_announce, unlisted_leaves(catalog))
        url = server.url_of(listener, settings)
        console.say(f"Shardserve {__version__}, parser: {native.describe()}")
        say_skipped(catalog)
        console.say(f"Serving {console.counted(len(catalog.entries), 'dataset')} at {url}")

        def watch() -> None:
            console.wait_with_progress(catalog)
            if when_indexed:
                when_indexed(url)

        threading.Thread(target=watch, name="shardserve-progress", daemon=True).start()
        with contextlib.suppress(KeyboardInterrupt):
            server.run(catalog, listener)


def _announce(unlisted: set[str], entry: Entry) -> None:
    if entry.name in unlisted and not entry.trouble:
        return
    if isinstance(snapshot := entry.outcome, Snapshot):
        records = console.counted(snapshot.records, "record")
        console.say(f"{entry.name}: {records} in {console.counted(len(snapshot.shards), 'shard')}")
    say_problems(entry)
