"""vLLM's logits processor API."""
