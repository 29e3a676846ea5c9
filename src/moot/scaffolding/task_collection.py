"""Task collections, with the statistics that upstream's newest era adds."""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from moot.control import ChatTask, GenerationTask, Task
from moot.control.task_collection import C, GenerationTokenCounter, TaskCollection, with_task_collection

__all__ = [
    "ChatTokenCounter",
    "GenerationTokenCounter",
    "TaskCollection",
    "TaskMetricsCollector",
    "TaskTimer",
    "sub_request_node",
    "with_task_collection",
]


class _Statistics(TaskCollection):
    """As upstream, each subclass accumulates over the whole process, in its class's `statistics`."""

    statistics: ClassVar[dict[str, Any]]

    @classmethod
    def get_global_info(cls) -> dict[str, Any]:
        return cls.statistics

    @classmethod
    def reset(cls) -> None:
        cls.statistics.clear()


class ChatTokenCounter(_Statistics):
    """`statistics[name]` lists `(prompt tokens, completion tokens)` for each chat turn."""

    statistics: ClassVar[dict[str, list[tuple[int, int]]]] = {}

    def __init__(self, statistics_name: str) -> None:
        self.statistics_name = statistics_name

    def after_yield(self, tasks: Sequence[Task]) -> None:
        turns = [(t.prompt_tokens_num, t.completion_tokens_num) for t in tasks if isinstance(t, ChatTask)]
        self.statistics.setdefault(self.statistics_name, []).extend(turns)


class _Timing(_Statistics):
    def __init__(self, task_types: Sequence[type] | None) -> None:
        self.task_types = tuple(task_types or (Task,))
        self._starts: dict[int, tuple[float, int]] = {}

    def before_yield(self, tasks: Sequence[Task]) -> None:
        now = time.perf_counter()
        self._starts |= {id(t): (now, _generated(t)) for t in tasks if isinstance(t, self.task_types)}

    def _ended(self, tasks: Sequence[Task]) -> list[tuple[Task, float, int]]:
        """Each timed task, with the seconds and the tokens that its yield took."""
        now = time.perf_counter()
        starts = [(task, *self._starts.pop(id(task))) for task in tasks if id(task) in self._starts]
        return [(task, now - start, _generated(task) - tokens) for task, start, tokens in starts]


class TaskTimer(_Timing):
    """`statistics[name][task class name]` lists the seconds that each yield took."""

    statistics: ClassVar[dict[str, dict[str, list[float]]]] = {}

    def __init__(self, statistics_name: str, task_types: Sequence[type] | None = None) -> None:
        super().__init__(task_types)
        self.statistics_name = statistics_name

    def after_yield(self, tasks: Sequence[Task]) -> None:
        timings = self.statistics.setdefault(self.statistics_name, {})
        for task, seconds, _ in self._ended(tasks):
            timings.setdefault(type(task).__name__, []).append(seconds)


class TaskMetricsCollector(_Timing):
    """`statistics[controller_name]` lists a record of each yielded task."""

    statistics: ClassVar[dict[str, list[dict[str, Any]]]] = {}

    def __init__(
        self,
        controller_name: str,
        task_types: Sequence[type] | None = None,
        enable_print: bool = True,
        capture_messages: bool = False,
    ) -> None:
        super().__init__(task_types)
        self.controller_name, self.enable_print = controller_name, enable_print
        self.capture_messages = capture_messages

    def after_yield(self, tasks: Sequence[Task]) -> None:
        for task, seconds, tokens in self._ended(tasks):
            record: dict[str, Any] = {"task_type": type(task).__name__, "duration_ms": 1000 * seconds}
            if isinstance(task, GenerationTask):
                record |= {"prompt_tokens": task.prompt_token_count, "completion_tokens": tokens}
                record["finish_reason"] = task.finish_reason
            if self.enable_print:
                print(f"{self.controller_name}: {record}")
            if self.capture_messages and isinstance(task, GenerationTask):
                record["messages"] = task.chat_messages()
            self.statistics.setdefault(self.controller_name, []).append(record)


class _SubRequestMarker(TaskCollection):
    def __init__(self, node: str) -> None:
        self.node = node
        self.unique_id: int | None = None  # Drawn on first use, so that each clone has its own.

    def before_yield(self, tasks: Sequence[Task]) -> None:
        self.unique_id = self.unique_id or secrets.randbits(63)
        for task in tasks:
            if isinstance(task, ChatTask) and (self.node, self.unique_id) not in task.sub_request_markers:
                task.sub_request_markers.append((self.node, self.unique_id))


def sub_request_node(node_name: str) -> Callable[[C], C]:
    """A class decorator: chat tasks below each instance get `(node_name, id)` in `sub_request_markers`."""
    return with_task_collection(f"sub_request_node:{node_name}", _SubRequestMarker, node=node_name)


def _generated(task: Task) -> int:
    return task.generated_tokens if isinstance(task, GenerationTask) else 0
