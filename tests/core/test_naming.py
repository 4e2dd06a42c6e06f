import errno
import os
import pickle
import re
import string
import warnings

import pytest
from known_layouts import DOUBTFUL, LAYOUTS, expand

import shardserve
import shardserve_client as ss
from shardserve.catalog.catalog import Catalog
from shardserve.catalog.discovery import discover
from shardserve.catalog.grouping import group_files
from shardserve.settings import load_settings
from support import Server, ids, run_here, write_file, write_shard


def lay_out(root, files):
    for number, name in enumerate(expand(files)):
        write_shard(root / name, [{"id": number}])
    return root


def check(tmp_path, layout):
    """The warnings of each dataset, once its names and files are found to be right."""
    discovery = discover([str(lay_out(tmp_path / "d", " ".join(layout.values())))])
    found = {
        d.name: (sorted(s.label for s in d.shards), d.former_names) for d in discovery.datasets
    }
    expected = {}
    for names, files in layout.items():
        name, *former = names.split(" < ")
        expected[name] = sorted(expand(files)), tuple(n for n in former if n != "?")
    assert found == expected
    assert not discovery.skipped
    return [" ".join(dataset.warnings) for dataset in discovery.datasets]


def opened(*arguments):
    """The ids of a dataset, and the warnings that opening it gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dataset = shardserve.open(*arguments)
    assert all(warning.filename == __file__ for warning in caught)
    return ids(dataset), " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("source", LAYOUTS)
def test_known_layouts(tmp_path, source):
    assert not any(check(tmp_path, LAYOUTS[source]))


@pytest.mark.parametrize("source", DOUBTFUL)
def test_doubtful_layouts_get_a_warning_on_each_dataset(tmp_path, source):
    pattern, layout = DOUBTFUL[source]
    assert all(re.search(pattern, warning) for warning in check(tmp_path, layout))


def test_every_id_of_two_characters():
    letters = string.ascii_letters + string.digits + "-_"
    tails = [a + b for a in letters for b in letters]
    assert list(group_files(["d"], [f"{tail}.tfrecord" for tail in tails])) == ["d"]
    splits = ("train", "validate", "test")
    groups = group_files(["d"], [f"{split}{tail}.tfrecord" for split in splits for tail in tails])
    assert {name: (len(g.files), g.warnings) for name, g in groups.items()} == {
        f"d.{split}": (4096, []) for split in splits
    }


def test_shards_may_start_with_an_underscore(tmp_path):
    root = lay_out(tmp_path / "d", "{0a,Zk,_0,__,_q}.tfrecord")
    for marker in ("_SUCCESS", "_started_17", "_committed_17", "_notes", "._0a.tfrecord"):
        write_file(root / marker, b"" if marker == "_SUCCESS" else b"some plain text")
    for path in (root, root / "*", f"all={root}"):
        assert opened(path) == ([0, 1, 2, 3, 4], "")
    write_file(root / "_z.tfrecord", b"\0" * 40)
    with pytest.raises(ss.DataError, match=r"_z\.tfrecord"):
        ids(shardserve.open(root))


@pytest.mark.parametrize(
    "other",
    [
        "_temporary/0/part-00001",
        ".old/x.tfrecord",
        "incomplete.A1B2C3_1.0.0/d-train.tfrecord-00000-of-00001",
        "1.0.0.incompleteA1B2C3/d-train.tfrecord-00000-of-00001",
        ".x.tfrecord",
        "x.tfrecord.tmp",
        "x.index",
        "_stats.tfrecord",
        "events.out.tfevents.1.host",
    ],
)
def test_valid_records_are_not_left_out_in_silence(tmp_path, other):
    root = lay_out(tmp_path / "d", f"a.tfrecord {other}")
    for path in (root, f"all={root}", *([] if other[0] == "." else [root / "**"])):
        found, warning = opened(path)
        assert found == [0] and f"{other.split('/')[0]} holds valid records" in warning


def test_an_unfinished_download_is_read_only_if_it_is_named(tmp_path):
    folder = lay_out(tmp_path / "incomplete.A1_1.0.0", "d-train.tfrecord@1")
    with pytest.raises(ss.NotFoundError, match="is an unfinished TFDS download"):
        shardserve.open(tmp_path)
    assert "may lack records" in opened(folder)[1]


def test_joined_splits_are_warned_of(tmp_path):
    root = lay_out(tmp_path / "d", "train{a0,b1}.tfrecord validate{a0,b1}.tfrecord")
    assert "joins the splits train, validate" in opened(f"all={root}")[1]
    for split in ("train", "test"):
        write_file(tmp_path / "tables" / f"{split}.csv", b"id\n1\n")
    with pytest.warns(UserWarning, match="all joins the splits"):
        shardserve.open(f"all={tmp_path / 'tables'}")


def test_an_exact_name_wins(tmp_path):
    root = lay_out(tmp_path / "d", "train@1 train_extra@1 extra_train@1 more/train.tfrecord")
    names = ["train", "train_extra", "extra.train", "more.train"]
    assert [opened(root, name) for name in names] == [([n], "") for n in range(4)]
    root = lay_out(tmp_path / "e", "a/train.tfrecord b/c/train.tfrecord")
    with pytest.raises(ss.RequestError, match="several datasets"):
        shardserve.open(root, "train")


def test_former_names_open_the_same_records(tmp_path):
    root = lay_out(tmp_path / "d", "train@1 train_aug@1 holdout@1")
    assert opened(root, "d.aug.train")[0] == opened(root, "aug.train")[0] == [1]
    root = lay_out(tmp_path / "e", "train@1 holdout@1")
    found, warning = opened(root, "e")
    assert found == [1] and "'e' is a former name of 'e.holdout'" in warning
    discovery = discover([str(root), str(lay_out(tmp_path, "x.deflate") / "x.deflate")])
    assert {d.name: d.former_names for d in discovery.datasets}["x"] == ("x.deflate",)
    assert pickle.loads(pickle.dumps(discovery)) == discovery


def test_a_former_name_of_several_datasets_says_what_to_use(tmp_path):
    write_shard(tmp_path / "d/part-0", [{"id": n} for n in (0, 1, 2)])
    write_shard(tmp_path / "d/holdout-0", [{"id": n} for n in (3, 4, 5)])
    with pytest.raises(ss.NotFoundError, match=r"now in 'd.holdout' and 'd.part'.* as d=PATH"):
        shardserve.open(tmp_path / "d", "d")
    with pytest.warns(UserWarning, match="holdout"):
        joined = shardserve.open(f"d={tmp_path}/d")
    assert ids(joined) == [3, 4, 5, 0, 1, 2]
    assert joined.fingerprint == "daefeed1c8d68318c9943c07c58c8241"  # That of `d` in 686d87b.


@pytest.mark.parametrize("names", ["faces-r0{2,3,4}", "img_{64,128,256}-0", "level{1,2,3}"])
def test_a_file_for_each_resolution(tmp_path, names):
    for power, name in enumerate(expand(names)):
        write_shard(tmp_path / "d" / name, [{"id": power, "data": bytes(48 * 4**power)}] * 2)
    for path in (tmp_path / "d", f"all={tmp_path}"):
        warning = opened(path)[1]
        assert "different resolutions" in warning and all(n in warning for n in expand(names))


@pytest.fixture
def with_locked_folder(tmp_path, monkeypatch):
    """Permissions would not stop a test that runs as root."""
    root = lay_out(tmp_path / "d", "locked/a.tfrecord open/a.tfrecord")
    scandir = os.scandir

    def refusing(path):
        if str(path).rstrip("/") == str(root / "locked"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    return root


@pytest.mark.parametrize("tail", ["", "*", "*/*.tfrecord", "**/*.tfrecord"])
def test_an_unreadable_subfolder_fails_only_itself(with_locked_folder, tail):
    path = with_locked_folder / tail
    for name in (None, "open"):
        found, warning = opened(path, name)
        assert found == [1] and "d.locked is left out. Cannot list" in warning
    for arguments in [(path, "locked"), (f"all={path}",)]:
        with pytest.raises(ss.DataError, match=r"Cannot list .*locked: Permission denied"):
            shardserve.open(*arguments)


@pytest.mark.parametrize("command", ["ls", "count", "index", "verify", "schema", "head", "export"])
def test_every_command_says_what_is_left_out_or_doubtful(tmp_path, command):
    root = lay_out(tmp_path / "d", "{bus,car,ship,train}.tfrecord _temporary/x.tfrecord")
    more = ["--out", tmp_path / "out", "--dataset", "train"] if command == "export" else []
    said = run_here(command, root, *more, check=True).stderr
    assert said.count("Warning: _temporary holds valid records, but is left out") == 1
    assert "Warning: d.train: Of the folder's 4 files, only train.tfrecord" in said


def test_count_goes_on_past_an_unreadable_subfolder(with_locked_folder):
    result = run_here("count", with_locked_folder)
    assert (result.returncode, result.stdout) == (1, "1\td.open\n")
    assert "Error: d.locked: Cannot list" in result.stderr


def test_an_unreadable_subfolder_keeps_no_other_dataset_alive(with_locked_folder):
    gone = write_shard(with_locked_folder / "gone" / "x.tfrecord", [{"id": 2}])
    with Catalog(load_settings(paths=[str(with_locked_folder)])) as catalog:
        catalog.wait()
        gone.unlink()
        assert "d.gone" in catalog.reload() and sorted(catalog.entries) == ["d.locked", "d.open"]


def test_files_with_no_feature_in_common(tmp_path):
    write_shard(tmp_path / "ids.tfrecord", [{"id": 0}])
    write_shard(tmp_path / "labels.tfrecord", [{"label": 1}])
    with pytest.warns(UserWarning, match="ids.tfrecord and labels.tfrecord have no feature in"):
        shardserve.open(tmp_path)


def test_former_names_hold_in_requests_tables_and_scopes(tmp_path):
    root = lay_out(tmp_path / "d", "train@1 holdout@1")
    scopes = {"bare": "d", "dotted": "d.*", "all": "d*", "exact": "d.holdout"}
    config = "".join(f'[[tokens]]\ntoken = "{t}"\ndatasets = ["{p}"]\n' for t, p in scopes.items())
    config += '[datasets.d.features]\nid = { spec = "Fixed", dtype = "int16" }'
    with Server(root, "--config", write_file(tmp_path / "c.toml", config.encode())) as server:
        for token in ("bare", "all", "exact"):
            with ss.Client(server.url, token=token) as client:
                for name in ("d", "d.holdout"):
                    (batch,) = client.dataset(name).batches(1)
                    assert (batch["id"].tolist(), batch["id"].dtype) == ([1], "int16")
        for token, name in [("dotted", "d"), ("dotted", "d.holdout"), ("bare", "d.train")]:
            with ss.Client(server.url, token=token) as client, pytest.raises(ss.NotFoundError):
                client.dataset(name)
        listing = server.http.get("/v1/datasets", headers={"Authorization": "Bearer dotted"})
        assert [dataset["name"] for dataset in listing.json()["datasets"]] == ["d.train"]
        assert "To grant it, list d.holdout itself" in server.log
