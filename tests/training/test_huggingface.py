"""The real Trainer, on two processes and on one. huggingface_job.py has the scenarios."""

import contextlib
import io
import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import Server, write_shard

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RECORDS = 101
FIRST_TOKEN = 3
"""A record's first token is its number plus this."""
TRANSFORMS = """
import shardserve

@shardserve.transform(varying=["labels"])
def with_labels(row, rng):
    return {"input_ids": row["input_ids"], "labels": row["input_ids"], "note": row["note"]}
"""


def record(i):
    dice, image = random.Random(i), io.BytesIO()
    tokens = [FIRST_TOKEN + i, *(dice.randrange(3, 128) for _ in range(dice.randint(1, 9)))]
    Image.new("RGB", (8, 8), i).save(image, "PNG")
    return {
        "input_ids": tokens,
        "tags": [token % 3 for token in tokens],
        "label": i % 3,
        "score": [i / RECORDS],
        "note": b"not for the model",
        "image": b"corrupt" if i == 50 else image.getvalue(),
    }


def launch(url, folder, ranks):
    """The results of a process for each rank's environment."""
    command = [sys.executable, Path(__file__).with_name("huggingface_job.py"), url, folder]
    common = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
    }
    with contextlib.ExitStack() as stack:
        jobs = [subprocess.Popen(command, env=common | rank) for rank in ranks]
        for job in jobs:
            stack.enter_context(job)
            stack.callback(job.kill)
        assert all(job.wait() == 0 for job in jobs)
    paths = [folder / f"{rank.get('RANK', 'alone')}.pickle" for rank in ranks]
    return [pickle.loads(path.read_bytes()) for path in paths]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("huggingface")
    shard = write_shard(folder / "text.tfrecord", [record(i) for i in range(RECORDS)])
    world = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    (transforms := folder / "labelling.py").write_text(TRANSFORMS)
    with Server(f"text={shard}", "--transforms", transforms) as server:
        pair = launch(server.url, folder, [{**world, "RANK": n, "LOCAL_RANK": n} for n in "01"])
        return pair, launch(server.url, folder, [{}])[0]


@pytest.fixture
def pair(results):
    return results[0]


@pytest.fixture
def alone(results):
    return results[1]


def numbers(batches):
    return [row[0] - FIRST_TOKEN for batch in batches for row in batch]


def steps(pair, name):
    """Both processes' records in each step. In a step of one record, the second has padding."""
    both = zip(pair[0][name]["batches"], pair[1][name]["batches"], strict=True)
    return [numbers([first] if len(first) == 1 else [first, second]) for first, second in both]


def order(pair, name):
    return [number for step in steps(pair, name) for number in step]


def assert_same_training(run, expected):
    for key in ("loss", "grad_norm", "learning_rate"):
        values = [[entry[key] for entry in each["log"]] for each in (run, expected)]
        np.testing.assert_allclose(*values, rtol=1e-3)
    np.testing.assert_allclose(run["weights"], expected["weights"], atol=1e-4)


def test_chunks_and_transforms_train_as_the_same_rows_would(pair, alone):
    expected = alone["causal original scored"]["metrics"]["eval_loss"]
    for results in (alone, *pair):
        assert_same_training(results["chunks"], alone["chunks original"])
        assert_same_training(results["applied"], alone["causal original"])
        assert results["applied scored"]["metrics"]["eval_loss"] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("name", ["plain", "accumulating", "callbacks"])
def test_each_record_once_an_epoch_in_a_new_order(pair, name):
    epochs = np.reshape(order(pair, name), (3, RECORDS)).tolist()
    assert [sorted(epoch) for epoch in epochs] == [list(range(RECORDS))] * 3
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_drop_last_leaves_out_the_tail(pair):
    epochs = np.reshape(order(pair, "drop_last"), (3, 100))
    assert [len(set(epoch)) for epoch in epochs] == [100] * 3


def test_group_by_length_saves_padding(pair):
    plain, grouped = (
        sum(np.size(batch) for batch in pair[0][name]["batches"]) for name in ("plain", "grouped")
    )
    assert grouped < 0.8 * plain


@pytest.mark.parametrize(
    ("name", "step", "batches"),
    [
        ("plain", 6, 6),
        ("plain", 8, 8),
        ("plain", 18, 18),
        ("accumulating", 2, 6),
        ("accumulating", 3, 10),
        ("max_steps", 4, 8),
        ("max_steps", 7, 14),
        ("drop_last", 5, 5),
        ("drop_last", 7, 7),
        ("grouped", 8, 8),
        ("masking", 8, 8),
        ("callbacks", 8, 8),
    ],
)
def test_a_resume_gives_the_unbroken_run(pair, name, step, batches):
    for rank in pair:
        whole, resumed = rank[name], rank[f"{name} from {step}"]
        assert resumed["batches"] == whole["batches"][batches:]
        assert resumed["step"] == whole["step"]
        assert [e["epoch"] for e in resumed["log"]] == [e["epoch"] for e in whole["log"]]
        assert_same_training(resumed, whole)


def test_an_epoch_that_a_callback_ended_is_over_after_a_resume(pair):
    assert len(steps(pair, "short epochs")) == 6
    assert steps(pair, "short epochs from 2") == steps(pair, "short epochs")[2:]


