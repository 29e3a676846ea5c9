"""JSON generation against free generation, in tokens a second.

    python benchmarks/structured.py [--model MODEL] [--samples 32] [--repeats 3]

Each free sample is given exactly the length of a constrained one, so both sides write as many tokens and
their batches drain alike. Every finished output is validated with jsonschema.
"""

import argparse
import json
import statistics
import time

import jsonschema

from moot import LLM, SamplingParams, StructuredOutputsParams

TEXT = {"type": "string", "maxLength": 120}
WORD = {"type": "string", "maxLength": 24}
FLAG = {"type": "boolean"}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


PERSON = record(
    name=WORD,
    age={"type": "integer", "minimum": 0, "maximum": 120},
    story=TEXT,
    hobbies={"type": "array", "items": WORD, "maxItems": 3},
)
LONG_KEYS = record(
    customer_full_legal_name=WORD,
    customer_city_of_permanent_residence=WORD,
    number_of_orders_placed_in_the_last_twelve_months={"type": "integer", "minimum": 0, "maximum": 99},
    has_agreed_to_receive_marketing_messages=FLAG,
    preferred_method_of_contact_during_working_hours={"enum": ["email", "telephone", "letter"]},
)


def timed(llm, question, settings):
    """The samples, and the tokens a second at which they were written."""
    conversations = [[{"role": "user", "content": question}]] * len(settings)
    start = time.perf_counter()
    outputs = llm.chat(conversations, settings, use_tqdm=False)
    seconds = time.perf_counter() - start
    if failure := next((output.error for output in outputs if output.error), None):
        raise SystemExit(f"a request failed: {failure}")
    samples = [output.outputs[0] for output in outputs]
    return samples, sum(len(sample.token_ids) for sample in samples) / seconds


def compare(llm, question, schema, count, arguments):
    constraint = StructuredOutputsParams(json=schema)
    base = SamplingParams(temperature=0.7, top_p=0.95, max_tokens=arguments.max_tokens)
    # Compiles the grammar and the kernels, and leaves the prompt cached for both sides.
    timed(llm, question, [base.replace(structured_outputs=constraint, max_tokens=16, seed=0)] * count)
    json_rates, free_rates, valid = [], [], 0
    for repeat in range(arguments.repeats):
        seeded = [base.replace(seed=1 + repeat * count + index) for index in range(count)]
        samples, rate = timed(llm, question, [one.replace(structured_outputs=constraint) for one in seeded])
        json_rates.append(rate)
        for sample in samples:
            if sample.finish_reason == "stop":
                jsonschema.validate(json.loads(sample.text), schema)
                valid += 1
        free = [
            one.replace(max_tokens=len(sample.token_ids), ignore_eos=True)
            for one, sample in zip(seeded, samples, strict=True)
        ]
        free_rates.append(timed(llm, question, free)[1])
    ratios = [constrained / free for constrained, free in zip(json_rates, free_rates, strict=True)]
    return {
        "samples": count,
        "json_tokens_per_second": round(statistics.median(json_rates), 1),
        "free_tokens_per_second": round(statistics.median(free_rates), 1),
        "ratio": round(statistics.median(ratios), 3),
        "ratio_range": [round(min(ratios), 3), round(max(ratios), 3)],
        "finished_and_valid": valid,
        "cut_at_max_tokens": count * arguments.repeats - valid,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    workloads = {
        "batch": ("Invent a person, and describe them in JSON.", PERSON, arguments.samples),
        "long_keys": ("Invent a shop's customer, and describe them in JSON.", LONG_KEYS, 1),
    }
    with LLM(arguments.model, device=arguments.device) as llm:
        for name, workload in workloads.items():
            print(json.dumps({"workload": name, **compare(llm, *workload, arguments)}), flush=True)


if __name__ == "__main__":
    main()
