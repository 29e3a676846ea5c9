"""Random settings, each of which is on in about half of the samples."""

from typing import NamedTuple

from moot import SamplingParams


class Sample(NamedTuple):
    params: SamplingParams
    prompt: list
    output: list
    banned: list


def random_sample(rng, vocab):
    def few(low, high):
        """From few ids, the last among them, so that histories repeat and words match."""
        return rng.choice([0, 1, 3, 4, vocab - 1], rng.integers(low, high)).tolist()

    settings = {
        "temperature": float(rng.choice([0, 0, 0.3, 1.7])),
        "top_k": int(rng.integers(1, vocab + 3)),
        "top_p": rng.uniform(0.05, 1),
        "min_p": rng.uniform(0, 0.3),
        "repetition_penalty": rng.uniform(0.5, 2),
        "frequency_penalty": rng.uniform(-2, 2),
        "presence_penalty": rng.uniform(-2, 2),
        "logit_bias": {int(token): rng.normal(0, 4) for token in rng.choice(vocab, 4)},
        "allowed_token_ids": [*rng.choice(vocab, vocab).tolist(), *few(0, 4)],
        "min_tokens": int(rng.integers(12)),
        "stop_token_ids": few(0, 3),
    }
    chosen = {name: value for name, value in settings.items() if rng.random() < 0.5}
    params = SamplingParams(seed=int(rng.integers(1, 2**63)), **chosen)
    return Sample(params, few(1, 6), few(0, 10), [few(1, 4) for _ in range(rng.integers(4))])
