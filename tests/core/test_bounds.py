"""The lower bounds that the packages declare are those that `scripts/test --oldest` installs."""

import os
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from support import ROOT, Server, numbered, run_cli, write_file, write_shard


@pytest.mark.parametrize("folder", [".", "client"])
def test_each_lower_bound_is_the_version_that_is_tested(folder):
    project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project.get("optional-dependencies", {}).values()]
    lines = (ROOT / "requirements-oldest.lock").read_text().splitlines()
    tested = dict(line.split("==") for line in lines if not line.startswith("#"))
    for requirement in (Requirement(text) for group in groups for text in group):
        if (name := canonicalize_name(requirement.name)) != "shardserve":
            bounds = [Version(s.version) for s in requirement.specifier if s.operator == ">="]
            advice = f"{requirement}: run scripts/lock, and raise a bound that it cannot install"
            assert name in tested and bounds == [Version(tested[name])], advice


@pytest.mark.slow
def test_a_pyarrow_that_refuses_this_numpy_is_quoted(tmp_path, monkeypatch):
    write_file(tmp_path / "site" / "pyarrow.py", b"raise ImportError('it requires NumPy 2.0')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    table = write_file(tmp_path / "table.parquet", b"PAR1")
    converted = run_cli("convert", "parquet", table, "--out", tmp_path / "out")
    assert "Error: pyarrow cannot be imported: it requires NumPy 2.0." in converted.stderr
    with Server(write_shard(tmp_path / "data.tfrecord", numbered(3))) as server:
        arrow = {"Accept": "application/vnd.apache.arrow.stream"}
        response = server.http.get("/v1/datasets/data/batches", headers=arrow)
    assert response.status_code == 406 and "it requires NumPy 2.0" in response.json()["detail"]
