"""What a user installs works from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

import shardserve_client as ss
from support import ROOT, Server, ids, numbered, write_shard

pytestmark = pytest.mark.slow


def run(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def no_checkout_on_the_path(monkeypatch, tmp_path):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def source(tmp_path):
    """A repository of the files that git tracks or would, without build products."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "source" / name)
    git = ["git", "-C", tmp_path / "source", "-c", "user.name=test", "-c", "user.email=test@test"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(*git, *step)
    return tmp_path / "source"


def install(folder, requirement, **environment):
    if not folder.exists():
        run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install"]
    run(*pip, "--no-compile", requirement, env={**os.environ, **environment})
    return folder / "bin"


def errors_of(programs, code):
    return subprocess.run([programs / "python", "-c", code], capture_output=True, text=True).stderr


def assert_serves(programs, parser, tmp_path):
    shard = write_shard(tmp_path / "data.tfrecord", numbered(100))
    with Server(shard, program=[programs / "shardserve", "serve"]) as server:
        assert server.http.get("/healthz").json()["parser"] == parser
        assert ids(ss.Client(server.url).dataset("data")) == list(range(100))


def test_a_wheel_built_from_the_sdist(source, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
    (wheel,) = (tmp_path / "dist").glob("shardserve-*-cp311-abi3-*.whl")
    needed = {
        path.relative_to(package.parent).as_posix()
        for package in (source / "service/shardserve", source / "client/shardserve_client")
        for path in package.rglob("*")
        if path.is_file() and path.suffix not in (".c", ".h")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert not needed - set(archive.namelist())
    assert_serves(install(tmp_path / "venv", wheel), "native", tmp_path)


def test_a_git_url_without_a_compiler(source, tmp_path):
    programs = install(tmp_path / "venv", f"git+{source.as_uri()}", CC="no-such-compiler")
    assert_serves(programs, "protobuf", tmp_path)
    assert "far slower: the C extension is not built" in errors_of(programs, "import shardserve")


def test_a_wheel_for_others_is_not_built_without_its_kernels(source, tmp_path):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    environment = {**os.environ, "CIBUILDWHEEL": "1", "CC": "no-such-compiler"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode and "no-such-compiler" in done.stdout + done.stderr
    assert not list(source.rglob("*.whl"))


def test_removing_one_of_both_distributions_says_how_to_repair_the_other(source, tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    for project in (source, source / "client"):
        run(*build, project, env={**os.environ, "CC": "no-such-compiler"})
    wheels = {wheel.name.split("-")[0]: wheel for wheel in tmp_path.glob("*.whl")}
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    borrow_dependencies = f"import sys; sys.path.append({sysconfig.get_path('purelib')!r})"

    for kept, removed in (sorted(wheels), sorted(wheels, reverse=True)):
        use = f"{borrow_dependencies}; import {kept}; assert sys.prefix in {kept}.__file__"
        run(*pip, "install", "--no-deps", "--no-compile", *wheels.values())
        run(programs / "python", "-c", use)
        run(*pip, "uninstall", "--yes", removed)
        said = errors_of(programs, use).splitlines()[-1]
        assert said.startswith(f"ImportError: {kept.replace('_', '-')} has lost")
        repair = said.split("`")[-2].split()
        run(*pip, "install", "--no-compile", *repair, wheels[kept])
        run(programs / "python", "-c", use)


def test_the_client_alone(source, tmp_path):
    python = install(tmp_path / "venv", source / "client", CC="no-such-compiler") / "python"
    listed = json.loads(
        run(sys.executable, "-m", "pip", "--python", python, "list", "--format=json")
    )
    installed = {package["name"].lower() for package in listed}
    assert not installed & {"shardserve", "fastapi", "uvicorn", "pydantic", "protobuf"}
    with Server(write_shard(tmp_path / "data.tfrecord", numbered(3))) as server:
        code = f"""if True:
            import shardserve_client as ss
            print(next(ss.Client({server.url!r}).dataset("data").batches(3, shuffle=False))["id"])
        """
        assert run(python, "-c", code) == "[0 1 2]\n"
