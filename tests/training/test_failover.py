import contextlib
import signal
import ssl
import subprocess
import sys
import threading
import time
from itertools import islice, pairwise

import pytest
from training_support import ROWS, Relay, our_threads, plain, row

import shardserve_client as ss
from support import Server, wait_until, write_shard

ORDERS = [{}, {"bucket_by": "tokens"}, {"pack": 64}]


def read(dataset, **options):
    return [plain(batch) for batch in dataset.batches(16, epochs=3, **options)]


def refusal(status, retry_after=0):
    return (
        f"HTTP/1.1 {status} No\r\nRetry-After: {retry_after}\r\nContent-Length: 0\r\n\r\n".encode()
    )


@contextlib.contextmanager
def relays(server, *behaviours):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Relay(server, **behaviour)) for behaviour in behaviours]


def dataset_at(servers, **options):
    return ss.Client([server.url for server in servers], **options).dataset("rows")


def every(count, change):
    """Meddles once in so many bytes."""
    return lambda relay, data: change(data) if relay.bytes % count < len(data) else data


@pytest.mark.parametrize("order", ORDERS)
def test_steps_are_spread_and_keep_their_order(training_server, local, order):
    with relays(training_server, {}, {}, {}) as replicas:
        assert read(dataset_at(replicas), **order) == read(local[0], **order)
        assert all(replica.bytes > 2000 for replica in replicas)
        assert dataset_at(replicas).where("label == 3")[1]["id"] == 8


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("count", [1, 2])
def test_cuts_and_garbled_frames_change_nothing(training_server, local, order, count):
    garble = {"meddle": every(170_000, lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])}
    cut = {"meddle": every(150_000, lambda data: None)}
    with relays(training_server, *[garble, cut][:count]) as replicas:
        assert read(dataset_at(replicas), **order) == read(local[0], **order)
        assert len(replicas[0].requests) > 1


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_obeyed(training_server, local, status):
    times = []

    def respond(relay):
        times.append(time.monotonic())
        return refusal(status, 0.3) if len(times) < 2 else None

    with Relay(training_server, respond=respond) as relay:
        assert read(dataset_at([relay])) == read(local[0])
    assert [later - earlier >= 0.3 for earlier, later in pairwise(times)] == [True]


@pytest.mark.parametrize("fault", ["refuses", "hangs", "crawls"])
def test_a_bad_replica_is_routed_round_and_taken_back(training_server, local, fault):
    repaired = threading.Event()
    behaviour = {
        "refuses": {"respond": lambda relay: not repaired.is_set() and refusal(503)},
        "hangs": {"meddle": lambda relay, data: repaired.wait() and data},
        "crawls": {"meddle": lambda relay, data: [repaired.wait(1), data][1]},
    }[fault]
    with relays(training_server, behaviour, {}) as (bad, good):
        stream = dataset_at([bad, good], timeout=1000).batches(16, epochs=None, prefetch_bytes=1)
        expected = local[0].batches(16, epochs=None)
        with stream, expected:
            assert list(map(plain, islice(stream, 150))) == list(map(plain, islice(expected, 150)))
            assert bad.requests
            assert bad.bytes < good.bytes / 5
            repaired.set()
            while bad.bytes < 300_000:
                assert next(stream).indices.tolist() == next(expected).indices.tolist()


@pytest.mark.slow
def test_a_replica_with_other_data_is_never_used(training_server, local, tmp_path):
    shard = write_shard(tmp_path / "rows.tfrecord", [row(i + 1) for i in range(ROWS)])
    with Server(f"rows={shard}") as stale:
        client = ss.Client([stale.url, training_server.url])
        assert read(client.dataset("rows", local[0].fingerprint)) == read(local[0])
        assert len(client.dataset("other")) == 61
        with pytest.raises(ss.MismatchError, match="other data"):
            client.dataset("rows", "0" * 32)


def test_a_fault_of_the_data_is_not_blamed_on_a_replica(training_server):
    with relays(training_server, {"respond": lambda relay: refusal(503)}, {}) as replicas:
        stream = dataset_at(replicas).batches(1, {"tokens": ss.Fixed(len(row(0)["tokens"]))}, False)
        assert next(stream).indices == [0]
        with pytest.raises(ss.DataError, match="record 1,"):
            next(stream)


