"""Other engines' decode steps on random weights, for `benchmarks.gpu`."""

import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

SAMPLING = {"temperature": 0.9, "top_p": 0.9}
Generate = Callable[[list[int], int, int], None]
"""(prompt, samples, new tokens), returning once the tokens are on the host."""


def _transformers(folder: Path, longest: int) -> Generate:
    """With a static cache, `generate` compiles the decode step into CUDA graphs by itself."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(folder), dtype=torch.bfloat16
        ).eval()

    def generate(prompt: list[int], samples: int, new_tokens: int) -> None:
        ids = torch.tensor([prompt] * samples, device=model.device)
        out = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, do_sample=True, top_k=0,
            cache_implementation="static", **SAMPLING,
        ).cpu()  # fmt: skip
        assert out.shape == (samples, len(prompt) + new_tokens)

    return generate


def _vllm(folder: Path, longest: int) -> Generate:
    from vllm import LLM, SamplingParams

    llm = LLM(
        str(folder), load_format="dummy", skip_tokenizer_init=True, max_model_len=longest, max_num_seqs=64
    )

    def generate(prompt: list[int], samples: int, new_tokens: int) -> None:
        params = SamplingParams(
            n=samples, max_tokens=new_tokens, ignore_eos=True, detokenize=False, **SAMPLING
        )
        (output,) = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
        assert [len(sample.token_ids) for sample in output.outputs] == [new_tokens] * samples

    return generate


PEERS = {"transformers": _transformers, "vllm": _vllm}


def step_ms(
    peer: str, folder: Path, sample_counts: list[int], prompt: int, new_tokens: int, repeats: int
) -> list[float]:
    """For each count: a whole run less a run of one token, which is the prefill."""
    generate = PEERS[peer](folder, prompt + new_tokens)

    def seconds(samples: int, tokens: int) -> float:
        start = time.perf_counter()
        generate(random.choices(range(3, 300), k=prompt), samples, tokens)
        return time.perf_counter() - start

    steps = []
    for samples in sample_counts:
        # Two runs warm up: one to compile, and one to record graphs.
        whole, prefill = (
            [seconds(samples, tokens) for _ in range(2 + repeats)][2:] for tokens in (new_tokens, 1)
        )
        steps.append(1e3 * (statistics.median(whole) - statistics.median(prefill)) / (new_tokens - 1))
    return steps
