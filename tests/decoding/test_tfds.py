"""Folders that tensorflow-datasets wrote give, with no specs, what its own reader gives."""

import json
import shutil
import sys

import numpy as np
import pytest
from pictures import encode, picture

import shardserve
import shardserve_client as ss
from support import write_shard


def describe(tfds):
    f = tfds.features
    step = {
        "action": f.Tensor(shape=(7,), dtype=np.float32),
        "is_last": np.bool_,
        "instruction": f.Text(),
        "observation": {
            "image": f.Image(shape=(8, 6, 3)),
            "state": f.Tensor(shape=(2,), dtype=np.float64, encoding="zlib"),
        },
    }
    return f.FeaturesDict(
        {
            "id": np.int64,
            "small": f.Scalar(np.uint8),
            "double": f.Tensor(shape=(2, 2), dtype=np.float64),
            "points": f.Tensor(shape=(None, 2), dtype=np.int32),
            "packed": f.Tensor(shape=(3,), dtype=np.float16, encoding="bytes"),
            "zipped": f.Tensor(shape=(None, 2), dtype=np.int16, encoding="zlib"),
            "any_shape": f.Tensor(shape=(None, None), dtype=np.uint8, encoding="bytes"),
            "label": f.ClassLabel(names=["cat", "dog"]),
            "text": f.Text(),
            "photo": f.Image(shape=(16, 24, 3), encoding_format="jpeg"),
            "deep": f.Image(shape=(4, 4, 1), dtype=np.uint16),
            "depth": f.Image(shape=(4, 4, 1), dtype=np.float32),
            "any_photo": f.Image(),
            "clip": f.Video(shape=(None, 8, 6, 3)),
            "sound": f.Audio(),
            "objects": f.Sequence(
                {"bbox": f.BBoxFeature(), "kind": f.ClassLabel(names=["a", "b", "c"])}
            ),
            "lone": f.Sequence(f.Image(shape=(8, 6, 3)), length=1),
            "pair": f.Sequence(np.int32, length=2),
            "nested": f.Sequence(f.Sequence(np.int32)),
            "steps": f.Dataset(step),
            "mask": f.LabeledImage(labels=["sky", "road"], shape=(4, 4, 1)),
            "masks": f.Sequence(f.LabeledImage(labels=["in", "out"], shape=(4, 4, 1))),
            "said": f.TranslationVariableLanguages(["de", "en"]),
            "turns": f.Sequence(f.Translation(["de", "en"])),
        }
    )


def make(tfds, i):
    random, count = np.random.default_rng(i), 1 + i % 3
    frames = [picture(8, 6, seed=i + n) for n in range(count)]
    return {
        "id": i,
        "small": 200 + i,
        "double": random.normal(size=(2, 2)),
        "points": np.full((i, 2), i, np.int32),
        "packed": random.normal(size=3).astype(np.float16),
        "zipped": np.full((count, 2), -i, np.int16),
        "any_shape": np.full((count, i + 1), i, np.uint8),
        "label": i % 2,
        "text": f"récord {i}",
        "photo": picture(16, 24, seed=i),
        "deep": random.integers(0, 65536, (4, 4, 1)).astype(np.uint16),
        "depth": random.normal(size=(4, 4, 1)).astype(np.float32),
        "any_photo": picture(5 + i, 7),
        "clip": frames,
        "sound": np.arange(i + 3),
        "objects": [
            {"bbox": tfds.features.BBox(0.1, 0.2, 0.3, 0.4), "kind": n} for n in range(i % 3)
        ],
        "mask": random.integers(0, 2, (4, 4, 1), np.uint8),
        "masks": [random.integers(0, 2, (4, 4, 1), np.uint8)],
        "said": {"en": f"once {i}"},
        "turns": [{"de": "ja", "en": "yes"}],
        "lone": frames[:1],
        "pair": [i, -i],
        "nested": [list(range(n)) for n in range(1, count + 1)],
        "steps": [
            {
                "action": random.normal(size=7).astype(np.float32),
                "is_last": n == count - 1,
                "instruction": "pick",
                "observation": {"image": frame, "state": random.normal(size=2)},
            }
            for n, frame in enumerate(frames)
        ],
    }


