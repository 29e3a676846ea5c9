"""A controller that makes a sample think again and then state its answer, reusing its cached tokens.

python examples/second_thoughts.py [MODEL]
"""

import sys

from moot import LLM
from moot.scaffolding import Controller, ScaffoldingLlm, TRTLLMWorker

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
DOUBT = "\nWait, let me check that."
CLOSE = "\nThe final answer is \\boxed{"


class SecondThoughts(Controller):
    def process(self, tasks):
        (task,) = tasks
        first = task.fresh(messages=[{"role": "user", "content": task.input_str}], max_tokens=100)
        yield [first]
        second = first.continued(DOUBT, min_tokens=8)
        yield [second]
        last = second.continued(CLOSE, stop="}", temperature=0, min_tokens=0, max_tokens=12)
        yield [last]
        task.output_str = f"{first.output_str}{DOUBT}{second.output_str}{CLOSE}{last.output_str}}}"


with (
    LLM(MODEL) as model,
    ScaffoldingLlm(SecondThoughts(), {"generation": TRTLLMWorker(model, seed=0)}) as llm,
):
    print(llm.generate("How many legs do 4 spiders have?").output.text)
