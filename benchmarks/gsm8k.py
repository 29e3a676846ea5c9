"""GSM8K's problems, from its JSON Lines file."""

import json
from itertools import islice
from pathlib import Path
from typing import NamedTuple


class Problem(NamedTuple):
    question: str
    solution: str

    @property
    def gold(self) -> str:
        return self.solution.rpartition("####")[2].strip()


def read_problems(path: Path, count: int) -> list[Problem]:
    with path.open(encoding="utf-8") as lines:
        return [Problem(row["question"], row["answer"]) for row in map(json.loads, islice(lines, count))]
