"""Draw a token under top-k and top-p in a few vector passes, however flat the logits are.

Every token races with probability / wait (see `noise`). If the winner is inside the nucleus, it also wins
the race of the nucleus alone. If it is not, neither is anything less likely: the floor rises to it and
the rest race again. So the search for the threshold ends after 1 + ln(1 / top_p) rounds on average.
"""

from __future__ import annotations

import math

import numpy as np

from moot.kernels.cpu.host import LANES
from moot.kernels.cpu.native import Floats, as_ints, inlined, outlined
from moot.kernels.cpu.selection import SUM_BLOCK, gather_largest
from moot.kernels.cpu.vectors import (
    LOG2_E,
    MINUS_INFINITY,
    Vector,
    bits_of,
    exp2,
    int_lane,
    lane_numbers,
    load,
    load_first,
    lowest_bit,
    splat,
    store,
    to_floats,
    total,
    where,
)
from moot.kernels.noise import GOLDEN_32, GOLDEN_64, MIX_32_A, MIX_32_B, MIX_64_A, MIX_64_B

_GOLDEN_64, _MIX_64_A, _MIX_64_B = np.uint64(GOLDEN_64), np.uint64(MIX_64_A), np.uint64(MIX_64_B)
_NEGLIGIBLE = -60.0
"""A token this many powers of two below the peak cannot win with any 31-bit wait."""


@inlined
def _mix(x: np.uint64) -> np.uint64:
    x = (x ^ x >> np.uint64(30)) * _MIX_64_A
    x = (x ^ x >> np.uint64(27)) * _MIX_64_B
    return x ^ x >> np.uint64(31)


@inlined
def _noise_bits(tokens: Vector, key: np.uint64) -> Vector:
    x = tokens * GOLDEN_32 + key
    x = (x ^ x >> 16) * MIX_32_A
    x = ((x ^ x >> 13) + (key >> np.uint64(32))) * MIX_32_B
    return (x ^ x >> 16) >> 1


@outlined
def _weigh(row: Floats, size: int, peak: float, least: float, weights: Floats) -> float:
    """Write each token's unnormalised probability, 0 for a logit below `least`, and return their sum."""
    mass = 0.0
    for start in range(0, size, SUM_BLOCK):
        sums = splat(0.0)
        for i in range(start, min(size, start + SUM_BLOCK), LANES):
            x = load_first(row + i, size - i, MINUS_INFINITY)
            weight = exp2(where(x >= least, (x - peak) * LOG2_E, MINUS_INFINITY))
            store(weights + i, weight)
            sums = sums + weight
        mass += total(sums)
    return mass


@outlined
def _race(row: Floats, weights: Floats, size: int, floor: float, key: np.uint64) -> int:
    """The winner among the tokens whose logit is above `floor`."""
    winner, best, bar = -1, 0.0, np.float32(0)
    for i in range(0, size, LANES):
        bits = _noise_bits(lane_numbers() + i, key)
        # A wait is at least its uniform number, so this rules out nearly every lane with no logarithm.
        hopeful = bits_of(load(weights + i) > to_floats(bits) * bar)
        while hopeful:
            offset, hopeful = lowest_bit(hopeful), hopeful & (hopeful - 1)
            if row[i + offset] > floor:
                speed = weights[i + offset] / -math.log1p((int_lane(bits, offset) + 0.5) * -(2.0**-31))
                if speed > best:
                    winner, best, bar = i + offset, speed, np.float32(speed * 0.999 * 2.0**-31)
    return winner


@outlined
def _mass_above(row: Floats, weights: Floats, size: int, floor: float) -> float:
    mass = 0.0
    for start in range(0, size, SUM_BLOCK):
        sums = splat(0.0)
        for i in range(start, min(size, start + SUM_BLOCK), LANES):
            sums = sums + where(load_first(row + i, size - i, MINUS_INFINITY) > floor, load(weights + i), 0.0)
        mass += total(sums)
    return mass


@inlined
def draw(
    row: Floats, size: int, peak: float, top_k: int, top_p: float, seed: int, position: int, scratch: Floats
) -> int:
    """`peak` is the row's finite maximum, and `scratch` has room for two padded rows."""
    least = np.float32(peak + _NEGLIGIBLE / LOG2_E)
    if top_k < size:
        gather_largest(row, size, top_k, scratch, as_ints(scratch + size))
        least = max(least, scratch[0])
    nucleus = _weigh(row, size, peak, least, scratch) * top_p
    key = _mix(_mix(np.uint64(seed)) + _GOLDEN_64 * np.uint64(position + 1))
    floor = MINUS_INFINITY
    while True:
        winner = _race(row, scratch, size, floor, key)
        floor = row[winner]
        if top_p >= 1 or floor == peak or _mass_above(row, scratch, size, floor) < nucleus:
            return winner
