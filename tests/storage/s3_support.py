"""A real S3 server, SeaweedFS, on loopback and with keys of its own."""

import contextlib
import json
import shutil
import socket
import subprocess

import httpx
from obstore.store import S3Store

from support import wait_until

KEY, SECRET = "test-key", "test-secret"
_PORTS = [f"-{s}.port{p}" for s in ("master", "volume", "filer", "s3") for p in ("", ".grpc")]


def free_ports(count):
    """Below the range of outgoing connections, which could take one during a restart."""
    ports = []
    for port in range(21000, 30000):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise AssertionError("no free ports")


class Seaweed:
    """The S3 gateway has a process to itself, so that it can be killed and started again."""

    def __init__(self, folder):
        assert shutil.which("weed"), "these tests need SeaweedFS: put `weed` on PATH"
        self._folder = folder
        self._ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
        self.endpoint = f"http://127.0.0.1:{self._ports['-s3.port']}"
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self._processes = []

    def environment(self):
        return {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.endpoint,
        }

    def bucket(self, name="data"):
        return S3Store(
            name,
            access_key_id=KEY,
            secret_access_key=SECRET,
            endpoint=self.endpoint,
            client_options={"allow_http": True},
        )

    def _run(self, *arguments):
        with (self._folder / "log").open("ab") as log:
            process = subprocess.Popen(
                ["weed", *arguments], stdout=log, stderr=log, cwd=self._folder
            )
        self._processes.append(process)

    def _wait_for(self, method, url):
        def answers():
            assert self._processes[-1].poll() is None, (self._folder / "log").read_text()
            with contextlib.suppress(httpx.TransportError):
                return httpx.request(method, url, trust_env=False).status_code < 500

        wait_until(answers)

    def start_gateway(self):
        ports = self._ports
        self._run(
            "s3",
            "-ip.bind=127.0.0.1",
            f"-port={ports['-s3.port']}",
            f"-port.grpc={ports['-s3.port.grpc']}",
            "-port.iceberg=0",
            f"-filer=127.0.0.1:{ports['-filer.port']}.{ports['-filer.port.grpc']}",
            "-config=s3.json",
            "-localSocket=s3.sock",
        )
        self._wait_for("GET", self.endpoint)

    def kill_gateway(self):
        process = self._processes.pop()
        process.kill()
        process.wait()

    def __enter__(self):
        try:
            self._run(
                "server",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
                "-master.telemetry=false",
                "-master.peers=none",
                "-master.volumeSizeLimitMB=256",
                "-volume.max=32",
                "-volume.minFreeSpace=0",
                "-dir=.",
                "-filer",
                "-filer.localSocket=filer.sock",
                *(f"{flag}={port}" for flag, port in self._ports.items()),
            )
            filer = f"http://127.0.0.1:{self._ports['-filer.port']}"
            self._wait_for("POST", f"{filer}/buckets/data/")
            self.start_gateway()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        while self._processes:
            self.kill_gateway()
