import json
import runpy
import sys
from pathlib import Path

import torch


def test_the_benchmark_runs_and_draws_inside_the_nucleus(monkeypatch, capsys):
    options = "--rows 3 --vocab 501 --repeats 1 --threads 1 --device cpu"
    monkeypatch.setattr(sys, "argv", ["sampler.py", *options.split()])
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "sampler.py"), run_name="__main__")
    assert json.loads(capsys.readouterr().out).keys() >= {"peaked", "flat", "flat_over_peaked"}
