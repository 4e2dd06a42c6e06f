"""Schemathesis against a server of this test's own."""

import re
import subprocess
import sys

import pytest
from inspect_data import write_everything

from support import Server

# Names that exist, so that requests get past the 404s.
CONFIG = """
[dictionaries.names]
values = ["reviews", "shapes", "clips", "awkward", "proto", "misfit", "damaged", "empty"]

[dictionaries.features]
values = ["text", "image/encoded", "frames", "sound", "not_png", "record", "id"]

[dictionaries.small]
values = [0, 1]

[dictionaries.filters]
values = ["id > 1", "len(tags) == 0", "has(frames)", "id in [", "1e999 < id"]

[parameters]
"path.name" = { dictionary = "names", probability = 0.9 }
"path.index" = { dictionary = "small", probability = 0.8 }
"query.feature" = { dictionary = "features", probability = 0.8 }
"query.where" = { dictionary = "filters", probability = 0.5 }
"""

# A stream may rightly be endless or enormous, so each is bounded.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if case.path.endswith("/batches"):
        case.query = dict(case.query or {})
        plan = case.query if case.method == "GET" else case.body
        if isinstance(plan, dict):
            plan["steps"] = 2
            if isinstance(plan.get("batch_size"), int) and plan["batch_size"] > 64:
                plan["batch_size"] = 64
            if isinstance(plan.get("view"), dict) and "dataset" in plan["view"]:
                plan["view"]["dataset"] = "reviews"
    if case.path == "/readyz":
        case.query = {}  # One dataset is damaged, so the strict probe rightly gives 503.
    for part in (case.query, case.body):
        if isinstance(part, dict) and len(str(part.get("fingerprint"))) % 8:
            part.pop("fingerprint", None)
"""


@pytest.mark.slow
def test_no_request_is_a_server_error(tmp_path, monkeypatch):
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    (tmp_path / "hooks.py").write_text(HOOKS)
    monkeypatch.setenv("SCHEMATHESIS_HOOKS", "hooks")
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    with Server(*write_everything(tmp_path / "data")) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--checks", checks, "--phases", "examples,coverage,fuzzing"]
        command += ["--seed", "0", "--max-examples", "40", "--suppress-health-check", "all"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 500, done.stdout
        assert "Traceback" not in server.log
