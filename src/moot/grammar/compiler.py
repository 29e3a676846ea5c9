"""Compiles grammars for one tokenizer, and remembers them."""

import json
import pickle
import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from moot.core.errors import InputError
from moot.text.tokenizer import Tokenizer

CACHED_GRAMMARS = 64
_LONGEST_MESSAGE = 400
_LONGEST_FORCED_RUN = 2048
_COMPILE_STACK_BYTES = 512 << 20
# The default limits on items fail, in mid-sample, an object with 500 optional properties.
_LIMITS = LLParserLimits(max_items_in_row=10_000, step_max_items=250_000, verbose_errors=False)
# Sets of tokens that a mask can allow at a stroke. llguidance's own suit plain JSON strings; ours suit
# patterns such as [\w ]{1,200}, whose masks would each walk the whole vocabulary.
_SLICES = [
    "[a-z]{1,10}",
    "[a-zA-Z]{1,10}",
    "[a-zA-Z ]{1,10}",
    "[a-zA-Z ]{1,20}",
    *LLTokenizer.general_slices(),
]
_stack_size_lock = threading.Lock()
_MESSAGE_NOISE = re.compile(
    r"^ *(\d+ \|.*|\^+)$|<backtrace>(?s:.*)|<non-verbose/>|^at 1\(8\): |failed to compile JSON schema: ",
    re.MULTILINE,
)
_PLAIN_WORDS = {
    "NoExtensionBias": "no token can come next",
    "Unimplemented keys": "unsupported JSON Schema keywords",
    "Enable 'coerce_one_of' option to approximate oneOf with anyOf": "Use anyOf, or a required const tag",
}
_SPECIAL_MARK = b"\xff"  # To llguidance, a token that starts with this byte is not text.


class Compiler:
    """Threads may share it. Those that want one grammar wait for one compile, and for no other."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.eos_token_ids = eos_token_ids
        self.control_ids = tokenizer.pieces.special_ids | eos_token_ids | frozenset(tokenizer.thinking or ())
        """The tokens that never count as text. A grammar allows one only by naming it."""
        self._compiled: OrderedDict[str, Future[LLMatcher]] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._vocabulary_lock = threading.Lock()

    def matcher(self, source: str) -> LLMatcher:
        """A matcher of its own for the caller, at the start of the Lark grammar `source`."""
        mine: Future[LLMatcher] = Future()
        with self._cache_lock:
            compiled = self._compiled.setdefault(source, mine)
            self._compiled.move_to_end(source)
            if len(self._compiled) > CACHED_GRAMMARS:
                self._compiled.popitem(last=False)
        if compiled is mine:
            _start_on_deep_stack(self._fulfil, mine, source)
        return compiled.result().deep_copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_compiler, (self._pickled_tokenizer, self.vocab_size, self.eos_token_ids)

    @cached_property
    def _pickled_tokenizer(self) -> bytes:
        return pickle.dumps(self.tokenizer)

    def _fulfil(self, compiled: Future[LLMatcher], source: str) -> None:
        try:
            compiled.set_result(self._compile(source))
        except BaseException as error:
            with self._cache_lock:
                self._compiled.pop(source, None)
            compiled.set_exception(error)

    def _compile(self, source: str) -> LLMatcher:
        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = LLTokenizer(TokenizerWrapper(_Vocabulary(self)), slices=_SLICES)
        grammar = json.dumps({"grammars": [{"lark_grammar": source}]})
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Some faults show only now, and copies inherit the lexer states it builds.
        if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
            raise InputError(f"the constraint cannot be enforced: {brief('; '.join(problems))}")
        return matcher


def brief(message: str) -> str:
    """An llguidance message as one short line."""
    message = " ".join(_MESSAGE_NOISE.sub("", message).split())
    for jargon, plain in _PLAIN_WORDS.items():
        message = message.replace(jargon, plain)
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} ... {message[-half:]}"


def _start_on_deep_stack(work: Callable[..., None], *arguments: Any) -> None:
    """llguidance recurses along a grammar's references, and overflowing a stack would kill the process.

    The stack is only address space until it is used.
    """
    with _stack_size_lock:
        usual = threading.stack_size(_COMPILE_STACK_BYTES)
        try:
            threading.Thread(target=work, args=arguments, name="moot-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)


@lru_cache(maxsize=4)
def _shared_compiler(pickled_tokenizer: bytes, vocab_size: int, eos_token_ids: frozenset[int]) -> Compiler:
    """Guides that arrive in a process one by one share a compiler there, and so its cache."""
    return Compiler(pickle.loads(pickled_tokenizer), vocab_size, eos_token_ids)


class _Vocabulary:
    """The tokenizer as llguidance wants it, with the same bytes that the output's text is made of.

    Its end token is an extra one past the model's last. `Guide` decides which real tokens may end a sample.
    """

    bos_token_id = None

    def __init__(self, compiler: Compiler) -> None:
        pieces, control_ids = compiler.tokenizer.pieces, compiler.control_ids
        self.eos_token_id = size = compiler.vocab_size
        self.tokens = [b"" if _SPECIAL_MARK in pieces[t] else pieces[t] for t in range(size)]
        self.tokens.append(_SPECIAL_MARK + b"<|moot end|>")
        for token in control_ids.intersection(range(size)):
            self.tokens[token] = _SPECIAL_MARK + (pieces[token] or b"<[%d]>" % token)
        unusable = control_ids | frozenset(range(size, pieces.vocab_size))
        # The same keys are forced in every sample.
        self._spell = lru_cache(maxsize=1024)(lambda data: pieces.spell(data, unusable))

    def __call__(self, data: bytes) -> list[int]:
        return self._spell(data[:_LONGEST_FORCED_RUN])  # The rest is forced next time.
