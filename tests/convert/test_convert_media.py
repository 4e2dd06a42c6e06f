import io
import multiprocessing

import numpy as np
import pytest
from convert_support import clip, fail, picture, succeed, tf_examples, tf_records, values_of
from PIL import Image

import shardserve
from support import write_file


@pytest.fixture
def flowers(tmp_path):
    root = tmp_path / "flowers"
    names = "a/2.jpg", "a/10.JPG", "a/deep/1.png", "a b/x.bmp", "B/x.jpeg", "10/x.gif", "2/x.PNG"
    for seed, name in enumerate(names):
        picture(root / name, seed, (8 + seed, 10))
    (root / "Empty").mkdir()
    for name in ("a/Thumbs.db", "a/.DS_Store", ".DS_Store", "LICENSE.txt", ".hidden/x.txt"):
        write_file(root / name, b"clutter")
    return root


def test_class_folders_are_labelled_and_resized_as_keras_does(tf, flowers, tmp_path):
    keras = tf.keras.utils.image_dataset_from_directory(flowers, image_size=(6, 7), shuffle=False)
    pixels, labels = next(keras.as_numpy_iterator())
    write_file(flowers / "a" / "._2.jpg", b"a resource fork")

    succeed("convert", "images", flowers, "--out", tmp_path / "same")
    examples = tf_examples(tf, tmp_path / "same")
    files = [flowers / e["filename"][0].decode() for e in examples]
    assert list(map(str, files)) == keras.file_paths
    assert [e["label"][0] for e in examples] == labels.tolist()
    assert [e["image/encoded"][0] for e in examples] == [file.read_bytes() for file in files]
    dataset = shardserve.open(tmp_path / "same")
    assert dataset.class_names == {"label": keras.class_names}
    assert dataset[0]["image/encoded"].shape == (*examples[0]["height"], *examples[0]["width"], 3)

    flags = "--size", "6x7", "--store", "raw", "--dtype", "float32"
    succeed("convert", "images", flowers, "--out", tmp_path / "raw", *flags)
    stored = [e["image"][0] for e in tf_examples(tf, tmp_path / "raw")]
    decoded = tf.io.decode_raw(stored, tf.float32).numpy().reshape(-1, 6, 7, 3)
    np.testing.assert_allclose(decoded, pixels, atol=1e-3)
    assert np.array_equal(shardserve.open(tmp_path / "raw")[1]["image"], decoded[1])

    succeed("convert", "images", flowers, "--out", tmp_path / "small", "--size", "6x7")
    small = tf_examples(tf, tmp_path / "small")
    assert np.abs(tf.io.decode_png(small[1]["image/encoded"][0]).numpy() - pixels[1]).max() < 0.51
    batch = next(shardserve.open(tmp_path / "small").batches(7))
    assert batch["image/encoded"].shape == (7, 6, 7, 3)


def test_raw_pixels_of_many_sizes(flowers, tmp_path):
    succeed("convert", "images", flowers, "--out", tmp_path / "out", "--store", "raw")
    record = shardserve.open(tmp_path / "out")[1]
    assert np.array_equal(record["image"], Image.open(flowers / record["filename"]))


def labels_of(tf, folder):
    return {e["filename"][0].decode(): e.get("label") for e in tf_examples(tf, folder)}


def test_a_flat_folder_has_labels_only_by_a_pattern(tf, tmp_path):
    for name in ("dog.1.jpg", "cat.1.jpg", "other.jpg"):
        picture(tmp_path / "in" / name)
    command = "convert", "images", tmp_path / "in", "--overwrite", "--out", tmp_path / "in" / "out"
    for _ in range(2):
        succeed(*command)
    assert labels_of(tf, command[-1]) == {"cat.1.jpg": None, "dog.1.jpg": None, "other.jpg": None}
    assert "other.jpg: --label-pattern" in fail(*command, "--label-pattern", r"^(\w+)\.\d")
    succeed(*command, "--label-pattern", "cat|dog", "--classes", "dog,cat", "--on-error", "skip")
    assert labels_of(tf, command[-1]) == {"cat.1.jpg": [1], "dog.1.jpg": [0]}


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        (b"my pets/a 1.jpg 7\n\nb.jpg  2 \n", [7, 2]),
        ("my pets\\a 1.jpg\tsea lion\r\nb.jpg\tant\r\n".encode("utf-16"), [1, 0]),
        (b'file,label\n"my pets/a 1.jpg","a, b"\nb.jpg, c\n', [0, 1]),
    ],
)
def test_list_files(tf, tmp_path, content, labels):
    picture(tmp_path / "my pets" / "a 1.jpg"), picture(tmp_path / "b.jpg")
    listing = write_file(tmp_path / "list.txt", content)
    succeed("convert", "images", listing, "--out", tmp_path / "out")
    expected = {"my pets/a 1.jpg": labels[:1], "b.jpg": labels[1:]}
    assert labels_of(tf, tmp_path / "out") == expected


