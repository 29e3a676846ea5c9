"""Sample, chat under a constraint, stream and search with beams.

python examples/generate.py [MODEL]
"""

import sys

from moot import LLM, BeamSearchParams, RequestOutputKind, SamplingParams, StructuredOutputsParams

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"

with LLM(MODEL, max_beam_width=3) as llm:
    # The three samples share one prefill.
    (output,) = llm.generate("A lighthouse keeper", SamplingParams(n=3, max_tokens=24, seed=0))
    for sample in output.outputs:
        print(f"sample: {sample.text!r}")

    yes_or_no = SamplingParams(
        temperature=0, structured_outputs=StructuredOutputsParams(choice=["yes", "no"])
    )
    (output,) = llm.chat([{"role": "user", "content": "Is the sea salty?"}], yes_or_no)
    print(f"chat: {output.outputs[0].text}")

    deltas = SamplingParams(temperature=0, output_kind=RequestOutputKind.DELTA)
    print("stream:", [output.outputs[0].text for output in llm.stream("One, two, three,", deltas)])

    (search,) = llm.beam_search("The tide", BeamSearchParams(beam_width=3, max_tokens=8))
    for beam in search.sequences:
        print(f"beam: {beam.text!r} ({beam.cum_logprob:.2f})")
