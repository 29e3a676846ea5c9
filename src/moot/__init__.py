"""Moot: sample many solutions, vote under a token budget, and stop when more samples are moot."""

from moot.core.build_config import BuildConfig
from moot.core.outputs import CompletionOutput, RequestOutput
from moot.core.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams
from moot.core.structured_params import GuidedDecodingParams, StructuredOutputsParams

__all__ = [
    "BeamSearchParams",
    "BuildConfig",
    "CompletionOutput",
    "GuidedDecodingParams",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]