def test_when_all_are_down_one_error_names_each(training_server):
    with relays(training_server, {}, {}, {}) as replicas:
        client = ss.Client([replica.url for replica in replicas], retry_seconds=0.2)
        stream = client.dataset("rows").batches(8)
        client.close()
    for attempt in (lambda: next(stream), client.datasets):
        with pytest.raises(ss.UnavailableError, match="all 3 replicas after") as caught:
            attempt()
        assert all(replica.url in str(caught.value) for replica in replicas)
    assert not [name for name in our_threads() if "reader" in name]


@pytest.mark.slow
def test_three_servers_of_which_two_are_killed(training_paths, local):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(Server(*training_paths)) for _ in range(3)]
        stream, batches = dataset_at(servers).batches(8, epochs=4, prefetch_bytes=1), []
        for server in servers[:2]:
            batches += map(plain, islice(stream, 20))
            server.process.kill()
        batches += map(plain, stream)
    assert batches == [plain(batch) for batch in local[0].batches(8, epochs=4)]


@pytest.mark.parametrize("count", [1, 2])
def test_stats_count_batches_bytes_and_retries(training_server, count):
    shy = {"respond": lambda relay: len(relay.requests) == 1 and refusal(503)}
    with relays(training_server, *[shy] * count) as replicas:
        stream = dataset_at(replicas).batches(16, epochs=3)
        assert len(list(stream)) == stream.stats.batches == 189
        assert stream.stats.retries == count
        assert 0.9 < stream.stats.bytes / sum(replica.bytes for replica in replicas) < 1
        *totals, limit, advice = vars(stream.stats).values()
        assert all(value > 0 for value in totals) and limit and advice


@pytest.mark.slow
def test_a_private_authority_is_trusted_only_when_named(training_server, local, tmp_path):
    key, ca = tmp_path / "key.pem", tmp_path / "ca.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    arguments = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", ca]
    subprocess.run([*command.split(), *arguments], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(ca, key)
    with Relay(training_server, tls=tls) as relay:
        assert read(dataset_at([relay], ca=ca)) == read(local[0])
        with pytest.raises(ss.ShardserveError, match=r"not trusted.*SHARDSERVE_CA"):
            dataset_at([relay], retry_seconds=1000)
        with pytest.raises(ss.RequestError, match="cannot be read as PEM"):
            dataset_at([relay], ca=key)


WAITER = """
import sys, threading, shardserve_client as ss
stream = ss.Client(sys.argv[2:], timeout=1000).dataset("rows").batches(8, epochs=None)
try:
    next(stream if sys.argv[1] == "interrupt" else stream.map(dict, 2))
except KeyboardInterrupt:
    print([thread.name for thread in threading.enumerate()])
"""


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.slow
def test_ctrl_c_and_exit_leave_no_thread(training_server, count):
    def start(mode, replicas):
        command = [sys.executable, "-c", WAITER, mode, *(replica.url for replica in replicas)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    never = threading.Event()
    with relays(
        training_server, *[{"meddle": lambda *_: never.wait() and None}] * count
    ) as replicas:
        child = start("interrupt", replicas)
        wait_until(lambda: all(replica.bytes for replica in replicas))
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=60) == ("['MainThread']\n", "")
        never.set()
    with relays(training_server, *[{}] * count) as replicas:
        child = start("exit", replicas)
        assert (*child.communicate(timeout=60), child.returncode) == ("", "", 0)


def test_the_environment_names_the_servers_and_the_token(training_server, monkeypatch):
    with pytest.raises(ss.RequestError, match="SHARDSERVE_URL"):
        ss.Client()
    with relays(training_server, {}, {}) as replicas:
        monkeypatch.setenv("SHARDSERVE_URL", ", ".join(replica.url for replica in replicas))
        monkeypatch.setenv("SHARDSERVE_TOKEN", "open-sesame")
        assert len(read(ss.Client().dataset("rows"))) == 189
        assert all(b"Bearer open-sesame" in replica.requests[0] for replica in replicas)
