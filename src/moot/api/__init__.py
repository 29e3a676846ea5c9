"""`LLM` and its async twin."""
