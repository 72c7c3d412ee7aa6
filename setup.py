"""This builds the compiled kernels. All else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

FOLDER = Path("streampca/core/kernels/c")

kernels = Extension(
    "streampca.core.kernels._native",
    sources=sorted(path.as_posix() for path in FOLDER.glob("*.c")),
    depends=sorted(path.as_posix() for path in FOLDER.glob("*.h")),
    # Without -ffp-contract=off, the compiler would fuse other multiply-adds on other CPUs.
    extra_compile_args=[
        "-O3",
        "-g0",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fvisibility=hidden",
    ],
    libraries=["m"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    optional=True,  # without a compiler, BLAS does their work
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
