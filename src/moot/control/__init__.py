"""Tasks, controllers, workers and the loop that drives them."""

from moot.control.branches import Branch, Branches, ParallelProcess, Steps
from moot.control.chat import ChatTask
from moot.control.controller import Controller
from moot.control.driver import drive
from moot.control.generation import NativeGenerationController
from moot.control.task import CallTask, GenerationTask, RewardTask, StreamGenerationTask, Task, TaskStatus
from moot.control.task_collection import GenerationTokenCounter, TaskCollection, with_task_collection
from moot.control.worker import Capability, Worker

__all__ = [
    "Branch",
    "Branches",
    "CallTask",
    "Capability",
    "ChatTask",
    "Controller",
    "GenerationTask",
    "GenerationTokenCounter",
    "NativeGenerationController",
    "ParallelProcess",
    "RewardTask",
    "Steps",
    "StreamGenerationTask",
    "Task",
    "TaskCollection",
    "TaskStatus",
    "Worker",
    "drive",
    "with_task_collection",
]
