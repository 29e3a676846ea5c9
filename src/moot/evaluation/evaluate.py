"""Vote on every question of a file, several at once, and record each as it is decided."""

import asyncio
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Self

from moot.answers import same_answer
from moot.api import AsyncLLM
from moot.core.errors import InputError, MootError, describe
from moot.core.seeds import child_seed
from moot.evaluation.metrics import FIXED_SIZE_STRATEGIES, OPENING_SETTINGS
from moot.evaluation.questions import Question
from moot.evaluation.run_file import QuestionRecord, RunHeader
from moot.evaluation.run_writer import RunWriter
from moot.strategies.options import VoteOptions
from moot.strategies.pool import BudgetPool
from moot.strategies.result import VoteResult

MAX_FAILURES_IN_A_ROW = 20

_SAMPLES_IN_FLIGHT = {"cpu": 48, "cuda": 384, "remote": 96}


class Evaluation:
    """One sitting of a run. Making it reads every question, so a wrong file fails before a model loads."""

    def __init__(
        self, questions: Iterable[Question], writer: RunWriter, header: RunHeader, options: VoteOptions
    ) -> None:
        self.questions = 0
        self.pending = 0
        """The questions that need the model."""
        self._writer, self._header, self._options = writer, header, options
        self._earlier_seconds = writer.earlier.elapsed if writer.earlier else 0.0
        self._started: float | None = None
        self._failures: list[str] = []
        self._answered = writer.earlier is not None
        # The work waits on disk: memory stays flat, and the question file may be a pipe or be edited.
        self._queue = tempfile.TemporaryFile("w+")  # noqa: SIM115
        try:
            spent = sum(self._plan(question) for question in questions)
            total = header.settings["total_budget"]
            if total and spent and total - spent < self.pending:
                raise InputError(f"the run has spent {spent:,} of its --total-budget of {total:,} tokens")
            self._pool = BudgetPool(total - spent, self.pending) if total and self.pending else None
        except BaseException:
            self._queue.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.close()

    async def run(
        self, llm: AsyncLLM | None, concurrency: int, on_record: Callable[[QuestionRecord], None]
    ) -> None:
        """`llm` may be None when nothing is `pending`."""
        self._started = time.monotonic() if llm else None
        self._queue.seek(0)
        queue = (Question(**json.loads(line)) for line in self._queue)
        try:
            async with asyncio.TaskGroup() as lanes:
                for _ in range(max(1, min(concurrency, self.pending))):
                    lanes.create_task(self._work(llm, queue, on_record))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _plan(self, question: Question) -> int:
        """Queues the question unless it is settled. Returns the tokens that are already spent on it."""
        self.questions += 1
        record = self._recorded(question)
        if record and record.result and record.question != question.text:
            raise InputError(
                f"question {question.index + 1} is not the one that {self._writer.path} holds "
                f"({record.question[:60]!r}); restore the file, or name another --out"
            )
        needs_model = self._needs_model(question, record)
        self.pending += needs_model
        if needs_model or record is None or (record.gold, record.error) != (question.gold, question.problem):
            print(json.dumps(asdict(question)), file=self._queue)
        return record.result.tokens_used if record and record.result else 0

    def _recorded(self, question: Question) -> QuestionRecord | None:
        return self._writer.earlier.get(question.index) if self._writer.earlier else None

    def _needs_model(self, question: Question, record: QuestionRecord | None) -> bool:
        settled = record and record.result and record.max_samples >= self._options.max_samples
        return question.problem is None and not settled

    async def _work(
        self, llm: AsyncLLM | None, queue: Iterator[Question], on_record: Callable[[QuestionRecord], None]
    ) -> None:
        for question in queue:
            record = await self._settle(llm, question)
            if self._started is not None:
                elapsed = self._earlier_seconds + time.monotonic() - self._started
                record = record.model_copy(update={"elapsed": round(elapsed, 3)})
            self._writer.append(self._header, record)
            on_record(record)

    async def _settle(self, llm: AsyncLLM | None, question: Question) -> QuestionRecord:
        record, started = self._recorded(question), time.monotonic()
        result, error = record.result if record else None, question.problem
        if self._needs_model(question, record):
            assert llm is not None
            try:
                result = await self._vote(llm, question, result)
            except Exception as failure:
                self._count_failure(failure)
                if result is not None:  # A failed top-up must not replace the samples that are held.
                    raise
                error = describe(failure)
        seconds = (record.seconds if record else 0.0) + time.monotonic() - started
        correct, samples_correct = await asyncio.to_thread(_grade, question.gold, result)
        return QuestionRecord(
            index=question.index,
            id=question.id,
            question=question.text,
            gold=question.gold,
            correct=correct,
            samples_correct=samples_correct,
            max_samples=self._options.max_samples,
            seconds=round(seconds, 3),
            elapsed=self._earlier_seconds,
            error=error,
            result=result,
        )

    async def _vote(self, llm: AsyncLLM, question: Question, earlier: VoteResult | None) -> VoteResult:
        options = self._options.replace(seed=child_seed(self._header.settings["seed"], question.index))
        result = await llm.vote(
            question.text, options, pool=self._pool, held=earlier.samples if earlier else ()
        )
        if earlier is not None:  # The new samples ran after the held ones, which bring no clock.
            result.steps += earlier.steps
            result.prompt_tokens = earlier.prompt_tokens
        self._failures.clear()
        self._answered = True
        return result

    def _count_failure(self, failure: Exception) -> None:
        """Ends the run when the fault is evidently not the question's: a dead server, or a wrong setting."""
        if isinstance(failure, InputError) and self._answered:
            return
        self._failures.append(describe(failure))
        if len(self._failures) < min(MAX_FAILURES_IN_A_ROW, max(self.pending, 1 + self._answered)):
            return
        if not isinstance(failure, InputError):
            raise MootError(f"every question fails: {describe(failure)}. The same command resumes the run.")
        if len(set(self._failures)) == 1:
            raise failure


def default_concurrency(llm: AsyncLLM, options: VoteOptions, *, remote: bool, replicas: int) -> int:
    """Enough questions to keep the batch full. More would only finish later, and lose more in a crash."""
    device = "remote" if remote else llm.engine.info.device.partition(":")[0]
    if options.strategy in FIXED_SIZE_STRATEGIES:
        width = options.max_samples
    else:
        width = getattr(options, OPENING_SETTINGS.get(options.strategy, "lead")) + options.spare
    return max(2, _SAMPLES_IN_FLIGHT[device] * replicas // min(width, options.max_samples))


def _grade(gold: str | None, result: VoteResult | None) -> tuple[bool | None, list[bool]]:
    if gold is None:
        return None, []
    if result is None:
        return False, []
    return same_answer(result.answer, gold), [same_answer(sample.answer, gold) for sample in result.samples]
