"""vLLM's logits processor API, for both of its interfaces."""

from moot.logits_processors.builtin import (
    LogitBiasLogitsProcessor,
    MinPLogitsProcessor,
    MinTokensLogitsProcessor,
)
from moot.sampling.plugins.adapter import AdapterLogitsProcessor, RequestLogitsProcessor
from moot.sampling.plugins.interface import (
    AddedRequest,
    BatchUpdate,
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
    MoveDirectionality,
    MovedRequest,
    RemovedRequest,
    VllmConfig,
    process_dict_updates,
)
from moot.sampling.states import NO_LOGPROBS, SamplingStates

__all__ = [
    "NO_LOGPROBS",
    "AdapterLogitsProcessor",
    "AddedRequest",
    "BatchUpdate",
    "LogitBiasLogitsProcessor",
    "LogitsContext",
    "LogitsProcRequestState",
    "LogitsProcessor",
    "MinPLogitsProcessor",
    "MinTokensLogitsProcessor",
    "MoveDirectionality",
    "MovedRequest",
    "RemovedRequest",
    "RequestLogitsProcessor",
    "SamplingStates",
    "VllmConfig",
    "process_dict_updates",
]
