"""The examples whose data pipelines run on the server."""

import io
import json
import re
import runpy

import numpy as np
import pytest
from PIL import Image

import shardserve
import shardserve_client as ss
from support import ROOT, Server, write_shard

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
# Each robot's camera, its episodes' usual length, and the centre of its actions.
ROBOTS = {"kitchen": ("image", 6, 0.2), "workshop": ("rgb", 18, 0.8)}
SCALES = np.array([0.01, 1, 30])


def png(pixels):
    Image.fromarray(pixels.astype(np.uint8)).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def write_images(folder, rng):
    """The class is the brightest channel."""
    names = {"label": ["red", "green", "blue"]}
    with shardserve.Writer(folder, specs={"image": ss.Image()}, class_names=names) as writer:
        for n in range(150):
            pixels = rng.integers(0, 150, (32, 32, 3)) + 100 * np.eye(3)[n % 3]
            writer.write({"image": png(pixels), "label": n % 3})


def write_text(folder, rng, first, length):
    """Documents that count round and round in ten tokens of their source's own."""
    documents = [rng.integers(10) + np.arange(rng.integers(length, 2 * length)) for _ in range(60)]
    write_shard(folder / "text.tfrecord", [{"input_ids": first + d % 10} for d in documents])


def write_episodes(folder, rng, camera, length, centre):
    """An episode repeats one action, which its images show as a colour."""
    episodes = []
    for _ in range(30):
        goal, steps = centre + rng.uniform(-0.2, 0.2, 3), rng.integers(length, 2 * length)
        frames = [png(np.full((8, 8, 3), 255 * goal))] * steps
        actions = np.tile(goal * SCALES, steps)
        episodes.append({f"steps/observation/{camera}": frames, "steps/action": actions})
    write_shard(folder / "robot-train.tfrecord-00000-of-00001", episodes)

    def group(**features):
        return {"featuresDict": {"features": features}}

    image = {"image": {"shape": {"dimensions": [8, 8, 3]}, "dtype": "uint8"}}
    action = {"tensor": {"shape": {"dimensions": [3]}, "dtype": "float32"}}
    step = group(observation=group(**{camera: image}), action=action)
    sidecar = group(steps={"sequence": {"feature": step, "length": -1}})
    (folder / "features.json").write_text(json.dumps(sidecar))


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("examples"), np.random.default_rng(0)
    write_images(folder / "images", rng)
    for name, first, length in [("web", 0, 40), ("books", 10, 400), ("code", 20, 100)]:
        write_text(folder / name, rng, first, length)
    for name, robot in ROBOTS.items():
        write_episodes(folder / name, rng, *robot)
    datasets = [f"{path.name}={path}" for path in folder.iterdir()]
    transforms = ["--transforms", EXAMPLES / "image_transforms.py"]
    with Server(*datasets, *transforms, "--threads", 1) as server:
        yield server.url


@pytest.fixture
def run(url, capsys):
    """Runs an example in this process, and gives the numbers in each line that it prints."""
    import torch

    def run(name):
        runpy.run_path(EXAMPLES / name)["main"](url)
        lines = capsys.readouterr().out.splitlines()
        return [[float(number) for number in re.findall(r"-?\d[\d.]*", line)] for line in lines]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


def test_the_classifier_learns(run):
    ((accuracy, records),) = run("augmented_images.py")
    assert accuracy > 0.9 and records == 30


def test_images_are_augmented_and_mixed(url):
    images, features = ss.Client(url).dataset("images").take(30), {"image": ss.Image(32)}

    def first(apply=None):
        return next(images.batches(32, features | {"label": None}, last="pad", apply=apply))

    plain, mixed = first(), first(ss.Apply("mixup", classes=3, alpha=50))
    changed = (first(ss.Apply("rand_augment"))["image"] != plain["image"]).any((1, 2, 3))
    assert changed[:30].mean() > 0.8
    labels = mixed["label"][:30]
    assert (labels.max(1) < 0.9).mean() > 0.3
    # Each channel is as much brighter as the label has of its class.
    np.testing.assert_allclose(mixed["image"][:30].mean((1, 2)), 74.5 + 100 * labels, atol=6)


def test_the_language_model_learns_from_each_source_in_its_share(run):
    losses, *shares = np.array(run("language_model.py")).T
    assert losses.max() < 0.5  # Knowing only the source would give log(10).
    np.testing.assert_allclose(shares, [[0.7, 0.2, 0.1], [0.2, 0.4, 0.4]], atol=0.03)


def test_the_policy_learns_actions_that_are_normalised_for_the_mix(run):
    statistics, (kitchen,), (workshop,) = run("robot_policy.py")
    mean, std = np.reshape(statistics, (2, 3)) / SCALES
    # Pooled steps would have a mean of 0.65, and episodes drawn by weight one of 0.54.
    np.testing.assert_allclose(mean, 0.7 * 0.2 + 0.3 * 0.8, atol=0.05)
    np.testing.assert_allclose(std, np.sqrt(0.7 * 0.3 * 0.6**2 + 0.4**2 / 12), atol=0.04)
    assert max(kitchen, workshop) < 0.08  # Knowing only the robot would give 0.15.
