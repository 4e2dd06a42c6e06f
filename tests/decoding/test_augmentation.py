"""Augmentation, boxes, video, the decode cache, and decoding in the worker."""

import pickle

import numpy as np
import pytest
from pictures import distance, encode, picture, read
from scipy import stats

import shardserve
import shardserve_client as ss
from shardserve.decode import cache, renderer
from shardserve_client.stream import plan_of
from support import CORPUS, Server, example, needs_corpus, write_shard

SOURCE = picture(40, 60)
RANDOM = ss.Image(16, fit="random_resized_crop", flip=True)


@pytest.fixture
def decodes(monkeypatch):
    """The images that Python really decodes, from an empty cache on."""
    seen, decode_image = [], renderer.decode_image
    monkeypatch.setattr(renderer, "decode_image", lambda *a: seen.append(a) or decode_image(*a))
    monkeypatch.setattr(cache, "_mapped", {})
    return seen


def region(transform, size):
    """The stored pixels that a result shows: top, bottom, left, right."""
    (x0, x1), (y0, y1), _ = np.linalg.inv(transform) @ [[0, size[1]], [0, size[0]], [1, 1]]
    return [round(edge) for edge in (y0, y1, min(x0, x1), max(x0, x1))]


def test_a_random_resized_crop_is_the_one_that_its_transform_tells_of(tf, dataset_of):
    batch = read(dataset_of([{"x": encode(SOURCE)}] * 300), RANDOM)
    areas, flips = [], 0
    for row, transform in enumerate(batch.transforms["x"]):
        top, bottom, left, right = region(transform, (16, 16))
        assert 0 <= top < bottom <= 40 and 0 <= left < right <= 60
        assert 0.65 < (right - left) / (bottom - top) < 1.5
        areas.append((bottom - top) * (right - left) / 2400)
        flips += transform[0, 0] < 0
        if row < 30:
            expected = tf.image.resize(SOURCE[top:bottom, left:right], (16, 16)).numpy()
            assert distance(batch["x"][row], expected[:, :: int(np.sign(transform[0, 0]))]) <= 0.55
    assert min(areas) < 0.12 and max(areas) > 0.75 and 120 < flips < 180


def test_a_padded_crop_of_raw_pixels_is_uniform(dataset_of):
    source = picture(8, 8)
    spec = ss.Image(fit="random_crop", padding=2, flip=True, stored_shape=(8, 8, 3))
    batch = read(dataset_of([{"x": source.tobytes()}] * 1000), spec)
    padded, counts = np.pad(source, ((2, 2), (2, 2), (0, 0))), np.zeros((5, 5, 2))
    for ours, transform in zip(batch["x"], batch.transforms["x"], strict=True):
        top, _, left, _ = np.add(region(transform, (8, 8)), 2)
        order = int(transform[0, 0])
        assert distance(ours, padded[top : top + 8, left : left + 8][:, ::order]) == 0
        counts[top, left, int(order < 0)] += 1
    assert stats.chisquare(counts.ravel()).pvalue > 1e-3


def test_augmentation_never_changes(dataset_of):
    """Like the shuffle, it is part of what a saved state resumes."""
    transforms = read(dataset_of([{"x": encode(SOURCE)}] * 2), RANDOM, seed=7).transforms["x"]
    assert [region(transform, (16, 16)) for transform in transforms] == [
        [14, 37, 11, 40],
        [5, 33, 25, 58],
    ]


def test_it_depends_on_seed_epoch_and_position_alone(dataset_of):
    dataset = dataset_of([{"x": encode(picture(20, 30, seed=i))} for i in range(12)])

    def stream(batch_size, spec=RANDOM, **options):
        return dataset.batches(batch_size, {"x": spec}, **{"seed": 1, "epochs": 2, **options})

    def joined(batches):
        return np.concatenate([batch["x"] for batch in batches])

    whole = joined(stream(12))
    assert distance(joined(stream(5, last="wrap"))[:24], whole) == 0
    ranks = zip(*(stream(2, rank=r, world_size=3) for r in range(3)), strict=True)
    assert distance(joined(batch for step in ranks for batch in step), whole) == 0
    resumed = stream(3)
    resumed.load_state_dict(next(stream(7)).state)
    assert distance(joined(resumed), whole[7:]) == 0

    stored = joined(stream(12, shuffle=False))
    other_view = ss.Image(16, fit="random_resized_crop", flip=True, seed=1)
    assert distance(stored[:12], stored[12:]) > 0
    assert distance(joined(stream(12, shuffle=False, seed=2)), stored) > 0
    assert distance(joined(stream(12, other_view)), whole) > 0


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad", "random_crop", "random_resized_crop"])
def test_boxes_stay_on_what_they_mark(dataset_of, fit):
    marked = np.zeros((40, 60, 1), np.uint8)
    marked[10:30, 12:36] = 255
    record = {"x": encode(marked), "box": [0.25, 0.2, 0.75, 0.6], "pixels": [12, 10, 36, 30]}
    specs = {
        "box": ss.Boxes("x"),
        "pixels": ss.Boxes("x", order="xyxy", normalized=False),
        "x": ss.Image((32, 48), 1, "nearest", fit=fit, flip=True),
    }
    batch = read(dataset_of([record] * 40), specs)
    for image, (box,), (corners,) in zip(batch["x"], batch["box"], batch["pixels"], strict=True):
        assert distance(corners, (box * [32, 48, 32, 48])[[1, 0, 3, 2]]) < 1e-3
        rows, columns, _ = image.nonzero()
        if len(rows):
            assert (
                distance(corners, [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                <= 0.51
            )
        else:
            assert (corners[2:] - corners[:2]).min() <= 1


BOX_FORMS = {
    ("yxyx", True): [0.25, 0.2, 0.75, 0.9],
    ("xyxy", True): [0.2, 0.25, 0.9, 0.75],
    ("yxyx", False): [10, 12, 30, 54],
    ("xyxy", False): [12, 10, 54, 30],
}


@pytest.mark.filterwarnings("error", "default::ResourceWarning")
@pytest.mark.parametrize(("order", "normalized"), BOX_FORMS)
def test_boxes_go_from_any_form_to_any_other(dataset_of, order, normalized):
    box = BOX_FORMS[order, normalized]
    dataset = dataset_of([{"x": encode(SOURCE), "box": box + [0 * box[0]] * 4}, {"box": box}])
    for (output_order, output_normalized), expected in BOX_FORMS.items():
        spec = ss.Boxes(
            "x",
            order=order,
            normalized=normalized,
            output_order=output_order,
            output_normalized=output_normalized,
        )
        boxes = read(dataset, {"x": ss.Image((80, 120), default=0), "box": spec})["box"]
        doubled = np.multiply(expected, 1 if output_normalized else 2)
        assert distance(boxes[0], [doubled, [0] * 4]) < 1e-4
        assert distance(boxes[1], [expected if normalized == output_normalized else [0] * 4]) < 1e-4


@pytest.mark.parametrize(
    ("box", "options", "words"),
    [
        (BOX_FORMS["yxyx", True], {"order": "xyxy", "normalized": False}, "as fractions would"),
        (BOX_FORMS["yxyx", False], {}, "as pixels would"),
        (BOX_FORMS["xyxy", False], {"normalized": False}, "x and y swapped"),
        ([20, 30, 5, 5], {"normalized": False}, "a corner and a size"),
        ([10, 10, 300, 300], {"normalized": False}, "far beyond"),
    ],
)
def test_boxes_that_contradict_their_form_are_warned_of(dataset_of, box, options, words):
    dataset = dataset_of([{"x": encode(SOURCE), "box": box}])
    with pytest.warns(UserWarning, match=f"{words}.*output_order"):
        read(dataset, {"x": ss.Image(8), "box": ss.Boxes("x", **options)})


def test_a_plan_leaves_out_the_output_form_which_older_servers_refuse(dataset_of):
    dataset = dataset_of([{"x": encode(SOURCE), "box": BOX_FORMS["yxyx", True]}])
    specs = {"x": ss.Image(8), "box": ss.Boxes("x", output_order="xyxy", output_normalized=False)}
    plan = plan_of(dataset.batches(1, specs))
    assert plan.features["box"] == {"spec": "Boxes", "image": "x"}


def test_boxes_without_an_image_stay_put(dataset_of):
    dataset = dataset_of([{"x": encode(SOURCE)}, {"box": [1, 2, 30, 40]}])
    batch = read(dataset, {"x": ss.Image(8, default=0), "box": ss.Boxes("x", normalized=False)})
    assert batch["box"].tolist() == [[], [[1, 2, 30, 40]]]


@needs_corpus
def test_boxes_of_the_wind_turbines():
    dataset = shardserve.open(CORPUS / "wind-turbine-detection")
    corners = [f"image/object/bbox/{c}" for c in ("ymin", "xmin", "ymax", "xmax")]
    image = ss.Image(100, flip=True, key="image/encoded")
    batch = read(
        dataset, {"x": image, "boxes": ss.Boxes("x"), **dict.fromkeys(corners, ss.VarLen())}
    )
    for row, transform in enumerate(batch.transforms["x"]):
        top, left, bottom, right = (batch[name][row] for name in corners)
        left, right = (1 - right, 1 - left) if transform[0, 0] < 0 else (left, right)
        assert distance(batch["boxes"][row], np.stack([top, left, bottom, right], 1)) < 1e-6
    with pytest.raises(ss.RequestError, match="no Image or Video output 'img'"):
        read(dataset, {"x": image, "boxes": ss.Boxes("img")})


def clip(length):
    return [encode(np.full((6, 8, 3), 10 + step, np.uint8)) for step in range(length)]


@pytest.mark.parametrize("as_feature_list", [True, False])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [list(range(10, 20)), [10, 11] + [0] * 8, [0] * 10]),
        ({"frames": 4}, [[10, 13, 16, 19], [10, 11, 0, 0], [0] * 4]),
        ({"frames": 1}, [[15], [11], [0]]),
        ({"frames": 3, "sampling": "start", "stride": 2}, [[10, 12, 14], [10, 0, 0], [0] * 3]),
    ],
)
def test_choosing_frames(dataset_of, decodes, monkeypatch, as_feature_list, options, expected):
    monkeypatch.setenv("SHARDSERVE_DECODE_CACHE", "0")
    records = [
        example({"id": 0}, {"x": clip(n)}) if as_feature_list else {"x": clip(n)}
        for n in (10, 2, 0)
    ]
    batch = read(dataset_of(records), ss.Video((3, 4), **options))
    assert batch["x"].shape == (3, len(expected[0]), 3, 4, 3)
    assert batch["x"][:, :, 0, 0, 0].tolist() == expected
    assert batch.lengths["x"].tolist() == np.count_nonzero(expected, axis=1).tolist()
    assert len(decodes) == np.count_nonzero(expected)


def test_random_clips_and_one_crop_for_each(dataset_of):
    dataset = dataset_of([{"x": clip(6), "still": [encode(SOURCE)] * 3}] * 60)
    specs = {
        "x": ss.Video(frames=3, sampling="random", layout="CHW"),
        "still": ss.Video(16, 4, fit="random_resized_crop", flip=True, mean=1),
        "first": ss.Image(16, fit="random_resized_crop", flip=True, key="still"),
    }
    batch = read(dataset, specs)
    assert batch["x"][0].shape == (3, 3, 6, 8)
    assert {tuple(c[:, 0, 0, 0]) for c in batch["x"]} == {(n, n + 1, n + 2) for n in range(10, 14)}
    assert distance(batch["still"][:, :3], batch["first"] - 1.0) == 0
    assert distance(batch["first"][:, 0], batch["first"][:, 2]) == 0
    assert not batch["still"][:, 3].any() and len(np.unique(batch.transforms["still"], axis=0)) > 50


def test_bad_frames(dataset_of):
    dataset = dataset_of(
        [{"x": clip(2)}, {"x": [*clip(2), b"?"]}, {"x": [*clip(1), encode(SOURCE)]}]
    )
    with pytest.raises(ss.DataError, match=r"record 1.*'x' has a frame, number 2, that is not a"):
        read(dataset, ss.Video(4))
    batch = read(dataset, ss.Video(4, fit="crop", on_error="mask"))
    assert batch.lengths["x"].tolist() == [2, 0, 0] and not batch["x"][1:].any()
    assert "frames of different sizes" in batch.errors[2]


