"""The manual's snippets run as they are written, and its links lead somewhere.

A page's snippets share their names. What they leave to the reader is in `given`.
tests/convert/test_from_tensorflow.py runs that page, and test_guides.py the guides. Those on
deployment and storage are not run.
"""

import ast
import asyncio
import functools
import io
import json
import re
import shlex
import subprocess

import numpy as np
import pytest
from PIL import Image

import shardserve
import shardserve_client as ss
from shardserve.settings import load_settings
from support import ROOT, Server, framed, numbered, run_here, write_file

PAGES = [ROOT / "README.md", ROOT / "client" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
ADDRESS = re.compile(r"http://(127\.0\.0\.1|[abc]):8000")
BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.S)
TOKENIZE = """
import shardserve

@shardserve.transform(version=1)
def tokenize(row, rng, lower=False):
    return {"id": row["id"] + lower}
"""


def snippets(page, *languages):
    found = BLOCK.findall((ROOT / page).read_text())
    return [code for language, code in found if language in languages]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [(p, link) for p in PAGES for link in re.findall(r"\]\(([^):\s]+)\)", p.read_text())]
    assert len(links) > 50
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{page}: {link}"


def test_config_files_load(tmp_path):
    configs = [code for page in PAGES for code in snippets(page, "toml")]
    assert len(configs) >= 3
    for config in configs:
        settings = load_settings(write_file(tmp_path / "config.toml", config.encode()))
        assert settings.datasets or settings.tokens or settings.paths, config


