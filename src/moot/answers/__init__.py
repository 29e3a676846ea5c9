"""Find the final answer in a model's text, and tell whether two answers are the same."""

from moot.answers.compare import answer_key, match_choice, quick_verdict, same_answer
from moot.answers.extract import FoundAnswer, extract_answer, find_answer
from moot.answers.json_values import json_key

__all__ = [
    "FoundAnswer",
    "answer_key",
    "extract_answer",
    "find_answer",
    "json_key",
    "match_choice",
    "quick_verdict",
    "same_answer",
]
