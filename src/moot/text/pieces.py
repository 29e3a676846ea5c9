"""The bytes that each token stands for."""

import re
from functools import cached_property
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SEPARATOR = "\x02"  # It merges with nothing, so the text after it is tokenized as mid-text.


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as U+0100 onward."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    return dict(enumerate((byte for byte in range(256) if byte not in printable), start=0x100))


_BYTE_OF_LETTER = _byte_level_alphabet()


class Pieces(dict[int, bytes]):
    """Token id to bytes. An entry is made when first asked for, so start-up pays for none."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.added_ids = frozenset(added)
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        self.vocab_size: int = max(backend.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)
        decoder = backend.decoder.__getstate__() if backend.decoder else b""
        self._byte_level = b'"ByteLevel"' in decoder
        self._byte_fallback = b'"ByteFallback"' in decoder
        self._anchor = (self._encode("a") or [0])[0]
        self._anchor_text = backend.decode([self._anchor], skip_special_tokens=False)
        dropped = self[self._anchor].startswith(b" ") and not self._anchor_text.startswith(" ")
        self.dummy_prefix = b" " if dropped else b""
        """The space that sentencepiece puts before a text, and takes away again."""

    def __missing__(self, token: int) -> bytes:
        name = self._backend.id_to_token(token) if 0 <= token < self.vocab_size else None
        if name is None:
            return b""
        piece = self[token] = self._bytes_of(token, name)
        return piece

    def _bytes_of(self, token: int, name: str) -> bytes:
        if self._byte_level:
            letters = name.translate(_BYTE_OF_LETTER)
            literal = token in self.added_ids or max(letters, default="") > "\xff"
            return name.encode() if literal else letters.encode("latin-1")
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        # After another token, because a decoder treats the start of a text differently.
        text = self._backend.decode([self._anchor, token], skip_special_tokens=False)
        return text.removeprefix(self._anchor_text).encode()

    @cached_property
    def text_tokens(self) -> dict[bytes, list[int]]:
        """The ordinary tokens by their bytes. With byte fallback, two tokens can have the same."""
        tokens: dict[bytes, list[int]] = {}
        for token in range(self.vocab_size):
            if token not in self.special_ids and (piece := self[token]):
                tokens.setdefault(piece, []).append(token)
        return tokens

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.text_tokens))

    def spell(self, data: bytes, avoid: frozenset[int] = frozenset()) -> list[int]:
        """Ordinary tokens that write exactly `data` in the middle of a text, or as much of it as can be.

        They are the tokenizer's own choice, unless that normalizes the text or finds a special token in it.
        """
        usual = self._encode(_SEPARATOR + data.decode(errors="ignore"))[len(self._encode(_SEPARATOR)) :]
        exact = b"".join([self[token] for token in usual]) == data
        if exact and self.special_ids.isdisjoint(usual) and avoid.isdisjoint(usual):
            return usual
        tokens: list[int] = []
        at = 0
        while at < len(data):
            ends = range(min(len(data), at + self.longest), at, -1)
            fitting = (t for end in ends for t in reversed(self.text_tokens.get(data[at:end], ())))
            token = next((t for t in fitting if t not in avoid), None)
            if token is None:
                break
            tokens.append(token)
            at += len(self[token])
        return tokens

    def _encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids
