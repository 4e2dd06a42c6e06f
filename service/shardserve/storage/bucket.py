"""The client of a bucket, through obstore: credentials, retries, and errors put into words."""

import configparser
import contextlib
import os
import random
import re
import threading
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from shardserve_client.errors import DataError, RequestError, ShardserveError, UnavailableError

from .protocol import Retry

T = TypeVar("T")

_VARIABLES = {"s3": "AWS_*", "gs": "GOOGLE_*", "az": "AZURE_*"}
SCHEMES = tuple(_VARIABLES)

_ENDPOINT = re.compile(r"(AWS|AZURE)_\w*ENDPOINT(_URL(_S3)?)?|GOOGLE_BASE_URL")
_HOPELESS = re.compile("redirect|InvalidPath|non-partial response")
_TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "15s", "timeout": "10m"}
_OUTAGE_FORGOTTEN_SECONDS = 30

_first_process: int | None = None


class Bucket:
    """A bucket's connection. Its requests share what they learn of an outage."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._scheme = url.partition(":")[0]
        self._store = _connect(url, self._scheme)
        self._outage: tuple[float, float, str] | None = None  # First and last failure, and why.
        self._probing = threading.Lock()
        self._has_responded = False

    def list(self, folder: str) -> tuple[list[str], list[dict[str, Any]]]:
        """The folders and objects directly in a folder, from every page of the listing."""
        found = self._try(
            "list", folder, lambda: self._store.list_with_delimiter(folder or None), Retry(5)
        )
        return found["common_prefixes"], found["objects"]

    def read(
        self, key: str, etag: str | None, size: int, span: tuple[int, int], retry: Retry
    ) -> bytes:
        """obstore checks neither that the store heeded the condition, nor the body's length."""
        options = {"range": span, **({"if_match": etag} if etag else {})}

        def request() -> bytes:
            response = self._store.get(key, options=options)
            given = response.meta["e_tag"]
            if response.meta["size"] != size or (etag and given and _bare(given) != _bare(etag)):
                raise DataError(f"{self.url}/{key} has changed since it was listed.", "changed")
            if len(data := bytes(response.bytes())) != span[1] - span[0]:
                raise OSError(f"it sent {len(data):,} of {span[1] - span[0]:,} bytes")
            return data

        return self._try("read", key, request, retry)

    def write(self, key: str, data: bytes) -> None:
        self._try("write", key, lambda: self._store.put(key, data), Retry())

    def _try(self, verb: str, key: str, request: Callable[[], T], retry: Retry) -> T:
        from obstore.exceptions import BaseError

        _refuse_after_fork()
        pause, deadline = 0.05, time.monotonic() + retry.seconds
        while True:
            with contextlib.ExitStack() as stack:
                if outage := self._outage_beyond(retry):
                    # One request finds out whether it is over. The rest hold up no thread.
                    if not self._probing.acquire(blocking=False):
                        raise self._unavailable(verb, key, outage)
                    stack.callback(self._probing.release)
                try:
                    result = request()
                except (BaseError, OSError, ValueError) as error:
                    if refusal := self._refusal(verb, key, error):
                        raise refusal from None
                    reason = _reason(error)
                else:
                    self._outage, self._has_responded = None, True
                    return result
            now, known = time.monotonic(), self._outage
            goes_on = known and now - known[1] < _OUTAGE_FORGOTTEN_SECONDS
            self._outage = (known[0] if known and goes_on else now, now, reason)
            pause = min(2 * pause, 2)
            # Other requests may be succeeding, and each of those ends the outage.
            is_over = now >= deadline or self._outage_beyond(retry)
            if is_over or retry.cancelled.wait(pause * random.SystemRandom().uniform(0.5, 1)):
                raise self._unavailable(verb, key, reason)

    def _outage_beyond(self, retry: Retry) -> str | None:
        if (outage := self._outage) is None:
            return None
        began, latest, reason = outage
        is_current = time.monotonic() - latest < _OUTAGE_FORGOTTEN_SECONDS
        return reason if is_current and latest - began >= retry.seconds else None

    def _unavailable(self, verb: str, key: str, reason: str) -> UnavailableError:
        return UnavailableError(
            f"Cannot {verb} {self.url}/{key}: the store is not answering ({reason}).",
            "store_unavailable",
        )

    def _refusal(self, verb: str, key: str, error: Exception) -> ShardserveError | None:
        """None where another try might do better."""
        text, url, reason = str(error), f"{self.url}/{key}", _reason(error)
        status = int(found[1]) if (found := re.search(r"status code: (\d{3})", text)) else 0
        hint = f"Check the {_VARIABLES[self._scheme]} variables."
        if status in (408, 429) or status >= 500 or "<Code>RequestTimeout<" in text:
            return None
        if re.search(r"/latest/api/token|computeMetadata|identity/oauth2/token", text):
            if self._has_responded:  # There were credentials, and this was their renewal.
                return None
            return DataError(f"No credentials were found for {self.url}. {hint}", "store_refused")
        if status == 404 and (verb != "read" or "NoSuchBucket" in text):
            return DataError(f"The bucket {self.url} does not exist.", "no_bucket")
        if status in (404, 412, 416):
            return DataError(f"{url} has changed or been deleted since it was listed.", "changed")
        if status in (401, 403):
            return DataError(
                f"The credentials were refused when trying to {verb} {url} ({reason}). {hint}",
                "store_refused",
            )
        if status or isinstance(error, ValueError) or _HOPELESS.search(text):
            return DataError(f"Cannot {verb} {url}: {reason}. {hint}", "store_refused")
        return None


