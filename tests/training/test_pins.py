"""Streams and states on an untouched `train`, when its sibling and its sidecar change."""

import contextlib
import http.server
import threading
from itertools import islice

import pytest
from training_support import plain, resumed

import shardserve
import shardserve_client as ss
from shardserve.pipeline.views.ops import View
from shardserve.pipeline.views.resolve import resolve
from support import Server, example, write_shard

STREAMS = {
    "bucket_by": lambda ds: ds.batches(8, ["id"], bucket_by="text"),
    "len": lambda ds: ds.where("len(text) > 9").batches(8, ["id"]),
    "class": lambda ds: ds.rename({"label": "y"}).where('y == "cat"').batches(8, ["id"]),
    "among": lambda ds: ds.sample(0.5, among='label in ["dog"]').batches(8, ["id"]),
    "mix": lambda ds: (
        ss.mix([(ds, 1), (ds.skip(9), 1)])[:150]
        .where('label == "cat" and len(text) > 9')
        .batches(8, ["id"], bucket_by="text")
    ),
    "single": lambda ds: ds.where("id > 7").batches(8, ["id"]),
    "by": lambda ds: ds.split({"a": 1, "b": 1}, by="text")["a"].batches(8, ["id"]),
    "pack": lambda ds: ds.batches(2, ["id", "tokens"], pack={"tokens": 16}),
    "defaults": lambda ds: ds.batches(8),
    "rename": lambda ds: ds.rename({"id": "new", "old": None}).batches(8, ["new"]),
}


def write(folder, val, classes):
    with shardserve.Writer(folder / "scratch", class_names={"label": classes}) as writer:
        writer.write({"label": 0})
    (folder / "data").mkdir()
    (folder / "scratch/shardserve.json").rename(folder / "data/shardserve.json")
    train = [
        {"id": i, "label": i % 2, "text": b"x" * (1 + i * 7 % 23), "tokens": [i] * (1 + i % 5)}
        for i in range(200)
    ]
    write_shard(folder / "data/train.tfrecord", train)
    write_shard(folder / "data/val.tfrecord", [{**train[0], **val}])
    return folder / "data"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    changes = {"text": [b"a", b"b"], "id": [1, 2], "new": 1}
    return (
        write(tmp_path_factory.mktemp("before"), {"old": 1.5}, ["cat", "dog"]),
        write(tmp_path_factory.mktemp("after"), changes, ["dog", "cat"]),
    )


@pytest.fixture(scope="module")
def opened(folders):
    return [shardserve.open(folder, "train") for folder in folders]


@pytest.fixture(scope="module")
def servers(folders):
    with Server(folders[0]) as before, Server(folders[1]) as after:
        yield {"before": before, "after": after}


