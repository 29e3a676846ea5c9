"""Slot states, logits processors and the sampler."""

from moot.sampling.states import NO_LOGPROBS, SamplingStates

__all__ = ["NO_LOGPROBS", "SamplingStates"]
