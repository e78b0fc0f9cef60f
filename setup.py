"""Builds the C kernel. The rest of the packaging is in pyproject.toml."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

# The buffer protocol joined the stable ABI in 3.11, so 3.10 gets a build of its own.
# So does a free-threaded Python, for which setuptools refuses the stable ABI.
STABLE_ABI = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")

kernel = Extension(
    "ladle._native._kernel",
    sources=sorted(glob("src/ladle/_native/c/*.c")),
    depends=sorted(glob("src/ladle/_native/c/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
    py_limited_api=STABLE_ABI,
    extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-ffp-contract=off"],
    # Without a compiler ladle still installs, and runs on the NumPy fallback.
    optional=True,
)

setup(
    ext_modules=[kernel],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
