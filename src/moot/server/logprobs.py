"""Log-probabilities in the shapes of the two routes."""

from codecs import getincrementaldecoder
from collections.abc import Sequence

from moot.core.outputs import PositionLogprobs
from moot.server.transport import Json
from moot.text.tokenizer import Tokenizer

FLOOR = -9999.0
"""JSON has no minus infinity."""

Positions = Sequence[PositionLogprobs | None]


class LogprobWriter:
    """Writes one choice's log-probabilities, a chunk at a time."""

    def __init__(self, tokenizer: Tokenizer, as_ids: bool) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids
        self._decoder = getincrementaldecoder("utf-8")("replace")
        self.offset = 0
        """Where in the choice's text the next token starts."""

    def for_chat(self, token_ids: Sequence[int], positions: Sequence[PositionLogprobs], top: int) -> Json:
        content = []
        for token, position in zip(token_ids, positions, strict=True):
            best = [self._entry(other, position) for other in _most_likely_first(position)[:top]]
            content.append(self._entry(token, position) | {"top_logprobs": best})
        return {"content": content}

    def for_completion(self, token_ids: Sequence[int], positions: Positions, skip_special: bool) -> Json:
        skipped = self._tokenizer.pieces.special_ids if skip_special else ()
        written: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, position in zip(token_ids, positions, strict=True):
            written["tokens"].append(self._name(token))
            written["token_logprobs"].append(position and max(position[token].logprob, FLOOR))
            written["top_logprobs"].append(position and self._by_name(position))
            written["text_offset"].append(self.offset)
            if token not in skipped:
                self.offset += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
        return written

    def for_prompt(self, positions: Positions) -> list[Json | None]:
        """vLLM's `prompt_logprobs`."""
        return [None if position is None else self._by_id(position) for position in positions]

    def _entry(self, token: int, position: PositionLogprobs) -> Json:
        return {
            "token": f"token_id:{token}" if self._as_ids else self._tokenizer.token_text(token),
            "logprob": max(position[token].logprob, FLOOR),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }

    def _by_name(self, position: PositionLogprobs) -> Json:
        named: Json = {}
        for token in _most_likely_first(position):
            named.setdefault(self._name(token), max(position[token].logprob, FLOOR))
        return named

    def _by_id(self, position: PositionLogprobs) -> Json:
        return {
            str(token): {
                "logprob": max(entry.logprob, FLOOR),
                "rank": entry.rank,
                "decoded_token": self._tokenizer.token_text(token),
            }
            for token, entry in position.items()
        }

    def _name(self, token: int) -> str:
        """Part of a character is spelt out in bytes, as OpenAI does, so that two parts are two keys."""
        data = self._tokenizer.token_bytes(token)
        if self._as_ids or not data:
            return f"token_id:{token}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _most_likely_first(position: PositionLogprobs) -> list[int]:
    return sorted(position, key=lambda token: -position[token].logprob)
