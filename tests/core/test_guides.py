"""Each guide runs from top to bottom as it is written, given only the files that it starts from."""

import io
import json
import re
import shlex
import zlib
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import ROOT, Server, run_here, write_file

pytestmark = pytest.mark.slow


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Follows a guide, and gives its variables. `again()` reruns its last block of code."""
    monkeypatch.chdir(tmp_path)

    def follow(guide):
        names, url, text = {}, "", (ROOT / "docs" / "guides" / guide).read_text()
        for language, code in re.findall(r"```(\w*)\n(.*?)```", text, re.S):
            if file := re.match(r"# (\w+\.py)\n", code):
                Path(file[1]).write_text(code)
            elif language == "python":
                exec(last := code.replace("http://127.0.0.1:8000", url), names)
            else:
                for name, value in re.findall(r"^(\w+)=(.*)\n", code, re.M):
                    code = code.replace(f"{name}={value}\n", "").replace(f"${name}", value)
                for _, command, *words in map(shlex.split, code.splitlines()):
                    if command == "serve":
                        words = [word if word[0] == "-" else tmp_path / word for word in words]
                        url = stack.enter_context(Server(*words)).url
                    else:
                        run_here(command, *words, check=True)
        return names | {"again": lambda: exec(last, names)}

    with ExitStack() as stack:
        yield follow


def test_images(follow, capsys):
    import torch

    rng = np.random.default_rng(0)
    for number in range(100):
        pixels = rng.integers(0, 100, (40, 50, 3)) + 150 * np.eye(3)[number % 2]
        Image.fromarray(pixels.astype(np.uint8)).save(encoded := io.BytesIO(), "JPEG")
        write_file(Path("photos", ("cat", "dog")[number % 2], f"{number}.jpg"), encoded.getvalue())
    torch.manual_seed(0)
    again = follow("images.md")["again"]
    assert capsys.readouterr().out == "(32, 3, 224, 224)\naccuracy 1.0\n"

    finished = Path("pets.pt").stat()
    again()
    assert capsys.readouterr().out == "accuracy 1.0\n"
    assert Path("pets.pt").stat().st_mtime_ns == finished.st_mtime_ns


def test_language_models(follow, capsys):
    for name, letter, size in [("web", "w", 300), ("books", "é", 9000)]:
        lines = [json.dumps({"text": letter * (size + n)}) for n in range(40)]
        lines += ['{"text": null, "url": "gone"}'] * (name == "web")
        Path(f"{name}.jsonl").write_text("\n".join(lines))
    names = follow("language-models.md")
    assert capsys.readouterr().out == "1600\n"
    assert names["inputs"].shape == names["is_target"].shape == (16, 512)
    rows = np.concatenate([b["input_ids"] for b in names["mixed"].batches(800, shuffle=False)])
    is_web = (rows == ord("w")).any(1)
    np.testing.assert_allclose([is_web[:2400].mean(), is_web[2400:].mean()], [0.8, 0.4], atol=0.03)


def test_robot_episodes(follow):
    names = follow("robot-episodes.md")
    assert (len(names["episodes"]), names["state"]["epoch"]) == (16, 2)
    assert (names["images"].shape[1:], names["targets"].shape[1:]) == ((2, 48, 48, 3), (8, 7))
    actions = names["targets"][names["is_target"]]
    np.testing.assert_allclose([actions.mean(), actions.std()], [0, 1], atol=0.2)


def test_click_tables(follow):
    rows = ["news,shoes,tablet,1.5,1", "news,tea,watch,,0", ",tea,,2.5,0"]
    other_types = ["news,17,phone,1,1,new", "news,18,phone,2,0,new", "news,18,phone,3,0,new"]
    for day in (1, 2, 3):
        lines = ["site,ad,device,price,clicked", *rows * 50]
        if day == 2:
            lines = ["site,ad,device,price,clicked,campaign", *other_types * 50]
        Path(f"2026-01-0{day}.csv").write_text("\n".join(lines))
    names = follow("click-tables.md")
    assert (len(names["train"]), len(names["test"])) == (100 + 20, 150)

    def hashed(*values):
        return [zlib.crc32(value) % 2**20 for value in values]

    first = {name: column[:3].tolist() for name, column in names["batch"].items()}
    assert first.pop("price")[1] == pytest.approx(0, abs=1e-6)
    assert first == {
        "site": hashed(b"news", b"news", b""),
        "ad": hashed(b"shoes", b"tea", b"tea"),
        "site_and_ad": hashed(b"news\0shoes", b"news\0tea", b"\0tea"),
        "device": [2, 0, 0],
        "clicked": [1, 0, 0],
    }
    assert names["ids"].dtype == np.int64