@pytest.fixture(scope="module")
def written(tmp_path_factory, tf):
    """The folder, and its training records as TFDS reads them."""
    import tensorflow_datasets as tfds

    folder = tmp_path_factory.mktemp("tfds") / "toy" / "1.0.0"
    with pytest.MonkeyPatch.context() as patch:  # Never look for datasets in a public bucket.
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        identity = tfds.core.DatasetIdentity("toy", tfds.core.Version("1.0.0"), str(folder), "toy")
        folder.mkdir(parents=True)
        info = tfds.core.DatasetInfo(builder=identity, features=describe(tfds))
        writer = tfds.core.SequentialWriter(info, max_examples_per_shard=4)
        writer.initialize_splits(["train", "extra"])
        writer.add_examples({"train": [make(tfds, i) for i in range(6)], "extra": [make(tfds, 6)]})
        writer.close_all()
        reader = tfds.builder_from_directory(folder).as_dataset(split="train")
        records = [flat(record) for record in tfds.as_numpy(reader)]
    return folder, sorted(records, key=lambda record: record["id"])


def flat(record, prefix=""):
    values = {}
    for name, value in record.items():
        if name == "steps":
            steps = [flat(step) for step in value]
            value = {
                key: np.stack(
                    [
                        np.array(step[key], object if key == "instruction" else None)
                        for step in steps
                    ]
                )
                for key in steps[0]
            }
        values |= (
            flat(value, f"{prefix}{name}/") if isinstance(value, dict) else {prefix + name: value}
        )
    return values


def assert_reads_as_tfds(folder, expected):
    dataset = shardserve.open(folder, "train")
    assert dataset._source.snapshot(None).warnings == []
    (batch,) = dataset.batches(6, shuffle=False)
    assert batch.keys() == expected[0].keys()
    for row, record in enumerate(expected):
        for name, theirs in record.items():
            ours = batch[name][row]
            if name == "nested":
                assert (ours.tolist(), ours.dtype) == (theirs.to_list(), np.int32)
            elif name == "any_photo":  # Its shape is not fixed, so it stays encoded.
                assert ours.startswith(b"\x89PNG")
            else:
                np.testing.assert_array_equal(ours, theirs, name, strict=True)
    assert isinstance(batch["steps/action"], ss.Ragged)
    assert batch["steps/action"].values.shape[1:] == (7,) and batch["photo"].shape == (6, 16, 24, 3)
    assert dataset.class_names == {
        "label": ["cat", "dog"],
        "objects/kind": ["a", "b", "c"],
        "mask": ["sky", "road"],
        "masks": ["in", "out"],
    }
    assert shardserve.open(folder, "extra").specs() == dataset.specs()


def test_the_current_form(written):
    assert_reads_as_tfds(*written)


def test_episodes_of_one_length_are_ragged_too(written, tmp_path):
    folder = shutil.copytree(
        written[0], tmp_path / "toy", ignore=shutil.ignore_patterns("*-train.*")
    )
    (batch,) = shardserve.open(folder).batches(1)
    assert all(isinstance(batch[name], ss.Ragged) for name in batch if name.startswith("steps/"))


def test_a_mix_keeps_the_specs_that_its_sources_agree_on(written, tmp_path):
    folder = shutil.copytree(written[0], tmp_path / "toy")
    tree = json.loads((folder / "features.json").read_text())
    tree["featuresDict"]["features"]["small"]["tensor"]["dtype"] = "int32"
    (folder / "features.json").write_text(json.dumps(tree))
    sources = [(shardserve.open(path, "train"), 1) for path in (written[0], folder)]
    batch = next(ss.mix(sources, length=4).batches(4))
    assert (batch["photo"].shape, batch["small"].dtype) == ((4, 16, 24, 3), np.int64)


