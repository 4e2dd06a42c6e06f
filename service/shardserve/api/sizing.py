"""The sizing of a server to its machine: how many workers, and what each of them gets."""

from pydantic import ByteSize

from shardserve.settings import Settings, memory_limit

_THREADS_A_WORKER = 6
"""A process holds the GIL for about a tenth of its CPU time, and queues for it well before ten."""
_MEMORY_A_WORKER = 4 << 30
"""At least; and twice `batch_memory`, which is not divided: that would refuse batches that fit."""
_LEAST_SHARES = {"stream_memory": 128 << 20, "max_streams": 64}


def worker_settings(settings: Settings) -> Settings:
    """The settings of each worker of `shardserve serve`, with their number as `workers`.

    A value that the user gave is for each worker if `workers` was given too, and otherwise for
    the whole server.
    """
    given, memory = settings.model_fields_set, memory_limit()
    if "workers" in given:
        workers, divided = settings.workers, {"threads"} - given
    else:
        limits = [getattr(settings, n) // least for n, least in _LEAST_SHARES.items() if n in given]
        each = max(_MEMORY_A_WORKER, 2 * settings.batch_memory)
        wanted = -(-settings.threads // _THREADS_A_WORKER)
        workers = max(1, min(wanted, round(memory / each), *limits))
        divided = {"threads"} | (_LEAST_SHARES.keys() & given)
    shares = {name: -(-getattr(settings, name) // workers) for name in divided}
    if "stream_memory" not in given:
        shares["stream_memory"] = min(settings.stream_memory, memory // 8 // workers)
    shares["stream_memory"] = ByteSize(shares.get("stream_memory", settings.stream_memory))
    return settings.model_copy(update={**shares, "workers": workers})
