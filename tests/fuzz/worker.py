"""Runs one target's cases. Before each it notes the number, which a crash would not tell."""

import faulthandler
import importlib.util
import os
import random
import resource
import sys
import time
from collections import Counter
from pathlib import Path

HANG_SECONDS = 120
MEMORY_BYTES = 6 << 30


def load_kernels(library):
    name = "shardserve.native._kernels"
    sys.modules[name] = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location(name, library)
    )
    spec.loader.exec_module(sys.modules[name])
    from shardserve import native

    assert native.enabled and native.kernels.__file__ == library


def main(name, folder, first, cases, seconds):
    os.environ["SHARDSERVE_CACHE_DIR"] = str(Path(folder, "cache"))
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    if library := os.environ.get("FUZZ_KERNELS"):
        load_kernels(library)
    else:  # ASan reserves terabytes, and has a limit of its own.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    target = importlib.import_module(f"fuzz.fuzz_{name}")
    count = target.SHORT if cases == "short" else int(cases)
    latest = os.open(Path(folder, "case"), os.O_WRONLY | os.O_CREAT)
    outcomes, began = Counter(), time.monotonic()
    for number in range(int(first), int(first) + count):
        os.pwrite(latest, b"%d" % number, 0)
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        outcomes[target.case(random.Random(number), Path(folder))] += 1
        if time.monotonic() - began > float(seconds):
            break
    faulthandler.cancel_dump_traceback_later()
    seen = ", ".join(f"{times:,} {outcome}" for outcome, times in outcomes.most_common())
    spent = f"{time.monotonic() - began:.0f} s ({time.process_time():.0f} s of CPU)"
    print(f"{name}: {outcomes.total():,} cases in {spent}: {seen}", flush=True)
    if outcomes.total() >= target.SHORT and (unseen := set(target.OUTCOMES) - set(outcomes)):
        Path(folder, "case").unlink()
        sys.exit(f"{name} never had the outcomes {sorted(unseen)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