@pytest.mark.parametrize("spec", [ss.Image(32), ss.Image(), RANDOM], ids=repr)
def test_the_cache_saves_decoding_and_changes_nothing(dataset_of, decodes, monkeypatch, spec):
    records = [{"x": encode(picture(32, 32, seed=i))} for i in range(20)]
    results = {}
    for budget in (0, 40_000, 10**8):
        monkeypatch.setenv("SHARDSERVE_DECODE_CACHE", str(budget))
        dataset, counts, images = dataset_of(records), [], []
        for epoch in range(3):
            decodes.clear()
            batch = read(dataset, spec, shuffle=True, epoch=epoch)
            counts.append(len(decodes))
            images += [image.tobytes() for image in batch["x"]] + [batch.transforms["x"].tobytes()]
            batch["x"][0][...] = 0
        results[budget] = counts, images
    assert (results[0][0], results[10**8][0]) == ([20, 20, 20], [20, 0, 0])
    first, second, third = results[40_000][0]
    assert (
        first == 20 and 20 - 40_000 // 3072 <= second == third < 12
    )  # Full, it keeps what it has.
    assert results[0][1] == results[40_000][1] == results[10**8][1]


def test_the_cache_tells_options_apart(dataset_of):
    dataset = dataset_of([{"x": encode(SOURCE)}])
    changes = [{}, {"size": 17}, {"channels": 1}, {"interpolation": "area"}, {"antialias": True}]
    changes += [{"fit": "pad"}, {"fit": "crop"}, {"fit": "crop", "short_side": 20}]
    changes += [{"layout": "CHW"}, {"stored_dtype": "uint16"}]
    made = {read(dataset, ss.Image(**{"size": 16, **c}))["x"].tobytes() for c in changes}
    assert len(made) == len(changes)


def test_a_worker_that_decodes_gets_the_servers_arrays(tmp_path, decodes):
    records = [{"x": encode(picture(seed=i), "JPEG"), "clip": clip(i), "id": i} for i in range(9)]
    records[4]["x"] = b"broken"
    specs = {
        "x": ss.Image(24, fit="random_resized_crop", flip=True, on_error="mask", scale=0.5),
        "clip": ss.Video(4, 3, sampling="random"),
        "id": ss.Fixed(),
    }
    with Server(write_shard(tmp_path / "d.tfrecord", records)) as server:
        remote = ss.Client(server.url).dataset("d")
        served = list(remote.batches(4, specs, seed=3, epochs=2))
        assert not decodes
        local = pickle.loads(pickle.dumps(shardserve.decode_locally(remote)))
        for theirs, ours in zip(served, local.batches(4, specs, seed=3, epochs=2), strict=True):
            for name in specs:
                np.testing.assert_array_equal(ours[name], theirs[name], strict=True)
            assert (ours.errors, ours.state) == (theirs.errors, theirs.state)
    assert decodes and sum(len(batch.errors) for batch in served) == 2
