"""A row of logits, seen as groups of neighbouring tokens.

The whole device reads the logits once and summarises each group. One program a row then answers questions
about the row from its summaries, and reads again only the groups that could change the answer.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP = tl.constexpr(128)
_GROUPS_A_PROGRAM = 16


class Scratch(NamedTuple):
    summaries: Tensor
    """f32 [rows, planes, groups] The peaks, the masses, and then the caller's own planes."""
    lists: Tensor
    """int32 [rows, groups] For `list_groups`."""
    groups: int
    """Rounded up to a power of two."""
    together: int
    """The groups that one program summarises."""
    grid: tuple[int, int]
    """Of the kernel that summarises."""

    @classmethod
    def of(cls, logits: Tensor, planes: int) -> "Scratch":
        rows, size = logits.shape
        groups = triton.next_power_of_2(triton.cdiv(size, GROUP.value))
        together = min(groups, _GROUPS_A_PROGRAM)
        summaries = logits.new_empty(rows, planes, groups)
        lists = logits.new_empty(rows, groups, dtype=torch.int32)
        return cls(summaries, lists, groups, together, (rows, triton.cdiv(size, together * GROUP.value)))


@triton.jit
def summarize(
    row: tl.tensor, scale: tl.tensor, summary: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Store the peaks and masses of this program's groups. Return the groups, ids, scaled logits and peaks.

    A mass is relative to its group's peak, and NaN only if a logit is.
    """
    groups = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    x = tl.load(row + tokens, tokens < SIZE, other=-float("inf")) * scale
    peaks = tl.max(x, 1)
    masses = tl.sum(tl.where(x == peaks[:, None], 1.0, tl.exp(x - peaks[:, None])), 1)
    tl.store(summary + groups, peaks)
    tl.store(summary + GROUPS + groups, masses)
    return groups, tokens, x, peaks


@triton.jit
def read_summary(
    summary: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The groups' peaks, the row's peak, and the row's mass relative to it."""
    groups = tl.arange(0, GROUPS)
    peaks = tl.load(summary + groups, groups * GROUP < SIZE, other=-float("inf"))
    masses = tl.load(summary + GROUPS + groups, groups * GROUP < SIZE, other=0.0)
    peak = tl.max(peaks)
    return peaks, peak, tl.sum(masses * tl.where(peaks == peak, 1.0, tl.exp(peaks - peak)))


@triton.jit
def list_groups(listed: tl.tensor, wanted: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    """Write the numbers of the wanted groups to `listed`, in order, and return their count."""
    flags = wanted.to(tl.int32)
    tl.debug_barrier()  # Other threads may still be reading the last list.
    tl.store(listed + tl.cumsum(flags, 0) - 1, tl.arange(0, GROUPS), wanted)
    tl.debug_barrier()
    return tl.sum(flags)


@triton.jit
def read_listed(
    row: tl.tensor,
    listed: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    READ: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The ids and logits of `READ` listed groups. Past the end, ids are >= SIZE and logits are -inf."""
    places = start + tl.arange(0, READ)
    groups = tl.load(listed + places, places < count, other=(SIZE + GROUP - 1) // GROUP)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return tokens, tl.load(row + tokens, tokens < SIZE, other=-float("inf"))
