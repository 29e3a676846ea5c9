"""Look for input on which the answer parser or a file reader takes time that grows faster than its size.

    python benchmarks/reader_scaling.py [--patterns 300] [--size 20000]

Each input is a short random pattern repeated to one size and to four times that. Exits 1 on a finding.
"""

import argparse
import random
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from moot.answers import extract_answer, quick_verdict
from moot.core.errors import InputError
from moot.evaluation.questions import QuestionFile
from moot.evaluation.run_file import RunFile, RunHeader

SIGNS = [*"{}[]()$*_^\\,;.:=-/\"'#%1a \t\n", "000", "9,", "½", "²", "√", "Aa. ", " is ", " and "]
MARKUP = [
    r"\boxed{",
    r"\boxed",
    r"\frac{",
    r"\text{",
    r"\[",
    r"\(",
    r"\sqrt",
    r"<think>",
    r"</think>",
    r"<answer>",
    r"Answer:",
    r"####",
    r"```",
    r"**",
]
ROWS = [
    '{"question":"q"}',
    '{"question":',
    "question,answer\n",
    '{"index":0,"question":"q","max_samples":1,"error":"e"}\n',
]
SLOWEST_SECONDS = 0.25
"""For an answer. Inside its fixed windows the parser may be quadratic, but must stay quick."""


def parse(text: str) -> None:
    quick_verdict(extract_answer(text), "1")
    quick_verdict(text[:2000], text[1:2001])
    quick_verdict(text, "1")


def read_questions(path: Path, start: str, text: str) -> None:
    path.write_text(start + text, encoding="utf-8")
    with suppress(InputError):
        sum(1 for _ in QuestionFile(path))


def read_run(path: Path, text: str) -> None:
    path.write_bytes(RunHeader(settings={}).encode() + text.encode())
    with suppress(InputError):
        sum(1 for _ in RunFile(path))


def seconds(reader, text: str) -> float:
    start = time.process_time()
    reader(text)
    return time.process_time() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patterns", type=int, default=300)
    parser.add_argument("--size", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator, findings = random.Random(arguments.seed), 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        readers = {
            "answer": parse,
            "JSON": partial(read_questions, folder / "q.json", "["),
            "CSV": partial(read_questions, folder / "q.csv", "question,answer\n"),
            "text": partial(read_questions, folder / "q.txt", ""),
            "run": partial(read_run, folder / "run.jsonl"),
        }
        singles = SIGNS + MARKUP + ROWS
        mixes = (
            "".join(generator.choices(singles, k=generator.randint(2, 4))) for _ in range(arguments.patterns)
        )
        for pattern in [*singles, *mixes]:
            head, tail = generator.choice(["", "Answer: ", "\\boxed{"]), generator.choice(["", "}", " 7."])
            texts = [
                head + pattern * (size // len(pattern)) + tail
                for size in (arguments.size, 4 * arguments.size)
            ]
            for label, reader in readers.items():
                if label not in ("answer", "run") and pattern.count("\n") * 8 > len(pattern) > 1:
                    continue  # Tens of thousands of tiny rows only take long.
                small, large = (seconds(reader, text) for text in texts)
                if large > 0.02 + 8 * small or (label == "answer" and small > SLOWEST_SECONDS):
                    findings += 1
                    print(f"{label}: {head!r} + {pattern!r}... + {tail!r}: {small:.3f} s, then {large:.3f} s")
    print(f"{findings} findings")
    return int(findings > 0)


if __name__ == "__main__":
    raise SystemExit(main())
