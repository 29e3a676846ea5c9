"""`moot.kernels.noise` in Triton."""

import triton
import triton.language as tl

from moot.kernels import noise

_GOLDEN_64, _MIX_64_A, _MIX_64_B = map(tl.constexpr, (noise.GOLDEN_64, noise.MIX_64_A, noise.MIX_64_B))
_GOLDEN_32, _MIX_32_A, _MIX_32_B = map(tl.constexpr, (noise.GOLDEN_32, noise.MIX_32_A, noise.MIX_32_B))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 30) * _MIX_64_A
    x = (x ^ x >> 27) * _MIX_64_B
    return x ^ x >> 31


@triton.jit
def noise_key(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    return _mix(_mix(seed.to(tl.uint64)) + (position + 1).to(tl.uint64) * _GOLDEN_64)


@triton.jit
def log_waits(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    x = tokens.to(tl.uint32) * _GOLDEN_32 + key.to(tl.uint32)
    x = (x ^ x >> 16) * _MIX_32_A
    x = ((x ^ x >> 13) + (key >> 32).to(tl.uint32)) * _MIX_32_B
    bits = ((x ^ x >> 16) >> 1).to(tl.int32)
    # -log(1 - u) in f32: a series for the short waits, which win, and for the others 1 - u from the integer.
    u = (bits.to(tl.float32) + 0.5) * 2.0**-31
    short = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    rest = ((0x7FFFFFFF - bits).to(tl.float32) + 0.5) * 2.0**-31
    return tl.log(tl.where(u < 1 / 16, short, -tl.log(rest)))
