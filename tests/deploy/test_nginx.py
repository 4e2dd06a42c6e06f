"""deploy/nginx, under real nginx, in front of two replicas."""

import contextlib
import shutil
import socket
import ssl
import subprocess

import httpx
import numpy as np
import pytest

import shardserve
import shardserve_client as ss
from support import ROOT, Server, wait_until

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
TOKEN = "a-token-for-the-nginx-tests"
RECORDS = 40_000

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (NGINX and shutil.which("openssl")), reason="needs nginx and openssl"),
]


class Replicas:
    def __init__(self, data):
        self._data = data
        self.servers = []

    def start(self, port=0):
        return Server(f"rows={self._data}", port=port, env={"SHARDSERVE_TOKEN": TOKEN})

    def streaming(self):
        """The number of the replica that has a stream open."""
        for number, server in enumerate(self.servers):
            metrics = server.http.get("/metrics", headers={"Authorization": f"Bearer {TOKEN}"})
            if "\nshardserve_open_streams 1" in metrics.raise_for_status().text:
                return number
        raise AssertionError("no replica is streaming")

    def restart(self, number, kill):
        old = self.servers[number]
        if kill:
            old.process.kill()
        old.stop()
        self.servers[number] = self.start(old.port)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """160 MB: far more than the sockets between the replica and the reader can hold."""
    folder = tmp_path_factory.mktemp("nginx-data") / "rows"
    with shardserve.Writer(folder, shard_records=10_000) as writer:
        values = np.random.default_rng(0).random((RECORDS, 1024), np.float32)
        writer.write_batch({"id": np.arange(RECORDS), "values": values})
    return folder


@pytest.fixture(scope="module")
def replicas(data):
    replicas = Replicas(data)
    try:
        for _ in range(2):
            replicas.servers.append(replicas.start())
        yield replicas
    finally:
        for server in replicas.servers:
            server.stop()


@contextlib.contextmanager
def nginx(site, folder, replicas):
    """Runs the file as it is shipped, but for its addresses. Gives the port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    text = (ROOT / "deploy/nginx" / site).read_text()
    for number, server in enumerate(replicas.servers, 1):
        assert f"replica-{number}:8000" in text
        text = text.replace(f"replica-{number}:8000", f"127.0.0.1:{server.port}")
    for shipped in ("listen 443", "listen 8080"):
        text = text.replace(shipped, f"listen 127.0.0.1:{port}")
    assert text.count("listen ") == text.count("listen 127.0.0.1:") == 1
    shutil.copy(ROOT / "deploy/nginx/streaming.conf", folder)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    scratch = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}}\n"
        f"http {{ access_log off; {scratch}\n{text}\n}}"
    )
    log = folder / "error.log"
    process = subprocess.Popen([NGINX, "-c", folder / "nginx.conf", "-e", log])
    try:
        wait_until(lambda: (folder / "pid").exists() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield port
    finally:
        process.terminate()
        process.wait()


@pytest.fixture(scope="module")
def site(tmp_path_factory, replicas):
    """The URL, and the certificate to trust."""
    folder = tmp_path_factory.mktemp("nginx")
    (folder / "tls").mkdir()
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -keyout key.pem -out certificate.pem "
        "-subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(request.split(), cwd=folder / "tls", check=True, capture_output=True)
    with nginx("tls.conf", folder, replicas) as port:
        yield f"https://127.0.0.1:{port}/shardserve", str(folder / "tls/certificate.pem")


@pytest.mark.parametrize("kill", [False, True], ids=["stopped", "killed"])
def test_a_replica_is_restarted_mid_epoch_and_no_batch_changes(data, replicas, site, kill):
    url, certificate = site
    expected = shardserve.open(data).batches(100, seed=7)
    with ss.Client(url, TOKEN, ca=certificate) as client:
        stream = client.dataset("rows").batches(100, seed=7, prefetch_bytes=0)
        for step, (batch, wanted) in enumerate(zip(stream, expected, strict=True)):
            assert np.array_equal(batch["id"], wanted["id"])
            assert np.array_equal(batch["values"], wanted["values"])
            if step == 20:
                replicas.restart(replicas.streaming(), kill)
        assert step == RECORDS // 100 - 1
        assert stream.stats.retries > 0


def test_the_token_is_needed_through_the_proxy(site):
    url, certificate = site
    with pytest.raises(ss.ShardserveError) as refusal, ss.Client(url, "no", ca=certificate) as c:
        c.datasets()
    assert refusal.value.status == 401


def test_the_inspector_and_its_sign_in_work_under_the_prefix(site):
    url, certificate = site
    trust = ssl.create_default_context(cafile=certificate)
    with httpx.Client(verify=trust, follow_redirects=True) as browser:
        page = browser.get(url)
        assert str(page.url) == f"{url}/"
        assert "<html" in page.text
        assert browser.get(f"{url}/v1/datasets").status_code == 401
        signed = browser.post(f"{url}/session", headers={"Authorization": f"Bearer {TOKEN}"})
        assert signed.status_code == 204
        assert browser.get(f"{url}/v1/datasets").json()["datasets"][0]["records"] == RECORDS


def test_the_proxy_of_the_compose_file_serves_with_one_replica_down(tmp_path, replicas):
    with nginx("plain.conf", tmp_path, replicas) as port:
        replicas.servers[0].stop()
        try:
            with ss.Client(f"http://127.0.0.1:{port}", TOKEN) as client:
                for _ in range(2):
                    stream = client.dataset("rows").batches(1000, ["id"], shuffle=False)
                    assert np.array_equal(np.concatenate([b["id"] for b in stream]), range(RECORDS))
                    assert stream.stats.retries == 0
        finally:
            replicas.restart(0, kill=False)
