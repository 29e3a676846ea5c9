from hypothesis import given, settings
from hypothesis import strategies as st

from moot.core.sampling_params import RepetitionDetectionParams
from moot.text.repetition import is_looping

tokens = st.lists(st.integers(0, 2), max_size=7)


@settings(max_examples=500)
@given(
    tokens,
    tokens,
    st.integers(0, 5),
    st.integers(0, 8),
    st.integers(0, 6),
    st.integers(0, 3),
    st.integers(2, 4),
)
def test_matches_the_definition(head, pattern, repeats, start, largest, smallest, count):
    ids = head + pattern * repeats
    output = ids[start:]
    smallest = min(smallest, largest)
    expected = any(
        size * count <= len(output) and output[-size * count :] == output[-size:] * count
        for size in range(max(1, smallest), largest + 1)
    )
    params = RepetitionDetectionParams(max_pattern_size=largest, min_pattern_size=smallest, min_count=count)
    assert is_looping(ids, start, params) == expected


def test_a_long_pattern_is_found_at_its_last_token_and_not_in_the_prompt():
    params = RepetitionDetectionParams(max_pattern_size=300, min_count=3)
    ids = list(range(300)) * 3
    assert is_looping(ids, 0, params)
    assert not is_looping(ids[:-1], 0, params)
    assert not is_looping(ids, 1, params)
