"""Observers that see every task that a controller, or any branch below it, yields."""

import functools
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, TypeVar

from moot.control.branches import BranchStep, ParallelProcess, Steps
from moot.control.controller import Controller
from moot.control.task import GenerationTask, StreamGenerationTask, Task

T = TypeVar("T")
C = TypeVar("C", bound=type[Controller])


class TaskCollection:
    def before_yield(self, tasks: Sequence[Task]) -> None:
        """Called before the tasks go to their workers."""

    def after_yield(self, tasks: Sequence[Task]) -> None:
        """Called when they are back, also if they failed or were cancelled."""

    def on_parallel_start(self, num_branches: int) -> None:
        """Called before a `ParallelProcess` starts."""

    def on_parallel_end(self, num_branches: int) -> None:
        """Called when it has ended."""

    @staticmethod
    def get_global_info() -> Any:
        return None


class GenerationTokenCounter(TaskCollection):
    """Counts generated tokens. Each task is measured by itself, so concurrent branches cannot mix."""

    def __init__(self) -> None:
        self.generation_token_count = 0
        self._before: dict[int, tuple[int, list[int] | None, int]] = {}

    def before_yield(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if isinstance(task, GenerationTask):
                tokens = task.output_tokens
                self._before[id(task)] = task.generated_tokens, tokens, len(tokens or ())

    def after_yield(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if isinstance(task, GenerationTask) and id(task) in self._before:
                self.generation_token_count += _growth(task, *self._before.pop(id(task)))


def _growth(task: GenerationTask, generated: int, tokens: list[int] | None, length: int) -> int:
    if task.generated_tokens != generated:
        return task.generated_tokens - generated
    # A worker written for upstream sets only `output_tokens`.
    extended = task.output_tokens is tokens or isinstance(task, StreamGenerationTask)
    known = max(length if extended else 0, len(task.resume_tokens or ()))
    return max(0, len(task.output_tokens or ()) - known)


def observe(steps: Steps[T], collection: TaskCollection) -> Steps[T]:
    """`steps`, with every list of tasks at any depth shown to `collection`."""
    error: Exception | None = None
    with closing(steps):
        while True:
            try:
                step = next(steps) if error is None else steps.throw(error)
            except StopIteration as stop:
                return stop.value
            after: Callable[[], None] | None = None
            if isinstance(step, BranchStep):
                for branch in step.start:
                    branch.steps = observe(branch.steps, collection)
            elif isinstance(step, ParallelProcess):
                step.sub_gens[:] = [observe(branch, collection) for branch in step.sub_gens]
                collection.on_parallel_start(len(step.sub_gens))
                after = functools.partial(collection.on_parallel_end, len(step.sub_gens))
            else:
                collection.before_yield(step)
                after = functools.partial(collection.after_yield, step)
            error = None
            try:
                yield step
            except Exception as failure:
                error = failure
            finally:
                if after is not None:
                    after()


def with_task_collection(
    name: str, collection_class: type[TaskCollection], **kwargs: Any
) -> Callable[[C], C]:
    """A class decorator: each instance gets a new collection, as `self.task_collections[name]`."""

    def decorate(controller_class: Any) -> Any:
        construct, process = controller_class.__init__, controller_class.process

        @functools.wraps(construct)
        def construct_with_collection(self: Controller, *args: Any, **keywords: Any) -> None:
            construct(self, *args, **keywords)
            self.task_collections[name] = collection_class(**kwargs)

        @functools.wraps(process)
        def process_observed(self: Controller, *args: Any, **keywords: Any) -> Steps[Any]:
            steps = process(self, *args, **keywords)
            # A subclass that declares the same name would otherwise show each task to it twice.
            if type(self)._collection_owners[name] is not controller_class:  # type: ignore[attr-defined]
                return steps
            return observe(steps, self.task_collections[name])

        owners = getattr(controller_class, "_collection_owners", {})
        controller_class._collection_owners = owners | {name: controller_class}
        controller_class.__init__ = construct_with_collection
        controller_class.process = process_observed
        return controller_class

    return decorate
