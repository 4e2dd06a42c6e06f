"""Splits, order, and output that is whole or absent."""

import os
import pty
import resource
import subprocess
import sys

import pytest
from convert_support import fail, succeed, tf_examples

import shardserve
from support import command, run_cli, wait_until


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "lines.txt").write_text("".join(f"{n}\n" for n in range(1000)))
    return tmp_path / "lines.txt"


def numbers(tf, folder, split=""):
    return [int(e["text"][0]) for e in tf_examples(tf, folder, split)]


def test_splits_are_exact_disjoint_in_order_and_decided_by_the_seed(tf, tmp_path, lines):
    def split(out, *flags):
        out = tmp_path / out
        succeed(
            "convert", "text", lines, "--out", out, "--split", "train=.6,val=.2,rest=.2", *flags
        )
        return [numbers(tf, out, name) for name in ("train", "val", "rest")]

    parts = split("a", "--seed", 1)
    assert list(map(len, parts)) == [600, 200, 200]
    assert sorted(n for part in parts for n in part) == list(range(1000))
    assert parts == [sorted(part) for part in parts]
    assert 80 < sum(n < 500 for n in parts[1]) < 120
    assert split("b", "--seed", 1, "--shards", 3, "--compression", "gzip") == parts
    assert split("c", "--seed", 2) != parts
    shuffled = split("d", "--seed", 1, "--shuffle")
    assert shuffled != parts
    assert [sorted(part) for part in shuffled] == parts
    assert len(shardserve.open(tmp_path / "a", "rest")) == 200


def test_output_is_not_replaced_unasked_nor_when_it_is_the_input(tf, tmp_path, lines):
    out = tmp_path / "out"
    succeed("convert", "text", lines, "--out", out, "--shards", 3)
    assert "--overwrite" in fail("convert", "text", lines, "--out", out)
    succeed("convert", "text", lines, "--out", out, "--overwrite", "--skip-rows", 998)
    assert numbers(tf, out) == [998, 999]
    (tmp_path / "link").symlink_to(tmp_path)
    for place in (tmp_path, tmp_path / "link", lines):
        assert "the input" in fail("convert", "text", lines, "--out", place, "--overwrite")


def test_a_killed_run_leaves_the_old_output_and_the_next_clears_up(tf, tmp_path, lines):
    out, long = tmp_path / "out", tmp_path / "long.txt"
    succeed("convert", "text", lines, "--out", out)
    long.write_bytes(b"7\n" * 20_000_000)
    with subprocess.Popen(command("convert", "text", long, "--out", out, "--overwrite")) as child:
        wait_until(lambda: list(tmp_path.glob(".out.partial/new/*")))
        child.kill()
    assert numbers(tf, out) == list(range(1000))
    succeed("convert", "text", lines, "--out", out, "--overwrite")
    assert {path.name for path in tmp_path.iterdir()} == {"out", "long.txt", "lines.txt"}


def test_a_run_killed_between_its_two_renames_loses_nothing(tf, tmp_path, lines):
    succeed("convert", "text", lines, "--out", tmp_path / ".out.partial" / "old")
    (tmp_path / ".out.partial" / "new").mkdir()
    assert "already exists" in fail("convert", "text", lines, "--out", tmp_path / "out")
    assert len(numbers(tf, tmp_path / "out")) == 1000


@pytest.mark.parametrize("flags", [(), ("--shuffle",)])
def test_a_write_that_fails_leaves_nothing(tmp_path, lines, flags):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    done = run_cli("convert", "text", lines, "--out", tmp_path / "out", *flags, preexec_fn=limit)
    assert done.returncode == 1
    assert done.stderr.endswith(f"Error: Cannot write {tmp_path / 'out'}: File too large.\n")
    assert list(tmp_path.iterdir()) == [lines]


def test_a_terminal_shows_progress(tmp_path, lines):
    screen, terminal = pty.openpty()
    arguments = command("convert", "text", lines, "--out", tmp_path / "out")
    subprocess.run(arguments, stderr=terminal, env={**os.environ, "TERM": "xterm"}, check=True)
    shown = os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)
    assert b"Converting" in shown
    assert b"100%" in shown


PEAK_MEMORY = """
import atexit, re, runpy
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
runpy.run_module("shardserve", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_source(tmp_path):
    peaks = []
    for records in (4_000, 80_000):
        with (tmp_path / "in").open("wb") as file:
            file.truncate(3073 * records)
        arguments = ["convert", "binary", tmp_path / "in", "--preset", "cifar10", "--shuffle"]
        arguments += ["--out", tmp_path / "out", "--overwrite", "--compression", "gzip"]
        peaks.append(int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, *arguments])))
    assert peaks[1] - peaks[0] < 64 * 1024
