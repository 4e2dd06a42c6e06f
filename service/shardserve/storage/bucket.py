"""Requests to a bucket: what is done when its credentials are refused, or it is down."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from shardserve_client.errors import DataError, RequestError, UnavailableError

from .connection import PREFIXES, Connection, Policy, connect, variables
from .protocol import ObjectError, Retry
from .refusals import Failure, is_addressable

T = TypeVar("T")

Listing = tuple[list[str], list[dict[str, Any]]]
"""The keys of folders, and objects as obstore describes them."""

SCHEMES = tuple(PREFIXES)

_OUTAGE_FORGOTTEN_SECONDS = 30
_PAUSE_SECONDS = 0.25
_RENEWAL_SECONDS = 1.0
"""The least time between two, so that refusals do not flood a token service."""

_buckets: dict[tuple[str, bool], "Bucket"] = {}
_first_process: int | None = None


class Bucket:
    """A bucket. Its requests share a connection, and what they learn of an outage."""

    def __init__(self, url: str, anonymous: bool) -> None:
        self.url, self._anonymous = url, anonymous
        self.variables = variables(url.partition(":")[0])
        self._connection: Connection | None = None
        self._connecting = threading.Lock()
        self._renewable_at = 0.0
        self._region: str | None = None
        self._outage: tuple[float, float, str] | None = None  # First and last failure, and why.
        self._probing = threading.Lock()
        self._has_responded = False

    def list(self, folder: str) -> Listing:
        """What is directly in a folder, and every object below a part such as that of `//`."""

        def request(connection: Connection, policy: Policy) -> Listing:
            from obstore.exceptions import InvalidPathError

            is_lenient = connection.has_s3_interface
            try:
                if not is_lenient or not folder or is_addressable(folder):
                    found = connection.store(policy).list_with_delimiter(folder or None)
                    # The empty name is that of the keys that begin with a slash.
                    if not is_lenient or "" not in found["common_prefixes"]:
                        return list(filter(None, found["common_prefixes"])), found["objects"]
            except InvalidPathError:  # One such key costs obstore the whole listing.
                if not is_lenient:
                    raise
            return _list_any_keys(connection, folder and f"{folder}/")

        return self._try("list", folder, request, Retry(2))

    def read(
        self, key: str, etag: str | None, size: int, span: tuple[int, int], retry: Retry
    ) -> bytes:
        """obstore checks neither that the store heeded the condition, nor the body's length."""
        options = {"range": span, "if_match": etag} if etag else {"range": span}

        def request(connection: Connection, policy: Policy) -> bytes:
            response = connection.store(policy).get(key, options=options)
            meta = response.meta
            given = meta["e_tag"]
            if meta["size"] != size or (etag and given and _bare(given) != _bare(etag)):
                why = "has changed since it was listed"
                raise ObjectError.because(f"it {why}", f"{self.url}/{key} {why}.", "changed")
            if len(data := bytes(response.bytes())) != span[1] - span[0]:
                raise OSError(f"it sent {len(data):,} of {span[1] - span[0]:,} bytes")
            return data

        return self._try("read", key, request, retry)

    def write(self, key: str, data: bytes) -> None:
        self._try("write", key, lambda to, policy: to.store(policy).put(key, data), Retry())

    def _try(
        self, verb: str, key: str, request: Callable[[Connection, Policy], T], retry: Retry
    ) -> T:
        """obstore retries a request for a few seconds. This waits out longer outages."""
        _refuse_after_fork()
        began = time.monotonic()
        while True:
            # Well into an outage, one request asks whether it is over. The rest hold no thread.
            outage = self._outage and self._outage_beyond(retry)
            if outage and not self._probing.acquire(blocking=False):
                raise UnavailableError(self._cannot(verb, key) + outage, "store_unavailable")
            policy: Policy = "once" if outage else "list" if verb == "list" else "read"
            tried_at = time.monotonic()
            try:
                result = self._send(verb, key, request, policy)
            except UnavailableError as error:
                now, known = time.monotonic(), self._outage
                goes_on = known and tried_at - known[1] < _OUTAGE_FORGOTTEN_SECONDS
                why = str(error).removeprefix(self._cannot(verb, key))
                self._outage = (known[0] if known and goes_on else tried_at, now, why)
                # Other requests may be succeeding, and each of those ends the outage.
                is_over = now - began >= retry.seconds or self._outage_beyond(retry)
                if is_over or retry.cancelled.wait(_PAUSE_SECONDS):
                    raise
            else:
                self._outage, self._has_responded = None, True
                return result
            finally:
                if outage:
                    self._probing.release()

    def _send(
        self, verb: str, key: str, request: Callable[[Connection, Policy], T], policy: Policy
    ) -> T:
        """A refused request goes once more, with fresh credentials and the bucket's region."""
        connection = self._connection or self._connect()
        for may_renew in (True, False):
            try:
                return request(connection, policy)
            except connection.errors as error:
                failure = Failure(self.url, verb, key, error)
            if not (may_renew and (failure.is_of_credentials or failure.is_of_region)):
                break
            if (renewed := self._connect(connection, failure.is_of_region)) is connection:
                break
            connection = renewed
        raise failure.refusal(connection.is_anonymous, self._has_responded) or UnavailableError(
            f"{self._cannot(verb, key)}the store is not answering ({failure.reason}).",
            "store_unavailable",
        )

    def _cannot(self, verb: str, key: str) -> str:
        return f"Cannot {verb} {self.url}/{key}: "

    def _connect(self, refused: Connection | None = None, finds_region: bool = False) -> Connection:
        with self._connecting:
            if (current := self._connection) and current is not refused:
                return current
            if current and not finds_region and time.monotonic() < self._renewable_at:
                return current
            try:
                if current and finds_region:
                    self._region = current.find_region() or self._region
                self._connection = connect(self.url, self._anonymous, self._region)
            except DataError as error:
                if not self._has_responded:
                    raise
                # There were credentials, so clients wait for whoever renews them.
                raise UnavailableError(str(error), "store_unavailable") from None
            if current and not finds_region:
                self._renewable_at = time.monotonic() + _RENEWAL_SECONDS
            return self._connection

    def _outage_beyond(self, retry: Retry) -> str | None:
        if (outage := self._outage) is None:
            return None
        began, latest, why = outage
        is_current = time.monotonic() - latest < _OUTAGE_FORGOTTEN_SECONDS
        return why if is_current and latest - began >= retry.seconds else None


