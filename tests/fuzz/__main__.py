"""Runs each target in a process of its own, which a crash or a sanitizer may end."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
BUILD = ROOT / "build" / "sanitized"
TARGETS = sorted(path.stem.removeprefix("fuzz_") for path in HERE.glob("fuzz_*.py"))
SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer"


def build_kernels():
    """As setup.py builds them, but elsewhere. It does nothing if they are up to date."""
    places = ["--build-lib", BUILD, "--build-temp", BUILD / "objects"]
    subprocess.run(
        [sys.executable, "setup.py", "-q", "build_ext", *places],
        env={**os.environ, "CC": "gcc", "CFLAGS": SANITIZE, "LDFLAGS": SANITIZE},
        cwd=ROOT,
        check=True,
    )
    (library,) = BUILD.glob("shardserve/native/_kernels*.so")
    return library


def sanitized_environment():
    # ASan can only intercept C++ exceptions if their library is loaded from the start.
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    return {
        "FUZZ_KERNELS": str(build_kernels()),
        "LD_PRELOAD": " ".join(libraries),
        "PYTHONMALLOC": "malloc",  # Python's own pools would hide an overrun.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:hard_rss_limit_mb=4096",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


def run(target, first, cases, seconds):
    uses_c = "\nUSES_C = True" in (HERE / f"fuzz_{target}.py").read_text()
    with tempfile.TemporaryDirectory() as folder:
        arguments = map(str, (target, folder, first, cases, seconds))
        environment = {**os.environ, **(sanitized_environment() if uses_c else {})}
        command = [sys.executable, "-m", "fuzz.worker", *arguments]
        failed = subprocess.run(command, env=environment).returncode != 0
        if failed and (latest := Path(folder, "case")).exists():
            print(f"{target} failed. To repeat: scripts/fuzz {target} --case {latest.read_text()}")
    return failed


def main():
    parser = argparse.ArgumentParser("scripts/fuzz")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=600, help="for each target (600)")
    length.add_argument("--short", action="store_true", help="the same few cases every time")
    length.add_argument("--case", type=int, help="only the case of this number")
    options = parser.parse_args()
    for unknown in set(options.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown!r}; choose from {', '.join(TARGETS)}")
    if options.short:
        extent = 0, "short", "inf"
    elif options.case is not None:
        extent = options.case, 1, "inf"
    else:
        extent = random.randrange(10**6) * 10**9, 10**9, options.seconds
    return sum(run(target, *extent) for target in options.targets or TARGETS)


if __name__ == "__main__":
    sys.exit(main())
