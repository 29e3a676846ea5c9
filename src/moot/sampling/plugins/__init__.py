"""Users' logits processors: vLLM's two interfaces outside, and one inside."""
