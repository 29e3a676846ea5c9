"""The edge for vLLM's slot interface."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moot.kernels.backend import Backend
from moot.kernels.records import Stage
from moot.kernels.table import Table
from moot.sampling.plugins.interface import LogitsContext, LogitsProcRequestState
from moot.sampling.plugins.plugin import Plugin, Seat


class SlotPlugin(Plugin):
    follows = Stage.GRAMMAR | Stage.RULES | Stage.PENALTIES

    def __init__(
        self,
        name: str,
        construct: Callable[[LogitsProcRequestState], Any],
        ops: Backend,
        history: Table,
        vocab_size: int,
    ) -> None:
        slots = len(history.np)
        lengths = (ops.table((slots,), np.int32) for _ in range(3))
        self._state = LogitsProcRequestState(ops.device, slots, vocab_size, history, *lengths)
        self.name, self._ops, self._construct = name, ops, partial(construct, self._state)
        self._processor = self._construct()
        self._added: dict[int, Seat] = {}
        self._touched = np.zeros(slots, bool)

    def update(self, seats: list[Seat]) -> list[Seat]:
        if self._processor is None:
            self._processor = self._construct()
        newcomers = [seat for seat in seats if self._added.get(seat.slot) is not seat]
        for seat in newcomers:
            self._state.prompt_len.set(seat.slot, seat.prompt_length)
            self._state.prefill_len.set(seat.slot, seat.length)
        for seat in seats:
            self._state.total_len.set(seat.slot, seat.length)
        self._ops.upload()
        for seat in newcomers:
            self._add(seat)
        if newcomers:
            self._processor.apply_staged_writes()
        sound = [seat for seat in seats if seat.error is None]
        return sound if any(self._touched[seat.slot] for seat in sound) else []

    def apply(self, logits: Tensor, seats: list[Seat]) -> object:
        slots_np = np.array([seat.slot for seat in seats], np.int32)
        lengths = self._state.total_len.np[slots_np]
        slots = torch.tensor(slots_np, device=logits.device)
        positions = torch.tensor(lengths - 1, dtype=torch.int64, device=logits.device)
        context = LogitsContext(
            expanded_idx_mapping=slots,
            idx_mapping=slots,
            idx_mapping_np=slots_np,
            expanded_local_pos=torch.zeros_like(slots),
            input_ids=self._state.all_token_ids.gpu[slots, positions],
            pos=positions,
            seq_lens_upper_bound_np=lengths,
        )
        return self._processor.apply(logits, context)

    def reset(self) -> None:
        self._processor, self._added = None, {}

    def _add(self, seat: Seat) -> None:
        self._added[seat.slot] = seat
        try:
            touches = self._processor.add_request(seat.slot, seat.params)
            self._touched[seat.slot] = touches is None or bool(touches)
        except Exception as error:
            seat.error = error
