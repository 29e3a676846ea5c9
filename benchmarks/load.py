"""How the CPU engine holds up: Python's share of the time, a long queue, and a core that is taken.

python -m benchmarks.load gsm8k_test.jsonl
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks.cpu import MODEL, WORKLOADS, moot_seconds
from benchmarks.gsm8k import read_problems
from benchmarks.llama_cpp import Workload
from moot import LLM, AsyncLLM
from moot.engine.client import EngineClient
from moot.kernels.cpu.pool import Pool, Program

SHORT = {"solo": Workload(64, 1, 96), "vote": Workload(64, 32, 24)}


class Launch(NamedTuple):
    start: float
    seconds: float
    generated_before: int
    pool: Pool
    program: Program


@contextmanager
def launches(engine: EngineClient) -> Iterator[list[Launch]]:
    """Each run of native code. All other time is Python's, waits for its lock included."""
    seen, run = [], Pool.run

    def timed(pool: Pool, program: Program) -> None:
        generated, start = engine.stats().generated_tokens, time.perf_counter()
        run(pool, program)
        seen.append(Launch(start, time.perf_counter() - start, generated, pool, program))

    with mock.patch.object(Pool, "run", timed):
        yield seen


def python_share(llm: LLM, question: str) -> None:
    def vote() -> None:
        llm.vote(question, strategy="majority", max_samples=32, max_tokens=64, seed=0)

    for name, work in {"generate": lambda: moot_seconds(llm, WORKLOADS["vote"]), "vote": vote}.items():
        with launches(llm.engine) as seen:
            start = time.perf_counter()
            work()
            share = 1 - sum(launch.seconds for launch in seen) / (time.perf_counter() - start)
        print(json.dumps({"32 samples": name, "Python's share": round(share, 4)}), flush=True)


def core_taken(llm: LLM, repeats: int) -> None:
    for name, workload in SHORT.items():
        speeds = []
        for _ in range(repeats):
            alone = moot_seconds(llm, workload)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
                try:
                    speeds.append(alone / moot_seconds(llm, workload))
                finally:
                    spinner.kill()
        print(json.dumps({"a core taken": name, "speed": round(statistics.median(speeds), 2)}), flush=True)


async def queued(llm: AsyncLLM, questions: list[str], tokens: int) -> None:
    """Start every vote at once, and time `tokens` tokens once the batch is full."""

    async def until(generated: int) -> None:
        while llm.engine.stats().generated_tokens < generated:
            await asyncio.sleep(0.1)

    votes = [asyncio.create_task(llm.vote(question, max_tokens=64, seed=0)) for question in questions]
    await until(500)
    with launches(llm.engine) as seen:
        await until(500 + tokens)
    *whole, after = seen
    for vote in votes:
        vote.cancel()
    await asyncio.wait(votes)
    seconds, generated = after.start - whole[0].start, after.generated_before - whole[0].generated_before
    costs = {"ms a token": seconds, "of which Python": seconds - sum(launch.seconds for launch in whole)}
    costs = {name: round(1e3 * cost / generated, 3) for name, cost in costs.items()}
    print(json.dumps({"queued": len(questions), **costs}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", type=Path, help="GSM8K's test set, as JSON Lines")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--parts", nargs="+", choices=(parts := ["python", "core", "queue"]), default=parts)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=4000, help="to time for each length of the queue")
    args = parser.parse_args()
    questions = [problem.question for problem in read_problems(args.questions, 1000)]
    with LLM(args.model, device="cpu") as llm:
        llm.vote("What is 1 + 1?", max_tokens=4)
        if "python" in args.parts:
            python_share(llm, questions[0])
        if "core" in args.parts:
            core_taken(llm, args.repeats)
    for length in (100, 1000) * ("queue" in args.parts):
        with AsyncLLM(args.model, device="cpu", max_batch_size=32) as fresh:  # No prompt is cached.
            asyncio.run(queued(fresh, questions[:length], args.tokens))


if __name__ == "__main__":
    main()
