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
            "features": ["id", "date"],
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
    with Server(root, "--reload-seconds", 0) as server:
        shared = {}
        first = Rank(server.url, 0, 2, shared).run(9)
        dates = [date(day) for day in range(3, 10)]
        stream = first.names["open_days"](dates).batches(256)
        head, state, rest = real_ids(next(stream)), stream.state_dict(), list(stream)
        assert sorted(head + [n for batch in rest for n in real_ids(batch)]) == rows_of(3, 9)

        write_day(root, 10)  # It comes between one rank's start and the other's.
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(ss.Client(server.url).dataset("clicks")) == 10 * ROWS)
        second = Rank(server.url, 1, 2, shared).run(10)
        assert seen(first, second) == rows_of(3, 9) and first.checkpoints == second.checkpoints

    write_shard(root / f"date={date(5)}" / "late.tfrecord", numbered(3, 10**6))
    with Server(root, "--reload-seconds", 0, "--cache-dir", tmp_path / "empty") as server:
        again = Rank(server.url, 1, 2, {}).run(10, first.checkpoints[0])
        assert again.batches == second.batches[1:] != []
        shared = {}
        ranks = [Rank(server.url, rank, 2, shared).run(10) for rank in range(2)]
        assert seen(*ranks) == [*rows_of(4, 10), *range(10**6, 10**6 + 3)]

    shutil.rmtree(root / f"date={date(1)}")
    with Server(root) as server:
        with pytest.raises(ss.MismatchError, match="1 of the 9 shards is gone"):
            Rank(server.url, 0, 2, {}).run(10, first.checkpoints[0])
        stream = Rank(server.url, 0, 1, {}).names["open_days"](dates, state).batches(256)
        assert list(map(plain, resumed(stream, state))) == list(map(plain, rest))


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
