"""Tokenizer, chat template, incremental text and stop strings."""
