"""Draw under temperature, min-p, top-k and top-p in two launches, with no sort.

Every token races with probability / wait (see `moot.kernels.noise`), and each filter is a floor that a
token's logit must exceed. Top-k's floor comes from a bisection. Top-p's is never found: if the winner lies
outside the nucleus, the floor rises to it and the rest race again, 1 + ln(1 / top_p) times on average.
"""

import triton
import triton.language as tl
from torch import Tensor

from moot.kernels.cuda.groups import GROUP, Scratch, list_groups, read_listed, read_summary, summarize
from moot.kernels.cuda.noise import log_waits, noise_key
from moot.kernels.cuda.ordinals import from_ordinal, midpoint, ordinal
from moot.kernels.records import NO_TOKEN, Batch, RowMode, SamplerTables

_GIVEN, _NO_TOKEN = tl.constexpr(int(RowMode.GIVEN)), tl.constexpr(NO_TOKEN)
_SPEEDS, _WINNERS, _PLANES = map(tl.constexpr, (2, 3, 4))  # The planes that follow peaks and masses.
_GROUPS_A_READ = 64


@triton.jit
def _scale_of(temperature: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    return 1 / tl.where((temperature > 0) & SCALE, temperature, 1.0)


@triton.jit
def _race_groups(
    logits: tl.tensor, slots: tl.tensor, positions: tl.tensor, modes: tl.tensor, temperatures: tl.tensor,
    seeds: tl.tensor, summaries: tl.tensor, SCALE: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:  # fmt: skip
    """Each group's peak, its mass, and its own race: the best log speed below the peak, and whose logit."""
    index = tl.program_id(0).to(tl.int64)
    if tl.load(modes + index) != _GIVEN:
        slot, summary = tl.load(slots + index), summaries + index * _PLANES * GROUPS
        temperature = tl.load(temperatures + slot)
        scale = _scale_of(temperature, SCALE)
        groups, tokens, x, peaks = summarize(logits + index * SIZE, scale, summary, SIZE, GROUPS, TOGETHER)
        if temperature > 0:
            key = noise_key(tl.load(seeds + slot), tl.load(positions + index))
            speeds = tl.where(x > -float("inf"), x - peaks[:, None] - log_waits(key, tokens), -float("inf"))
            best = tl.max(speeds, 1)
            winners = tl.max(tl.where(speeds == best[:, None], x, -float("inf")), 1)
            tl.store(summary + _SPEEDS * GROUPS + groups, best)
            tl.store(summary + _WINNERS * GROUPS + groups, winners)


@triton.jit
def _top_k_floor(
    row: tl.tensor, scale: tl.tensor, listed: tl.tensor, peaks: tl.tensor, peak: tl.tensor, floor: tl.tensor,
    k: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, READ: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Raise the floor until k tokens are left, or as few more as ties allow."""
    # While k groups have a peak above the floor, k tokens do: this search needs no memory.
    low, high = ordinal(floor), ordinal(peak)
    while low + 1 < high:
        middle = midpoint(low, high)
        above = tl.sum((peaks > from_ordinal(middle)).to(tl.int32))
        low, high = tl.where(above >= k, middle, low), tl.where(above <= k, middle, high)
    count, high = list_groups(listed, peaks > from_ordinal(low), GROUPS), ordinal(peak)
    while low + 1 < high:
        middle = midpoint(low, high)
        counts = tl.zeros([READ, GROUP], tl.int32)
        for start in range(0, count, READ):
            x = read_listed(row, listed, start, count, SIZE, READ)[1] * scale
            counts += (x > from_ordinal(middle)).to(tl.int32)
        above = tl.sum(counts)
        low, high = tl.where(above >= k, middle, low), tl.where(above <= k, middle, high)
    return from_ordinal(low)


@triton.jit
def _mass_above(
    row: tl.tensor, scale: tl.tensor, listed: tl.tensor, peaks: tl.tensor, peak: tl.tensor, floor: tl.tensor,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, READ: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    count, masses = list_groups(listed, peaks > floor, GROUPS), tl.zeros([READ, GROUP], tl.float32)
    for start in range(0, count, READ):
        x = read_listed(row, listed, start, count, SIZE, READ)[1] * scale
        masses += tl.where(x > floor, tl.exp(x - peak), 0.0)
    return tl.sum(masses)


@triton.jit
def _race(
    row: tl.tensor, scale: tl.tensor, listed: tl.tensor, count: tl.tensor, peak: tl.tensor, floor: tl.tensor,
    key: tl.tensor, SIZE: tl.constexpr, READ: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The winner among the listed groups' tokens above the floor."""
    winner, best = 0, -float("inf")
    for start in range(0, count, READ):
        tokens, x = read_listed(row, listed, start, count, SIZE, READ)
        speeds = tl.where(x * scale > floor, x * scale - peak - log_waits(key, tokens), -float("inf"))
        fastest = tl.max(speeds)
        winner = tl.where(fastest > best, tl.min(tl.where(speeds == fastest, tokens, SIZE)), winner)
        best = tl.maximum(best, fastest)
    return winner


@triton.jit
def _draw(
    logits: tl.tensor, history: tl.tensor, max_length: tl.tensor, slots: tl.tensor, positions: tl.tensor,
    modes: tl.tensor, temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor,
    seeds: tl.tensor, summaries: tl.tensor, lists: tl.tensor, out: tl.tensor, SCALE: tl.constexpr,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, READ: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + index).to(tl.int64), tl.load(positions + index)
    cell = history + slot * max_length + position
    if tl.load(modes + index) == _GIVEN:
        token = tl.load(cell, slot >= 0, other=_NO_TOKEN)
    else:
        row, listed, groups = logits + index * SIZE, lists + index * GROUPS, tl.arange(0, GROUPS)
        summary, real = summaries + index * _PLANES * GROUPS, groups * GROUP < SIZE
        peaks, peak, mass = read_summary(summary, SIZE, GROUPS)
        temperature = tl.load(temperatures + slot)
        scale = _scale_of(temperature, SCALE)
        if (mass != mass) | (peak == -float("inf")):
            token = tl.full([], _NO_TOKEN, tl.int32)
        elif (temperature == 0) | (peak == float("inf")):
            ids = tl.min(tl.where(peaks == peak, groups, GROUPS)) * GROUP + tl.arange(0, GROUP)
            token = tl.min(
                tl.where(tl.load(row + ids, ids < SIZE, other=-float("inf")) * scale == peak, ids, SIZE)
            )
        else:
            top_k, top_p, min_p = tl.load(top_ks + slot), tl.load(top_ps + slot), tl.load(min_ps + slot)
            key = noise_key(tl.load(seeds + slot), position)
            speeds = tl.load(summary + _SPEEDS * GROUPS + groups, real, other=-float("inf")) + (peaks - peak)
            winners = tl.load(summary + _WINNERS * GROUPS + groups, real, other=-float("inf"))
            least = tl.where(SCALE, peak + tl.log(min_p), -float("inf"))
            floor = from_ordinal(ordinal(least) - (least > -float("inf")).to(tl.int32))
            if top_k < SIZE:
                floor = _top_k_floor(row, scale, listed, peaks, peak, floor, top_k, SIZE, GROUPS, READ)
            if (top_p < 1) & (floor > -float("inf")):
                mass = _mass_above(row, scale, listed, peaks, peak, floor, SIZE, GROUPS, READ)
            token = tl.full([], _NO_TOKEN, tl.int32)
            while token == _NO_TOKEN:
                # No group can win that is slower than one whose own winner is still in the race.
                bar = tl.max(tl.where(winners > floor, speeds, -float("inf")))
                count = list_groups(listed, (peaks > floor) & (speeds >= bar), GROUPS)
                token = _race(row, scale, listed, count, peak, floor, key, SIZE, READ)
                floor = tl.load(row + token) * scale
                if (top_p < 1) & (floor < peak):
                    above = _mass_above(row, scale, listed, peaks, peak, floor, SIZE, GROUPS, READ)
                    token = tl.where(above < top_p * mass, token, _NO_TOKEN)
        tl.store(cell, token)
    tl.store(out + index, token)


def draw(logits: Tensor, tables: SamplerTables, batch: Batch, scale: bool, out: Tensor) -> None:
    """With `scale`, temperature and min-p are applied on the way. The logits are only read."""
    (rows, size), (slots, positions, modes) = logits.shape, batch.rows[3:]
    summaries, lists, groups, together, grid = Scratch.of(logits, _PLANES.value)
    # Both kernels must round logit * scale alike, so neither may fuse it into a following sum.
    _race_groups[grid](
        logits, slots, positions, modes, tables.temperature, tables.seeds, summaries, scale, size, groups,
        together, enable_fp_fusion=False,
    )  # fmt: skip
    _draw[(rows,)](
        logits, batch.history, batch.history.shape[1], slots, positions, modes, tables.temperature,
        tables.top_k, tables.top_p, tables.min_p, tables.seeds, summaries, lists, out, scale, size, groups,
        min(groups, _GROUPS_A_READ), num_warps=16, num_stages=1, enable_fp_fusion=False,
    )  # fmt: skip
