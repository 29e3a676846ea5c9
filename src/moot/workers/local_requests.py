"""A task's request on its way into the engine, and the engine's outputs on their way into the task."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from moot.control import GenerationTask
from moot.core.errors import GenerationError, InputError
from moot.core.outputs import CompletionOutput, RequestOutput
from moot.core.request import Request
from moot.engine.client import EngineClient


class RunningTask:
    """Outputs queue here and reach the task only inside `wait`, so it never changes under its controller."""

    def __init__(
        self, engine: EngineClient, request: Request, task: GenerationTask, echo: str, keep: int
    ) -> None:
        self.request = request
        self.aborted = self.ended = False
        self._engine, self._task, self._keep = engine, task, keep
        self._inbox: list[RequestOutput] = []
        self._arrival = asyncio.Event()
        self._error: Exception | None = None
        self._samples = [CompletionOutput(index, echo, []) for index in range(request.params.n)]
        self._generated = 0
        task.result = None
        task.prompt_tokens = list(request.prompt_token_ids)
        task.prompt_token_count = len(task.prompt_tokens)

    def __deepcopy__(self, memo: object) -> None:
        """A copy of a task does not share its running request."""

    def abort(self) -> None:
        self.aborted = True
        self._engine.abort(self.request.request_id)

    def deliver(self, output: RequestOutput) -> None:
        self._inbox.append(output)
        self._arrival.set()

    def refuse(self, error: Exception) -> None:
        self._error, self.ended = error, True
        self._arrival.set()

    async def wait(self, tokens: int | None = None) -> None:
        """Update the task until it has `tokens` more, or to its end. Any failure aborts the request."""
        try:
            await self._collect(None if tokens is None else self._generated + tokens)
        except asyncio.CancelledError:
            self.abort()
            await self._collect(None)  # The last output says how many tokens were spent.
            raise
        except Exception:  # The task's listener raised.
            self.abort()
            raise
        if self._error is not None:
            raise self._error

    async def _collect(self, target: int | None) -> None:
        self._update_task()
        while not self.ended and (target is None or self._generated < target):
            self._arrival.clear()
            await self._arrival.wait()
            self._update_task()

    def _update_task(self) -> None:
        task, (outputs, self._inbox) = self._task, (self._inbox, [])
        for output in outputs:
            for piece in output.outputs:
                _extend(self._samples[piece.index], piece)
            if output.prompt_logprobs is not None:
                task.prompt_logprobs = output.prompt_logprobs
            if output.context_logits is not None:
                task.context_logits = output.context_logits
            if output.error is not None:
                self._error = GenerationError(output.error)
            self.ended = output.finished

        resumed = len(self.request.resume_token_ids)
        generated = sum(max(0, len(sample.token_ids) - resumed) for sample in self._samples)
        task.generated_tokens += generated - self._generated
        self._generated = generated

        samples = self._samples
        if len(samples) > self._keep:
            samples = sorted(samples, key=_mean_logprob, reverse=True)[: self._keep]
        first, task.samples = samples[0], samples if len(samples) > 1 else None
        task.output_str = first.text if self.request.params.detokenize else None
        task.output_tokens = first.token_ids or list(self.request.resume_token_ids)
        task.finish_reason, task.stop_reason = first.finish_reason, first.stop_reason
        if first.finish_reason == "stop" and first.token_ids:
            # A constraint that is complete also stops a sample, with no such token.
            task.ends_in_stop_token = first.token_ids[-1] in (
                first.stop_reason,
                *self._engine.info.eos_token_ids,
            )
        task.logprobs, task.cumulative_logprob = first.logprobs, first.cumulative_logprob
        task.confidences, task.generation_logits = first.confidences, first.generation_logits
        if outputs and task.listener is not None:
            task.listener(task)


def _extend(sample: CompletionOutput, piece: CompletionOutput) -> None:
    sample.text += piece.text
    sample.token_ids += piece.token_ids
    for name in ("logprobs", "confidences"):
        if (new := getattr(piece, name)) is not None:
            if getattr(sample, name) is None:
                setattr(sample, name, [])
            getattr(sample, name).extend(new)
    for name in ("cumulative_logprob", "finish_reason", "stop_reason", "generation_logits"):
        if (latest := getattr(piece, name)) is not None:
            setattr(sample, name, latest)


def _mean_logprob(sample: CompletionOutput) -> float:
    return (sample.cumulative_logprob or 0.0) / max(len(sample.token_ids), 1)


class Batcher:
    """Submits together the requests made in one turn of an event loop, so that they share a prefill."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._batches: dict[asyncio.AbstractEventLoop, list[RunningTask]] = {}

    def add(self, running: RunningTask) -> None:
        loop = asyncio.get_running_loop()
        if loop not in self._batches:
            self._batches[loop] = []
            loop.call_soon(self._flush, loop)
        self._batches[loop].append(running)

    def _flush(self, loop: asyncio.AbstractEventLoop) -> None:
        batch = self._batches.pop(loop)
        if self._engine.submit_waits([running.request for running in batch]):
            loop.run_in_executor(None, self._submit, batch, loop)
        else:
            self._submit(batch, loop)

    def _submit(self, batch: Sequence[RunningTask], loop: asyncio.AbstractEventLoop) -> None:
        waiting = {running.request.request_id: running for running in batch}

        def deliver(output: RequestOutput) -> None:
            running = waiting.pop(output.request_id) if output.finished else waiting[output.request_id]
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(running.deliver, output)

        try:
            self._engine.submit([running.request for running in batch], deliver)
        except Exception as error:
            for running in batch:
                if isinstance(error, InputError) and len(batch) > 1:  # Only the one at fault may fail.
                    self._submit([running], loop)
                else:
                    loop.call_soon_threadsafe(running.refuse, error)
        else:
            for running in batch:
                if running.aborted:  # Before the engine knew of it.
                    running.abort()
