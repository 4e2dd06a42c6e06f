import os
import re
import subprocess
import sys

import pytest

from support import CORPUS, ROOT, Server, needs_corpus

pytestmark = [pytest.mark.slow, needs_corpus]


@pytest.fixture(scope="module")
def mnist():
    with Server(f"mnist={CORPUS / 'tfx-mnist'}") as server:
        yield server.url


def accuracy(name, *arguments, **environment):
    command = [sys.executable, ROOT / "examples" / f"train_{name}.py", *arguments]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return float(re.fullmatch(r"accuracy (\S+) on 200 records\n", done.stdout)[1])


def test_torch_learns_and_resumes(mnist, tmp_path):
    first = accuracy("torch", mnist, tmp_path / "checkpoint.pt")
    assert first > 0.8
    assert accuracy("torch", mnist, tmp_path / "checkpoint.pt") == first


def test_jax_learns(mnist):
    assert accuracy("jax", mnist) > 0.8


def test_keras_learns(mnist):
    assert accuracy("keras", mnist, KERAS_BACKEND="jax") > 0.8
