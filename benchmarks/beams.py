"""The cost of a beam search against as many samples.

    python benchmarks/beams.py [--model MODEL] [--width 4] [--tokens 128] [--repeats 5]

Both sides ignore end tokens, so they take the same steps at the same width. They take turns, and the prompt
is in the cache for both: the ratio is of decoding alone, which is where they differ.
"""

import argparse
import json
import statistics
import time

from moot import LLM, BeamSearchParams, SamplingParams

QUESTION = "A train covers 180 km in two and a half hours. Explain, step by step, how to find its speed."


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--width", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    width, tokens = arguments.width, arguments.tokens

    llm = LLM(arguments.model, device=arguments.device, threads=arguments.threads, max_beam_width=width)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = llm.get_tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    def beams(seed):
        (output,) = llm.beam_search([prompt], BeamSearchParams(width, tokens, ignore_eos=True))
        return [beam.tokens[len(prompt) :] for beam in output.sequences]

    def samples(seed):
        params = SamplingParams(n=width, max_tokens=tokens, temperature=0.7, seed=seed, ignore_eos=True)
        return [sample.token_ids for sample in llm.generate([prompt], params)[0].outputs]

    seconds = {beams: [], samples: []}
    for seed in range(arguments.repeats + 1):
        for run in list(seconds)[:: 1 if seed % 2 else -1]:
            start = time.perf_counter()
            lengths = list(map(len, run(seed)))
            if seed:  # The first round fills the cache and records the steps.
                seconds[run].append(time.perf_counter() - start)
            if lengths != [tokens] * width:
                raise SystemExit(f"the {run.__name__} have {lengths} tokens instead of {tokens} each")
    ratios = [beam / sample for beam, sample in zip(seconds[beams], seconds[samples], strict=True)]
    result = {
        "model": arguments.model,
        "device": llm.engine.info.device,
        "width": width,
        "tokens": tokens,
        **{f"{run.__name__}_seconds": round(statistics.median(times), 3) for run, times in seconds.items()},
        "ratio": round(statistics.median(ratios), 3),
        "ratio_range": [round(min(ratios), 3), round(max(ratios), 3)],
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
