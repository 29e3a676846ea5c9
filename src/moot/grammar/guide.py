"""What one sample may write next, under its grammar and its thinking budget."""

import copy
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple, Self

import numpy as np

from moot.core.errors import GenerationError
from moot.grammar.constraint import Constraint, allow, forbid
from moot.text.tokenizer import ThinkingMarkers


class Phase(Enum):
    OPENING = auto()
    """Nothing is written yet, and the model may either start to think or start its answer."""
    THINKING = auto()
    ANSWERING = auto()


class Stretch(NamedTuple):
    phase: Phase
    start: int
    """How many tokens the sample had when the phase began; negative if it began in the prompt."""


class Guide:
    """One sample's state. It forks, rolls back and pickles. `GuideFactory` makes it."""

    def __init__(
        self,
        constraint: Constraint | None,
        markers: ThinkingMarkers | None,
        budget: int | None,
        first: Stretch,
    ) -> None:
        self._constraint = constraint
        self._think, self._end_think = markers or (-1, -1)
        self._budget = budget
        self._stretches = [first]
        self._phase = first.phase
        self._length = 0

    @property
    def complete(self) -> bool:
        """The grammar is satisfied and can take nothing more. That can be so from the start."""
        return self._phase is Phase.ANSWERING and self._constraint is not None and self._constraint.complete

    def advance(self, token_id: int) -> None:
        """Take the next token, or raise `GenerationError` and stay unchanged if it is not allowed."""
        constraint = self._constraint
        if self._phase is Phase.THINKING:
            if token_id == self._end_think:
                self._enter(Phase.ANSWERING, self._length + 1)
            elif self._budget_spent():
                raise GenerationError(f"the thinking budget is spent, so token {token_id} cannot come next")
        elif token_id == self._think and (constraint is None or self._phase is Phase.OPENING):
            self._enter(Phase.THINKING, self._length + 1)
        elif constraint is not None:
            constraint.advance(token_id)
            if self._phase is Phase.OPENING:
                self._enter(Phase.ANSWERING, self._length)
        self._length += 1

    def rollback(self, count: int) -> None:
        """Forget the last `count` tokens."""
        if not 0 <= count <= self._length:
            raise ValueError(f"cannot roll back {count} of {self._length} tokens")
        stretches = self._stretches
        if self._constraint is not None and self._phase is Phase.ANSWERING:
            self._constraint.rollback(min(count, self._length - stretches[-1].start))
        self._length -= count
        while len(stretches) > 1 and (stretches[-1].start > self._length or self._length == 0):
            stretches.pop()
        self._phase = stretches[-1].phase

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._stretches = self._stretches.copy()
        twin._constraint = self._constraint and self._constraint.fork()
        return twin

    def fill_mask(self, row: np.ndarray) -> bool:
        """Set bit `t % 32` of the int32 `row[t // 32]` for each allowed token `t`, and clear the others.

        Returns False, having written nothing, if every token is allowed.
        """
        constraint = self._constraint
        if self._budget_spent():
            row[:] = 0
            allow(row, self._end_think)
        elif constraint is None:
            return False
        elif self._phase is Phase.THINKING:
            return self._forbid_ending(row, constraint)
        else:
            constraint.fill_mask(row)
            if self._phase is Phase.OPENING:
                allow(row, self._think)
        return True

    def forced_tokens(self) -> list[int]:
        """The tokens that must come next, if any. This only looks: `advance` by each."""
        if self._phase is Phase.ANSWERING and self._constraint is not None:
            return self._constraint.forced_tokens()
        return [self._end_think] if self._budget_spent() else []

    def accepted(self, tokens: Sequence[int]) -> int:
        """How many leading tokens are legal, up to and including one that ends the sample."""
        constraint = self._constraint
        taken = 0
        try:
            for token in tokens:
                if constraint is not None:
                    if self._phase is not Phase.THINKING and (taken or token != self._think):
                        break
                    if self._phase is Phase.ANSWERING or token in constraint.grammar.end_ids:
                        break
                if self._budget_spent() and token != self._end_think:
                    break
                self.advance(token)
                taken += 1
            if constraint is None or self._phase is Phase.THINKING:
                return taken
            return taken + constraint.accepted(tokens[taken:])
        finally:
            self.rollback(taken)

    def _enter(self, phase: Phase, start: int) -> None:
        self._stretches.append(Stretch(phase, start))
        self._phase = phase

    def _budget_spent(self) -> bool:
        if self._phase is not Phase.THINKING or self._budget is None:
            return False
        return self._length - self._stretches[-1].start >= self._budget

    def _forbid_ending(self, row: np.ndarray, constraint: Constraint) -> bool:
        """Thought is free, but a sample that ended in it would finish with "stop" and no answer."""
        grammar = constraint.grammar
        ends = grammar.end_ids - {self._end_think}
        if ends:
            row[:] = -1
            row[-1] = (1 << grammar.compiler.vocab_size % 32) - 1 or -1
            for token in ends:
                forbid(row, token)
        return bool(ends)
