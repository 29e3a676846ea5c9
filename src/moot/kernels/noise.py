"""The sampler's noise: a hash of (seed, position, token id), the same on every back end.

A draw is the kept token with the largest probability / wait, where each token's wait is exponential.
That is the Gumbel-max trick, so a token's noise does not depend on what else is in the batch.
"""

import numpy as np

GOLDEN_64, MIX_64_A, MIX_64_B = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
GOLDEN_32, MIX_32_A, MIX_32_B = 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35
_MASK_64, _MASK_32 = 2**64 - 1, 2**32 - 1


def _mix(x: int) -> int:
    x = (x ^ x >> 30) * MIX_64_A & _MASK_64
    x = (x ^ x >> 27) * MIX_64_B & _MASK_64
    return x ^ x >> 31


def waits(seed: int, position: int, tokens: np.ndarray) -> np.ndarray:
    """Each token's exponential wait, in f64."""
    key = _mix(_mix(seed & _MASK_64) + GOLDEN_64 * (position + 1) & _MASK_64)
    x = tokens.astype(np.uint32) * np.uint32(GOLDEN_32) + np.uint32(key & _MASK_32)
    x = (x ^ x >> 16) * np.uint32(MIX_32_A)
    x = ((x ^ x >> 13) + np.uint32(key >> 32)) * np.uint32(MIX_32_B)
    bits = (x ^ x >> 16) >> 1
    return -np.log1p((bits + 0.5) * -(2.0**-31))
