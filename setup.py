"""The C extension; everything else is in pyproject.toml."""

import os
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("service/shardserve/native")
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            "shardserve.native._kernels",
            sources=sorted(map(str, NATIVE.glob("*.c"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            libraries=["m"],
            define_macros=[
                ("PY_SSIZE_T_CLEAN", None),
                *([("Py_LIMITED_API", "0x030B0000")] if HAS_STABLE_ABI else []),
            ],
            # Fused multiply-adds would make resized pixels depend on the processor.
            extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-ffp-contract=off"],
            py_limited_api=HAS_STABLE_ABI,
            # A source install without a compiler works, slowly, and warns when it is imported.
            # A wheel for others must have the kernels.
            optional=not os.environ.get("CIBUILDWHEEL"),
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if HAS_STABLE_ABI else {},
)