def jpeg():
    encoded = io.BytesIO()
    Image.new("RGB", (16, 12), "teal").save(encoded, "JPEG")
    return encoded.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every dataset that the manual names; most are the same records."""
    folder, image = tmp_path_factory.mktemp("manual"), jpeg()
    for name in ("shapes", "reviews", "clicks", "web", "books", "corpus"):
        with shardserve.Writer(folder / name) as writer:
            for n in range(300):
                record = {"id": n, "label": n % 3, "author": n // 5, "stars": n % 6, "clicks": n}
                record |= {"text": f"Café {n}", "tags": [n] * (n % 3), "point": [n / 300, 1.0]}
                record |= {"image/encoded": image, "image/segmentation/class/encoded": image}
                record |= {f"image/object/bbox/{a}{b}": 0.5 for a in "xy" for b in ("min", "max")}
                record["image"] = np.zeros((2, 2, 3), np.uint8)
                ids = list(range(1 + n % 20))
                writer.write({**record, "ids" if name == "books" else "input_ids": ids})
    write_file(folder / "damaged" / "data.tfrecord", framed(numbered(5))[:-1])
    write_file(folder / "flowers" / "rose" / "1.jpg", image)
    write_file(folder / "table.csv", b"a,b\n1,2\n")
    write_file(folder / "mine.py", TOKENIZE.encode())
    write_file(folder / "coco" / "val2017" / "1.jpg", image)
    coco = {
        "images": [{"id": 1, "file_name": "1.jpg", "width": 16, "height": 12}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 1, 4, 4]}],
        "categories": [{"id": 1, "name": "cat"}],
    }
    write_file(folder / "coco/annotations/instances_val2017.json", json.dumps(coco).encode())
    return folder


@pytest.fixture(scope="module")
def server(folder):
    names = ("shapes", "reviews", "web", "books")
    with Server(*(folder / name for name in names)) as server:
        yield server


@pytest.fixture
def given(server, folder, monkeypatch):
    monkeypatch.chdir(folder)
    client = ss.Client(server.url)
    ds = client.dataset("reviews")
    return {
        "ss": ss,
        "np": np,
        "shardserve": shardserve,
        "functools": functools,
        "client": client,
        "ds": ds,
        "a": ds,
        "b": ds,
        "rank": 1,
        "world_size": 2,
        "web": client.dataset("web"),
        "books": client.dataset("books"),
        "jpeg": jpeg(),
        "jpegs": [jpeg()] * 2,
        "labels": [0, 1],
        "embeddings": np.ones((2, 128)),
        "features": ["point", "label"],
        "saved": next(ds.batches(256, ["id"])).state,
        "train": len,
        "model": None,
        "save": lambda model, state: json.dumps(state),
        "tokenizer": lambda texts: np.array(list(map(len, texts))),
    }


def run(code, names, server):
    """Endless streams are given an end, and every address is this test's server."""
    code = ADDRESS.sub(server.url, code).replace("epochs=None", "epochs=1")
    code = code.replace("1_000_000", "1_000").replace('"cuda"', '"cpu"')
    result = eval(compile(code, code, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if result is not None:
        asyncio.run(result)
    elif code.startswith("ds.batches("):
        assert len(next(eval(code, names)).indices)
    elif code.startswith("{"):
        assert len(next(names["ds"].batches(2, eval(code, names))).indices) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    ["README.md", "client/README.md"]
    + [f"docs/{name}.md" for name in ("client", "specs", "views", "converting", "inspecting")],
)
def test_python(page, given, server):
    assert snippets(page, "python")
    for code in snippets(page, "python"):
        run(code, given, server)


def for_keras(given):
    import keras

    layers = [keras.layers.Flatten(), keras.layers.Dense(3, "softmax")]
    specs = {"image": ss.Image(4, key="image/encoded", scale=1 / 255), "label": None}
    loss = "sparse_categorical_crossentropy"
    return {"model": keras.Sequential(layers), "loss": loss, "features": specs}


def for_lightning(given):
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def training_step(self, batch, number):
            return self.weight * batch["mask"].sum()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    (model := Model()).weight = torch.nn.Parameter(torch.ones(()))
    trainer = lightning.Trainer(max_epochs=1, barebones=True)
    return {"model": model, "trainer": trainer, "val_ds": given["ds"], "checkpoint": None}


def for_accelerate(given):
    import accelerate
    import torch

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    return {"model": model, "optimizer": optimizer, "accelerator": accelerate.Accelerator(cpu=True)}


def for_hugging_face(given):
    import transformers

    sizes = {"hidden_size": 4, "intermediate_size": 4, "vocab_size": 20, "num_labels": 3}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    return {
        "model": transformers.BertForSequenceClassification(config),
        "args": transformers.TrainingArguments("out", max_steps=1, report_to=[], use_cpu=True),
        "resume_from_checkpoint": None,
        **dict.fromkeys(("val", "test"), given["ds"].take(9)),
    }


@pytest.mark.slow
def test_training(given, server, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    import jax
    from torch.utils.data import DataLoader

    given |= {"DataLoader": DataLoader, "losses": lambda model, batch: batch["point"].sum(1)}
    given |= {"sharding": jax.devices()[0], "weights": 0}
    given["update"] = jax.jit(lambda weights, batch, mask: weights + mask.sum())
    frameworks = {
        "KerasDataset": for_keras,
        "ckpt_path": for_lightning,
        "accelerator": for_accelerate,
        "huggingface": for_hugging_face,
    }
    for code in snippets("docs/training.md", "python"):
        own = [names(given) for word, names in frameworks.items() if word in code]
        run(code, {**given, **own[0]} if own else given, server)
    assert len(next(given["stream"])["ids"]) == 256
    assert (given["total"], given["weights"]) == (sum(range(300)), 300)
    assert sum(element["mask"].numpy().sum() for element in given["data"]) == 10 * 300 - 256
    for code in snippets("docs/frameworks.md", "python"):
        run(code, given, server)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/converting.md", "docs/inspecting.md"])
def test_commands(page, server, folder, monkeypatch):
    monkeypatch.chdir(folder)
    scripts = [
        *snippets(page, "sh"),
        *re.findall(r"^\$ (.*)", "".join(snippets(page, "console")), re.M),
    ]
    assert scripts
    for line in "\n".join(scripts).replace("\\\n", "").splitlines():
        match shlex.split(ADDRESS.sub(server.url, line), comments=True):
            case ["shardserve", "serve", *paths]:
                with Server(*(folder / path for path in paths)) as other:
                    assert len(ss.Client(other.url).datasets()) == len(paths)
            case ["shardserve", *arguments]:
                run_here(*arguments, check=True)
            case ["curl", *arguments]:
                subprocess.run(["curl", "--fail", "--noproxy", "*", *arguments], check=True)
            case words:
                assert not words, line


@pytest.mark.slow
def test_plans(server):
    (plan,) = map(json.loads, snippets("docs/http.md", "json"))
    (view,) = map(json.loads, snippets("docs/views.md", "json"))
    assert b'"kind": "end"' in server.http.post("/v1/batches", json=plan).content
    assert server.http.post("/v1/count/records", json=view).json() == {"count": 1_000_000}
