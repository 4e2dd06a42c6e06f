"""Running the app under uvicorn."""

import contextlib
import errno
import os
import resource
import socket
import ssl
import tempfile
from functools import partial

import uvicorn
from fastapi import FastAPI

from shardserve.catalog.catalog import Catalog
from shardserve.catalog.reloading import maintained
from shardserve.settings import Settings
from shardserve_client.errors import RequestError

from . import metrics
from .app import create_app
from .auth import is_loopback
from .balancing import BalancedProtocol, LoopFactory
from .protocol import Protocol
from .sizing import worker_settings
from .workers import Supervisor, WorkerApp


def listen(settings: Settings) -> socket.socket:
    """Bound before anything else starts, so that a port in use is the first thing said."""
    host, port = settings.host, settings.port
    _check_certificate(settings)
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (is_loopback(str(address[0])) or settings.all_tokens() or settings.no_auth):
            raise RequestError(
                f"Anyone who can reach {host} could read the data: set SHARDSERVE_TOKEN, or "
                "allow it with --no-auth."
            )
        is_dual = address[0] == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=is_dual)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} on {host} is already in use; choose another with --port."
        else:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            message = f"Cannot listen on {host}, port {port}: {reason}."
        raise RequestError(message) from None


def _check_certificate(settings: Settings) -> None:
    cert, key = settings.tls_cert, settings.tls_key
    if cert is None:
        if key is not None:
            raise RequestError("--tls-key needs --tls-cert.")
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        unfit = "they are not a PEM certificate and its unencrypted key"
        reason = unfit if isinstance(error, ssl.SSLError) else error.strerror
        raise RequestError(f"Cannot serve TLS from {cert} and {key or cert}: {reason}.") from None


def url_of(listener: socket.socket, settings: Settings) -> str:
    host, port = listener.getsockname()[:2]
    scheme = "https" if settings.tls_cert else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


class Server(uvicorn.Server):
    """Uvicorn's server, which ends streams at shutdown: their clients resume."""

    def __init__(self, app: FastAPI, settings: Settings) -> None:
        super().__init__(_config(app, settings))
        self._app = app

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.state.streams.is_closing = True
        await super().shutdown(sockets)


def run(catalog: Catalog, listener: socket.socket) -> None:
    """Serve until a signal says to stop."""
    settings = worker_settings(catalog.settings)
    _allow_descriptors()
    if settings.workers == 1:
        Server(create_app(catalog), settings).run([listener])
        return
    try:
        tempfile.gettempdir()
    except FileNotFoundError:  # Workers share temporary files, even in a read-only container.
        tempfile.tempdir = str(settings.cache_dir)
    # First, as it takes over every signal, and reloading needs SIGHUP back.
    supervisor = Supervisor(_config(WorkerApp(catalog, settings), settings), sockets=[listener])
    with maintained(catalog), metrics.shared_by_workers():
        supervisor.run()


def _allow_descriptors() -> None:
    """The usual soft limit, 1,024, is below `max_streams`, and shards need descriptors too."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (max(soft, 10_240), hard):  # macOS may refuse more than the first, its OPEN_MAX.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _config(app: FastAPI | WorkerApp, settings: Settings) -> uvicorn.Config:
    is_worker = isinstance(app, WorkerApp)
    protocol = BalancedProtocol if is_worker else Protocol
    return uvicorn.Config(
        app,  # type: ignore[arg-type]
        factory=is_worker,
        loop=LoopFactory(settings.workers) if is_worker else "auto",  # type: ignore[arg-type]
        workers=settings.workers,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        http=partial(protocol, stall_seconds=settings.stall_seconds),  # type: ignore[arg-type]
        ws="none",
        lifespan="on",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=3,
        timeout_worker_healthcheck=60,  # On a busy machine, a worker's imports outlast the default.
    )