def test_unreadable_images_are_named_or_counted(tf, tmp_path):
    whole = picture(tmp_path / "good.jpg", size=(64, 64)).read_bytes()
    write_file(tmp_path / "cut.jpg", whole[:-500])
    write_file(tmp_path / "empty.png", b"")
    listing = write_file(tmp_path / "l.txt", b"good.jpg 0\ncut.jpg 0\nempty.png 1\ngone.jpg 1\n")
    command = "convert", "images", listing, "--out", tmp_path / "out"
    assert "line 4: 'gone.jpg 1' names no file" in fail(*command)
    said = succeed(*command, "--on-error", "skip")
    assert "line 2 (cut.jpg)" in said
    assert "skipped 3" in said
    assert labels_of(tf, tmp_path / "out") == {"good.jpg": [0]}


def test_a_folder_is_served_as_it_is_with_one_set_of_classes_for_its_splits(tmp_path):
    for name in ("train/cat/1.png", "train/dog/1.png", "test/dog/1.png"):
        picture(tmp_path / "pets" / name)
    test = shardserve.open(tmp_path / "pets", "test")
    assert (test.name, test.class_names) == ("pets.test", {"label": ["cat", "dog"]})
    assert (test[0]["label"], test[0]["image/encoded"].shape) == (1, (12, 10, 3))
    picture(tmp_path / "pets" / "test" / "cat" / "1.png")
    assert len(shardserve.open(tmp_path / "pets", "test")) == 2


@pytest.mark.parametrize(
    ("flags", "shown", "size"),
    [
        ((), range(20), (48, 64)),
        (("--fps", 4, "--size", "24x30"), [0, 2, 5, 7, 10, 12, 15, 17], (24, 30)),
        (("--fps", 20, "--max-frames", 5), [0, 0, 1, 1, 2], (48, 64)),
    ],
)
def test_video(tf, tmp_path, flags, shown, size):
    clip(tmp_path / "in" / "run" / "a b.MP4"), clip(tmp_path / "in" / "jump" / "c.avi")
    succeed("convert", "video", tmp_path / "in", "--out", tmp_path / "out", *flags)
    for label, record in enumerate(tf_records(tf, tmp_path / "out")):
        parsed = tf.train.SequenceExample.FromString(record)
        assert {key: values_of(value) for key, value in parsed.context.feature.items()} == {
            "filename": [(b"jump/c.avi", b"run/a b.MP4")[label]],
            "label": [label],
            "num_frames": [len(shown)],
            "height": [size[0]],
            "width": [size[1]],
        }
        steps = parsed.feature_lists.feature_list["video_frames"].feature
        frames = np.stack([np.asarray(Image.open(io.BytesIO(values_of(s)[0]))) for s in steps])
        assert np.rint(frames[:, :4].mean((1, 2, 3)) / 10).tolist() == list(shown)
    batch = next(shardserve.open(tmp_path / "out").batches(2))
    assert batch["video_frames"].shape == (2, len(shown), *size, 3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "fast.mp4"])
def test_a_video_that_was_cut_short_is_refused(tmp_path, name):
    path = clip(tmp_path / name, **({"movflags": "faststart"} if "fast" in name else {}))
    succeed("convert", "video", path, "--out", tmp_path / "whole")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert f"{name}: it " in fail("convert", "video", path, "--out", tmp_path / "out")


def test_a_process_can_fork_after_it_has_converted_videos(tmp_path):
    """As a DataLoader does, after `shardserve.open` of a folder of videos."""
    for number in range(6):
        clip(tmp_path / "in" / f"{number}.mp4", frames=5)
    succeed("convert", "video", tmp_path / "in", "--out", tmp_path / "out", "--threads", 2)
    (child := multiprocessing.get_context("fork").Process(target=int)).start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