class Replica(http.server.ThreadingHTTPServer):
    """Stands for the server of one `version`. If `is_old`, it knows nothing of pins."""

    def __init__(self, servers, version="before", is_old=False):
        super().__init__(("127.0.0.1", 0), Forwarder)
        self.servers, self.version, self.is_old, self.refused = servers, version, is_old, 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class Forwarder(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        replica, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if replica.is_old and (b'"pins"' in body or b'"bucket_unit"' in body):
            body, replica.refused = body.replace(b"{", b'{"unknown": 1, ', 1), replica.refused + 1
        target, headers = (
            replica.servers[replica.version].http,
            {"Content-Type": "application/json"},
        )
        response = target.request(self.command, self.path, content=body, headers=headers)
        content = response.content
        if replica.is_old:
            content = content.replace(b',"takes_pins":true', b"")
        with contextlib.suppress(OSError):
            self.send_response(response.status_code)
            self.send_header("Content-Type", response.headers["Content-Type"])
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


def read(stream):
    return [plain(batch) for batch in stream]


def test_a_dataset_gives_the_same_batches_after_a_reload(servers, opened):
    with Replica(servers) as replica, ss.Client(replica.url) as client:
        ds = client.dataset("data.train")
        replica.version = "after"
        for name, make in STREAMS.items():
            assert read(make(ds)) == read(make(opened[0])), name


@pytest.mark.parametrize("name", ["bucket_by", "len", "class", "defaults"])
def test_an_old_server_is_sent_no_pins_and_gives_no_other_records(servers, opened, name):
    with Replica(servers, is_old=True) as replica, ss.Client(replica.url) as client:
        ds = client.dataset("data.train")
        assert read(STREAMS[name](ds)) == read(STREAMS[name](opened[0]))
        stream, replica.version = STREAMS[name](ds), "after"
        with pytest.raises(ss.MismatchError, match="too old"):
            next(stream)
        assert not replica.refused


@pytest.mark.parametrize(
    ("first", "second"),
    [(False, ("after", True)), (True, ("after", False)), (False, ("before", True))],
)
def test_replicas_of_mixed_releases_and_schemas(servers, opened, first, second):
    with Replica(servers, is_old=first) as one, Replica(servers, *second) as other:
        ds = ss.Client([one.url, other.url]).dataset("data.train")
        assert read(STREAMS["mix"](ds)) == read(STREAMS["mix"](opened[0]))


def test_an_old_server_cannot_vouch_for_a_split_of_a_mix(servers):
    with Replica(servers, is_old=True) as replica, ss.Client(replica.url) as client:
        ds = client.dataset("data.train")
        with pytest.warns(UserWarning, match="too old to check"):
            ss.mix([(ds.take(9), 1), (ds.skip(9), 1)]).split({"a": 1, "b": 1})


@pytest.mark.parametrize("name", ["bucket_by", "single", "by", "pack"])
def test_a_state_goes_on_with_the_same_records(opened, name):
    batches = list(STREAMS[name](opened[0]))
    rest = resumed(STREAMS[name](opened[1]), batches[2].state)
    assert [plain(batch)[1:] for batch in rest] == [plain(batch)[1:] for batch in batches[3:]]


@pytest.mark.parametrize(
    ("expression", "message"),
    [('label == "cat"', "label 0 is cat.*label 1 is cat"), ("len(text) < 9", "bytes.*strings")],
)
def test_a_state_whose_filter_has_changed_its_meaning_is_refused(opened, expression, message):
    before, after = (ds.where(expression) for ds in opened)
    first, *rest = before.batches(8)
    with pytest.raises(ss.MismatchError, match=message):
        after.batches(8).load_state_dict(first.state)
    older = {name: value for name, value in first.state.items() if name != "pins"}
    assert read(resumed(before.batches(8), older)) == read(rest)


def test_a_state_names_the_stored_feature_that_it_measures(local):
    def bucketed(name, key):
        return local[0].batches(8, {name: ss.VarLen(key=key)}, bucket_by=name)

    swapped = local[0].rename({"tokens": "x", "x": "tokens"})
    first, second = islice(bucketed("tokens", "tokens"), 2)
    for stream in (bucketed("tokens", "x"), swapped.batches(8, bucket_by="tokens")):
        with pytest.raises(ss.MismatchError, match="measured is 'tokens', not 'x'"):
            stream.load_state_dict(first.state)
    older = {name: value for name, value in first.state.items() if name != "measured"}
    for state in (first.state, {**older, "bucket_by": "ids"}):
        batch = next(resumed(bucketed("ids", "tokens"), state))
        assert batch.indices.tolist() == second.indices.tolist()
    packed = [ds.batches(2, {"tokens": ss.VarLen()}, pack=64) for ds in (local[0], swapped)]
    with pytest.raises(ss.MismatchError, match="measured"):
        packed[1].load_state_dict(packed[0].state_dict())


def test_a_feature_list_whose_name_is_taken_is_a_mismatch(tmp_path):
    write_shard(tmp_path / "train.tfrecord", [example({"id": 1}, {"x": [[1], [2]]})])
    write_shard(tmp_path / "val.tfrecord", [example({"id": 1, "x": 1}, {"x": [[1]]})])
    view = View(dataset="train", pins={"x": {"feature_list": True}})
    with pytest.raises(ss.MismatchError, match="sibling"):
        resolve(view, lambda *_: shardserve.open(tmp_path, "train")._source.snapshot(None))
