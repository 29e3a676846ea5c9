"""Notices a sample that is caught in a loop."""

import copy
from typing import Self

from moot.core.sampling_params import RepetitionDetectionParams

_WIDTH = 4


class LoopDetector:
    """Watches one sample's output. It keeps the tokens as bytes, which are far quicker to search."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._smallest = max(1, params.min_pattern_size) * _WIDTH
        self._largest = params.max_pattern_size * _WIDTH
        self._count = params.min_count
        self._output = bytearray()

    def push(self, token_id: int) -> bool:
        """Add a token, and say whether the output now ends with one pattern `min_count` times over."""
        output = self._output
        output += token_id.to_bytes(_WIDTH, "little")
        end, size = len(output), self._smallest
        while size <= self._largest and size * self._count <= end:
            # With a pattern of this size or more, all that follows its first copy recurs one size earlier.
            repeated = end - size * (self._count - 1)
            found = output.rfind(output[repeated:], max(0, repeated - self._largest), end - size)
            if found < 0:
                break
            if repeated - found == size:
                return True
            size = repeated - found + (found - repeated) % _WIDTH
        return False

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._output = self._output.copy()
        return twin


def is_looping(token_ids: list[int], start: int, params: RepetitionDetectionParams) -> bool:
    """Whether `token_ids[start:]` ends with one pattern `min_count` times over."""
    if not params.max_pattern_size:
        return False
    length, count = len(token_ids), params.min_count
    smallest = max(1, params.min_pattern_size)
    largest = min(params.max_pattern_size, (length - start) // count)
    if largest < smallest:
        return False
    # A pattern's size is a distance at which the last token recurs, and list methods find those quickly.
    last = token_ids[-1]
    earlier = token_ids[length - 1 - largest : length - smallest]
    at = -1
    for _ in range(earlier.count(last)):
        at = earlier.index(last, at + 1)
        size = largest - at
        first = length - size * count
        if token_ids[first] == token_ids[-size] and token_ids[first:-size] == token_ids[first + size :]:
            return True
    return False
