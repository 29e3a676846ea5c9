"""Generation, streamed and chat tasks, for any worker that can start a sample and wait for it."""

from abc import ABC, abstractmethod
from typing import Protocol, runtime_checkable

from moot.control import ChatTask, GenerationTask, StreamGenerationTask, TaskStatus, Worker


@runtime_checkable
class Generation(Protocol):
    """A task's sample in progress."""

    ended: bool

    def abort(self) -> None: ...

    async def wait(self, tokens: int | None = None) -> None:
        """Update the task until it has `tokens` more, or to its end."""


class GeneratingWorker(Worker, ABC):
    @abstractmethod
    def _begin(self, task: GenerationTask, streaming_step: int | None) -> Generation:
        """`streaming_step` is given when the task will be waited for in pieces."""

    async def generation_handler(self, task: GenerationTask) -> TaskStatus:
        await self._begin(task, None).wait()
        return TaskStatus.SUCCESS

    async def stream_generation_handler(self, task: StreamGenerationTask) -> TaskStatus:
        running = task.request_handle
        if task.end_flag or (task.cancel_flag and running is None):
            task.end_flag = True
            return TaskStatus.SUCCESS
        if not isinstance(running, Generation):
            task.request_handle = running = self._begin(task, max(task.streaming_step, 1))
        try:
            if task.cancel_flag:
                running.abort()
            await running.wait(None if task.cancel_flag else task.streaming_step)
        finally:
            if running.ended:
                task.end_flag, task.request_handle = True, None
        return TaskStatus.SUCCESS

    async def chat_handler(self, task: ChatTask) -> TaskStatus:
        before = task.generated_tokens
        await self.generation_handler(task)
        task.add_reply(task.prompt_token_count or 0, task.generated_tokens - before)
        return TaskStatus.SUCCESS

    task_handlers = {
        GenerationTask: generation_handler,
        StreamGenerationTask: stream_generation_handler,
        ChatTask: chat_handler,
    }
