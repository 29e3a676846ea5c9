"""A controller that keeps three samples in flight, stops when two agree, and cancels the rest.

python examples/first_to_agree.py [MODEL]
"""

import sys

from moot.answers import extract_answer
from moot.scaffolding import (
    Branches,
    Controller,
    GenerationTokenCounter,
    NativeChatController,
    ScaffoldingLlm,
    TRTLLMWorker,
    with_task_collection,
)

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"


@with_task_collection("tokens", GenerationTokenCounter)
class FirstToAgree(Controller):
    def __init__(self, sampler, width=3, most=9):
        self.sampler, self.width, self.most = sampler, width, most

    def process(self, tasks):
        (task,) = tasks
        branches, started, answers = Branches(), 0, set()
        while branches or started < self.most:
            while len(branches) < self.width and started < self.most:
                sample = task.fresh()
                branches.start(self.sampler.process([sample]), label=sample)
                started += 1
            for branch in (yield from branches.wait_any()):
                task.result = branch.label.result
                answer = extract_answer(task.output_str)
                if answer is not None and answer in answers:
                    yield from branches.cancel()
                    return
                answers.add(answer)


controller = FirstToAgree(NativeChatController({"max_tokens": 120, "temperature": 0.7, "seed": 0}))
with (
    TRTLLMWorker.init_with_new_llm(MODEL) as worker,
    ScaffoldingLlm(controller, {"generation": worker}) as llm,
):
    llm.enable_output_task_collection()
    result = llm.generate("What is 14 times 3?")

print(result.output.text)
print(f"tokens: {result.task_collections['tokens'].generation_token_count}")
