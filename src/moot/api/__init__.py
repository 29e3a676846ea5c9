"""`LLM` and its async twin."""

from moot.api.async_llm import AsyncLLM
from moot.api.llm import LLM

__all__ = ["LLM", "AsyncLLM"]
