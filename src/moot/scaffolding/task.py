"""Tasks and messages, under upstream's module name."""

from moot.control.chat import (
    AssistantMessage,
    ChatTask,
    OpenAIToolDescription,
    RoleMessage,
    SystemMessage,
    UserMessage,
)
from moot.control.task import (
    GenerationTask,
    RewardTask,
    ScaffoldingOutput,
    StreamGenerationTask,
    Task,
    TaskStatus,
)

__all__ = [
    "AssistantMessage",
    "ChatTask",
    "GenerationTask",
    "OpenAIToolDescription",
    "RewardTask",
    "RoleMessage",
    "ScaffoldingOutput",
    "StreamGenerationTask",
    "SystemMessage",
    "Task",
    "TaskStatus",
    "UserMessage",
]
