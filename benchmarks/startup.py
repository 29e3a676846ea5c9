"""From the start of a process to its first token, with and without compiled kernels, and its peak memory.

python -m benchmarks.startup [MODEL]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.cpu import MODEL

QUESTION = "What is 17 plus 26?"


def ask(model: str, cache: str) -> str:
    """`moot ask` with a budget of one token, so the time is an upper bound: it includes the exit."""
    command = [
        sys.executable,
        "-m",
        "moot",
        "ask",
        QUESTION,
        "--model",
        model,
        "--token-budget",
        "1",
        "--json",
    ]
    start = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | {"MOOT_CACHE_DIR": cache}, stdout=subprocess.PIPE)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=MODEL)
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as cache:
        for run in ("first run", "later run", "later run"):
            print(f"{run}: {ask(model, cache)}", flush=True)


if __name__ == "__main__":
    main()
