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
