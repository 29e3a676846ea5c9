"""Reductions over a row of logits: its peak, its mass and its few largest values. Nothing is sorted."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from moot.kernels.cpu.host import LANES
from moot.kernels.cpu.native import Bytes, Floats, Ints, inlined, outlined
from moot.kernels.cpu.vectors import (
    LOG2_E,
    MINUS_INFINITY,
    bits_of,
    exp2,
    largest,
    load_first,
    lowest_bit,
    maximum,
    splat,
    total,
    where,
)

_NAN: Any = np.float32(np.nan)
SUM_BLOCK = 1024
"""Sums move from f32 lanes to an f64 this often, so that a long row loses no precision."""


@outlined
def peak_of(row: Floats, size: int) -> float:
    """The largest value, or NaN if there is one."""
    peaks, ordered = splat(MINUS_INFINITY), 2**LANES - 1
    for i in range(0, size, LANES):
        values = load_first(row + i, size - i, MINUS_INFINITY)
        peaks = maximum(values, peaks)
        ordered &= bits_of(values == values)
    return largest(peaks) if ordered == 2**LANES - 1 else _NAN


@outlined
def first_index(row: Floats, size: int, value: float) -> int:
    for i in range(0, size, LANES):
        found = bits_of(load_first(row + i, size - i, np.nan) == value)
        if found:
            return i + lowest_bit(found)
    return -1


@inlined
def _is_worse(values: Floats, ids: Ints, a: int, b: int) -> bool:
    return values[a] < values[b] or (values[a] == values[b] and ids[a] > ids[b])


@outlined
def _sink(values: Floats, ids: Ints, size: int, node: int) -> None:
    while 2 * node + 1 < size:
        child = 2 * node + 1
        if child + 1 < size and _is_worse(values, ids, child + 1, child):
            child += 1
        if not _is_worse(values, ids, child, node):
            return
        values[node], values[child] = values[child], values[node]
        ids[node], ids[child] = ids[child], ids[node]
        node = child


@outlined
def gather_largest(row: Floats, size: int, count: int, values: Floats, ids: Ints) -> None:
    """Leave the `count` largest in a heap whose root is the least of them. Few lanes ever beat the root."""
    for i in range(count):
        values[i], ids[i] = row[i], i
    for node in range(count // 2 - 1, -1, -1):
        _sink(values, ids, count, node)
    for i in range(count, size, LANES):
        better = bits_of(load_first(row + i, size - i, MINUS_INFINITY) > values[0])
        while better:
            token, better = i + lowest_bit(better), better & (better - 1)
            if row[token] > values[0]:
                values[0], ids[0] = row[token], token
                _sink(values, ids, count, 0)


def score(
    index: int,
    _: Bytes,
    logits: Floats,
    size: int,
    tokens: Ints,
    count: int,
    logprobs: Floats,
    ranks: Ints,
    top_ids: Ints,
    top_logprobs: Floats,
) -> None:
    row = logits + index * size
    peak, chosen = peak_of(row, size), row[max(tokens[index], 0)]
    mass, rank = 0.0, 0.0
    for start in range(0, size, SUM_BLOCK):
        masses, counts = splat(0.0), splat(0.0)
        for i in range(start, min(size, start + SUM_BLOCK), LANES):
            x = load_first(row + i, size - i, MINUS_INFINITY)
            masses, counts = masses + exp2((x - peak) * LOG2_E), counts + where(x >= chosen, 1.0, 0.0)
        mass, rank = mass + total(masses), rank + total(counts)
    log_mass = peak + math.log(mass)
    logprobs[index], ranks[index] = chosen - log_mass, min(rank, size)
    if count:
        values, ids = top_logprobs + index * count, top_ids + index * count
        gather_largest(row, size, count, values, ids)
        for last in range(count - 1, -1, -1):
            values[0], values[last] = values[last], values[0]
            ids[0], ids[last] = ids[last], ids[0]
            _sink(values, ids, last, 0)
            values[last] -= log_mass
