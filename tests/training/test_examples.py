"""Every examples/train_*.py learns MNIST. One that takes a checkpoint resumes from it."""

import os
import re
import subprocess
import sys

import pytest

from support import CORPUS, ROOT, Server, needs_corpus

pytestmark = [pytest.mark.slow, needs_corpus]

EXAMPLES = sorted((ROOT / "examples").glob("train_*.py"))
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "KERAS_BACKEND": "jax",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@pytest.fixture(scope="module")
def mnist():
    with Server(f"mnist={CORPUS / 'tfx-mnist'}") as server:
        yield server.url


def accuracy(example, folder, *arguments):
    command, environment = [sys.executable, example, *arguments], {**os.environ, **ENVIRONMENT}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=folder)
    assert done.returncode == 0, done.stderr
    return float(re.search(r"^accuracy (\S+) on 200 records\n\Z", done.stdout, re.MULTILINE)[1])


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_the_example_learns(example, mnist, tmp_path):
    # The arguments are those of the command in its docstring: a URL, and perhaps a checkpoint.
    rest = re.search(rf"{example.name} http://\S+(.*)", example.read_text())[1].split()
    first = accuracy(example, tmp_path, mnist, *rest)
    assert first > 0.8
    if rest:
        assert (tmp_path / rest[0]).exists()
        assert accuracy(example, tmp_path, mnist, *rest) == first
