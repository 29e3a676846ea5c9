import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
PRINTS = {
    "vote.py": ["answer: "],
    "generate.py": ["sample: ", "chat: ", "stream: ", "beam: 'The tide"],
    "first_to_agree.py": ["tokens: "],
    "second_thoughts.py": ["Wait, let me check", "\\boxed{"],
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs(path, tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(path), str(tiny_model)])
    runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    assert all(part in printed for part in PRINTS[path.name])
