"""Requests to one server, with its errors turned into ours."""

import contextlib
import math
import os
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from functools import cache, partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import httpx

from ..core import checksum, compressed, wire
from ..errors import RequestError, ShardserveError, UnavailableError, from_problem
from .proxies import proxy_for
from .transport import DirectTransport, body_reader

_CONNECT_SECONDS = 5.0
_MAX_RETRY_AFTER = 600.0
_BUSY = (408, 429, 502, 503, 504)
_ORIGIN_DOWN = range(520, 531)
"""What a CDN, such as Cloudflare, responds when it cannot get a response from the server."""
_UNVERIFIED_TRIES = 3
_ACCEPT_COMPRESSED = f"{compressed.MEDIA_TYPE}, {wire.MEDIA_TYPE};q=0.5"
# Behind a proxy each stream takes a connection. The server closes an idle one after 5 seconds.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=4)


class BusyError(UnavailableError):
    """A refusal that is worth another try, perhaps after a time that the server named."""

    retry_after = 0.0


class FrameBody(NamedTuple):
    """The body of a stream's response, and what its headers say."""

    readinto: Callable[[memoryview], int]
    is_compressed: bool
    workers: int
    overlap: int
    """How many short requests the server would have open at once, since each begins with a wait."""


class Endpoint:
    """One server's URL and credentials, with this process's pools of connections to it."""

    compress: bool | None = None  # For those pickled by a release without it.

    def __init__(
        self, url: str, token: str | None, timeout: float, ca: str | None, compress: bool | None
    ) -> None:
        try:
            parts = httpx.URL(url)
        except httpx.InvalidURL:
            parts = httpx.URL()
        if parts.scheme not in ("http", "https") or not parts.host:
            raise RequestError(f"{url!r} is not a URL such as 'http://127.0.0.1:8000'.")
        if token and not re.fullmatch(r"[ -~]*[!-~]", str(token)):
            raise RequestError("The token must be printable ASCII, with no newline or space after.")
        if ca:
            _tls_context(ca)
        self.url, self._token, self._timeout, self._ca = url, token, timeout, ca
        self.compress = compress
        self._pools: dict[tuple[int, bool], httpx.Client] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pools": {}}

    def request(
        self, path: str, body: bytes | None = None, timeout: float = math.inf, **query: Any
    ) -> Any:
        """Get JSON; or with a body, post it. `timeout` can only shorten the client's own."""
        pool = self._pool(direct=False)
        request = pool.build_request(
            "GET" if body is None else "POST",
            path,
            params={name: value for name, value in query.items() if value is not None},
            content=body,
            headers=None if body is None else {"Content-Type": "application/json"},
            timeout=_timeouts(min(self._timeout, timeout)),
        )
        response = self._send(pool, path, request)
        try:
            return response.json()
        except ValueError:
            raise self._unexpected(response) from None

    @contextlib.contextmanager
    def stream(
        self, body: bytes, connected: Callable[[socket.socket], None], compress: bool
    ) -> Iterator[FrameBody]:
        """Post a plan, and give the response's body. An older server sends it plain in any case."""
        pool, path = self._pool(direct=not proxy_for(self.url)), "v1/batches"
        headers = {
            "Content-Type": "application/json",
            "Accept": _ACCEPT_COMPRESSED if compress else wire.MEDIA_TYPE,
            "Accept-Encoding": "identity",
        }
        request = pool.build_request(
            "POST", path, content=body, headers=headers, extensions={"connected": connected}
        )
        with contextlib.closing(self._send(pool, path, request)) as response:
            if not _has_frames(response):
                raise self._unexpected(response)
            if proxied := response.extensions.get("network_stream"):
                connected(proxied.get_extra_info("socket"))
            is_compressed = response.headers["Content-Type"] == compressed.MEDIA_TYPE
            given = (response.headers.get(f"Shardserve-{n}", "") for n in ("Workers", "Overlap"))
            workers, overlap = (int(n) if re.fullmatch("[0-9]{1,4}", n) else 1 for n in given)
            yield FrameBody(body_reader(response), is_compressed, workers, overlap)

    def close(self) -> None:
        for key in [key for key in self._pools if key[0] == os.getpid()]:
            self._pools.pop(key).close()

    def _send(self, pool: httpx.Client, path: str, request: httpx.Request) -> httpx.Response:
        """A successful response. One without a checksum may come of a corrupted header, so it is
        requested again; but proxies and older servers send none, so in the end it is accepted.
        """
        wants_frames = wire.MEDIA_TYPE in request.headers["Accept"]
        for _ in range(_UNVERIFIED_TRIES):
            try:
                with self._verifying():
                    response = pool.send(request, stream=True)
            except httpx.InvalidURL:  # httpx parses even a redirect that it does not follow.
                message = f"{self.url} responded with a redirect to no valid address."
                raise ShardserveError(message, "unexpected_response") from None
            if wants_frames and _has_frames(response):
                break
            with contextlib.closing(response):
                if wants_frames and response.is_success:
                    continue  # Unread, as it may be endless.
                response.read()
            if _is_verified(path, response) or _is_transient(response):
                break
        self._raise_for_status(response)
        return response

    def _pool(self, direct: bool) -> httpx.Client:
        # Forked children that shared a pool would read one another's responses.
        key = (os.getpid(), direct)
        if key not in self._pools:
            url, token, timeout = self.url, self._token, self._timeout
            # A server that needs long for a filter says so, rather than let the request time out.
            headers = {"Prefer": f"wait={min(timeout / 4, 1):.3f}".removesuffix(".000")}
            tls = partial(_tls_context, self._ca)
            pool = httpx.Client(
                base_url=url,
                headers=headers | ({"Authorization": f"Bearer {token}"} if token else {}),
                timeout=_timeouts(timeout),
                verify=tls(),
                transport=DirectTransport(tls) if direct else None,
                limits=_LIMITS,
                proxy=None if direct else proxy_for(url),
                trust_env=False,  # httpx reads NO_PROXY by other rules.
            )
            self._pools.setdefault(key, pool)
        return self._pools[key]

    @contextlib.contextmanager
    def _verifying(self) -> Iterator[None]:
        """Make an untrusted certificate a final error, as no retry would change it."""
        try:
            yield
        except httpx.TransportError as error:
            cause: BaseException | None = error
            while cause and not isinstance(cause, ssl.SSLCertVerificationError):
                cause = cause.__cause__ or cause.__context__
            if cause is None:
                raise
            raise ShardserveError(
                f"The certificate of {self.url} is not trusted: {cause}. If a private "
                "authority signed it, name that one's certificate with ca= or SHARDSERVE_CA.",
                "bad_certificate",
            ) from error

    def _raise_for_status(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        error = _problem(response) or self._unexpected(response)
        if _is_transient(response):
            error = BusyError(str(error), error.code if error.status in _BUSY else None)
            error.retry_after = _seconds_until(response.headers.get("Retry-After", "0"))
        raise error

    def _unexpected(self, response: httpx.Response) -> ShardserveError:
        kind = response.headers.get("Content-Type", "no content type")
        if redirected := response.next_request:
            # The query of a sign-in page may hold secrets.
            target = redirected.url.copy_with(userinfo=b"", query=None, fragment=None)
            what = (
                f"a redirect to {target}. The client follows none: if the server is there, give "
                "that address."
            )
        elif _is_transient(response):
            what = f"{kind}, as a gateway does when it gets no response from the server."
        else:
            what = f"{kind}, which is not how Shardserve responds. Is the URL right?"
        message = f"{self.url} responded {response.status_code} with {what}"
        return ShardserveError(message, "unexpected_response")


def _problem(response: httpx.Response) -> ShardserveError | None:
    """The error in the body, if that is one of the server's problem documents."""
    try:
        error = from_problem(response.json())
        # A gateway's may have a code too, but a number or a name such as "GW-1".
        is_ours = checksum.HEADER in response.headers or re.fullmatch("[a-z_]+", error.code)
    except (ValueError, KeyError, TypeError):
        return None
    return error if is_ours else None


def _is_transient(response: httpx.Response) -> bool:
    """A gateway's 500 may pass. The server's own would come again."""
    if (status := response.status_code) == httpx.codes.INTERNAL_SERVER_ERROR:
        return not _problem(response)
    return status in _BUSY or status in _ORIGIN_DOWN


def _has_frames(response: httpx.Response) -> bool:
    kind = response.headers.get("Content-Type")
    return response.is_success and kind in (wire.MEDIA_TYPE, compressed.MEDIA_TYPE)


def _is_verified(path: str, response: httpx.Response) -> bool:
    """Whether the response is surely the server's, to the very request. Raises if surely not."""
    request, status = response.request, response.status_code
    if checksum.HEADER not in response.headers or status == httpx.codes.NOT_ACCEPTABLE:
        return False  # `Accept` is not under the checksum.
    ours = checksum.Checksum(
        unquote(f"/{path}"), request.url.query, request.headers.get("Content-Type", "")
    )
    ours.add_body(request.content)
    is_intact = response.headers[checksum.HEADER] == ours.of(status, response.content)
    # A name such as "/data" reaches the server changed through a proxy that tidies paths.
    if not is_intact and status != httpx.codes.NOT_FOUND:
        raise wire.FrameError("a request or its response was changed on the way")
    return is_intact


def _timeouts(seconds: float) -> httpx.Timeout:
    return httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))


def _seconds_until(retry_after: str) -> float:
    """The delay that the header asks for, as a number of seconds or as a date."""
    with contextlib.suppress(ValueError):
        return min(_MAX_RETRY_AFTER, float(retry_after))
    with contextlib.suppress(ValueError):
        return min(_MAX_RETRY_AFTER, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0


@cache
def _tls_context(ca: str | None) -> ssl.SSLContext:
    if not ca:
        return httpx.create_ssl_context()
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise RequestError(f"{ca!r} cannot be read as PEM certificates: {error}.") from None
