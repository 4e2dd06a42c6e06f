"""A network namespace with only loopback: tf.data service listens on every address it has."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_OUTER = "BENCHMARK_OUTER_NETWORK"


def _namespace() -> str:
    return str(Path("/proc/self/ns/net").readlink())


def is_isolated() -> bool:
    return _OUTER in os.environ and os.environ[_OUTER] != _namespace()


def configure(*command: str) -> None:
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(
            f"{error}\ntf.data service and the slow link need a network namespace of their own: "
            "Linux, unshare, iproute2, and root or unprivileged user namespaces. "
            "Without them, leave out slow_link and name other --peers than service."
        ) from None


def isolate() -> None:
    """Run this program again from its start, in a new namespace, unless it is in one."""
    if not is_isolated():
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        configure(*unshare, "true")
        command = [*unshare, sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, {**os.environ, _OUTER: _namespace()})
    configure("ip", "link", "set", "lo", "up")


@contextlib.contextmanager
def limited(rate: str) -> Iterator[None]:
    """Limit the namespace's loopback, and never the machine's own."""
    if not is_isolated():
        raise SystemExit("A slow link needs a network namespace of its own.")
    limit = ("tbf", "rate", rate, "burst", "1mb", "latency", "50ms")
    configure("tc", "qdisc", "add", "dev", "lo", "root", *limit)
    try:
        yield
    finally:
        configure("tc", "qdisc", "del", "dev", "lo", "root")
