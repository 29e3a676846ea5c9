"""int8 against 16-bit weights: speed in alternating runs, and the KL divergence on real text.

python -m benchmarks.int8 gsm8k_test.jsonl
"""

import argparse
import statistics
from pathlib import Path

import torch

from benchmarks.cpu import MODEL, WORKLOADS, moot_seconds
from benchmarks.gsm8k import read_problems
from benchmarks.llama_cpp import Workload
from moot import LLM, SamplingParams


def logprobs(llm: LLM, texts: list[str]) -> torch.Tensor:
    outputs = llm.generate(texts, SamplingParams(max_tokens=1, return_context_logits=True), use_tqdm=False)
    return torch.cat([output.context_logits for output in outputs]).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", type=Path, help="JSON Lines with `question` and `answer` fields")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=["solo", "vote"])
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    engines = [
        LLM(args.model, device="cpu", quantization=q, gather_context_logits=True) for q in (None, "int8")
    ]
    for llm in engines:
        moot_seconds(llm, Workload(8, 2, 2))

    for name in args.workloads:
        workload = WORKLOADS[name]
        runs = [[moot_seconds(llm, workload) for llm in engines] for _ in range(args.repeats)]
        full, int8 = (
            workload.samples * workload.new_tokens / statistics.median(s) for s in zip(*runs, strict=True)
        )
        print(f"{name}: {full:.1f} to {int8:.1f} tokens/s, {int8 / full:.2f} times", flush=True)

    texts = ["\n".join(problem) for problem in read_problems(args.questions, 6)]
    exact, rounded = (logprobs(llm, texts) for llm in engines)
    print(f"mean KL over {len(exact)} tokens: {(exact.exp() * (exact - rounded)).sum(-1).mean():.4f}")


if __name__ == "__main__":
    main()
