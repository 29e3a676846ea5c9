"""The shapes in which callers give prompts, turned into the engine's requests."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from os import PathLike
from typing import Any, TypeAlias

from moot.core.errors import InputError
from moot.core.request import Request
from moot.core.sampling_params import BeamSearchParams, SamplingParams
from moot.text.tokenizer import Tokenizer

Prompt: TypeAlias = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a dictionary with `prompt` or `prompt_token_ids` and perhaps `prompt_embeddings`."""
Conversation: TypeAlias = Sequence[Mapping[str, Any]]

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "prompt_embeddings")


def prompt_list(prompts: Prompt | Iterable[Prompt]) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed


def conversation_list(messages: Conversation | Sequence[Conversation]) -> list[Any]:
    if not isinstance(messages, list | tuple):
        raise InputError(f"messages must be a list, not {type(messages).__name__}")
    return list(messages) if messages and isinstance(messages[0], list | tuple) else [messages]


def one_each(given: Any, count: int, name: str) -> Sequence[Any]:
    """A value for each of `count` prompts, from one value or a list."""
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise InputError(f"there are {count} prompts but {len(given)} {name}")
    return given


class RequestMaker:
    """Makes the requests of one call. An adapter that several of them name is read once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tables: dict[object, Any] = {}

    def make(
        self, prompt: Prompt, params: SamplingParams, embeddings: Any, beam: BeamSearchParams | None = None
    ) -> Request:
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        elif isinstance(prompt, list | tuple):
            prompt = {"prompt_token_ids": prompt}
        elif not isinstance(prompt, Mapping):
            raise InputError(f"a prompt is text, token ids or a dictionary, not {type(prompt).__name__}")
        if unknown := [key for key in prompt if key not in _PROMPT_KEYS]:
            raise InputError(
                f"a prompt's {unknown[0]!r} is not supported; the keys are {', '.join(_PROMPT_KEYS)}"
            )
        text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        if ids is None and text is None:
            raise InputError("a prompt needs `prompt` or `prompt_token_ids`")
        tokens = self._tokenizer.encode(prompt["prompt"]) if ids is None else token_ids(ids)
        table = self._table(prompt.get("prompt_embeddings", embeddings))
        return Request(secrets.token_hex(12), tokens, params, text, beam=beam, prompt_embeddings=table)

    def _table(self, source: Any) -> Any:
        if source is None:
            return None
        from moot.models.prompt_tuning import load_prompt_embeddings

        key = source if isinstance(source, str | PathLike) else id(source)
        if key not in self._tables:
            self._tables[key] = load_prompt_embeddings(source)
        return self._tables[key]


def token_ids(given: Any) -> list[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(ids, list | tuple) or not all(isinstance(token, int | Integral) for token in ids):
        raise InputError("a prompt's token ids must be a list of integers")
    return [int(token) for token in ids]
