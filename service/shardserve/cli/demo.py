"""`shardserve demo`, and its dataset: small drawings of three shapes."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from shardserve import Writer
from shardserve.settings import Settings, load_settings
from shardserve.storage.cache import Cache
from shardserve_client import Client, Ragged, Raw, ShardserveError
from shardserve_client.core.columns import offsets_of

from . import console, options
from .serve import run_server

_NAME = "shapes"
_IMAGE_SHAPE = (16, 16, 3)

_CLASSES = ("disc", "square", "diamond")
_SHARDS = 4
_RECORDS_A_SHARD = 12_500


def demo(
    host: options.Host = None,
    port: options.Port = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Make sample data, serve it, read an epoch through the client, and keep serving."""
    settings = load_settings(host=host, port=port, cache_dir=cache_dir)
    cache = Cache(settings.cache_dir, settings.cache_size)
    with cache.writing():
        folder = _sample_folder(cache.folder)
    console.say(f"The sample data is in {folder}.")
    settings = settings.model_copy(update={"paths": [str(folder)], "datasets": {}})
    run_server(settings, partial(_read_an_epoch, settings))


def _read_an_epoch(settings: Settings, url: str) -> None:
    reachable = url.replace("//0.0.0.0", "//127.0.0.1").replace("//[::]", "//[::1]")
    try:
        token = next((token for token, _ in settings.all_tokens()), None)
        with Client(reachable, token) as client:
            dataset = client.dataset(_NAME)
            features = {**dataset.specs(), "image": Raw("uint8", _IMAGE_SHAPE)}
            began, count = time.perf_counter(), 0
            for batch in dataset.batches(512, features, rank=0):
                count += len(batch.indices)
            seconds = time.perf_counter() - began
    except ShardserveError as error:
        console.say(f"Error: {error}")
        return
    print(
        f"Read an epoch of {count:,} shuffled records over HTTP in {seconds:.2f} s: "
        f"{count / seconds:,.0f} records/s.\n"
        f"Still serving at {url} (Ctrl-C stops). Open that in a browser, or try:\n\n"
        f"    curl {reachable}/v1/datasets/{_NAME}/schema\n\n"
        "    import shardserve_client as ss\n"
        f'    ds = ss.Client("{reachable}").dataset("{_NAME}")\n'
        "    batch = next(ds.batches(256))\n",
        flush=True,
    )


def _sample_folder(cache: Path) -> Path:
    """The dataset's folder, written on first use."""
    folder = cache / "demo-v1" / _NAME
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            class_names = {"label": _CLASSES}
            with Writer(folder, shard_records=_RECORDS_A_SHARD, class_names=class_names) as writer:
                for shard in range(_SHARDS):
                    writer.write_batch(_columns(shard))
    return folder


def _columns(shard: int) -> dict[str, Any]:
    random, count = np.random.default_rng(shard), _RECORDS_A_SHARD
    ids = np.arange(shard * count, (shard + 1) * count)
    labels = random.integers(len(_CLASSES), size=count)
    centres, radii = random.uniform(6, 9, (count, 2)), random.uniform(3, 6, count)
    colours = random.integers(64, 256, (count, 1, 1, 3), np.uint8)
    rows, columns = np.ogrid[: _IMAGE_SHAPE[0], : _IMAGE_SHAPE[1]]
    down, across = abs(rows - centres[:, :1, None]), abs(columns - centres[:, 1:, None])
    measures = [measure(down, across) for measure in (np.hypot, np.maximum, np.add)]
    is_inside = np.choose(labels[:, None, None], measures) < radii[:, None, None]
    tags = np.broadcast_to(np.arange(4), (count, 4))
    return {
        "id": ids,
        "label": labels,
        "name": np.array(_CLASSES)[labels].tolist(),
        "centre": centres.astype(np.float32),
        "image": is_inside[..., None] * colours,
        "tags": Ragged(tags[tags < ids[:, None] % 5], offsets_of(ids % 5)),
    }
