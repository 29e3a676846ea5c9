"""A row of logits, seen as groups of neighbouring tokens.

The whole device reads the logits once and summarises each group. One program a row then answers questions
about the row from its summaries, and reads again only the groups that could change the answer.
"""

import triton
import triton.language as tl

GROUP = tl.constexpr(128)
GROUPS_A_PROGRAM = 16
"""Of a kernel that summarises."""


def group_count(size: int) -> int:
    """Rounded up to a power of two."""
    return triton.next_power_of_2(triton.cdiv(size, GROUP.value))


@triton.jit
def ordinal(x: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with no gaps. Both zeros give 0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def from_ordinal(n: tl.tensor) -> tl.tensor:
    return tl.where(n < 0, -n | -0x80000000, n).to(tl.float32, bitcast=True)


@triton.jit
def peaks_and_masses(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of [groups, GROUP] logits. A mass is relative to its group's peak, and NaN only if a logit is."""
    peaks = tl.max(x, 1)
    return peaks, tl.sum(tl.where(x == peaks[:, None], 1.0, tl.exp(x - peaks[:, None])), 1)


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
