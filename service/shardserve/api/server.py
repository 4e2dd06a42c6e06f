"""Running the app under uvicorn."""

import errno
import os
import socket
from collections.abc import Callable
from functools import partial

import uvicorn
from fastapi import FastAPI
from uvicorn.supervisors import Multiprocess

from shardserve.catalog.catalog import Catalog
from shardserve.settings import Settings
from shardserve_client.errors import RequestError

from .app import create_app
from .protocol import Protocol


def listen(settings: Settings) -> socket.socket:
    """Bound before anything else starts, so that a port in use is the first thing said."""
    host, port = settings.host, settings.port
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} on {host} is already in use; choose another with --port."
        else:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            message = f"Cannot listen on {host}, port {port}: {reason}."
        raise RequestError(message) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """At shutdown, ends streams rather than waiting for them: their clients resume."""

    def __init__(self, app: FastAPI) -> None:
        super().__init__(_config(app))
        self._app = app

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.state.workshop.is_closing = True
        await super().shutdown(sockets)


def run(catalog: Catalog, listener: socket.socket) -> None:
    """Serve until a signal says to stop."""
    settings = catalog.settings
    if settings.workers == 1:
        Server(create_app(catalog)).run([listener])
        return
    # Each worker has a catalog of its own; the cache's locks let only one index each shard.
    with catalog:
        config = _config(partial(_worker_app, settings), settings.workers)
        Multiprocess(config, sockets=[listener]).run()


def _worker_app(settings: Settings) -> FastAPI:
    return create_app(Catalog(settings))


def _config(app: FastAPI | Callable[[], FastAPI], workers: int = 1) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        factory=not isinstance(app, FastAPI),
        workers=workers,
        http=Protocol,
        ws="none",
        lifespan="on",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=3,
    )