def bucket_at(url: str, anonymous: bool = False) -> Bucket:
    """The process's one bucket of that URL."""
    key = url, anonymous
    return _buckets.get(key) or _buckets.setdefault(key, Bucket(url, anonymous))


def forget_if_reconfigured(url: str, anonymous: bool) -> None:
    """Reading the variables is too slow for each request, so each discovery does it."""
    if bucket_at(url, anonymous).variables != variables(url.partition(":")[0]):
        _buckets.pop((url, anonymous), None)


def _list_any_keys(connection: Connection, prefix: str) -> Listing:
    paginator = connection.s3_client.get_paginator("list_objects_v2")
    pays = {"RequestPayer": "requester"} if connection.is_on("request_payer") else {}
    pages = partial(paginator.paginate, Bucket=connection.name, **pays)
    folders, objects = [], []
    for page in pages(Prefix=prefix, Delimiter="/"):
        objects += page.get("Contents", [])
        for key in (folder["Prefix"] for folder in page.get("CommonPrefixes", [])):
            if key.removeprefix(prefix) in ("/", "./", "../"):
                for below in pages(Prefix=key):
                    objects += below.get("Contents", [])
            else:
                folders.append(key.removesuffix("/"))
    return folders, [
        {
            "path": o["Key"],
            "size": o["Size"],
            "e_tag": o.get("ETag"),
            "last_modified": o.get("LastModified"),
        }
        for o in objects
        if not o["Key"].endswith("/")
    ]


def _refuse_after_fork() -> None:
    """obstore's threads do not survive a fork, and a request would wait for them for ever."""
    global _first_process
    _first_process = _first_process or os.getpid()
    if _first_process != os.getpid():
        raise RequestError(
            "An object store cannot be read in a forked process. Start workers with "
            'multiprocessing_context="spawn", or read through `shardserve serve`.'
        )


def _bare(etag: str) -> str:
    """Listings and headers quote it differently."""
    return etag.removeprefix("W/").strip('"')
