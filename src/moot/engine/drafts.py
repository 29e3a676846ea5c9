"""Drafts from siblings."""

from moot.engine.plan import Span, StepResult
from moot.engine.scheduler import Drafts, Scheduler


class Drafter:
    def __init__(self, max_length: int) -> None: ...

    def propose(self, scheduler: Scheduler) -> Drafts:
        return {}

    def learn(self, span: Span, result: StepResult, row: int, last_row: int) -> None: ...
