import json
import sys

import pytest
import torch

from benchmarks import gpu, gpu_peers
from moot.kernels.cuda import draw
from tests.cuda import without_gpu


@pytest.mark.triton
def test_a_tiny_run_reports_every_target(monkeypatch, capsys):
    if not torch.cuda.is_available():  # The interpreter would be slow, and other tests check the kernels.
        monkeypatch.setattr(without_gpu, "_interpret", lambda *_, **__: None)
        monkeypatch.setattr(draw, "draw", lambda *args: args[-1].numpy().fill(5))
    monkeypatch.setattr(sys, "argv", ["gpu", "--tiny", "--models", "7B", "--peers"])
    gpu.main()
    _, *rows = map(json.loads, capsys.readouterr().out.splitlines())
    assert {row["target"] for row in rows if "met" in row} == {100, 6.3, 5.9, 0.03, 1.15}
    assert sum("cuBLAS" in row["name"] for row in rows) == 2


def test_transformers_generates_every_token(tmp_path):
    gpu.write_model(tmp_path, gpu.TINY_SHAPE)
    assert len(gpu_peers.step_ms("transformers", tmp_path, [2], 2, 3, 1)) == 1
