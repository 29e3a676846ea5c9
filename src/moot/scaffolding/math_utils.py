"""Upstream's answer helpers. `moot.answers` reads far more ways of writing an answer."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from moot.answers import answer_key
from moot.core.errors import InputError

__all__ = [
    "WinningText",
    "extract_answer_from_boxed",
    "extract_answer_with_regex",
    "get_digit_majority_vote_result",
    "get_majority_result",
]

_BOX = "\\boxed"
_NUMBER = re.compile(r"[-+\u2212]? ?(?:(?:\d{1,3}(?:(?:,|\{,\})\d{3})+|\d+)(?:\.\d*)?|\.\d+)")


class WinningText(str):
    """The whole text of a vote's winner, as era A returns it. It unpacks as later eras' `(index, answer)`.

    Only iteration differs from `str`: `text[0]` is a character.
    """

    position: int
    answer: str | None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.position, self.answer))


def extract_answer_from_boxed(string: str) -> str | None:
    """What is inside the last `\\boxed{...}`, unchanged. None without a box, or if the last is open."""
    box = str.rfind(string, _BOX)
    start = box + len(_BOX)
    if box < 0 or not string.startswith("{", start):
        return None
    depth = 0
    for brace in re.compile("[{}]").finditer(string, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return string[start + 1 : brace.start()]
    return None


def extract_answer_with_regex(string: str, extract_regex: str = r"The final answer is (.+)$") -> str | None:
    match = re.search(extract_regex, string)
    return match[1] if match else None


def get_majority_result(
    results: Iterable[Any],
    result_extractor: Callable[[Any], Any] = lambda result: result,
    result_validator: Callable[[Any], bool] = lambda result: True,
) -> tuple[Any, Any]:
    """The first result with the commonest answer, and that answer. `(None, None)` if no result is valid."""
    valid = [result for result in results if result_validator(result)]
    answers = [result_extractor(result) for result in valid]
    index = _commonest(answers)
    return (None, None) if index is None else (valid[index], answers[index])


def get_digit_majority_vote_result(results: Iterable[str | None]) -> WinningText:
    """The first text whose boxed number is the commonest, or the first text if none boxes a number."""
    texts = [text or "" for text in results]
    if not texts:
        raise InputError("there are no candidates to vote on")
    answers = [(extract_answer_from_boxed(text) or "").strip() for text in texts]
    index = _commonest(answer_key(answer) if _NUMBER.fullmatch(answer) else None for answer in answers)
    winner = WinningText(texts[index or 0])
    winner.position, winner.answer = (0, None) if index is None else (index, answers[index])
    return winner


def _commonest(answers: Iterable[Hashable]) -> int | None:
    """Where the commonest answer first stands. A tie goes to the earliest, and None is no answer."""
    places: dict[Hashable, list[int]] = {}
    for index, answer in enumerate(answers):
        if answer is not None:
            places.setdefault(answer, []).append(index)
    return max(places.values(), key=len)[0] if places else None
