"""Rounds of samples until the budget is passed, as in TensorRT-LLM's example."""

import copy
from collections.abc import Sequence
from typing import Any, Self

from moot.answers import extract_answer
from moot.control import Controller, GenerationTask, GenerationTokenCounter, ParallelProcess, Steps
from moot.control.task_collection import with_task_collection
from moot.core.errors import InputError
from moot.strategies.base import VoteController
from moot.strategies.budget import Budget
from moot.strategies.options import DEFAULT_TOKEN_BUDGET
from moot.strategies.pool import BudgetPool
from moot.strategies.result import Sample
from moot.strategies.tally import Tally


class RoundsController(VoteController):
    """The budget is looked at only between rounds, so the last one overshoots it."""

    def open_budget(self, pool: BudgetPool | None, spent: int) -> Budget:
        self._enough = self.options.token_budget or DEFAULT_TOKEN_BUDGET
        if pool is not None:
            self._enough = min(spent + pool.share, self.options.token_budget or spent + pool.share)
        return Budget(None, None, spent, self.format.tokens)

    def wanted(self) -> int:
        done = len(self.counted) % self.options.round_size
        return 0 if not done and self.counted_tokens >= self._enough else self.options.round_size - done


@with_task_collection("token_counter", GenerationTokenCounter)
class TokenBudgetMajorityVoteController(Controller):
    """The same rule over any generation controller, with the example's constructor."""

    def __init__(
        self,
        generation_controller: Controller,
        token_budget: int = DEFAULT_TOKEN_BUDGET,
        sumple_num_per_turn: int = 3,  # Upstream's spelling.
        *,
        sample_num_per_turn: int | None = None,
    ) -> None:
        self.generation_controller, self.token_budget = generation_controller, token_budget
        self.sumple_num_per_turn = sumple_num_per_turn if sample_num_per_turn is None else sample_num_per_turn
        if self.token_budget < 1 or self.sumple_num_per_turn < 1:
            raise InputError("token_budget and the samples in a round must each be at least 1")

    def clone(self) -> Self:
        twin = copy.copy(self)
        twin.generation_controller = self.generation_controller.clone()
        twin.task_collections = copy.deepcopy(self.task_collections)
        return twin

    def process(self, tasks: Sequence[GenerationTask], **kwargs: Any) -> Steps[None]:
        counter: Any = self.task_collections["token_counter"]
        for task in tasks:
            drawn: list[GenerationTask] = []
            start = spent = counter.generation_token_count
            while spent - start < self.token_budget:
                batch = [task.fresh() for _ in range(self.sumple_num_per_turn)]
                controllers = [self.generation_controller.clone() for _ in batch]
                yield ParallelProcess(controllers, [[each] for each in batch], [kwargs] * len(batch))
                drawn += batch
                if counter.generation_token_count == spent:  # A worker that counts nothing would never end.
                    break
                spent = counter.generation_token_count
            task.result = drawn[(yield from _majority(drawn))].result


def _majority(drawn: Sequence[GenerationTask]) -> Steps[int]:
    tally = Tally()
    texts = [task.output_str or "" for task in drawn]
    for task, text in zip(drawn, texts, strict=True):
        yield from tally.add(Sample(text, extract_answer(text), task.generated_tokens, "stop"))
    standings = tally.standings()
    return texts.index(standings[0].samples[0].text) if standings else 0
