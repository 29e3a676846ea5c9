"""What a controller can yield besides tasks: branches that run side by side."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from moot.control.task import Task
from moot.core.errors import InputError

if TYPE_CHECKING:
    from moot.control.controller import Controller

T = TypeVar("T")
Steps: TypeAlias = Generator["Sequence[Task] | ParallelProcess | BranchStep", None, T]
"""A running controller: a generator that yields work and returns a `T`."""


class ParallelProcess:
    """Runs `controller.process(tasks, **kwargs)` for each triple. The parent resumes when all end."""

    def __init__(
        self,
        controllers: Sequence["Controller"],
        tasks_list: Sequence[Sequence[Task]],
        kwargs_list: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self.controllers = list(controllers)
        self.tasks_list = list(tasks_list)
        self.kwargs_list = [{}] * len(self.controllers) if kwargs_list is None else list(kwargs_list)
        if not len(self.controllers) == len(self.tasks_list) == len(self.kwargs_list):
            raise InputError(
                f"ParallelProcess has {len(self.controllers)} controllers, {len(self.tasks_list)} task lists "
                f"and {len(self.kwargs_list)} sets of keywords; it needs as many of each"
            )
        self.branch_paths = None
        self.sub_gens: list[Steps[Any]] = [
            controller.process(tasks, **kwargs)
            for controller, tasks, kwargs in zip(
                self.controllers, self.tasks_list, self.kwargs_list, strict=True
            )
        ]


@dataclass(eq=False, slots=True)
class Branch:
    steps: Steps[Any]
    label: Any = None
    """Whatever the controller wants to know the branch by."""
    value: Any = None
    """What the generator returned."""
    error: BaseException | None = None
    ended: bool = False
    cancelled: bool = False


@dataclass(slots=True)
class BranchStep:
    """What `Branches` yields to the driver."""

    owner: "Branches"
    start: list[Branch]
    cancel: Sequence[Branch] = ()
    wait: bool = False
    timeout: float | None = None
    resume: Callable[[], None] | None = None
    """Ends the wait early. The driver sets it."""


class Branches:
    """Branches that a controller starts, waits for and cancels one by one.

    They run on while the controller yields other work. Any that are left when it ends are cancelled.
    """

    def __init__(self) -> None:
        self.running: dict[Branch, None] = {}
        """The branches that have not ended, in the order of their starts."""
        self.unreported: list[Branch] = []
        self._unstarted: list[Branch] = []
        self._waiting: BranchStep | None = None

    def __len__(self) -> int:
        """How many branches `wait_any` has yet to return."""
        return len(self.running) + len(self.unreported)

    def start(self, work: Steps[Any] | Sequence[Task], label: Any = None) -> Branch:
        """Add a generator or a list of tasks. It begins at the next `wait_any`, together with the others."""
        branch = Branch(_once(work) if isinstance(work, list | tuple) else work, label)  # type: ignore[arg-type]
        self.running[branch] = None
        self._unstarted.append(branch)
        return branch

    def wait_any(self, timeout: float | None = None) -> Steps[list[Branch]]:
        """The branches that have ended since the last call, once there is one.

        The list is empty if `timeout` seconds pass first, or if none is running. A branch's error is raised.
        """
        if self._unstarted or (self.running and not self.unreported):
            start, self._unstarted = self._unstarted, []
            self._waiting = BranchStep(self, start, wait=True, timeout=timeout)
            try:
                yield self._waiting
            finally:
                self._waiting = None
        for branch in self.unreported:
            if branch.error is not None:
                self.unreported.remove(branch)
                raise branch.error
        ended, self.unreported = self.unreported, []
        return ended

    def wake(self) -> None:
        """End a `wait_any` that is in progress, as its timeout would. A task's `listener` may call this."""
        if self._waiting is not None and self._waiting.resume is not None:
            self._waiting.resume()

    def cancel(self, branches: Iterable[Branch] | None = None) -> Steps[None]:
        """Stop these branches, or all. `wait_any` will not return them, even if they had ended.

        When this returns, their tasks hold what had been generated and their `finally` blocks have run.
        """
        chosen = dict.fromkeys([*self.running, *self.unreported] if branches is None else branches)
        self.unreported = [branch for branch in self.unreported if branch not in chosen]
        for branch in self._unstarted:
            if branch in chosen:
                branch.ended = branch.cancelled = True
                del self.running[branch]
        self._unstarted = [branch for branch in self._unstarted if not branch.ended]
        if running := [branch for branch in chosen if not branch.ended]:
            yield BranchStep(self, [], running)


def _once(tasks: Sequence[Task]) -> Steps[None]:
    yield tasks
