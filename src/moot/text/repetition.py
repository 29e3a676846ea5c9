"""Notices a sample that is caught in a loop."""

from moot.core.sampling_params import RepetitionDetectionParams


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