def older(node, with_protos):
    """The same tree as earlier releases wrote it."""
    (kind,) = node.keys() - {"pythonClassName"}
    content, name = node[kind], node["pythonClassName"]
    if kind == "featuresDict":
        content = {key: older(child, with_protos) for key, child in content["features"].items()}
    elif kind == "sequence":
        length = int(content["length"])
        content = {
            "feature": older(content["feature"], with_protos),
            "length": max(length, 0) or None,
        }
    elif with_protos:
        return {"type": name, "content": json.dumps(content), "proto_cls": kind}
    elif "shape" in content:
        sizes = map(int, content["shape"].get("dimensions", []))
        content = {**content, "shape": [None if size < 0 else size for size in sizes]}
    return {"type": name, "content": content}


@pytest.mark.parametrize("with_protos", [False, True])
def test_the_older_forms(written, tmp_path, with_protos):
    folder = shutil.copytree(written[0], tmp_path / "toy")
    tree = json.loads((folder / "features.json").read_text())
    (folder / "features.json").write_text(json.dumps(older(tree, with_protos)))
    assert_reads_as_tfds(folder, written[1])


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        '{"a": 1}',
        "[" * 100_000,
        '{"featuresDict": {"features": {"id": {"tensor": {"shape": {"dimensions": ["x"]}}}}}}',
        '{"featuresDict": {"features": {"id": {"tensor": {"dtype": "no-such"}}}}}',
        '{"featuresDict": {"features": {"absent": {"tensor": {}}}}}',
    ],
    ids=range(7),
)
def test_an_unreadable_sidecar_is_a_warning(written, tmp_path, text):
    folder = shutil.copytree(written[0], tmp_path / "toy")
    (folder / "features.json").write_text(text)
    dataset = shardserve.open(folder, "train")
    assert "stored" in dataset._source.snapshot(None).warnings[0]
    assert dataset[3]["id"] == 3 and dataset[3]["photo"].startswith(b"\xff\xd8")


def test_tokens_and_audio_files_keep_their_axis_and_an_unknown_class_is_named(tmp_path):
    def described(name, content):
        return {"pythonClassName": name, "jsonFeature": {"json": json.dumps(content)}}

    audio = {"audio": {"shape": {"dimensions": ["-1"]}, "dtype": "int16", "lazyDecode": True}}
    features = {
        "tokens": described("text_feature.Text", {"use_encoder": True}),
        "clips": {"sequence": {"feature": audio, "length": "-1"}},
        "own": described("mine.Graph", {}),
    }
    (tmp_path / "features.json").write_text(json.dumps({"featuresDict": {"features": features}}))
    shard = write_shard(tmp_path / "a.tfrecord", [{"tokens": 7, "clips": b"RIFF", "own": 1}])
    dataset = shardserve.open(shard)
    assert dataset.specs() == {"tokens": ss.VarLen(), "clips": ss.VarLen(), "own": ss.Fixed()}
    (warning,) = dataset._source.snapshot(None).warnings
    assert "'own' is served as it is stored" in warning


def test_nothing_that_a_sidecar_names_is_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    image = {"shape": {"dimensions": ["2", "2", "3"]}}
    features = {
        "x": {"pythonClassName": "planted.A", "image": image},
        "y": {"type": "planted.B", "content": {}},
    }
    (tmp_path / "features.json").write_text(json.dumps({"featuresDict": {"features": features}}))
    shard = write_shard(tmp_path / "a.tfrecord", [{"x": encode(picture(2, 2)), "y": 1}])
    assert shardserve.open(shard).specs() == {"x": ss.Image(2), "y": ss.Fixed()}
    assert "planted" not in sys.modules
