"""`Loader` under Lightning, Accelerate, DDP and FSDP, on one process and on two.

With 101 records and batches of 10, an epoch is 11 steps on one process and 6 on two. The last step
has one record, so one rank has only padding.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from training_support import real_ids

import shardserve_client as ss

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RECORDS = list(range(101))
STEPS = {"max_steps": 999}
ESTIMATE = {"habits": ["estimate"]}
LOOK = {"habits": ["look"], "val_check_interval": 3}

# A checkpoint of the job on two processes, the options of the resumed run, and the steps before it.
SAME_SIZE = {
    "in mid-epoch": ("plain/step=8", {}, 8),
    "before the last batch": ("plain/step=11", {}, 11),
    "on the last batch": ("plain/step=12", {}, 12),
    "after validation": ("plain/validated-epoch=0", {}, 6),
    "at an epoch's end": ("plain/epoch=0", {}, 6),
    "at an epoch's start": ("plain/start", {}, 6),
    "in mid-epoch, with max_steps": ("plain/step=8", STEPS, 8),
    "on the last batch, with max_steps": ("plain/step=6", STEPS, 6),
    "at an epoch's end, with max_steps": ("plain/epoch=1", STEPS, 12),
    "unvalidated, on the last batch": ("unvalidated/step=6", {"validate": False, **STEPS}, 6),
    "unvalidated, at an epoch's end": ("unvalidated/epoch=0", {"validate": False, **STEPS}, 6),
    "where max_steps stopped": ("stopped/epoch=1", STEPS, 8),
    "where max_steps stopped, without it": ("stopped/after", {}, 8),
    "where max_steps stopped, after one batch": ("stopped early/after", {}, 7),
    "estimating its steps, in mid-epoch": ("plain/step=8", ESTIMATE, 8),
    "estimating its steps, on the last batch": ("plain/step=6", ESTIMATE, 6),
    "estimating its steps, where max_steps stopped": ("stopped/after", ESTIMATE, 8),
    "looking, in mid-epoch": ("looking/validated-step=9", LOOK, 9),
    "looking, at an epoch's end": ("looking/validated-step=6", LOOK, 6),
    "limited, in mid-epoch": ("limited/step=4", {"limit_train_batches": 3}, 4),
    "limited, on the last batch": ("limited/step=3", {"limit_train_batches": 3}, 3),
    "limited, at an epoch's end": ("limited/epoch=0", {"limit_train_batches": 3}, 3),
    "packed, in mid-epoch": ("packed/step=10", {}, 10),
    "packed, at an epoch's end": ("packed/epoch=0", {}, None),
    "combined, in mid-epoch": ("combined/step=9", {}, 9),
    "combined, on the last batch": ("combined/step=6", {}, 6),
    "accelerate, in mid-epoch": ("accelerate/8", {}, 8),
    "accelerate, at an epoch's end": ("accelerate/6", {}, 6),
}
TO_ONE = {
    "in mid-epoch": ("plain/step=8", {}, 8),
    "on the last batch": ("plain/step=6", {}, 6),
    "after validation": ("plain/validated-epoch=0", {}, 6),
    "at an epoch's end": ("plain/epoch=0", {}, 6),
    "where max_steps stopped": ("stopped/after", {}, 8),
    "estimating its steps": ("plain/step=10", ESTIMATE, 10),
    "with twice the batch size": ("plain/step=8", {"loader": {"batch_size": 20}}, 8),
    "packed": ("packed/step=10", {}, 10),
    "accelerate, in mid-epoch": ("accelerate/8", {}, 8),
    "accelerate, at an epoch's end": ("accelerate/6", {}, 6),
}
TO_TWO = {
    "after one step": ("plain/step=12", {}, 12),
    "early in an epoch": ("plain/step=14", {}, 14),
    "past the new length": ("plain/step=19", {}, 19),
    "on the last batch": ("plain/step=11", {}, 11),
    "after validation": ("plain/validated-epoch=0", {}, 11),
    "packed": ("packed/step=24", {}, 24),
    "accelerate": ("accelerate/19", {}, 19),
}


def launch(url, folder, processes, scenarios):
    """Each rank's report."""
    folder.mkdir()
    command = [sys.executable, Path(__file__).with_name("framework_job.py"), url, folder]
    environment = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",  # The ranks meet through a file.
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": str(processes),
    }
    ranks = []
    try:
        for rank in map(str, range(processes)):
            with (folder / f"report-{rank}").open("w") as report:
                own = {**environment, "RANK": rank, "LOCAL_RANK": rank}
                arguments = [*command, json.dumps(scenarios)]
                ranks.append(subprocess.Popen(arguments, stdout=report, env=own))
        assert all(rank.wait(timeout=600) == 0 for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads(path.read_text()) for path in sorted(folder.glob("report-*"))]


@pytest.fixture(scope="module")
def jobs(training_server, tmp_path_factory):
    root = tmp_path_factory.mktemp("jobs")

    def resuming(prefix, source, cases):
        return {f"{prefix}: {n}": (f"../{source}/{c[0]}", c[1]) for n, c in cases.items()}

    url, unbroken = training_server.url, {"unbroken": True}
    one = launch(url, root / "one", 1, unbroken)
    resumes = resuming("same", "two", SAME_SIZE) | resuming("other", "one", TO_TWO)
    two = launch(url, root / "two", 2, unbroken | resumes)
    one[0] |= launch(url, root / "fewer", 1, resuming("other", "two", TO_ONE))[0]
    return {1: one, 2: two}


def steps(reports, name):
    """Each step's epoch and ids, over all ranks, which must agree on the steps."""
    joined = []
    for ranks in zip(*(report[name]["steps"] for report in reports), strict=True):
        (epoch,) = {epoch for epoch, _ in ranks}
        joined.append((epoch, [number for _, ids in ranks for number in ids]))
    return joined


