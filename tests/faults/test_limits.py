"""Input past each limit in docs/configuration.md, given to a server with little memory or time."""

import gzip
import io
import json
import resource
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import soundfile
from PIL import Image

import shardserve_client as ss
from shardserve_client.core import wire
from support import (
    Server,
    entry,
    field,
    framed,
    header,
    varint,
    wait_until,
    write_file,
    write_shard,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")]

MEMORY = 1 << 30
CPU_SECONDS = 20
"""For each test. Unlike the clock, this does not depend on what else the machine is doing."""
MEBIBYTE = 1 << 20
JSON = {"Content-Type": "application/json"}


def tensor(dtype, shape, values=b""):
    dimensions = b"".join(field(2, b"\x08" + varint(size)) for size in shape)
    return b"\x08" + varint(dtype) + field(2, dimensions) + values


def image_declaring(format, side):
    Image.new("L", (8, 8)).save(file := io.BytesIO(), format)
    data = bytearray(file.getvalue())
    if format == "PNG":
        struct.pack_into(">II", data, 16, side, side)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    elif format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    elif format == "GIF":
        struct.pack_into("<HH", data, 6, side, side)
    else:
        struct.pack_into("<II", data, 18, side, side)
    return bytes(data)


def endless_sound():
    soundfile.write(file := io.BytesIO(), np.zeros(100), 8000, format="FLAC")
    data = bytearray(file.getvalue())
    data[22:26] = b"\xff" * 4  # The low bits of the number of samples.
    return bytes(data)


def zlib_of_zeros(mebibytes):
    packer = zlib.compressobj()
    first, block = (
        packer.compress(bytes(MEBIBYTE)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12"
    )
    return first + block * (mebibytes - 1)


def gzip_of_4_gib(start, repeated):
    return gzip.compress(start) + gzip.compress(repeated * (MEBIBYTE // len(repeated))) * 4096


BOMBS = {
    "floats": tensor(1, [2**28 + 1], field(5, bytes(4))),
    "overflowing": tensor(1, [2**62] * 32),
    "axes": tensor(1, [2**62] * 200_000),
    "strings": tensor(7, [2**20], field(8, bytes(2**14))),
    "sound": endless_sound(),
    "zipped": zlib_of_zeros(2048),
    **{
        f"{format} {side}": image_declaring(format, side)
        for format in ("PNG", "JPEG", "GIF", "BMP")
        for side in (8193, 65_000)
    },
}
SIDECARS = ["shardserve.json", "features.json", "n.labels.txt"]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    small = [{"n": 1, "text": b"a"}] * 4
    write_shard(root / "small.tfrecord", small)
    write_shard(root / "large.tfrecord", [{"blob": bytes(8 * MEBIBYTE)}])
    write_file(root / "many.tfrecord", framed([{"n": n} for n in range(10)]) * 100_000)
    step = field(1, field(3, field(1, b"\x07\x08")))
    write_shard(root / "steps.tfrecord", [field(2, entry("steps", step * MANY))])
    write_shard(root / "bombs.tfrecord", [BOMBS])
    write_shard(root / "keys.tfrecord", [{f"k{n}": n} for n in range(20_001)])
    write_file(root / "riddled.tfrecord", (framed(small)[:-1] + b"?") * 1500)
    for name, length in {"cut": 2**31 - 1, "long": 2**31, "longest": 2**64 - 1}.items():
        write_file(root / f"{name}.tfrecord", framed(small) + header(length) + bytes(100))
    for name, start, repeated in [
        ("records", b"", framed(small)),
        ("zeros", b"", b"\0"),
        ("junk", framed(small), b"\x01\xfe"),
        ("giant", header(2**31 - 1), b"\0"),
    ]:
        write_file(root / f"{name}.tfrecord.gz", gzip_of_4_gib(start, repeated))
    paths = [f"{path.name.partition('.')[0]}={path}" for path in root.iterdir()]
    for number, name in enumerate([*SIDECARS, *SIDECARS[:2]]):
        shard = write_shard(root / str(number) / "data.tfrecord", small)
        paths.append(f"sidecar{number}={shard}")
        write_file(shard.with_name("dataset_info.json"), b"{}")
        with write_file(shard.with_name(name), b"[" * 100_000).open("r+b") as file:
            file.truncate(4 << 30 if number < len(SIDECARS) else 100_000)

    # The limits are in force from the start, since indexing is under test too.
    limits = ["prlimit", f"--data={MEMORY}", f"--cpu={2 * CPU_SECONDS}:unlimited"]
    program = [*limits, sys.executable, "-m", "shardserve", "serve"]
    options = ["--cache-size", "32MiB", "--cache-dir", root / "cache", "--threads", 2]
    options += ["--batch-memory", "2GiB"]
    one_pool = {"OPENBLAS_NUM_THREADS": "1"}  # Each thread's stack counts as memory.
    with Server(*paths, *options, program=program, ready=False, env=one_pool) as server:
        wait_until(lambda: server.http.get("/readyz").status_code == 200, 240)
        yield server


def allow_cpu(server, seconds):
    process = psutil.Process(server.process.pid)
    spent = int(sum(process.cpu_times()[:2]))
    process.rlimit(resource.RLIMIT_CPU, (spent + seconds, resource.RLIM_INFINITY))


@pytest.fixture
def server(running):
    allow_cpu(running, CPU_SECONDS)
    yield running
    assert refusal(running, plan()) is None
    assert "Traceback" not in running.log


def plan(dataset="small", ops=(), **options):
    return {"view": {"dataset": dataset, "ops": ops}, "batch_size": 1, "steps": 1, **options}


def refusal(server, plan):
    """The words of the error, whether it comes before the stream or in it."""
    response = server.http.post("/v1/batches", content=json.dumps(plan), headers=JSON)
    if response.is_error:
        return response.json()["detail"]
    return wire.read_frame(io.BytesIO(response.content).readinto).metadata.get("error")


def where(expression):
    return plan(ops=[{"op": "where", "expression": expression}])


def mix(sources=1, depth=1, ops=()):
    view = {"dataset": "small", "ops": ops}
    for _ in range(depth):
        view = {"mix": {"sources": [{"view": view, "weight": 1}] * sources}, "ops": ops}
    return plan(view=view)


def listing(indices, dataset="small"):
    return {"dataset": dataset, "ops": [{"op": "indices", "indices": indices}]}


def count(server, view):
    body = view if isinstance(view, str) else json.dumps(view)
    document = server.http.post("/v1/count/records", content=body, headers=JSON).json()
    return document.get("count", document)


def reading(spec, dataset="small", key="n", **options):
    return plan(dataset, features={key: spec}, **options)


def repeated(dataset, rows, **options):
    return plan(dataset, [{"op": "indices", "indices": [0] * rows}], batch_size=rows, **options)


SPLIT = {"op": "split", "weights": [1], "part": 0}
MANY = 1_000_000
PLANS = {
    "brackets": (lambda: where("(" * 100_000), "more than 40 deep"),
    "negations": (lambda: where("not " * 40 + "n == 1"), "more than 40 deep"),
    "calls": (lambda: where("any(" * 100_000), "more than 40 deep"),
    "long number": (lambda: where("n == " + "9" * MANY + "x"), "column 6"),
    "open quote": (lambda: where("text == '" + "a" * MANY), "never closed"),
    "long expression": (lambda: where(f"text == '{'a' * 50 * MANY}'"), "50,000,000 characters"),
    "long list": (lambda: where(f"n in [{'0,' * 5 * MANY}]"), "4,194,304 values"),
    "many terms": (lambda: where(" or ".join(["n == 1"] * 100_000)), "262,144 tokens"),
    "applied ops": (lambda: plan(view={**mix(2**16)["view"], "ops": [SPLIT] * 9}), "524,288"),
    "features of a mix": (
        lambda: plan(view={"mix": {"sources": [{"view": {"dataset": "keys"}, "weight": 1}] * 999}}),
        "4,194,304 features",
    ),
    "values": (lambda: plan(features=[{}] * 15 * MANY), "2,097,152 keys and values"),
    "last index": (lambda: plan(view=listing([0] * MANY + [0.5])), "valid integer"),
    "ops": (lambda: plan(ops=[SPLIT] * 257), "at most 256"),
    "nested ops": (lambda: mix(depth=2, ops=[SPLIT] * 256), "320 operations"),
    "deep mix": (lambda: mix(depth=33), "nested 32 deep"),
    "deeper mix": (lambda: mix(depth=200), "view.mix"),
    "wide mix": (lambda: mix(sources=2**16 + 1), "65,536 sources"),
    "parts": (lambda: plan(ops=[{**SPLIT, "weights": [1] * (2**16 + 1)}]), "65,536 parts"),
    "bad indices": (lambda: plan(ops=[{"op": "indices", "indices": [""] * 2 * MANY}]), "integer"),
    "bad names": (lambda: plan(features=[0] * 2 * MANY), "features"),
    "unknown fields": (lambda: plan(**dict.fromkeys(map(str, range(2**16)))), "65,536 entries"),
    "rows": (lambda: plan(batch_size=2**22 + 1), "4194304"),
    "ranks": (lambda: plan(world_size=2**22 + 1), "4194304"),
    "packed row": (lambda: plan(features=["n"], pack={"n": 2**26 + 1}), "67108864"),
    "stored bytes": (lambda: repeated("large", 257), "the limit is 2,147,483,648"),
    "copies": (
        lambda: plan("large", features={n: {"spec": "Fixed", "key": "blob"} for n in range(2000)}),
        "the limit is 2,147,483,648",
    ),
    "defaults": (
        lambda: reading({"spec": "Fixed", "shape": [2**29], "default": 0}),
        "the limit is 2,147,483,648",
    ),
    "shape": (lambda: reading({"spec": "VarLen", "shape": [2**62] * 9}), "A shape may have"),
    "resized image": (lambda: reading({"spec": "Image", "size": [8193] * 2}), "67,108,864 pixels"),
    "decoded bytes": (
        lambda: repeated("small", 99, features={"text": {"spec": "Image", "size": [8192] * 2}}),
        "the limit is 2,147,483,648",
    ),
    "keys": (lambda: plan("keys"), "more than 20,000 keys"),
    "cut record": (lambda: plan("cut"), "the record takes 2147483663 bytes"),
    "long record": (lambda: plan("long"), "no record may exceed 2147483647"),
    "longest record": (lambda: plan("longest"), "no record may exceed 2147483647"),
    "damage": (lambda: plan("riddled"), "1,499 more"),
}


@pytest.mark.parametrize("name", PLANS)
def test_a_plan_past_a_limit(server, name):
    make, words = PLANS[name]
    assert words in refusal(server, make())


def test_plans_just_within_the_limits(server):
    assert refusal(server, where("not " * 39 + "n != 1")) is None
    assert refusal(server, where(f"n in {list(range(100_000))}")) is None
    assert refusal(server, mix(depth=31, ops=[SPLIT] * 10)) is None
    assert refusal(server, mix(depth=32)) is None


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: f"text != '{'a' * 30 * MANY}'", 4),
        (lambda: "text != '%s'" % ("\\n" * 5 * MANY), 4),
        (lambda: f"text in {[f'{n:032x}' for n in range(MANY)] + ['a', 'b']}", 4),
        (lambda: f"n in {[*range(-MANY * 10**12, 0, 10**12), 3, 9]}", 200_000),
    ],
    ids=["string", "escapes", "strings", "ids"],
)
def test_a_long_expression(server, make, expected):
    with ss.Client(server.url) as client:
        ds = client.dataset("small" if expected == 4 else "many")
        assert len(ds.where(make())) == expected


def test_a_split_of_a_wide_mix_into_many_parts(server):
    weights = [1e-9] * (2**16 - 1) + [1]
    split = {"op": "split", "weights": weights, "part": 2**16 - 1, "by": "n"}
    wide = plan(view={**mix(2**16)["view"], "ops": [split]}, batch_size=2048)
    assert refusal(server, wide) is None


def test_a_list_of_indices_that_is_sent_again_is_not_parsed_again(server):
    """Each takes a tenth of a second of CPU or more to parse, so they would pass the cap."""
    body = json.dumps(plan(view=listing([n % 4 for n in range(3 * MANY)]), seed="SEED"))
    for seed in range(80):
        request = {"content": body.replace('"SEED"', str(seed)), "headers": JSON}
        assert server.http.post("/v1/count/steps", **request).json() == {"count": 1}


def test_many_large_bodies_at_once(server):
    """Together they are more than the server's memory. Every other one is invalid."""
    allow_cpu(server, 4 * CPU_SECONDS)  # It parses 1.2 GB, at about a second a body.
    start = json.dumps(listing(list(range(MANY)), "many")).encode()

    def send(number):
        pieces = [start, *[b" " * MEBIBYTE] * 52, b"x" * (number % 2)]
        return server.http.post("/v1/count/records", content=iter(pieces), headers=JSON).json()

    with ThreadPoolExecutor(20) as pool:
        responses = pool.map(send, range(20))
        assert refusal(server, plan()) is None
        assert [r.get("count") or r["status"] for r in responses] == [MANY, 400] * 10


def test_a_body_that_is_all_indices(server):
    assert count(server, listing(list(range(MANY)) * 8, "many")) == 8 * MANY


def test_open_requests_share_a_limit_on_their_bodies(tmp_path):
    def stream(first):
        endless = plan(view=listing([first] + [0] * 100_000), epochs=None, steps=None)
        return server.http.stream("POST", "/v1/batches", json=endless)

    def status(first):
        with stream(first) as response:
            return response.status_code

    shard = write_shard(tmp_path / "small.tfrecord", [{"n": 1}] * 4)
    with Server(shard, "--batch-memory", "2MB") as server:
        with stream(0):
            assert (status(0), status(1)) == (200, 503)
            assert refusal(server, plan()) is None
        wait_until(lambda: status(1) == 200)


def test_scans_fit_small_budgets(tmp_path):
    records = [{"n": n, "ids": [1] * (1000 if n % 100 else 20_000)} for n in range(1000)]
    budgets = ["--batch-memory", "1MB", "--stream-memory", "1GB"]
    with Server(write_shard(tmp_path / "a.tfrecord", records), *budgets) as server:
        longest = {"dataset": "a", "ops": [{"op": "where", "expression": "len(ids) > 1000"}]}
        assert count(server, longest) == 10
        statistics = server.http.get("/v1/datasets/a/stats", params={"wait": 60}).json()
        assert statistics["features"]["ids"]["values"] == 1_190_000


def test_showing_a_record_of_a_million_steps(server):
    url = "/v1/datasets/steps/records"
    for _ in range(10):
        (record,) = server.http.get(url, params={"max_values": 4}).json()["records"]
        assert record["features"] == {"steps": [[7, 8], [7, 8]]}
        assert record["cut"] == {"steps": {"values": 2 * MANY, "steps": MANY}}
        last = server.http.get(f"{url}/0/value", params={"feature": "steps", "step": MANY - 1})
        assert "is int64, not bytes" in last.json()["detail"]


@pytest.mark.parametrize("name", ["records", "zeros", "junk", "giant"])
def test_a_gzip_that_inflates_on_and_on(server, name):
    assert "its budget of 33,554,432 bytes" in refusal(server, plan(name))


@pytest.mark.parametrize("declared", [True, False])
def test_a_body_past_the_limit(server, declared):
    pieces = [b" " * MEBIBYTE] * 65
    body = b"".join(pieces) if declared else iter(pieces)
    response = server.http.post("/v1/batches", content=body, headers=JSON)
    assert (response.status_code, response.json()["code"]) == (413, "request_too_large")


def test_a_body_nested_without_end(server):
    assert server.http.post("/v1/batches", content="[" * MANY, headers=JSON).status_code == 400


@pytest.mark.parametrize(
    ("key", "spec", "words"),
    [
        ("floats", ss.Tensor(), "a tensor may have 1,073,741,824 bytes"),
        ("overflowing", ss.Tensor(), "a tensor may have 1,073,741,824 bytes"),
        ("strings", ss.Tensor(), "a tensor may have 1,073,741,824 bytes"),
        ("axes", ss.Tensor(), "a tensor may have 32"),
        ("sound", ss.Audio(), "the limit is 268,435,456"),
        *((key, ss.Image((8, 8)), "67,108,864") for key in BOMBS if " " in key),
    ],
)
def test_a_value_that_declares_too_much(server, key, spec, words):
    with ss.Client(server.url) as client, pytest.raises(ss.DataError, match=words):
        next(iter(client.dataset("bombs").batches(1, features={key: spec})))


@pytest.mark.parametrize(
    ("key", "spec", "words"),
    [
        (
            "zipped",
            {"spec": "Raw", "stored_dtype": "u1", "shape": 8, "compression": "zlib"},
            "exceeds",
        ),
        (
            "sound",
            {"spec": "Padded", "length": 2**26 + 1},
            "the limit is 2,147,483,648 (--batch-memory",
        ),
    ],
)
def test_shaping_on_the_server_is_bounded(server, key, spec, words):
    accept = {"Accept": "application/x-ndjson"}
    with server.http.stream(
        "POST", "/v1/batches", json=reading(spec, "bombs", key), headers=accept
    ) as r:
        assert words in next(r.iter_text())


@pytest.mark.parametrize("number", range(5))
def test_a_sidecar_too_large_or_too_deep_is_set_aside(server, number):
    (warning,) = server.http.get(f"/v1/datasets/sidecar{number}").json()["warnings"]
    assert ("67,108,864 bytes" if number < len(SIDECARS) else "recursion") in warning
    assert refusal(server, plan(f"sidecar{number}")) is None


READ_A_FRAME = """
import sys
from shardserve_client.core import wire
try:
    wire.read_frame(sys.stdin.buffer.readinto)
except wire.FrameError as error:
    print(error)
"""


def frame_describing(shape):
    text = b'{"__metadata__":{},"a":{"dtype":"U8","data_offsets":[0,0],"shape":%s}}' % shape
    return framed([struct.pack("<Q", len(text)) + text])


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (header(2**33 + 1), "the limit is 8,589,934,592"),
        (frame_describing(b"[" * 100_000), "recursion"),
        (frame_describing(b"%a" % ([2**62] * 200_000)), "no possible shape"),
    ],
    ids=["long", "deep", "axes"],
)
def test_the_client_refuses_a_vast_frame(frame, words):
    limits = ["prlimit", f"--data={MEMORY}", f"--cpu={CPU_SECONDS}"]
    program = ["env", "OPENBLAS_NUM_THREADS=1", *limits, sys.executable, "-c", READ_A_FRAME]
    assert words in subprocess.check_output(program, input=frame).decode()
