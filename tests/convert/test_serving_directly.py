import os
from pathlib import Path

import numpy as np
import pytest
from convert_support import fail, succeed

import shardserve
import shardserve_client as ss
from support import Server, ids, numbered, write_file, write_shard


def copies():
    return set(Path(os.environ["SHARDSERVE_CACHE_DIR"]).glob("converted-*/*/*"))


def test_a_table_is_converted_once_and_again_when_it_changes(tmp_path):
    path = write_file(tmp_path / "table.csv", b"id\n1\n2\n")
    before = copies()
    assert "Converting" in succeed("count", path)
    assert succeed("count", path) == "2\n"
    times = path.stat()
    path.write_bytes(b"id\n3\n4\n")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    dataset = shardserve.open(path)
    assert (dataset.name, ids(dataset)) == ("table", [3, 4])
    assert len(copies() - before) == 1
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_workers_serve_sources_that_the_config_describes(tmp_path):
    write_file(tmp_path / "rows.dat", b"1:a\n:b\n")
    write_file(tmp_path / "more.jsonl", b'{"id": 5}\n')
    config = """
        paths = ["more.jsonl"]
        [datasets.rows]
        path = "rows.dat"
        kind = "csv"
        options = { delimiter = ":", columns = ["id", "name"], defaults = { id = 9 } }
    """
    path = write_file(tmp_path / "serve.toml", config.encode())
    with Server("--config", path, "--workers", 2) as server, ss.Client(server.url) as client:
        assert ids(client.dataset("rows")) == [1, 9]
        assert client.dataset("rows")[1]["name"] == "b"
        assert ids(client.dataset("more")) == [5]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("options = { delimeter = ';' }", "Did you mean 'delimiter'?"),
        ("options = { decimal = 'dot' }", "decimal cannot be 'dot'"),
        ("kind = 'excel'", "kind cannot be 'excel'"),
    ],
)
def test_bad_options_in_the_config(tmp_path, line, message):
    write_file(tmp_path / "t.csv", b"id\n1\n")
    config = write_file(tmp_path / "c.toml", f"[datasets.t]\npath = 't.csv'\n{line}".encode())
    assert message in fail("count", "--config", config)


def test_splits_stay_apart_unless_they_are_named_as_one(tmp_path):
    write_file(tmp_path / "ships" / "train.csv", b"id\n1\n2\n")
    write_file(tmp_path / "ships" / "test.csv", b"id\n3\n")
    write_file(tmp_path / "ships" / "README.txt", b"Ships")
    assert ids(shardserve.open(tmp_path / "ships", "train")) == [1, 2]
    assert "joins the splits" in succeed("count", f"all={tmp_path / 'ships'}")
    assert ids(shardserve.open(f"all={tmp_path / 'ships'}")) == [3, 1, 2]


def test_a_path_that_holds_shards_is_never_converted(tmp_path):
    write_file(tmp_path / "a.csv", b"id\n7\n")
    write_shard(tmp_path / "deep" / "shard.npy", numbered(2))
    assert ids(shardserve.open(tmp_path / "deep" / "shard.npy")) == [0, 1]
    write_shard(tmp_path / "deep" / "data", numbered(2))
    assert "Converting" not in succeed("count", tmp_path)


def test_a_folder_of_two_kinds_is_refused(tmp_path):
    write_file(tmp_path / "a.csv", b"id\n7\n")
    np.save(tmp_path / "b.npy", [1])
    assert "both csv and arrays" in fail("count", tmp_path)


def test_bad_rows_follow_on_damage(tmp_path):
    path = write_file(tmp_path / "t.csv", b"id,s\n1,a\n2\n3,c\n")
    with pytest.raises(ss.DataError, match="line 3"):
        shardserve.open(path)
    assert ids(shardserve.open(path, on_damage="skip")) == [1, 3]
    assert "were skipped: 1" in succeed("count", path, "--on-damage", "skip")
