"""Dynasor: fork each sample now and then to ask for its answer so far, and end it once that is stable."""

import re

from moot.control import Capability
from moot.strategies.draft import Draft, Life
from moot.strategies.result import SampleEnd
from moot.strategies.sequential import LeadController

HESITATION = re.compile(r"\b(wait|hold on|but|okay|hmm+)\b", re.IGNORECASE)


class ProbeController(LeadController):
    """The samples, shortened so, vote by the default rule."""

    def prepare(self) -> None:
        for capability in (Capability.TOKEN_IDS, Capability.CONTINUATION):
            self.worker.require(capability, "the probe strategy")
        self._streaks: dict[Draft, int] = {}

    def next_check(self, draft: Draft) -> int:
        interval = self.options.probe_interval
        return (draft.length // interval + 1) * interval

    def inspect(self, draft: Draft) -> Life[SampleEnd | None]:
        if self.budget.free < self.format.tokens:
            return None
        previous = draft.answer
        draft.ending, answer, reply = yield from draft.ask(self.format.tokens)
        draft.answer = None if HESITATION.search(reply.replace(answer or "", "")) else answer
        if draft.answer is None:
            streak = 0
        elif previous is not None and (yield from self.tally.equal(previous, draft.answer)):
            streak = self._streaks[draft] + 1
        else:
            streak = 1
        self._streaks[draft] = streak
        return "stable" if streak >= self.options.probe_agreement else None
