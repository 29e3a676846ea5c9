"""Slot states, logits processors and the sampler."""
