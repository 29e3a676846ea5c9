"""Masks, bias and penalties in mixed batches, against vLLM's formulas; and the slots that hold them."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moot import SamplingParams
from moot.kernels.records import NO_TOKEN, RowMode, Stage
from moot.logits_processors import NO_LOGPROBS, SamplingStates
from tests.sampling.harness import Bench, backend, expected_token, process, tensor
from tests.sampling.random_samples import random_sample

seeds = st.integers(0, 2**31)
vocabs = st.sampled_from([8, 17, 32, 33, 100, 331])
backends = pytest.mark.parametrize("name", ["cpu", "reference"])


@backends
@given(vocabs, seeds)
def test_a_mixed_batch_follows_the_formulas(name, vocab, seed):
    rng, bench = np.random.default_rng(seed), Bench(vocab, ops=backend(name))
    for _ in range(2):  # The second time, every slot has had another sample.
        slots, samples = rng.permutation(8), [random_sample(rng, vocab) for _ in range(8)]
        grammars = [rng.choice(vocab, vocab) if rng.random() < 0.3 else None for _ in slots]
        modes = [RowMode.DRAW if grammar is None else RowMode.DRAW_MASKED for grammar in grammars]
        logits = rng.normal(0, 3, (8, vocab)).astype(np.float32)
        for row, (slot, sample, grammar) in enumerate(zip(slots, samples, grammars, strict=True)):
            bench.admit(slot, *sample)
            bench.allow(row, () if grammar is None else grammar)
        expected = [process(row, *s, g) for row, s, g in zip(logits, samples, grammars, strict=True)]
        np.testing.assert_allclose(bench.processed(logits, slots, modes), expected, rtol=1e-5, atol=1e-4)
        assert bench.step(logits, slots, modes=modes) == [
            expected_token(row, s.params, s.params.seed, len(s.prompt) + len(s.output))
            for row, s in zip(expected, samples, strict=True)
        ]


@settings(max_examples=15)
@given(vocabs, seeds)
def test_a_row_is_the_same_alone_and_stage_by_stage(vocab, seed):
    rng = np.random.default_rng(seed)
    samples, logits = [random_sample(rng, vocab) for _ in range(8)], rng.normal(0, 3, (8, vocab))
    crowd, alone = Bench(vocab, ops=backend(threads=2)), []
    for slot, sample in enumerate(samples):
        crowd.admit(slot, *sample)
        single = Bench(vocab)
        single.admit(3, *sample)
        alone += single.step(logits[slot : slot + 1], [3])
    assert crowd.step(logits, range(8)) == alone
    staged, (batch, _) = tensor(logits), crowd.batch(range(8))
    for stage in Stage:
        tokens = crowd.ops.sample(staged, crowd.sampler.tables(), batch, stage)
    assert tokens.tolist() == alone


@backends
def test_the_order_worked_out_on_paper(name):
    params = SamplingParams(
        logit_bias={0: 3, 1: -3, 3: 50},
        repetition_penalty=2,
        frequency_penalty=0.5,
        presence_penalty=0.25,
        temperature=0.5,
        allowed_token_ids=[0, 1, 2, 4, 5],
    )
    bench = Bench(6, ops=backend(name))
    bench.admit(0, params, prompt=[NO_TOKEN, 4, 4], output=[0, 0, 1])
    expected = [(2 / 2 - 1 - 0.25) * 2, (-2 * 2 - 0.5 - 0.25) * 2, 2, -math.inf, 1, 2]
    assert bench.processed([[-1, 1, 1, 1, 1, 1]], [0]).tolist() == [expected]


@backends
@pytest.mark.parametrize(
    ("output", "masked"), [([], {7}), ([4], {7}), ([3, 4], {5, 7}), ([3, 3], {3, 7}), ([3, 4, 0], {7})]
)
def test_a_bad_word_begins_in_the_output(name, output, masked):
    bench = Bench(9, ops=backend(name))
    bench.admit(0, SamplingParams(), [3, 3], output, banned=[[3, 4, 5], [7], [3, 3, 3], [8, 99]])
    assert set(np.isinf(bench.processed(np.zeros((1, 9)), [0])[0]).nonzero()[0]) == masked


def test_a_long_list_of_bad_words_keeps_the_other_slots():
    bench = Bench(3000)
    bench.admit(0, SamplingParams(temperature=0), banned=[[0]])
    layout = bench.sampler.layout
    bench.admit(1, SamplingParams(temperature=0), banned=[[token] for token in range(2999)])
    assert bench.sampler.layout != layout
    assert bench.step(np.zeros((2, 3000)), [0, 1]) == [1, 2999]


@backends
@pytest.mark.parametrize(
    ("settings", "token"),
    [
        ({"logit_bias": {3: 1e300}}, 3),
        ({"logit_bias": {3: 1e300}, "allowed_token_ids": [4]}, 4),
        ({"logit_bias": {4: -1e300}, "allowed_token_ids": [4]}, 4),
        ({"logit_bias": {4: -1e300}, "allowed_token_ids": [4], "temperature": 0.01}, 4),
        ({"repetition_penalty": 1e-300, "allowed_token_ids": [0, 1]}, 1),
        ({"repetition_penalty": 1e300, "allowed_token_ids": [0]}, 0),
        ({"allowed_token_ids": [3, 3, 3]}, 3),
        ({"allowed_token_ids": [2], "min_tokens": 1}, NO_TOKEN),
    ],
)
def test_extreme_rules_make_no_nan(name, settings, token):
    bench = Bench(5, ops=backend(name))
    bench.admit(0, SamplingParams(**settings), prompt=[0, 1, 2])
    assert bench.step([[-1, 1, 0, 0, 0]], [0]) == [token]


@backends
def test_raw_logits_have_the_grammar_only_and_a_given_row_is_not_drawn(name):
    bench, raw = Bench(4, ops=backend(name)), torch.empty(2, 4)
    bench.admit(0, SamplingParams(temperature=0.5, logit_bias={1: 99}), prompt=[0, 3])
    bench.allow(1, [1, 2])
    assert bench.step([[1, 2, 3, 4]] * 2, [0, 0], [1, 2], [RowMode.GIVEN, RowMode.DRAW_MASKED], raw) == [3, 1]
    assert raw.tolist() == [[1, 2, 3, 4], [-math.inf, 2, 3, -math.inf]]
    assert bench.sampler.history.np[0, :3].tolist() == [0, 3, 1]


def test_states_say_what_a_batch_needs():
    states = SamplingStates(6, 100)
    settings = [{}, {"min_p": 0.1}, {"top_k": 5, "logprobs": 0}, {"top_p": 0.5, "logprobs": -1}]
    for slot, each in enumerate([*settings, {"top_k": 100, "logprobs": 7, "seed": 2**64 - 2}]):
        states.add_request(slot, SamplingParams(**each))
    states.apply_staged_writes()

    def needs(*slots):
        asks = states.do_min_p, states.do_top_k, states.do_top_p, states.max_num_logprobs
        return tuple(ask(np.array(slots, np.int32)) for ask in asks)

    assert needs() == needs(0) == needs(5) == (False, False, False, NO_LOGPROBS)
    assert needs(0, 1) == (True, False, False, NO_LOGPROBS)
    assert needs(2, 0) == (False, True, False, 0)
    assert needs(3, 4) == (False, False, True, 100)
    assert needs(4) == (False, False, False, 7)
    assert states.top_k.gpu.tolist() == [100, 100, 5, 100, 100, 100]
    assert states.seeds.np[4] == -2 and len(set(states.seeds.np)) == 6
    for slot in range(5):
        states.add_request(slot, SamplingParams())
    assert needs(*range(6)) == (False, False, False, NO_LOGPROBS)
