"""vLLM's `SamplingStates`: each slot's basic settings, in arrays."""

from collections.abc import Callable

import numpy as np

from moot.core.sampling_params import SamplingParams
from moot.core.seeds import random_seed
from moot.kernels.table import Table

NO_LOGPROBS = -1
TableMaker = Callable[[tuple[int, ...], type[np.generic]], Table]


class SamplingStates:
    """A request's settings show in the `np` arrays at once, and reach kernels with `apply_staged_writes`."""

    def __init__(self, max_num_reqs: int, vocab_size: int, make_table: TableMaker = Table) -> None:
        self.max_num_reqs, self.vocab_size = max_num_reqs, vocab_size
        self.temperature, self.top_p, self.min_p = (make_table((max_num_reqs,), np.float32) for _ in range(3))
        self.top_k = make_table((max_num_reqs,), np.int32)
        self.seeds = make_table((max_num_reqs,), np.int64)
        self.num_logprobs = np.full(max_num_reqs, NO_LOGPROBS, np.int32)
        self.top_k.np[:], self.top_p.np[:] = vocab_size, 1
        self._staged: set[int] = set()

    def add_request(self, req_idx: int, sampling_params: SamplingParams, seed: int | None = None) -> None:
        """`seed` is the sample's own, if it is not the one in the parameters."""
        params, size = sampling_params, self.vocab_size
        if seed is None:
            seed = random_seed() if params.seed is None else params.seed
        self.temperature.np[req_idx] = params.temperature
        self.top_k.np[req_idx] = params.top_k if 0 < params.top_k < size else size
        self.top_p.np[req_idx] = max(params.top_p, 1e-30)
        self.min_p.np[req_idx] = params.min_p
        self.seeds.np[req_idx] = (seed + 2**63) % 2**64 - 2**63
        asked = params.logprobs
        self.num_logprobs[req_idx] = (
            NO_LOGPROBS if asked is None else size if asked == -1 else min(asked, size)
        )
        self._staged.add(req_idx)

    def apply_staged_writes(self) -> None:
        for slot in self._staged:
            for table in (self.temperature, self.top_k, self.top_p, self.min_p, self.seeds):
                table.mark(slot)
        self._staged.clear()

    def do_min_p(self, idx_mapping_np: np.ndarray) -> bool:
        return bool(self.min_p.np[idx_mapping_np].any())

    def do_top_k(self, idx_mapping_np: np.ndarray) -> bool:
        return bool((self.top_k.np[idx_mapping_np] != self.vocab_size).any())

    def do_top_p(self, idx_mapping_np: np.ndarray) -> bool:
        return bool((self.top_p.np[idx_mapping_np] != 1).any())

    def max_num_logprobs(self, idx_mapping_np: np.ndarray) -> int:
        return int(self.num_logprobs[idx_mapping_np].max(initial=NO_LOGPROBS))
