"""Each slot's penalties and lists of token ids, as the fused sampler reads them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from moot.core.errors import InputError
from moot.core.sampling_params import MAX_LISTED_IDS, SamplingParams
from moot.kernels.records import Count
from moot.sampling.states import TableMaker

MAX_BAD_TOKENS = 1 << 17


def clamped_bias(bias: float) -> float:
    """Finite in f32, so that a masked token stays masked and does not become NaN."""
    return min(max(bias, -1e30), 1e30)


@dataclass(frozen=True)
class TokenRules:
    """The parts of a request's settings that depend on the model and its tokenizer."""

    prompt_length: int
    stop_ids: frozenset[int]
    """Every id that ends the sample."""
    held_back_ids: tuple[int, ...]
    """The ids that `min_tokens` masks: as in vLLM, the end ids too when they are ignored."""
    bad_tokens: np.ndarray = field(compare=False)
    """The banned spellings end to end, each with its last token's bits inverted."""
    eos_token_id: int | None = None

    @classmethod
    def of(
        cls,
        params: SamplingParams,
        prompt_length: int,
        vocab_size: int,
        eos_token_ids: Sequence[int],
        bad_spellings: Iterable[Sequence[int]],
    ) -> "TokenRules":
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            if (highest := max(getattr(params, name) or [0])) >= vocab_size:
                raise InputError(f"{name} has the id {highest}, outside the vocabulary of {vocab_size}")
        bad = [t for word in bad_spellings if max(word) < vocab_size for t in (*word[:-1], ~word[-1])]
        if len(bad) > MAX_BAD_TOKENS:
            raise InputError(
                f"the spellings of bad_words come to {len(bad)} tokens; the limit is {MAX_BAD_TOKENS}"
            )
        ends = tuple(dict.fromkeys([*params.stop_token_ids, *eos_token_ids]))
        stops = frozenset(params.stop_token_ids if params.ignore_eos else ends)
        eos = None if params.ignore_eos else next(iter(eos_token_ids), None)
        return cls(prompt_length, stops, ends[:MAX_LISTED_IDS], np.array(bad, np.int32), eos)

    def bad_spellings(self) -> list[list[int]]:
        words = np.split(self.bad_tokens, np.flatnonzero(self.bad_tokens < 0) + 1)[:-1]
        return [[*word[:-1].tolist(), ~int(word[-1])] for word in words]


class RuleTables:
    def __init__(self, slots: int, make_table: TableMaker) -> None:
        self._make_table = make_table
        self.penalties = make_table((slots, 3), np.float32)
        self.counts = make_table((slots, len(Count)), np.int32)
        self.allowed_ids, self.bias_ids, self.stop_ids = (
            make_table((slots, MAX_LISTED_IDS), np.int32) for _ in range(3)
        )
        self.bias_values = make_table((slots, MAX_LISTED_IDS), np.float32)
        self.bad_tokens = make_table((slots, 1024), np.int32)

    def add(self, slot: int, params: SamplingParams, rules: TokenRules) -> None:
        allowed, bias = params.allowed_token_ids or (), params.logit_bias or {}
        held_back = rules.held_back_ids if params.min_tokens else ()
        if len(rules.bad_tokens) > self.bad_tokens.np.shape[1]:
            self._widen_bad_tokens(len(rules.bad_tokens))
        repetition = min(max(params.repetition_penalty, 1e-30), 1e30)
        self.penalties.write(slot, (repetition, params.frequency_penalty, params.presence_penalty))
        min_length = min(rules.prompt_length + params.min_tokens, 2**31 - 1)
        lists = allowed, bias, held_back, rules.bad_tokens
        self.counts.write(slot, (rules.prompt_length, min_length, *map(len, lists)))
        for table, values in (
            (self.allowed_ids, allowed),
            (self.bias_ids, list(bias)),
            (self.bias_values, [clamped_bias(value) for value in bias.values()]),
            (self.stop_ids, held_back),
            (self.bad_tokens, rules.bad_tokens),
        ):
            if len(values):
                table.write(slot, values)

    def _widen_bad_tokens(self, needed: int) -> None:
        old, lengths = self.bad_tokens.np, self.counts.np[:, Count.BAD_TOKENS]
        self.bad_tokens = self._make_table((len(old), 1 << (needed - 1).bit_length()), np.int32)
        for slot in lengths.nonzero()[0].tolist():
            self.bad_tokens.write(slot, old[slot, : lengths[slot]])
