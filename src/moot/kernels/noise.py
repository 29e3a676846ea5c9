"""The sampler's noise: a hash of (seed, position, token id), the same on every back end.

A draw is the kept token with the largest probability / wait, where each token's wait is exponential.
That is the Gumbel-max trick, so a token's noise does not depend on what else is in the batch.
"""

import math
from typing import Any

import numpy as np

GOLDEN_64, MIX_64_A, MIX_64_B = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
GOLDEN_32, MIX_32_A, MIX_32_B = 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35
_MASK_64, _MASK_32 = 2**64 - 1, 2**32 - 1


def _mix(x: int) -> int:
    x = (x ^ x >> 30) * MIX_64_A & _MASK_64
    x = (x ^ x >> 27) * MIX_64_B & _MASK_64
    return x ^ x >> 31


def key_of(seed: int, position: int) -> int:
    return _mix(_mix(seed & _MASK_64) + GOLDEN_64 * (position + 1) & _MASK_64)


def _uniform(key: int, token: Any) -> Any:
    """For one id, or an array of them as uint64."""
    x = token * GOLDEN_32 + (key & _MASK_32) & _MASK_32
    x = (x ^ x >> 16) * MIX_32_A & _MASK_32
    x = ((x ^ x >> 13) + (key >> 32)) * MIX_32_B & _MASK_32
    return (((x ^ x >> 16) >> 1) + 0.5) * 2.0**-31


def wait(key: int, token: int) -> float:
    return -math.log1p(-_uniform(key, token))


def waits(seed: int, position: int, tokens: np.ndarray) -> np.ndarray:
    """Each token's exponential wait, in f64."""
    return -np.log1p(-_uniform(key_of(seed, position), tokens.astype(np.uint64)))
