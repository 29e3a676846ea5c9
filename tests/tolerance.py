"""What stands in for bit-identity on a GPU, where rounding depends on the batch.

A near tie can then send a seeded sample another way, after which it has nothing to be compared with.
"""

from os.path import commonprefix

import pytest

LOGPROB_TOLERANCES = {"float16": 0.03, "bfloat16": 0.25}
_TOKENS_A_PARTING = 50  # Rounding in float16 should part far fewer; a wrong key parts a sample at once.
_UNLUCKY_PARTINGS = 1


def _agreed(got, wanted):
    return len(commonprefix([got.token_ids, wanted.token_ids]))


def assert_seldom_part(pairs):
    """Of pairs of samples."""
    parted = sum(got.token_ids != wanted.token_ids for got, wanted in pairs)
    assert parted <= _UNLUCKY_PARTINGS + sum(_agreed(*pair) for pair in pairs) / _TOKENS_A_PARTING
    for got, wanted in pairs:
        if got.token_ids == wanted.token_ids:
            assert (got.text, got.finish_reason) == (wanted.text, wanted.finish_reason)
        else:
            assert _agreed(got, wanted) < min(len(got.token_ids), len(wanted.token_ids)), "one was cut short"


def _assert_scores_close(got, wanted, length=None):
    """Each position's own token. Near ties may reorder the others."""
    assert (got is None) == (wanted is None)
    ours, theirs = (
        [next(iter(entry.values())).logprob for entry in (side or [])[:length] if entry]
        for side in (got, wanted)
    )
    assert ours == pytest.approx(theirs, abs=LOGPROB_TOLERANCES["float16"])


def assert_close(got, wanted):
    """Of two lists of requests' outputs, from engines in float16."""
    pairs = []
    for ours, theirs in zip(got, wanted, strict=True):
        _assert_scores_close(ours.prompt_logprobs, theirs.prompt_logprobs)
        pairs += zip(ours.outputs, theirs.outputs, strict=True)
    assert_seldom_part(pairs)
    for ours, theirs in pairs:
        _assert_scores_close(ours.logprobs, theirs.logprobs, _agreed(ours, theirs))
