"""Runs every snippet of the page, in order, and compares each pair's results."""

import contextlib
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from convert_support import clip, picture, succeed

import shardserve
from support import ROOT, ids

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def page(tf, tmp_path_factory):
    names = {}
    with contextlib.chdir(tmp_path_factory.mktemp("page")):
        Path("scores.csv").write_text('31,0.25,Oslo\n,, x\n7,1,\n9,,"a, b"\n')
        rows = np.random.default_rng(0).integers(0, 256, (20, 3073), np.uint8)
        rows[:, 0] %= 10
        rows.tofile("data_batch_1.bin")
        for number in range(10):
            picture(
                Path("flowers", ("rose", "daisy")[number % 2], f"{number}.jpg"), number, (90, 70)
            )
            picture(Path("pets", f"{('cat', 'dog')[number % 2]}.{number}.jpg"), number)
        clip(Path("clips", "run", "1.mp4"))

        text = (ROOT / "docs" / "from-tensorflow.md").read_text()
        for language, code in re.findall(r"```(\w*)\n(.*?)```", text, re.S):
            if language == "python":
                exec(code, names)
                continue
            for line in code.replace("\\\n", "").splitlines():
                program, *arguments = shlex.split(line)
                assert program == "shardserve"
                succeed(*arguments)
        yield SimpleNamespace(**names)


def test_arrays_and_schemas(page):
    ours, theirs = (next(d.batches(200, shuffle=False)) for d in (page.ds, page.unknown))
    assert all(np.array_equal(ours[name], theirs[name]) for name in ("id", "point", "label"))
    assert (page.count, page.names) == (page.tf_count, page.tf_names)


def test_queues_and_batches(page):
    assert np.array_equal(page.queued, page.tf_queued)
    assert np.shape(page.shuffled) == np.shape(page.tf_shuffled) == (6, 32)
    assert len(np.unique(page.shuffled)) == 192


def test_transformations(page):
    assert np.array_equal(np.sort(page.mapped, None), np.sort(page.tf_mapped, None))
    assert page.total == page.tf_total.numpy()


def test_features(page):
    assert np.array_equal(page.parsed["stars"], page.tf_parsed["stars"])
    assert np.array_equal(page.parsed["box"], page.tf_parsed["box"])
    assert np.array_equal(page.parsed["words"].values, page.tf_parsed["words"].values)
    assert np.array_equal(page.parsed["padded"], page.tf_padded)


def test_csv(page):
    age, score, city = (column.numpy().tolist() for column in page.tf_columns)
    assert (page.columns["age"].tolist(), page.columns["score"].tolist()) == (age, score)
    assert [name.encode() for name in page.columns["city"]] == city


def test_cifar(page):
    assert np.array_equal(page.pictures, page.tf_cifar)
    assert Path("again.bin").read_bytes() == Path("data_batch_1.bin").read_bytes()


def test_image_folder(page):
    for batch in (page.resized, page.flowers):
        np.testing.assert_allclose(batch["image"], page.tf_flowers, atol=0.51)
        assert np.array_equal(batch["label"], page.tf_kinds)


def test_cats_and_dogs(page, tf):
    for split, part in zip(("train", "val", "test"), page.parts, strict=True):
        assert len(shardserve.open("pets224", split)) == len(part)
    for row, name in enumerate(page.pets["filename"]):
        image = tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(f"pets/{name}")), (224, 224))
        np.testing.assert_allclose(page.pets["image"][row], image, atol=1e-3)
        assert page.pets["label"][row] == name.startswith("dog")


def test_video(page):
    assert np.array_equal(page.clips["video_frames"][0], page.tf_clip)


def test_down_sampling(page):
    assert sum(row["label"] for row in page.tf_sampled.as_numpy_iterator()) == 20
    assert len(page.sampled) == 20 + 18
    assert ids(shardserve.open("fewer")) == ids(page.sampled)
