"""`shardserve demo`."""

import time
from functools import partial

from shardserve.settings import Settings, load_settings
from shardserve.storage.cache import Cache
from shardserve_client import Client, Raw, ShardserveError

from . import console, options, sample_data
from .serve import run_server


def demo(
    host: options.Host = None,
    port: options.Port = None,
    cache_dir: options.CacheDir = None,
) -> None:
    """Make sample data, serve it, read an epoch through the client, and keep serving."""
    settings = load_settings(host=host, port=port, cache_dir=cache_dir)
    cache = Cache(settings.cache_dir, settings.cache_size)
    with cache.writing():
        folder = sample_data.ensure(cache.folder)
    console.say(f"The sample data is in {folder}.")
    settings = settings.model_copy(update={"paths": [str(folder)], "datasets": {}})
    run_server(settings, partial(_read_an_epoch, settings))


def _read_an_epoch(settings: Settings, url: str) -> None:
    reachable = url.replace("//0.0.0.0", "//127.0.0.1").replace("//[::]", "//[::1]")
    try:
        token = next((token for token, _ in settings.all_tokens()), None)
        with Client(reachable, token) as client:
            dataset = client.dataset(sample_data.NAME)
            features = {**dataset.specs(), "image": Raw("uint8", sample_data.IMAGE_SHAPE)}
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
        f"    curl {reachable}/v1/datasets/{sample_data.NAME}/schema\n\n"
        "    import shardserve_client as ss\n"
        f'    ds = ss.Client("{reachable}").dataset("{sample_data.NAME}")\n'
        "    batch = next(ds.batches(256))\n",
        flush=True,
    )
