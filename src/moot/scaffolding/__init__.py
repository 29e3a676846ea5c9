"""TensorRT-LLM's scaffolding interface. A program for it runs after changing its import to this package."""

from typing import TYPE_CHECKING

from moot.scaffolding import worker
from moot.scaffolding.benchmark import ScaffoldingBenchRequest, async_scaffolding_benchmark
from moot.scaffolding.controller import (
    BestOfNController,
    Branch,
    Branches,
    Controller,
    MajorityVoteController,
    NativeChatController,
    NativeGenerationController,
    NativeRewardController,
    ParallelProcess,
    PRMController,
    TokenBudgetMajorityVoteController,
)
from moot.scaffolding.math_utils import (
    extract_answer_from_boxed,
    extract_answer_with_regex,
    get_digit_majority_vote_result,
    get_majority_result,
)
from moot.scaffolding.result import ScaffoldingOutput, ScaffoldingResult
from moot.scaffolding.scaffolding_llm import ScaffoldingLlm
from moot.scaffolding.task import (
    AssistantMessage,
    ChatTask,
    GenerationTask,
    OpenAIToolDescription,
    RewardTask,
    RoleMessage,
    StreamGenerationTask,
    SystemMessage,
    Task,
    TaskStatus,
    UserMessage,
)
from moot.scaffolding.task_collection import (
    ChatTokenCounter,
    GenerationTokenCounter,
    TaskCollection,
    TaskMetricsCollector,
    TaskTimer,
    sub_request_node,
    with_task_collection,
)
from moot.scaffolding.worker import Capability, TRTLLMWorker, Worker

if TYPE_CHECKING:
    from moot.scaffolding.worker import OpenaiWorker, RewardWorker, TRTOpenaiWorker

__all__ = [
    "AssistantMessage",
    "BestOfNController",
    "Branch",
    "Branches",
    "Capability",
    "ChatTask",
    "ChatTokenCounter",
    "Controller",
    "GenerationTask",
    "GenerationTokenCounter",
    "MajorityVoteController",
    "NativeChatController",
    "NativeGenerationController",
    "NativeRewardController",
    "OpenAIToolDescription",
    "OpenaiWorker",
    "PRMController",
    "ParallelProcess",
    "RewardTask",
    "RewardWorker",
    "RoleMessage",
    "ScaffoldingBenchRequest",
    "ScaffoldingLlm",
    "ScaffoldingOutput",
    "ScaffoldingResult",
    "StreamGenerationTask",
    "SystemMessage",
    "TRTLLMWorker",
    "TRTOpenaiWorker",
    "Task",
    "TaskCollection",
    "TaskMetricsCollector",
    "TaskStatus",
    "TaskTimer",
    "TokenBudgetMajorityVoteController",
    "UserMessage",
    "Worker",
    "async_scaffolding_benchmark",
    "extract_answer_from_boxed",
    "extract_answer_with_regex",
    "get_digit_majority_vote_result",
    "get_majority_result",
    "sub_request_node",
    "with_task_collection",
]


def __getattr__(name: str) -> object:
    if name not in worker.LAZY_WORKERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(worker, name)
