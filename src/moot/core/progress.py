"""How slow work tells a display what it is doing."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a stage's description, the units done, and the units in all (0 when unknown)."""


def no_progress(stage: str, done: int, total: int) -> None:
    """The default `Progress`: shows nothing."""
