"""Processors written as for vLLM. Each makes a sample count up from `extra_args["start"]`."""

import math

import torch

from moot.logits_processors import AdapterLogitsProcessor, LogitsProcessor, process_dict_updates


def _start(params):
    extra = params.extra_args or {}
    if extra.get("fault") == "add":
        raise KeyError("no such setting")
    return extra.get("start")


def _broken(params, logits, generated):
    """What a faulty processor returns from the third token on, having spoilt the logits first."""
    fault = (params.extra_args or {}).get("fault")
    if fault is None or generated < 2:
        return logits
    logits.zero_()
    if fault == "raise":
        raise RuntimeError("out of ideas")
    if fault == "resize":
        return logits.resize_(1)
    return {"none": None, "narrow": logits[..., :1], "deep": logits[None], "integers": logits.long()}[fault]


def _force(row, token):
    row.fill_(-math.inf)[token] = 0


class Checked:
    @classmethod
    def validate_params(cls, params):
        if (params.extra_args or {}).get("start", 0) < 0:
            raise ValueError("start must not be negative")


class ByRow(Checked, LogitsProcessor):
    def __init__(self, vllm_config, device, is_pin_memory):
        self.rows = {}

    def is_argmax_invariant(self):
        return False

    def update_state(self, batch_update):
        process_dict_updates(self.rows, batch_update, lambda p, _, output: (p, _start(p), output))

    def apply(self, logits):
        for row, (_, start, output) in self.rows.items():
            if start is not None:
                _force(logits[row], start + len(output))
        for params, _, output in self.rows.values():
            if (result := _broken(params, logits, len(output))) is not logits or logits.ndim != 2:
                return result
        return logits.clone()


class BySlot(Checked, LogitsProcessor):
    def __init__(self, vllm_config, req_states):
        super().__init__(vllm_config, req_states)
        self.states, self.params = req_states, {}
        self.starts = torch.full((vllm_config.scheduler_config.max_num_seqs,), -1, device=req_states.device)

    def add_request(self, req_idx, sampling_params):
        start = _start(sampling_params)
        self.params[req_idx], self.starts[req_idx] = sampling_params, -1 if start is None else start
        return sampling_params.extra_args is not None

    def apply(self, logits, ctx):
        generated = ctx.pos + 1 - self.states.prompt_len.gpu[ctx.expanded_idx_mapping]
        for row, start in enumerate(self.starts[ctx.expanded_idx_mapping]):
            if start >= 0:
                _force(logits[row], start + generated[row])
        for slot, count in zip(ctx.idx_mapping_np, generated, strict=True):
            if (result := _broken(self.params[slot], logits, count)) is not logits or logits.ndim != 2:
                return result
        return logits


class ByRequest(Checked, AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        start = _start(params)

        def process(output, row):
            if start is not None:
                _force(row, start + len(output))
            return _broken(params, row, len(output))

        return None if params.extra_args is None else process
