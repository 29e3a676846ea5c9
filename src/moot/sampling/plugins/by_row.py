"""The edge for vLLM's `BatchUpdate` interface."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from moot.kernels.records import NO_TOKEN, Stage
from moot.sampling.plugins.adapter import AdapterLogitsProcessor
from moot.sampling.plugins.interface import BatchUpdate, MoveDirectionality
from moot.sampling.plugins.plugin import Plugin, Seat


def rearrange(batch: list[Seat], seats: list[Seat]) -> tuple[list[Seat], BatchUpdate | None]:
    """The batch that holds just `seats`, with the fewest moves, and the update that leads to it.

    As in vLLM, newcomers take the lowest empty rows, and the last rows move into the gaps that are left.
    A row that is taken over counts as added and not as removed, so the order of those two does not matter.
    """
    before, after, size = set(batch), set(seats), len(seats)
    if before == after:
        return batch, None
    rows = {row: seat for row, seat in enumerate(batch) if seat in after}
    gaps = (row for row in range(size) if row not in rows)
    added = []
    for seat in seats:
        if seat not in before:
            rows[row := next(gaps)] = seat
            prompt = [token for token in seat.tokens[: seat.prompt_length] if token != NO_TOKEN]
            added.append((row, seat.params, prompt, seat.output))
    removed = [row for row in reversed(range(len(batch))) if row not in rows]
    moved = []
    for source in reversed(range(size, len(batch))):
        if source in rows:
            rows[row := next(gaps)] = rows.pop(source)
            moved.append((source, row, MoveDirectionality.UNIDIRECTIONAL))
    return [rows[row] for row in range(size)], BatchUpdate(size, removed, added, moved)


class RowPlugin(Plugin):
    """Keeps a batch of its own, so the engine's changing order of rows never shows."""

    def __init__(self, name: str, construct: Callable[[], Any]) -> None:
        self.name, self._construct = name, construct
        self._batch: list[Seat] = []
        self._processor = self._new_processor()
        self.argmax_invariant = bool(self._processor.is_argmax_invariant())
        self.follows = Stage.GRAMMAR | Stage.RULES
        if self.argmax_invariant:
            self.follows |= Stage.PENALTIES | Stage.SCALE

    def update(self, seats: list[Seat]) -> list[Seat]:
        if self._processor is None:
            self._processor = self._new_processor()
        self._batch, update = rearrange(self._batch, seats)
        self._processor.update_state(update)
        return self._batch

    def apply(self, logits: Tensor, seats: list[Seat]) -> object:
        return self._processor.apply(logits)

    def reset(self) -> None:
        self._processor, self._batch = None, []

    def _new_processor(self) -> Any:
        processor = self._construct()
        if isinstance(processor, AdapterLogitsProcessor):
            processor._on_error = self._fail_row
        return processor

    def _fail_row(self, row: int, error: Exception) -> None:
        self._batch[row].error = error
