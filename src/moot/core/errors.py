"""The errors that Moot raises on purpose."""

from pydantic import ValidationError


class MootError(Exception):
    """A failure whose message is written for the user."""


class InputError(MootError, ValueError):
    """The caller gave something wrong: a setting, a prompt, a file or a model."""


class GenerationError(MootError, RuntimeError):
    """A request was accepted and then failed, or the engine under it has stopped."""


def describe(error: BaseException) -> str:
    """The error as one line, for a terminal or an HTTP reply."""
    if not isinstance(error, ValidationError):
        return " ".join(str(error).split()) or type(error).__name__
    problems = []
    for problem in error.errors():
        place = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{place}: {message}" if place else message)
    return "; ".join(problems)
