"""Rounds of samples until the budget is passed, as in TensorRT-LLM's example."""

from moot.strategies.base import VoteController
from moot.strategies.budget import Budget
from moot.strategies.options import DEFAULT_TOKEN_BUDGET
from moot.strategies.pool import BudgetPool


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
