from hypothesis import given, settings
from hypothesis import strategies as st

from moot.core.sampling_params import RepetitionDetectionParams
from moot.text.repetition import LoopDetector

# These ids are each other's bytes, shifted.
tokens = st.lists(st.sampled_from([0, 1, 256, 257, 65536]), max_size=7)


@settings(max_examples=500)
@given(tokens, tokens, st.integers(0, 5), st.integers(0, 8), st.integers(0, 3), st.integers(2, 4))
def test_matches_the_definition(head, pattern, repeats, largest, smallest, count):
    smallest = min(smallest, largest)
    params = RepetitionDetectionParams(max_pattern_size=largest, min_pattern_size=smallest, min_count=count)
    detector, output = LoopDetector(params), []
    for token in head + pattern * repeats + head:
        output.append(token)
        expected = any(
            size * count <= len(output) and output[-size * count :] == output[-size:] * count
            for size in range(max(1, smallest), largest + 1)
        )
        assert detector.push(token) == expected


def test_a_long_pattern_is_found_at_its_last_token_in_each_fork():
    detector = LoopDetector(RepetitionDetectionParams(max_pattern_size=300, min_count=3))
    *most, last = list(range(300)) * 3
    assert not any(map(detector.push, most))
    assert not detector.fork().push(7)
    assert detector.push(last)
