"""The tolerance of the engine's suite on a GPU lets rounding through, and not a fault."""

import pytest
import torch

from tests.engine.test_same_text import crowd
from tests.engines import open_engine, run
from tests.tolerance import assert_close


def outputs(model, noise=0.0, skipped_copies=False):
    engine, generator = open_engine(model), torch.Generator().manual_seed(0)
    ops, logits = engine.runner.ops, engine.runner.ops.logits

    def noisy(*args):
        exact = logits(*args)
        return exact.add_(noise * torch.randn(exact.shape, generator=generator))

    ops.logits, ops.replay = noisy, lambda key, launch: launch()
    if skipped_copies:
        ops.copy_pages = lambda cache, copies: [cache[:, target].zero_() for _, target in copies]
    return run(engine, *crowd(1))


def test_rounding_passes_and_faults_do_not(tiny_model):
    exact = outputs(tiny_model)
    assert_close(outputs(tiny_model, noise=0.003), exact)
    for fault in ({"noise": 0.1}, {"skipped_copies": True}):
        with pytest.raises(AssertionError):
            assert_close(outputs(tiny_model, **fault), exact)
