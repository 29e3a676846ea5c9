"""Log-probabilities, ranks and the most likely tokens, from the summaries of `groups`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moot.kernels.cuda.groups import (
    GROUP,
    GROUPS_A_PROGRAM,
    from_ordinal,
    group_count,
    list_groups,
    ordinal,
    peaks_and_masses,
    read_listed,
)
from moot.kernels.records import Scores

_USED_UP = tl.constexpr(-0x80000000)  # Below the ordinal of every float.
_MOST_PICKED = 128  # Tokens are picked one at a time; for more, a sort is quicker.
_ROWS_A_SORT = 16  # A sort takes many times the memory of its rows.
_GROUPS_A_READ = 32


@triton.jit
def _weigh(
    logits: tl.tensor, summaries: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOGETHER: tl.constexpr
) -> None:
    index, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    peaks, masses = peaks_and_masses(
        tl.load(logits + index * SIZE + tokens, tokens < SIZE, other=-float("inf"))
    )
    tl.store(summaries + index * 2 * GROUPS + groups, peaks)
    tl.store(summaries + (index * 2 + 1) * GROUPS + groups, masses)


@triton.jit(do_not_specialize=["count"])
def _score(
    logits: tl.tensor, tokens: tl.tensor, summaries: tl.tensor, lists: tl.tensor, count: tl.tensor,
    logprobs: tl.tensor, ranks: tl.tensor, top_ids: tl.tensor, top_logprobs: tl.tensor,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, READ: tl.constexpr,
) -> None:  # fmt: skip
    index, groups = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    row, listed, real = logits + index * SIZE, lists + index * GROUPS, groups * GROUP < SIZE
    peaks = tl.load(summaries + index * 2 * GROUPS + groups, real, other=-float("inf"))
    masses = tl.load(summaries + (index * 2 + 1) * GROUPS + groups, real, other=0.0)
    peak = tl.max(peaks)
    log_mass = tl.log(tl.sum(masses * tl.exp(peaks - peak)))
    chosen = tl.load(row + tl.maximum(tl.load(tokens + index), 0))
    tl.store(logprobs + index, chosen - peak - log_mass)

    rivals, ahead = list_groups(listed, real & (peaks >= chosen), GROUPS), tl.zeros([READ, GROUP], tl.int32)
    for start in range(0, rivals, READ):
        rival_ids, x = read_listed(row, listed, start, rivals, SIZE, READ)
        ahead += ((x >= chosen) & (rival_ids < SIZE)).to(tl.int32)
    tl.store(ranks + index, tl.sum(ahead))

    # Each pick is the best that any group has left, and only that group is read again.
    left = tl.where(real, ordinal(peaks), _USED_UP)
    last_best, last_id = tl.max(left), -1
    for place in range(count):
        best = tl.max(left)
        group = tl.min(tl.where(left == best, groups, GROUPS))
        ids = group * GROUP + tl.arange(0, GROUP)
        values = tl.where(ids < SIZE, ordinal(tl.load(row + ids, ids < SIZE, other=0.0)), _USED_UP)
        unpicked = (values == best) & ((best != last_best) | (ids > last_id))
        last_best, last_id = best, tl.min(tl.where(unpicked, ids, SIZE - 1))
        tl.store(top_ids + index * count + place, last_id)
        tl.store(top_logprobs + index * count + place, from_ordinal(best) - peak - log_mass)
        remaining = (values < best) | ((values == best) & (ids > last_id))
        left = tl.where(groups == group, tl.max(tl.where(remaining, values, _USED_UP)), left)


def score(logits: Tensor, tokens: Tensor, count: int) -> Scores[Tensor]:
    rows, size = logits.shape
    groups = group_count(size)
    together = min(groups, GROUPS_A_PROGRAM)
    summaries, lists = logits.new_empty(rows, 2, groups), logits.new_empty(rows, groups, dtype=torch.int32)
    scores = Scores(
        logits.new_empty(rows),
        lists.new_empty(rows),
        lists.new_empty(rows, count),
        logits.new_empty(rows, count),
    )
    _weigh[(rows, triton.cdiv(size, together * GROUP.value))](
        logits, summaries, size, groups, together, enable_fp_fusion=True
    )
    _score[(rows,)](
        logits, tokens, summaries, lists, count if count <= _MOST_PICKED else 0, *scores,
        size, groups, min(groups, _GROUPS_A_READ), num_warps=8, num_stages=1, enable_fp_fusion=True,
    )  # fmt: skip
    if count > _MOST_PICKED:
        for start in range(0, rows, _ROWS_A_SORT):
            some = slice(start, start + _ROWS_A_SORT)
            top = logits[some].sort(dim=-1, descending=True, stable=True).indices[:, :count]
            scores.top_ids[some], scores.top_logprobs[some] = top, logits[some].log_softmax(-1).gather(1, top)
    return scores
