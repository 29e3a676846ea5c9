"""Which tokens can be drawn, and how often."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from moot import SamplingParams
from moot.kernels.noise import waits
from moot.kernels.records import NO_TOKEN
from moot.kernels.reference.sampling import kept_tokens
from tests.sampling.harness import Bench, backend, distribution, draws, process, tensor

SIGNIFICANCE = 1e-4
seeds = st.integers(0, 2**31)
backends = pytest.mark.parametrize("name", ["cpu", "reference"])


@given(
    vocab=st.sampled_from([1, 2, 7, 15, 16, 17, 31, 33, 64, 97]),
    levels=st.sampled_from([1, 2, 5, 1000]),
    top_k=st.integers(-1, 100),
    top_p=st.sampled_from([1, 0.9731, 0.8137, 0.5113, 0.2371, 1e-4]),
    min_p=st.sampled_from([0, 0, 0.41, 0.77, 1]),
    seed=seeds,
)
def test_the_kept_set_is_exact_with_ties(vocab, levels, top_k, top_p, min_p, seed):
    # Logits this close are each drawn a dozen times or more, so the tokens drawn are the tokens kept.
    rng = np.random.default_rng(seed)
    row = (rng.integers(levels, size=vocab) / levels).astype(np.float32)
    row[1:][rng.random(vocab - 1) < 0.2] = -math.inf
    params = SamplingParams(top_k=top_k, top_p=top_p, min_p=min_p, seed=seed)
    processed = process(row, params)
    by_sorting = kept_tokens(tensor(processed), top_k if 0 < top_k < vocab else vocab, top_p).numpy()
    assert np.array_equal(by_sorting, distribution(processed, params) > 0)
    assert set(draws(row, params, 3000)) == set(by_sorting.nonzero()[0])


@pytest.mark.parametrize(
    ("probabilities", "settings", "kept"),
    [
        ([0.5, 0.3, 0.15, 0.05], {"top_p": 0.49}, {0}),
        ([0.5, 0.3, 0.15, 0.05], {"top_p": 0.51}, {0, 1}),
        ([0.5, 0.3, 0.15, 0.05], {"top_p": 0.6, "top_k": 2}, {0}),  # Of the mass that top-k leaves.
        ([0.5, 0.3, 0.15, 0.05], {"top_p": 0.6, "min_p": 0.5}, {0}),  # Of the mass that min-p leaves.
        ([0.5, 0.3, 0.15, 0.05], {"min_p": 0.5, "temperature": 2}, {0, 1, 2}),  # After temperature.
        ([0.5, 0.3, 0.15, 0.05], {"top_p": 0.6, "temperature": 0.5}, {0}),
        ([0.2, 0.4, 0.2, 0.2], {"top_k": 2}, {0, 1, 2, 3}),
        ([0.1, 0.4, 0.1, 0.4], {"top_k": 1}, {1, 3}),
        ([0.1, 0.4, 0.1, 0.4], {"top_p": 1e-4}, {1, 3}),
        ([0.1, 0.4, 0.1, 0.4], {"min_p": 1}, {1, 3}),
        ([0.1, 0.4, 0.1, 0.4], {"temperature": 0}, {1}),
        ([0.25] * 4, {"top_k": 10**12}, {0, 1, 2, 3}),
    ],
)
@backends
def test_kept_sets_worked_out_on_paper(name, probabilities, settings, kept):
    assert set(draws(np.log(probabilities), SamplingParams(**settings), 150, backend(name))) == kept


@pytest.mark.parametrize("vocab", [1025, 49_152, 152_064])
@pytest.mark.parametrize("spread", [0.01, 1, 6])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.9), (0, 0.02), (50, 1), (1000, 0.5)])
def test_real_sizes_draw_the_sorted_winner(vocab, spread, top_k, top_p):
    # Rounded to bfloat16, as a model's logits are on a GPU, thousands of them tie.
    row = (torch.randn(vocab, generator=torch.Generator().manual_seed(vocab)) * spread).bfloat16().float()
    weights = np.exp(row.double().numpy()) * kept_tokens(row, top_k or vocab, top_p).numpy()
    expected = [(weights / waits(5, position, np.arange(vocab))).argmax() for position in range(1, 9)]
    assert draws(row, SamplingParams(top_k=top_k, top_p=top_p, seed=5), 8).tolist() == expected


def across_seeds(row, params, all_seeds, position=1):
    count = len(all_seeds)
    bench = Bench(len(row), count, position + 1)
    bench.admit(0, params)
    states = bench.sampler.states
    for table in (states.temperature, states.top_k, states.top_p, states.min_p):
        table.np[:] = table.np[0]
    states.seeds.np[:] = all_seeds
    bench.sampler.tables().penalties[:, 0] = 1
    return np.array(bench.step(np.tile(row, (count, 1)), range(count), [position] * count))


def assert_follows(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    expected = probabilities * len(tokens)
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    pooled = [[*side[common], *[side[rare].sum()] * int(rare.any())] for side in (counts, expected)]
    assert stats.chisquare(*pooled).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 2},
        {"top_k": 9},
        {"top_p": 0.8},
        {"top_p": 0.3, "temperature": 2},
        {"min_p": 0.05},
        {"temperature": 1.4, "min_p": 0.01, "top_k": 40, "top_p": 0.9},
    ],
)
def test_draws_follow_the_distribution(settings):
    row, params = np.random.default_rng(0).normal(0, 1.5, 101), SamplingParams(seed=3, **settings)
    probabilities = distribution(process(row, params), params)
    assert_follows(draws(row, params, 40_000), probabilities)
    assert_follows(across_seeds(row, params, np.arange(10_000)), probabilities)


def test_a_long_tail_gets_its_share():
    row = np.zeros(4099)
    row[0] = math.log(9 * 4098)
    tokens = draws(row, SamplingParams(seed=1), 6000)
    assert stats.binomtest(int((tokens > 0).sum()), 6000, 0.1).pvalue > SIGNIFICANCE
    assert stats.kstest(tokens[tokens > 0] / 4099, "uniform").pvalue > SIGNIFICANCE


@pytest.mark.parametrize("lag", [1, 2, 64])
def test_positions_are_independent(lag):
    tokens = draws(np.zeros(8), SamplingParams(seed=0), 40_000)
    assert_follows(tokens[:-lag] * 8 + tokens[lag:], np.full(64, 1 / 64))


@pytest.mark.parametrize(("gap", "shift"), [(1, 0), (1, 1), (-1, 1), (2**32, 0), (-(2**63), 0)])
def test_seeds_are_independent(gap, shift):
    """Also when one is a position behind, which a sum of seed and position would confuse."""
    row, params, base = np.zeros(8), SamplingParams(), np.arange(10_000) * 2
    first, second = across_seeds(row, params, base), across_seeds(row, params, base + gap, 1 + shift)
    assert_follows(first * 8 + second, np.full(64, 1 / 64))


@pytest.mark.parametrize("gap", [1, 2, 16, 256, 1024])
def test_neighbouring_tokens_have_independent_noise(gap):
    """Noise that two tokens share would keep each one's margin right, and bend a race among several."""
    row, racers = np.full(3 * gap + 1, -math.inf), np.arange(4) * gap
    row[racers] = np.log([0.1, 0.2, 0.3, 0.4])
    assert_follows(draws(row, SamplingParams(seed=9), 5000), np.exp(row) / np.exp(row).sum())
    noise = np.array([waits(seed, 1, racers[:2]) for seed in range(3000)])
    cells = (np.exp(-noise) * 6).astype(int)
    assert_follows(cells[:, 0] * 6 + cells[:, 1], np.full(36, 1 / 36))