def test_a_resume_on_one_process_with_the_same_step(pair, alone):
    assert [numbers([batch]) for batch in alone["same step"]["batches"]] == steps(pair, "plain")[8:]
    assert_same_training(alone["same step"], pair[0]["plain"])


def test_a_resume_with_another_step_finishes_the_epochs(pair, alone):
    rest, run = order(pair, "plain")[RECORDS + 40 :], alone["smaller"]
    assert numbers(run["batches"]) == rest
    assert run["step"] == 8 + 5 + 8
    assert [run["log"][step - 1]["epoch"] for step in (13, 21)] == [2, 3]
    assert alone["smaller again"]["batches"] == run["batches"][4:]
    assert_same_training(alone["smaller again"], run)


def test_a_resume_with_another_step_ends_at_max_steps(pair, alone):
    assert [len(batch) for batch in alone["larger"]["batches"]] == [60, 1, 60, 41, 60]
    assert numbers(alone["larger"]["batches"][:4]) == order(pair, "plain")[RECORDS + 40 :]


def test_ignore_data_skip_begins_the_epoch_again(alone):
    assert sorted(numbers(alone["afresh"]["batches"][:6])) == list(range(RECORDS))


def test_a_resume_does_not_read_what_it_skips(alone):
    assert 0 < alone["bytes from 17"] < alone["bytes from 12"] / 4


@pytest.mark.parametrize(
    ("name", "task"),
    [
        *((task, task) for task in ("classes", "causal", "tags")),
        *((way, "classes") for way in ("subclass", "loss function", "tokenizer", "collator")),
    ],
)
def test_training_equals_that_of_the_original_trainer_on_one_process(pair, alone, name, task):
    expected = alone[f"{task} original"]
    assert len(expected["log"]) == 6
    for process in (*pair, alone):
        assert_same_training(process[name], expected)
        assert process[name]["tokens"] == expected["tokens"] > RECORDS


@pytest.mark.parametrize("task", ["classes", "causal", "tags"])
def test_scores_equal_those_of_the_original_trainer_on_one_process(pair, alone, task):
    expected = alone[f"{task} original scored"]
    real = expected["labels"] != -100
    for process in (*pair, alone):
        scored = process[f"{task} scored"]
        assert scored["metrics"]["eval_loss"] == pytest.approx(expected["metrics"]["eval_loss"])
        np.testing.assert_array_equal(scored["labels"], expected["labels"])
        np.testing.assert_allclose(scored["logits"][real], expected["logits"][real], atol=1e-5)


def test_metrics_of_several_datasets_during_training(pair, alone):
    for name, rows in {"all": RECORDS, "one": 1, "some": 23}.items():
        for process in (*pair, alone):
            log = process["several"]
            assert log[f"eval_{name}_rows"] == log[f"eval_{name}_inputs"] == rows
            for key in (f"eval_{name}_loss", f"eval_{name}_accuracy"):
                assert log[key] == pytest.approx(alone["several"][key], rel=1e-4)


def test_metrics_batch_by_batch(pair, alone):
    assert [process["by_batch"]["eval_rows"] for process in (*pair, alone)] == [RECORDS] * 3


def test_predict_without_labels(pair, alone):
    logits, labels = pair[1]["unlabelled"]
    assert labels is None
    np.testing.assert_allclose(logits, alone["classes original scored"]["logits"], atol=1e-5)


def test_generation_with_seq2seq_trainer(pair, alone):
    (tokens, _, metrics), (expected, _, expected_metrics) = pair[0]["generated"], alone["generated"]
    assert len(tokens) == 21
    np.testing.assert_array_equal(tokens, expected)
    assert metrics["test_loss"] == pytest.approx(expected_metrics["test_loss"])


def test_the_seeds_choose_the_order(alone):
    first = {
        name: numbers(alone[name]["batches"])[:20] for name in ("seed", "data_seed", "classes")
    }
    assert first["seed"] == first["data_seed"] != first["classes"]


def test_a_float_label_is_regressed(alone):
    assert (
        np.isfinite([entry["loss"] for entry in alone["regression"]["log"]]).tolist() == [True] * 2
    )


def test_a_masked_record_is_left_out_of_metrics(alone):
    assert alone["masked evaluate"]["eval_rows"] == RECORDS - 1


def test_other_datasets_are_left_to_the_original_trainer(alone):
    assert len(alone["foreign"]["batches"][0]) == 20


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("other order", "MismatchError: The state is from another order: its seed is 42, not 7"),
        ("other data", "MismatchError: The state is from other data"),
        ("no position", "set ignore_data_skip=True"),
        ("unused", "The model takes none of the features note"),
        ("text", "Without a data_collator, Trainer needs arrays of numbers"),
        ("wrapped", "not a TorchDataset"),
        ("pack", "with pack they vary. To fill rows with tokens, train on ds.chunks("),
        ("rank", "decide 'rank'"),
        ("split_batches", "split_batches is not supported"),
        ("masked predict", "predict cannot mask a record"),
    ],
)
def test_what_cannot_work_is_refused(alone, name, words):
    assert words in alone[name]
