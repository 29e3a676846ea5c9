"""What comes back from the engine, in vLLM's shapes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import torch

FinishReason = Literal["stop", "length", "repetition", "abort", "error"]


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


PositionLogprobs = dict[int, Logprob]
"""The token at one position first, then the most likely tokens there."""


@dataclass(slots=True)
class CompletionOutput:
    """One sample. With `RequestOutputKind.DELTA`, the text and the lists hold only what is new."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[PositionLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    """The stop id or stop string that ended it, or the message when `finish_reason` is "error"."""
    confidences: list[float] | None = None
    generation_logits: "torch.Tensor | None" = None
    """[generated tokens, vocabulary], once the sample has finished."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class DebugOutput:
    hidden_states: "list[torch.Tensor]"
    """Of the first sample: the embeddings, then the output of each layer, each [tokens, hidden]."""
    first_nan_layer: int | None
    """The first layer whose output is not finite."""


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    context_logits: "torch.Tensor | None" = None
    """[prompt tokens, vocabulary]"""
    debug: DebugOutput | None = None

    @property
    def error(self) -> str | None:
        """Why the request failed, if it did."""
        return next((str(o.stop_reason) for o in self.outputs if o.finish_reason == "error"), None)


@dataclass(slots=True)
class BeamSearchSequence:
    """One beam. As in vLLM, `tokens` and `text` include the prompt."""

    tokens: list[int]
    text: str
    logprobs: list[PositionLogprobs]
    cum_logprob: float
    finish_reason: FinishReason | None
    stop_reason: int | str | None


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