@backends
@pytest.mark.filterwarnings("ignore:temperature")
@pytest.mark.parametrize("scale", [1, 1e4, 1e30])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e-4},
        {"temperature": 1e-300},
        {"top_p": 1e-4},
        {"top_p": 1e-300},
        {"temperature": 1e-4, "top_p": 1e-4, "min_p": 1e-300, "top_k": 3},
        {"temperature": 2, "top_k": 1},
    ],
)
def test_extreme_settings_give_the_best_token(name, scale, settings):
    row = np.random.default_rng(0).permutation(37) * scale
    assert set(draws(row, SamplingParams(**settings), 20, backend(name))) == {row.argmax()}


@backends
@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 5, "top_p": 0.5, "min_p": 0.1}])
@pytest.mark.parametrize("place", [0, 16, 36])
def test_rows_that_are_not_finite(name, settings, place):
    rows = np.zeros((4, 37))
    rows[0, place], rows[1, place], rows[2:] = math.nan, math.inf, -math.inf
    rows[3, place] = -3e38
    bench = Bench(37, ops=backend(name))
    for slot in range(4):
        bench.admit(slot, SamplingParams(**settings))
    assert bench.step(rows, range(4)) == [NO_TOKEN, place, NO_TOKEN, place]


@backends
@given(st.sampled_from([1, 5, 16, 33, 1024, 2051]), st.integers(0, 40), st.sampled_from([3, 10**6]), seeds)
def test_scores(name, vocab, count, levels, seed):
    rng, count = np.random.default_rng(seed), min(count, vocab)
    rows = (rng.integers(levels, size=(3, vocab)) / levels * 30 - 100).astype(np.float32)
    rows[1, 1::2] = -math.inf
    chosen = rng.integers(vocab, size=3) // 2 * 2
    scores = backend(name).score(tensor(rows), torch.tensor(chosen, dtype=torch.int32), count)
    for row, token, logprob, rank, top_ids, top_logprobs in zip(rows, chosen, *scores, strict=True):
        logprobs = row - np.logaddexp.reduce(row.astype(np.float64))
        order = sorted(range(vocab), key=lambda t: (-row[t], t))[:count]
        assert (rank, top_ids.tolist()) == ((row >= row[token]).sum(), order)
        np.testing.assert_allclose([logprob, *top_logprobs], logprobs[[token, *order]], atol=3e-5)