def epochs(steps):
    return [[n for e, ids in steps if e == epoch for n in ids] for epoch in range(3)]


def unbroken_of(checkpoint):
    name = checkpoint.split("/")[0]
    return "plain" if name.startswith("stopped") else name


@pytest.mark.parametrize(
    ("processes", "name"),
    [(n, name) for n in (1, 2) for name in ("plain", "accelerate")]
    + [(1, "one device of four")]
    + [(2, name) for name in ("unvalidated", "looking", "bf16", "ddp", "fsdp")],
)
def test_each_epoch_has_each_record_once_in_a_new_order(jobs, processes, name):
    orders = epochs(steps(jobs[processes], name))
    assert [sorted(order) for order in orders] == [RECORDS] * 3
    assert len(set(map(tuple, orders))) == 3


def test_packed_epochs_of_differing_lengths_are_read_whole_and_validated(jobs, remote):
    mixed = ss.mix([(remote[0].take(101), 1)], length=34)
    streams = [mixed.batches(1, ["id", "tokens"], pack=45, epoch=epoch) for epoch in (1, 2, 3)]
    assert max(map(len, streams)) > len(streams[0])
    wanted = [[n for batch in stream for n in real_ids(batch)] for stream in streams]
    assert epochs(steps(jobs[1], "packed")) == epochs(steps(jobs[2], "packed")) == wanted
    assert len(jobs[1][0]["packed"]["validations"]) == 3


def test_a_limited_epoch_is_the_start_of_the_whole_one(jobs):
    whole = epochs(steps(jobs[2], "plain"))
    assert epochs(steps(jobs[2], "limited")) == [order[:60] for order in whole]


def test_every_validation_reads_the_same_whole_epoch(jobs):
    first, second = (report["plain"]["validations"] for report in jobs[2])
    assert first == [first[0]] * 3
    assert sorted(first[0] + second[0]) == RECORDS[:25]


def test_the_length_before_fit_is_the_same_in_each_of_lightnings_processes(jobs):
    assert jobs[1][0]["length before fit"] == 11


def test_overfitting_repeats_its_batches(jobs):
    first = [ids for _, ids in steps(jobs[1], "plain")[:2]]
    assert [ids for _, ids in steps(jobs[1], "overfit")] == first * 3
    assert steps(jobs[1], "overfit resumed") == steps(jobs[1], "overfit")[2:]


@pytest.mark.parametrize(
    ("name", "done"),
    [
        ("step 11 resumed", 11),
        ("step 13 resumed", 13),
        ("step 13 resumed again", 22),
        ("step 13 saved later", 13),
        ("step 21 resumed", 21),
        ("transfer 21 resumed", 21),
    ],
)
def test_a_step_that_failed_is_taken_after_a_resume(jobs, name, done):
    assert steps(jobs[1], name) == steps(jobs[1], "plain")[done:]
    assert jobs[1][0][name]["weights"] == jobs[1][0]["plain"]["weights"]


def test_accelerate_may_also_be_told_to_save_the_loader(jobs):
    assert steps(jobs[1], "registered resumed") == steps(jobs[1], "accelerate")[8:]


def test_accelerate_chooses_the_device_unless_the_caller_has(jobs):
    assert jobs[1][0]["devices"] == ["meta", "cpu", "cpu"]


def test_accelerate_reports_a_checkpoint_without_a_readable_place(jobs):
    missing, corrupt, later = jobs[1][0]["faults"]
    assert "places of 0 Loaders, but 1 are prepared" in missing
    assert "shardserve_loaders.json is corrupt" in corrupt
    assert "has version 2" in later


def test_accelerate_gathers_each_record_once(jobs):
    assert sorted(jobs[2][1]["accelerate"]["gathered"]) == sorted(RECORDS * 3)


@pytest.mark.parametrize("case", SAME_SIZE)
def test_a_resume_gives_the_unbroken_batches_and_weights(jobs, case):
    checkpoint, _, done = SAME_SIZE[case]
    for report in jobs[2]:
        unbroken, resumed = report[unbroken_of(checkpoint)], report[f"same: {case}"]
        done = done or sum(epoch == 0 for epoch, _ in unbroken["steps"])
        assert resumed["steps"] == unbroken["steps"][done:]
        assert resumed["weights"] == unbroken["weights"]


@pytest.mark.parametrize("name", ["bf16", "ddp", "fsdp"])
def test_a_resume_under_wrappers_that_rebuild_batches(jobs, name):
    assert steps(jobs[2], f"{name} resumed") == steps(jobs[2], name)[8:]


@pytest.mark.parametrize(
    ("before", "after", "case"), [(2, 1, c) for c in TO_ONE] + [(1, 2, c) for c in TO_TWO]
)
def test_a_resume_on_another_number_of_processes(jobs, before, after, case):
    checkpoint, _, done = (TO_ONE if after == 1 else TO_TWO)[case]
    unbroken = steps(jobs[before], unbroken_of(checkpoint))
    resumed = steps(jobs[after], f"other: {case}")
    assert epochs(resumed) == epochs(unbroken[done:])
    if "accelerate" not in case:
        validations = jobs[after][0][f"other: {case}"]["validations"]
        assert len(validations) == len({epoch for epoch, _ in resumed})


def test_accelerate_may_shard_a_torch_dataset_only_once(jobs):
    for report in jobs[2]:
        assert "already one of 2 shards" in report["dispatched"]
        assert "already one of 2 shards" in report["sharded"]
    assert {n for report in jobs[2] for n in report["sharded once"]} == set(RECORDS)
