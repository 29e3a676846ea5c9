"""vLLM's three built-in processors, to subclass or to use alone. Loaded, each replaces its fused twin."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moot.core.sampling_params import SamplingParams
from moot.sampling.plugins.interface import BatchUpdate, LogitsProcessor, VllmConfig, process_dict_updates
from moot.sampling.rules import clamped_bias


def _pairs(pairs: list[tuple[int, int]], device: torch.device) -> tuple[Tensor, ...]:
    """The index of these (row, token) entries in a matrix of logits."""
    return torch.tensor(pairs, dtype=torch.int64, device=device).reshape(-1, 2).unbind(1)


class MinPLogitsProcessor(LogitsProcessor):
    """Drops tokens that are less than `min_p` times as likely as the best."""

    _replaces = {"min_p": 0.0}

    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool) -> None:
        self.device = device
        self._min_p: dict[int, float] = {}
        self._margins = torch.empty(0, 1, device=device)

    def is_argmax_invariant(self) -> bool:
        return True

    def get_min_p_by_index(self, index: int) -> float:
        return self._min_p.get(index, 0.0)

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        if batch_update is not None:
            process_dict_updates(self._min_p, batch_update, lambda params, *_: params.min_p or None)
            min_p = [self._min_p.get(row, 0.0) for row in range(batch_update.batch_size)]
            self._margins = torch.tensor(min_p, dtype=torch.float32, device=self.device).log()[:, None]

    def apply(self, logits: Tensor) -> Tensor:
        if self._min_p:
            logits.masked_fill_(logits < logits.amax(1, keepdim=True) + self._margins, -math.inf)
        return logits


class LogitBiasLogitsProcessor(LogitsProcessor):
    _replaces = {"logit_bias": None}

    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool) -> None:
        self.device = device
        self.biases: dict[int, dict[int, float]] = {}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        if process_dict_updates(self.biases, batch_update, lambda params, *_: params.logit_bias or None):
            self._index = _pairs([(row, t) for row, bias in self.biases.items() for t in bias], self.device)
            values = [clamped_bias(value) for bias in self.biases.values() for value in bias.values()]
            self._values = torch.tensor(values, dtype=torch.float32, device=self.device)

    def apply(self, logits: Tensor) -> Tensor:
        if self.biases:
            logits[self._index] += self._values
        return logits


class _Minimum(NamedTuple):
    tokens: int
    output_ids: list[int]
    stop_ids: set[int]


class MinTokensLogitsProcessor(LogitsProcessor):
    """Masks the ids that would end a sample until it has `min_tokens`."""

    _replaces = {"min_tokens": 0}

    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool) -> None:
        self.device = device
        self.min_toks: dict[int, _Minimum] = {}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        changed = process_dict_updates(self.min_toks, batch_update, self._minimum)
        reached = [row for row, least in self.min_toks.items() if len(least.output_ids) >= least.tokens]
        for row in reached:
            del self.min_toks[row]
        if changed or reached:
            masked = [(row, token) for row, least in self.min_toks.items() for token in least.stop_ids]
            self._index = _pairs(masked, self.device)

    def apply(self, logits: Tensor) -> Tensor:
        if self.min_toks:
            logits[self._index] = -math.inf
        return logits

    @staticmethod
    def _minimum(params: SamplingParams, _: list[int] | None, output_ids: list[int]) -> _Minimum | None:
        return (
            _Minimum(params.min_tokens, output_ids, params.all_stop_token_ids) if params.min_tokens else None
        )
