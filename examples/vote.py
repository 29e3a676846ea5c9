"""Vote on a question under a token budget, and show the tally as it changes.

python examples/vote.py [MODEL]
"""

import sys

from moot import LLM

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTION = "A baker fills 7 trays with 12 rolls each and sells 30 rolls. How many rolls are left?"

shown = {}


def show(vote):
    if vote.votes != shown:
        shown.update(vote.votes)
        print(f"after {vote.tokens_used} tokens: {vote.votes}")


with LLM(MODEL) as llm:
    result = llm.vote(QUESTION, token_budget=1000, seed=0, on_progress=show)

print(f"answer: {result.answer} ({result.stop_reason}, {len(result.samples)} samples)")