def bucket_at(url: str) -> Bucket:
    prefixes = tuple(pattern.rstrip("*") for pattern in _VARIABLES.values())
    return _bucket(url, tuple(item for item in os.environ.items() if item[0].startswith(prefixes)))


@cache
def _bucket(url: str, configuration: object) -> Bucket:
    return Bucket(url)


def _connect(url: str, scheme: str) -> Any:
    try:
        from obstore.exceptions import BaseError
        from obstore.store import from_url
    except ImportError:
        raise RequestError(f"Reading {url} needs obstore: install 'shardserve[cloud]'.") from None
    options: Any = dict(_TIMEOUTS)
    if any(_ENDPOINT.fullmatch(n) and v.startswith("http://") for n, v in os.environ.items()):
        options["allow_http"] = True
    config: Any = _aws_profile() if scheme == "s3" else {}
    try:
        # Retries are ours, as obstore's cannot be cancelled and know nothing of one another.
        return from_url(url, client_options=options, retry_config={"max_retries": 0}, **config)
    except (BaseError, ValueError) as error:
        hint = f"Check the {_VARIABLES[scheme]} variables."
        raise DataError(f"Cannot open {url}: {_reason(error)}. {hint}", "store_refused") from None


def _aws_profile() -> dict[str, str]:
    """Keys and a region from the AWS command's files, which obstore does not read."""
    environment, name = os.environ, os.environ.get("AWS_PROFILE") or "default"
    profile: dict[str, str] = {}
    for variable, file, section in (
        ("AWS_CONFIG_FILE", "config", name if name == "default" else f"profile {name}"),
        ("AWS_SHARED_CREDENTIALS_FILE", "credentials", name),
    ):
        parser = configparser.RawConfigParser()
        with contextlib.suppress(configparser.Error, KeyError, RuntimeError, UnicodeError):
            parser.read(Path(environment.get(variable, f"~/.aws/{file}")).expanduser())
            profile.update(parser[section])
    wanted = [] if environment.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"} else ["region"]
    if not environment.keys() & {"AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"}:
        wanted += ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"]
        if name != "default" and "aws_access_key_id" not in profile:
            raise DataError(
                f"The AWS profile {name!r} holds no keys. For single sign-on or a role, set the "
                "variables that `aws configure export-credentials --format env` prints.",
                "store_refused",
            )
    return {key.removeprefix("aws_"): profile[key] for key in wanted if key in profile}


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


def _reason(error: Exception) -> str:
    """Without the request's URL or the store's whole response, which may hold a signature."""
    text = str(error)
    if found := re.search(r'<Code>(\w+)</Code>|message: "([^"]+)"', text):
        return found[1] or found[2]
    first = re.sub(r"\?\S+", "", text.partition("\n")[0])
    return first.rpartition(" - ")[2][:300].rstrip(".: ")
