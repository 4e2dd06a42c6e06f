"""Runs each target in a process of its own, which a crash or a sanitizer may end."""

import argparse
import os
import platform
import random
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
BUILD = ROOT / "build" / "sanitized"
GUIDED = ROOT / "build" / "libfuzzer"
TARGETS = sorted(path.stem.removeprefix("fuzz_") for path in HERE.glob("fuzz_*.py"))
GUIDED_TARGETS = [t for t in TARGETS if "\ndef example(" in (HERE / f"fuzz_{t}.py").read_text()]
SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer"


def build_kernels(folder, variables):
    """As setup.py builds them, but elsewhere. It does nothing if they are up to date."""
    places = ["--build-lib", folder, "--build-temp", folder / "objects"]
    subprocess.run(
        [sys.executable, "setup.py", "-q", "build_ext", *places],
        env={**os.environ, **variables},
        cwd=ROOT,
        check=True,
    )
    (library,) = folder.glob("shardserve/native/_kernels*.so")
    return library


def library_of(compiler, name):
    return subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()


def sanitized_environment(libfuzzer=False):
    folder, asan = BUILD, "libasan.so"
    variables = {"CC": "gcc", "CFLAGS": SANITIZE, "LDFLAGS": SANITIZE}
    if libfuzzer:
        folder, asan = GUIDED, f"libclang_rt.asan-{platform.machine()}.so"
        archive = library_of("clang", f"libclang_rt.fuzzer_no_main-{platform.machine()}.a")
        variables = {
            "CC": "clang",
            "CFLAGS": f"{SANITIZE} -fsanitize=fuzzer-no-link",
            # Symbolic, or ASan's empty coverage hooks would be called in place of libFuzzer's.
            "LDFLAGS": f"-Wl,-Bsymbolic,--whole-archive,{archive},--no-whole-archive",
        }
    # ASan can only intercept C++ exceptions if their library is loaded from the start.
    libraries = [library_of(variables["CC"], name) for name in (asan, "libstdc++.so.6")]
    return {
        "FUZZ_KERNELS": str(build_kernels(folder, variables)),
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


def run_libfuzzer(target, seconds, saved_input):
    """Its corpus grows from run to run, and a finding is saved beside that."""
    (corpus := GUIDED / "corpus" / target).mkdir(parents=True, exist_ok=True)
    flags = [f"-max_total_time={seconds:.0f}", f"-artifact_prefix={corpus}-", "-rss_limit_mb=4096"]
    command = [sys.executable, "-m", "fuzz.libfuzzer", target, saved_input or corpus, *flags]
    environment = {**os.environ, **sanitized_environment(libfuzzer=True)}
    # libFuzzer's thread-local variables put the kernels' large ones in the static block too.
    environment["GLIBC_TUNABLES"] = "glibc.rtld.optional_static_tls=262144"
    return subprocess.run(command, env=environment).returncode != 0


def main():
    parser = argparse.ArgumentParser("scripts/fuzz")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=600, help="for each target (600)")
    length.add_argument("--short", action="store_true", help="the same few cases every time")
    length.add_argument("--case", type=int, help="only the case of this number")
    length.add_argument("--input", type=Path, help="only this file, which libFuzzer saved")
    parser.add_argument(
        "--libfuzzer",
        action="store_true",
        help=f"guided by the C's coverage; needs clang ({', '.join(GUIDED_TARGETS)})",
    )
    options = parser.parse_args()
    if options.libfuzzer or options.input:
        if options.short or options.case is not None or set(options.targets) - set(GUIDED_TARGETS):
            parser.error(f"libFuzzer takes --seconds or --input, for {', '.join(GUIDED_TARGETS)}")
        targets = options.targets or GUIDED_TARGETS
        return sum(run_libfuzzer(target, options.seconds, options.input) for target in targets)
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
