"""What this processor offers, and the tile shapes that follow from it."""

import math
import os
import platform
from pathlib import Path

import llvmlite.binding
import numba


def _features() -> frozenset[str]:
    listed = numba.config.CPU_FEATURES
    if listed is None:
        listed = llvmlite.binding.get_host_cpu_features().flatten()
    return frozenset(name[1:] for name in listed.split(",") if name.startswith("+"))


FEATURES = _features()
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
HAS_AVX2 = "avx2" in FEATURES
HAS_HALF = IS_ARM or "f16c" in FEATURES

LANES = 16
"""The width of a vector in the kernels and of a weight panel. LLVM splits it into the host's registers."""

# The tallest tiles whose sums stay in registers, and the tallest that takes two panels at once.
if "avx512f" in FEATURES:
    FLOAT_ROWS, PAIRED_ROWS, INT8_ROWS = 12, 12, 8
elif HAS_AVX2:
    FLOAT_ROWS, PAIRED_ROWS, INT8_ROWS = 6, 0, 6
elif IS_ARM:
    FLOAT_ROWS, PAIRED_ROWS, INT8_ROWS = 5, 2, 4
else:
    FLOAT_ROWS, PAIRED_ROWS, INT8_ROWS = 2, 1, 2

_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that the process's affinity and its container's quota (cgroup 2 or 1) allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTA_FILES:
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota.isdigit():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
