"""Windows of audio and video, resampling, and masks that follow their image."""

import io

import numpy as np
import PIL.Image
import pytest
import soundfile
import soxr

import shardserve
import shardserve_client as ss
from shardserve_client.specs import spec_from_json, spec_to_json


def audio(samples, rate=8000, format="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, "PCM_16", format=format)
    return file.getvalue()


def noise(count, channels=1):
    return np.random.default_rng(count).integers(-9000, 9000, (count, channels), np.int16)


def png(pixels):
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def whole(dataset, specs, **options):
    (batch,) = dataset.batches(len(dataset), specs, shuffle=False, **options)
    return batch


@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_a_random_window_is_where_starts_says(dataset_of, format):
    clips = [noise(count, 2) for count in (20_000, 9000, 100, 40)]
    dataset = dataset_of([{"x": audio(clip, format=format)} for clip in clips] + [{"y": 1}])
    specs = {
        "x": ss.Audio(100, sampling="random", default=0),
        "other": ss.Audio(100, sampling="random", default=0, seed=1, key="x"),
        "first": ss.Audio(100, default=0, key="x"),
    }
    batch = whole(dataset, specs)
    for name in specs:
        assert batch.lengths[name].tolist() == [100, 100, 100, 40, 0]
        assert batch.starts[name].dtype == np.int64 and not batch.starts[name][2:].any()
        for row, clip, start in zip(batch[name], clips, batch.starts[name], strict=False):
            window = clip[start : start + 100] / 32768
            assert np.array_equal(row[: len(window)], window)
    assert len({batch.starts[name][0] for name in specs}) == 3 and not batch.starts["first"].any()


def test_every_window_can_be_chosen_and_survives_a_resume_at_another_size(dataset_of):
    dataset = dataset_of([{"x": audio(noise(13))}] * 24)
    specs, options = {"x": ss.Audio(10, sampling="random")}, {"seed": 3, "epochs": 2}

    def starts(stream):
        return [start for batch in stream for start in batch.starts["x"].tolist()]

    expected = starts(dataset.batches(6, specs, **options))
    assert set(expected) == {0, 1, 2, 3} and expected[:24] != expected[24:]
    resumed = shardserve.decode_locally(dataset).batches(2, specs, **options)
    resumed.load_state_dict(next(dataset.batches(6, specs, **options)).state)
    assert starts(resumed) == expected[6:]


@pytest.mark.parametrize("sampling", ["start", "random"])
def test_a_resampled_window_is_part_of_the_whole_resampled_clip(dataset_of, sampling):
    clips = {rate: noise(2 * rate + 1, 2) for rate in (8000, 16000, 22050, 44100, 44101, 48000)}
    clips |= {32000: noise(301, 2), 11025: noise(0, 2), 96000: noise(1, 2)}
    dataset = dataset_of([{"x": audio(clip, rate)} for rate, clip in clips.items()])
    specs = {
        "x": ss.Audio(1000, sampling=sampling, resample=16000),
        "all": ss.Audio(resample=16000, key="x"),
    }
    batch = whole(dataset, specs)
    for row, (rate, clip) in enumerate(clips.items()):
        expected = soxr.resample(clip / np.float32(32768), rate, 16000)
        for name, size in (("x", 1000), ("all", len(expected))):
            window = expected[batch.starts[name][row] :][:size]
            assert batch.lengths[name][row] == len(window) == min(size, len(expected))
            np.testing.assert_allclose(batch[name][row, : len(window)], window, atol=1e-5)


def test_a_resampled_tone_keeps_its_pitch_and_phase(dataset_of):
    def tone(start, count, rate):
        return np.sin(2 * np.pi * 440 * np.arange(start, start + count) / rate) / 2

    dataset = dataset_of([{"x": audio(tone(0, 88200, 44100), 44100)}])
    batch = whole(dataset, {"x": ss.Audio(800, sampling="random", resample=16000)})
    expected = tone(batch.starts["x"][0], 800, 16000)
    np.testing.assert_allclose(batch["x"][0, :, 0], expected, atol=1e-3)


def test_bad_windows_and_rates(dataset_of):
    for options, message in [
        ({"sampling": "random"}, "give the length"),
        ({"length": 1, "sampling": "even"}, "sampling"),
        ({"resample": 0}, "resample"),
        ({"resample": True}, "resample"),
    ]:
        with pytest.raises(ss.RequestError, match=message):
            ss.Audio(**options)
    dataset = dataset_of([{"x": audio(noise(9), rate)} for rate in (8000, 1)])
    with pytest.raises(ss.DataError, match=r"record 1.*factor of 256"):
        whole(dataset, {"x": ss.Audio(resample=16000)})
    with pytest.raises(ss.DataError, match="should have 16,000 samples a second, but has 8,000"):
        whole(dataset, {"x": ss.Audio(sample_rate=16000, resample=16000)})


def test_a_video_that_is_not_sampled_at_random_starts_at_its_first_frame(dataset_of):
    dataset = dataset_of([{"x": [labelled(4, 4)["image"]] * count} for count in (2, 5)])
    batch = whole(dataset, {"x": ss.Video(4, 3)})
    np.testing.assert_array_equal(batch.starts["x"], np.zeros(2, np.int64), strict=True)


@pytest.mark.parametrize("options", [{"frames": 3, "sampling": "random"}, {"frames": 1}])
def test_a_videos_first_frame_is_where_starts_says(dataset_of, options):
    frames = [png(np.full((2, 2), number, np.uint8)) for number in range(30)]
    dataset = dataset_of([{"x": frames[:count]} for count in (30, 20, 9, 1)] + [{"y": 1}])
    for source in (dataset, shardserve.decode_locally(dataset)):
        batch = whole(source, {"x": ss.Video(2, **options)})
        assert batch.starts["x"].any()
        assert batch.starts["x"].tolist() == batch["x"][:, 0, 0, 0, 0].tolist()


def labelled(height, width):
    labels = np.random.default_rng(height).integers(1, 9, (height, width), np.uint8) * 20
    return {"image": png(np.dstack([labels] * 3)), "labels": png(labels)}


@pytest.mark.parametrize("locally", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"size": (9, 14), "fit": "random_resized_crop", "area": (0.3, 0.9), "seed": 5},
        {"size": 12, "fit": "random_crop", "short_side": 15, "padding": 3, "layout": "CHW"},
        {"size": 12, "fit": "pad"},
    ],
)
def test_a_mask_follows_its_image(dataset_of, options, locally):
    dataset = dataset_of([labelled(20 + n, 35 - n) for n in range(8)])
    specs = {
        "labels": ss.Mask("image"),
        "image": ss.Image(flip=True, antialias=True, scale=1 / 255, **options),
        "nearest": ss.Image(flip=True, interpolation="nearest", key="image", **options),
    }
    batch = whole(shardserve.decode_locally(dataset) if locally else dataset, specs)
    expected = batch["nearest"].take([0], 1 if "layout" in options else 3)
    np.testing.assert_array_equal(batch["labels"], expected, strict=True)
    assert np.array_equal(batch.transforms["labels"], batch.transforms["image"])


