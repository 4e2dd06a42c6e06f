"""The processes of `--workers`: how each gets its parent's catalog, and when they stop."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.sharedctypes import RawValue
from typing import Any

from fastapi import FastAPI
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from shardserve.catalog.catalog import Catalog
from shardserve.catalog.following import Follower, serve_follower
from shardserve.decode.cache import AttachedCache, SharedCache
from shardserve.settings import Settings
from shardserve_client.errors import ShardserveError

from . import logs
from .app import create_app

_EXIT_SECONDS = 10
_UNCAUGHT_EXCEPTION = 1


class WorkerApp:
    """The app's factory, as the parent holds it.

    uvicorn pickles it for each worker that it starts, and each copy gets a pipe of its own.
    """

    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog, self._settings = catalog, settings
        catalog.generation = RawValue(ctypes.c_uint64)
        self._decode_cache = SharedCache(settings.decode_cache)
        self._was_ready = RawValue(ctypes.c_bool)

    def __reduce__(self) -> tuple[Any, ...]:
        catalog, (ours, theirs) = self._catalog, multiprocessing.Pipe()

        def serve() -> None:
            with theirs:  # Once the worker has its end, ours must see it close.
                ours.poll(None)
            serve_follower(catalog, ours)

        threading.Thread(target=serve, name="shardserve-worker", daemon=True).start()
        return partial, (
            _create_app,
            self._settings,
            catalog.generation,
            theirs,
            self._decode_cache,
            self._was_ready,
        )


class Supervisor(Multiprocess):
    """uvicorn's supervisor, which here stops the server if a worker cannot start."""

    def run(self) -> None:
        self._has_failed = False
        super().run()
        if self._has_failed:
            raise ShardserveError("A worker could not start, for the reason above.")

    def keep_subprocess_alive(self) -> None:
        before = list(self.processes)
        for process in before:
            process.child_conn.close()  # Or the check of a dying worker would wait out its timeout.
        super().keep_subprocess_alive()
        if any(p.exitcode in (_UNCAUGHT_EXCEPTION, STARTUP_FAILURE) for p in before):
            self._has_failed = not self.signal_queue  # Ctrl-C also reaches a worker's imports.
            self.should_exit.set()


def _create_app(
    settings: Settings,
    generation: ctypes.c_uint64,
    parent: Connection,
    cache: AttachedCache,
    was_ready: ctypes.c_bool,
) -> FastAPI:
    logs.configure(settings.log_format)
    cache.use()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The parent's, even if sent to the whole group.
    threading.Thread(target=_exit_with_parent, name="shardserve-parent", daemon=True).start()
    app = create_app(Follower(settings, generation, parent))
    app.state.was_ready = was_ready
    return app


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_EXIT_SECONDS)  # Nobody is left to kill a worker that hangs.
    os._exit(1)
