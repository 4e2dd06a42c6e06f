"""Shards to test with, written without the code under test, and real servers to serve them."""

import contextlib
import io
import os
import re
import resource
import struct
import subprocess
import sys
import tempfile
import time
import weakref
from pathlib import Path
from unittest import mock

import httpx
import pytest
from crc32c import crc32c

ROOT = Path(__file__).parent.parent
CORPUS = Path(os.environ.get("TFRECORD_CORPUS", ROOT.parent / "shared" / "corpus"))
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason=f"no corpus at {CORPUS}")


def varint(number):
    number &= 2**64 - 1
    out = bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes([*out, number])


def field(number, body):
    return varint(number << 3 | 2) + varint(len(body)) + body


def feature(values):
    """A serialized Feature of ints, floats or bytes. None and [] give one without a kind."""
    values = values.tolist() if hasattr(values, "tolist") else values
    values = values if isinstance(values, list) else [] if values is None else [values]
    if not values:
        return b""
    if isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    if isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(3, field(1, b"".join(map(varint, values))))


def entry(key, value):
    return field(1, field(1, key.encode() if isinstance(key, str) else key) + field(2, value))


def example(features, lists=None):
    """An Example; or with `lists`, which maps names to steps, a SequenceExample."""
    record = field(1, b"".join(entry(key, feature(values)) for key, values in features.items()))
    if lists is None:
        return record
    steps = {key: b"".join(field(1, feature(step)) for step in lists[key]) for key in lists}
    return record + field(2, b"".join(entry(key, value) for key, value in steps.items()))


def masked(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + masked(struct.pack("<Q", length))


def framed(records):
    """Records are bytes, or dicts of features."""
    payloads = [r if isinstance(r, bytes) else example(r) for r in records]
    return b"".join(header(len(payload)) + payload + masked(payload) for payload in payloads)


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def write_shard(path, records):
    return write_file(path, framed(records))


def numbered(count, start=0):
    return [{"id": i} for i in range(start, start + count)]


def ids(dataset, **options):
    """The `id` of every row of an epoch, in stored order unless asked otherwise."""
    stream = dataset.batches(**{"batch_size": 64, "shuffle": False, "features": ["id"], **options})
    return [number for batch in stream for number in batch["id"].tolist()]


def command(*arguments):
    return [sys.executable, "-m", "shardserve", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def run_here(*arguments, check=False):
    """As `run_cli`, but in this process, which saves half a second. Not for `serve`."""
    from shardserve.cli import main

    arguments, out, err, code = list(map(str, arguments)), io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["shardserve", *arguments]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            code = exit.code or 0
    assert not (check and code), err.getvalue()
    return subprocess.CompletedProcess(arguments, code, out.getvalue(), err.getvalue())


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


class Server:
    """`shardserve serve` in a process of its own, on a free loopback port."""

    def __init__(
        self, *arguments, port=0, env=None, ready=True, open_files=None, program=None, verify=True
    ):
        def limit():
            resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))

        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._log.close)  # It is read after the server has stopped, too.
        self.process = subprocess.Popen(
            [*(program or command("serve")), *map(str, arguments), "--port", str(port)],
            stdout=self._log,
            stderr=self._log,
            env={**os.environ, **(env or {})},
            cwd=tempfile.gettempdir(),
            preexec_fn=limit if open_files else None,
        )
        try:
            self.url = wait_until(self._announced_url)
            self.port = httpx.URL(self.url).port
            self.http = httpx.Client(base_url=self.url, timeout=60, verify=verify)
            wait_until(lambda: not ready or self.http.get("/readyz").status_code == 200, 120)
        except BaseException:
            self.process.kill()
            raise

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        return (found := re.search(r' at (https?://[^\s"]+)["\n]\s*', self.log)) and found[1]

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def stop(self):
        self.http.close()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.process.wait(20)
        self.process.kill()
        raise AssertionError(f"the server ignored SIGTERM:\n{self.log}")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()