def test_a_mask_of_another_size_is_an_error(dataset_of):
    good = labelled(8, 9)
    records = [good, {**good, "labels": labelled(9, 8)["labels"]}, {"image": good["image"]}]
    dataset, image = dataset_of(records), ss.Image(4)
    with pytest.raises(ss.DataError, match=r"record 1.*\(9, 8\), but its image 'image' has \(8, 9"):
        whole(dataset, {"image": image, "labels": ss.Mask("image", default=255)})
    batch = whole(dataset, {"image": image, "labels": ss.Mask("image", default=9, on_error="mask")})
    assert batch.mask.tolist() == [True, False, True]
    assert not batch["labels"][1].any() and (batch["labels"][2] == 9).all()
    for name in ("photo", "labels"):
        with pytest.raises(ss.RequestError, match="Image or Video output"):
            whole(dataset, {"image": image, "labels": ss.Mask(name)})


def test_a_mask_among_a_datasets_own_specs_follows_an_edit_and_a_new_name(tmp_path):
    specs = {"image": ss.Image(6), "labels": ss.Mask("image")}
    assert spec_to_json(specs["labels"]) == {"spec": "Mask", "image": "image"}
    assert spec_from_json(spec_to_json(specs["labels"])) == specs["labels"]
    with shardserve.Writer(tmp_path / "data", specs=specs) as writer:
        writer.write(labelled(8, 9))
    dataset = shardserve.open(tmp_path / "data")
    assert whole(dataset.rename({"image": "x"}), None)["labels"].shape == (1, 6, 6, 1)
    edited = dataset.specs() | {"image": ss.Image(3)}
    assert whole(dataset, edited)["labels"].shape == (1, 3, 3, 1)
