"""Runs one target's `check` under libFuzzer, which is linked into the kernels."""

import ctypes
import importlib
import os
import random
import sys
import traceback
from pathlib import Path

from .worker import load_kernels

EXAMPLES = 200


def main(name, corpus, *flags):
    load_kernels(library := os.environ["FUZZ_KERNELS"])
    target = importlib.import_module(f"fuzz.fuzz_{name}")
    for number in range(EXAMPLES if Path(corpus).is_dir() else 0):
        Path(corpus, f"example-{number}").write_bytes(target.example(random.Random(number)))

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)
    def test_one_input(data, size):
        try:
            target.check(ctypes.string_at(data, size))
        except BaseException:
            traceback.print_exc()
            os.abort()  # libFuzzer then saves the input.
        return 0

    words = [os.fsencode(word) for word in (name, *flags, corpus)]
    argc, argv = ctypes.c_int(len(words)), (ctypes.c_char_p * (len(words) + 1))(*words)
    run = ctypes.CDLL(library).LLVMFuzzerRunDriver
    return run(ctypes.byref(argc), ctypes.byref(ctypes.pointer(argv)), test_one_input)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
