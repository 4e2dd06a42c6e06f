"""The manual's daily job, run as it is written, on a tree that gains and loses days."""

import datetime
import re
import shutil
import signal

import pytest
from training_support import plain, real_ids, resumed

import shardserve
import shardserve_client as ss
from support import ROOT, Server, framed, ids, numbered, wait_until, write_file, write_shard

ROWS = 200


def date(day):
    return datetime.date(2026, 1, day)


def write_day(root, day):
    return write_shard(root / f"date={date(day)}" / "part-0.tfrecord", numbered(ROWS, ROWS * day))


def rows_of(first, last):
    return list(range(ROWS * first, ROWS * (last + 1)))


@pytest.fixture
def root(tmp_path):
    for day in range(1, 10):
        write_day(tmp_path / "clicks", day)
    return tmp_path / "clicks"


class Rank:
    """One process of the job. `shared` stands for the process group."""

    def __init__(self, url, rank, world_size, shared):
        self.batches, self.checkpoints = [], []
        section = (ROOT / "docs/training.md").read_text().split("### A daily job")[1]
        self.names = {
            "ss": ss,
            "datetime": datetime,
            "client": ss.Client(url),
            "features": ["id"],
            "rank": rank,
            "world_size": world_size,
            "model": None,
            "train": lambda batch: self.batches.append(real_ids(batch)),
            "save": lambda model, checkpoint: self.checkpoints.append(checkpoint),
            "broadcast": lambda chosen: shared.setdefault("chosen", chosen),
        }
        for code in re.findall(r"```python\n(.*?)```", section.split("\n## ")[0], re.S):
            exec(code, self.names)

    def run(self, day, checkpoint=None):
        self.names["run_day"](date(day), checkpoint)
        return self


def seen(*ranks):
    return sorted(number for rank in ranks for batch in rank.batches for number in batch)


@pytest.mark.slow
def test_ranks_move_together_and_a_week_outlives_new_days_and_retention(root, tmp_path):
    shutil.rmtree(root / f"date={date(6)}")  # One day comes by the hour, and unevenly.
    for hour, (first, count) in enumerate([(0, 7), (7, 0), (7, ROWS - 7)]):
        rows = numbered(count, ROWS * 6 + first)
        write_shard(root / f"date={date(6)}" / f"hour={hour}" / "part-0.tfrecord", rows)
    with Server(root, "--reload-seconds", 0) as server:
        shared = {}
        first = Rank(server.url, 0, 2, shared).run(9)
        write_day(root, 10)  # It comes between one rank's start and the other's.
        write_shard(root / f"date={date(5)}" / "late.tfrecord", numbered(3, 10**6))
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(ss.Client(server.url).dataset("clicks")) == 10 * ROWS + 3)
        second = Rank(server.url, 1, 2, shared).run(10)
        assert seen(first, second) == rows_of(3, 9) and first.checkpoints == second.checkpoints
        filtered = ss.Client(server.url).dataset("clicks").where(f'date >= "{date(4)}"')
        whole = filtered.batches(256).state_dict()

    shutil.rmtree(root / f"date={date(1)}")
    with Server(root, "--reload-seconds", 0, "--cache-dir", tmp_path / "empty") as server:
        again = Rank(server.url, 1, 2, {}).run(10, first.checkpoints[0])
        assert again.batches == second.batches[1:] != []
        shared = {}
        ranks = [Rank(server.url, rank, 2, shared).run(10) for rank in range(2)]
        assert seen(*ranks) == [*rows_of(4, 10), *range(10**6, 10**6 + 3)]
        with pytest.raises(ss.MismatchError, match=r'1 of the 12 shards is gone.*"A daily job"'):
            ss.Client(server.url).dataset("clicks", state=whole)

        shutil.rmtree(root / f"date={date(3)}")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: f"clicks.date={date(3)}" not in ss.Client(server.url).datasets())
        with pytest.raises(ss.MismatchError, match=r"01-03' is no longer .* 1 of the 1 shard is"):
            Rank(server.url, 0, 2, {}).run(10, first.checkpoints[0])


def test_a_new_day_may_equal_an_old_one_or_change_a_keys_type(root):
    ds = shardserve.open(root)
    week = ds.where('date >= "2026-01-03"').batches(256, ["id", "date"])
    state, expected = week.state_dict(), list(map(plain, week))
    shutil.copytree(root / f"date={date(4)}", root / "date=2025-12-31")
    shutil.copytree(root / f"date={date(4)}", root / "date=__HIVE_DEFAULT_PARTITION__")
    week = shardserve.open(root, state=state).where('date >= "2026-01-03"')
    assert list(map(plain, resumed(week.batches(256, ["id", "date"]), state))) == expected


@pytest.mark.parametrize("content", [framed(numbered(3))[:-5], framed([b"not an Example"])])
def test_a_bad_new_day_stops_only_the_new_data(root, content):
    state = shardserve.open(root).batches(4).state_dict()
    write_file(root / f"date={date(10)}" / "part-0.tfrecord", content)
    with pytest.raises(ss.DataError):
        shardserve.open(root).batches(4)
    assert ids(shardserve.open(root, state=state)) == rows_of(1, 9)


def test_a_trees_fingerprint_alone_finds_the_earlier_days(root):
    old = shardserve.open(root).fingerprint
    write_day(root, 10)
    assert shardserve.open(root)._source.snapshot(old).records == 9 * ROWS
