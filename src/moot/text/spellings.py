"""The ways in which tokens can write a word, so that all of them can be banned."""

import re
from bisect import bisect_left
from functools import lru_cache
from heapq import merge
from itertools import islice

from moot.text.pieces import Pieces

Spelling = tuple[int, ...]

TOKEN_BUDGET = 4096
"""Apart from the usual spellings and single tokens, one word's spellings hold at most this many tokens."""

# A run of letters and digits of a script with spaces, or else one character.
_UNIT = re.compile(rb"(?:[A-Za-z0-9]|[\xc3-\xdf][\x80-\xbf]?)+|[\xe0-\xf4][\x80-\xbf]*|.", re.DOTALL)


class Speller:
    """Spells a word every way that it can begin and, within `TOKEN_BUDGET`, every way that it can be split.

    The first token may hold space or punctuation before the word, and the last may hold some after it.
    A token that goes on with more letters belongs to another word, and is left alone.
    """

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._tokens = pieces.text_tokens
        self._sorted_tokens = sorted(self._tokens)
        self._endings: dict[bytes, list[int]] = {}  # What a token holds from a word boundary to its end.
        for piece, tokens in self._tokens.items():
            for unit in _UNIT.finditer(piece):
                self._endings.setdefault(piece[unit.start() :], []).extend(tokens)
        self._sorted_endings = sorted(self._endings)
        self._search = lru_cache(maxsize=512)(self._all_spellings)

    def spellings(self, word: bytes, usual: list[list[int]]) -> list[list[int]]:
        """`usual` are the tokenizer's own spellings, which also cover special tokens and normalized text."""
        found = dict.fromkeys([*map(tuple, usual), *self._search(word)])
        return [list(spelling) for spelling in found if spelling]

    def _all_spellings(self, word: bytes) -> list[Spelling]:
        whole = [(t,) for key in _closing(self._sorted_endings, word, 0) for t in self._endings[key]]
        cuts = range(1, min(len(word), self._pieces.longest + 1))
        heads = [(token, cut) for cut in reversed(cuts) for token in self._endings.get(word[:cut], ())]
        tails = self._splits(word)
        natural = {cut: self._natural(word[cut:]) for _, cut in heads}
        plain = self._natural(word)
        likely = [plain, *((token, *natural[cut]) for token, cut in heads if natural[cut])]
        others = merge(*(map((token,).__add__, tails[cut]) for token, cut in heads), key=len)
        found: dict[Spelling, None] = dict.fromkeys(whole)
        left = TOKEN_BUDGET
        for spelling in [*likely, *islice(others, TOKEN_BUDGET)]:
            if spelling not in found and len(spelling) <= left:
                found[spelling] = None
                left -= len(spelling)
        return list(found)

    def _natural(self, text: bytes) -> Spelling:
        tokens = self._pieces.spell(text)
        return tuple(tokens) if sum(len(self._pieces[token]) for token in tokens) == len(text) else ()

    def _splits(self, word: bytes) -> list[list[Spelling]]:
        """For each position, the shortest ways to write the rest of the word."""
        keep = max(1, 8 * TOKEN_BUDGET // max(1, len(word)) ** 2)
        tails: list[list[Spelling]] = [[] for _ in word]
        for at in reversed(range(1, len(word))):
            fits_one = len(word) - at <= self._pieces.longest
            last = _closing(self._sorted_tokens, word, at) if fits_one else []
            longer = [
                map((token,).__add__, tails[end])
                for end in range(at + 1, min(len(word), at + self._pieces.longest + 1))
                for token in self._tokens.get(word[at:end], ())
            ]
            single = [(token,) for piece in last for token in self._tokens[piece]]
            tails[at] = list(islice(merge(single, *longer, key=len), keep))
        return tails


def _closing(keys: list[bytes], word: bytes, at: int) -> list[bytes]:
    """The keys that begin with `word[at:]` and do not run on into a longer word."""
    rest, last = word[at:], word[-4:]
    found = []
    for index in range(bisect_left(keys, rest), len(keys)):
        key = keys[index]
        if not key.startswith(rest):
            break
        if any(unit.end() == len(last) for unit in _UNIT.finditer(last + key[len(rest) : len(rest) + 1])):
            found.append(key)
    return found
