"""Commands in a network that has only loopback, whose processes all end with them."""

import os
import shutil
import subprocess

import pytest


def isolated(*command):
    if not shutil.which("unshare") or _run("true").returncode:
        pytest.skip("needs unshare, ip, and the right to make namespaces")
    return _run(*command)


def _run(*command):
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    namespaces = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    loopback = ["sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && "$@"', "sh"]
    command = ["unshare", *as_root, *namespaces, *loopback, *map(str, command)]
    return subprocess.run(command, capture_output=True, text=True)
