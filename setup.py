"""The C extension; everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("service/shardserve/native")

setup(
    ext_modules=[
        Extension(
            "shardserve.native._kernels",
            sources=sorted(map(str, NATIVE.glob("*.c"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            libraries=["m"],
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("PY_SSIZE_T_CLEAN", None)],
            # Fused multiply-adds would make resized pixels depend on the processor.
            extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-ffp-contract=off"],
            py_limited_api=True,
            optional=True,  # Without a compiler, the protobuf path serves.
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
