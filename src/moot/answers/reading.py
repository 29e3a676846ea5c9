"""Read an answer as a number, a list, words, JSON or a formula, each with a canonical key."""

import re
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Literal

from moot.answers.json_values import json_key
from moot.answers.notation import trimmed, undecorated
from moot.answers.quantities import name_unit, read_number, split_unit

MAX_ANSWER_LENGTH = 2000
_MAX_NESTING = 8

_OPTION = re.compile(r"(?:(?i:option|choice) \(?([A-Ja-j])\)?|\(? ?([A-Ja-j]) ?\))(?:[.:]?(?: (.*))?)")
_INITIAL = re.compile(r"([A-J])[.:] (.+)")
_ANOTHER_OPTION = re.compile(r"\([A-Ja-j]\)(?: |$)|^(?:and|or) [A-J]$|^[-+*/=^] ")
_FUNCTIONS = re.compile(r"(?<![\\a-zA-Z])((?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp)(?![a-zA-Z])")
_COMMAND = re.compile(r"\\(?:begin|end|operatorname|mathbb) ?\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(r"[^\W\d_]{4}|[^\W\d_]{2}(?: [^\W\d_]{2}| \d|'[a-z])|[^\x00-\x7f\u0370-\u03ff]")
_NAME = re.compile(r"(?:(?<=[a-zA-Z])\([-\d, ]+\)|[a-zA-Z\\ +,'{}()]|_\{?\w+)++|\\(?:max|min|sum|lim).*")
_CLOCK = re.compile(r"\d+(?::\d+)+|\d+(?:[-/.]\d+){2,}|\d+-\d+")
# "H2O" and "3 R 2" are not products, so their parts cannot change places.
_CODE = re.compile(r"(?<![_^])[A-Z] ?\d++(?! ?\^)")
_LIST_PIECE = re.compile(r"[(\[{]|[)\]}]|,(?: ?and )?| and | or ")
_BRACKETED = re.compile(r"(\\?\{|[(\[])(.*?)(\\?\}|[)\]])")


@dataclass(frozen=True)
class Reading:
    kind: Literal["number", "list", "words", "json", "formula"]
    value: str
    """Canonical text. A list's is its pair of brackets, which is empty for a bare list."""
    source: str = ""
    """LaTeX for the algebra, without the unit."""
    unit: str = ""
    nouns: frozenset[str] = frozenset()
    """What it counts, or a unit that is not known by name."""
    subject: str = ""
    """What the value is assigned to: the "x" of "x = 5"."""
    number: Fraction | None = None
    items: tuple["Reading", ...] = ()

    @property
    def ordered(self) -> bool:
        """Sets, and bare lists of mathematical values such as an equation's roots, have no order."""
        if self.value == "":
            return any(item.kind == "words" and len(item.value) > 1 for item in self.items)
        return self.value != "{}"

    @property
    def key(self) -> str:
        value = self.value
        if self.kind == "list":
            keys = [item.key for item in self.items]
            value = value[:1] + ",".join(keys if self.ordered else sorted(keys)) + value[1:]
        label = " ".join([self.unit, *sorted(self.nouns)]).strip()
        return (f"{self.subject}=" if self.subject else "") + value + (f" [{label}]" if label else "")


def read(answer: str) -> Reading:
    """Past `MAX_ANSWER_LENGTH`, an answer that is not JSON is only ever equal to the same text."""
    if len(answer) > MAX_ANSWER_LENGTH:
        return _read_json(answer) or Reading("words", " ".join(answer.split()))
    return _read_short(answer)


def has_words(text: str) -> bool:
    """Whether undecorated text is language rather than a formula."""
    return bool(_WORD.search(_COMMAND.sub("#", _FUNCTIONS.sub("#", text))))


@lru_cache(maxsize=8192)
def _read_short(answer: str) -> Reading:
    return _read_json(answer) or _read(undecorated(answer), _MAX_NESTING)


def _read_json(answer: str) -> Reading | None:
    answer = answer.strip()
    key = json_key(answer) if answer.startswith(("{", "[")) else None
    if key is None:
        return None
    if len(key) <= MAX_ANSWER_LENGTH and re.fullmatch(r"\[[-+\d.,e\[\]]+\]", key):
        return _read(key.replace(",", ", "), _MAX_NESTING)  # It may as well be an interval.
    return Reading("json", key)


def _read(text: str, depth: int) -> Reading:
    text = trimmed(text)
    if (number := read_number(text)) is not None:
        return _number(number)
    if (option := _OPTION.fullmatch(text)) and not _ANOTHER_OPTION.search(option[3] or ""):
        return Reading("words", (option[1] or option[2]).lower(), option[1] or option[2])
    if initial := _INITIAL.fullmatch(text):  # An option and its text, or a name such as "E. coli".
        return Reading("words", initial[1].lower(), unit=initial[2].casefold())
    if depth and (reading := _list(text, depth) or _assignment(text, depth)):
        return reading
    value, label = split_unit(text)
    unit, nouns = name_unit(label)
    if (number := read_number(value)) is not None:
        return replace(_number(number), unit=unit, nouns=nouns)
    if _CLOCK.fullmatch(value):
        return Reading("words", value, unit=unit, nouns=nouns)
    if has_words(value) or text.isalpha():
        spoken = re.sub(r"^the ", "", text.casefold().rstrip("!"))
        return Reading("words", spoken, text if text.isalpha() and len(text) <= 3 else "")
    value = _FUNCTIONS.sub(r"\\\1", value)
    return Reading("formula", _compact(value), "" if _CODE.search(value) else value, unit, nouns)


def _number(number: Fraction) -> Reading:
    source = (
        str(number) if number.denominator == 1 else rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
    )
    return Reading("number", str(number), source, number=number)


def _list(text: str, depth: int) -> Reading | None:
    brackets, pieces = "", _split(text)
    if pieces and len(pieces) == 1 and (match := _BRACKETED.fullmatch(text)):
        brackets, pieces = match[1][-1] + match[3][-1], _split(match[2])
        if pieces and len(pieces) == 1 and brackets in ("()", "{}"):
            return _read(pieces[0], depth - 1)
    elif _is_one_quantity(text):
        return None
    if not pieces or len(pieces) == 1 or not all(piece.strip() for piece in pieces):
        return None
    items = tuple(_read(piece, depth - 1) for piece in pieces)
    if not brackets:
        if any(item.kind == "words" for item in items) and re.search(" and | or ", text):
            if " or " in text or any(len(item.value) > 1 for item in items):
                return None
        elif any(re.search(r"[<>]|\\[lgn]e\b", item.source) for item in items):
            return None  # Between conditions, "and" and "or" differ.
    return Reading("list", brackets, text, items=items)


def _is_one_quantity(text: str) -> bool:
    """Whether its commas separate thousands, or they and its "and" belong to a number in words."""
    value, _ = split_unit(text.rpartition("=")[2].strip())
    if read_number(value) is None:
        return False
    outside = text if re.search(r"\d", value) else text.replace(value, "", 1)
    return not re.search(r",(?!\d{3}(?!\d))| and | or ", outside)


def _split(text: str) -> list[str] | None:
    """The pieces between separators that are outside all brackets, or None if the brackets do not nest."""
    pieces, start, depth = [], 0, 0
    for match in _LIST_PIECE.finditer(text):
        if match[0] in "([{":
            depth += 1
        elif match[0] in ")]}":
            depth -= 1
            if depth < 0:
                return None
        elif depth == 0:
            pieces.append(text[start : match.start()])
            start = match.end()
    return None if depth else [*pieces, text[start:]]


def _assignment(text: str, depth: int) -> Reading | None:
    """Reads "x = 5", "x \\in [0, 1]" and "48 + 24 = 72" as their last part. Other equations are formulas."""
    sides = re.split(r"(?<![<>!])=|\\in(?![a-z])", text)
    if len(sides) < 2:
        return None
    name, value = sides[0].strip(), _read(sides[-1], depth - 1)
    if value.kind not in ("number", "list") and re.search("[a-zA-Z]", _COMMAND.sub("", sides[-1])):
        return None
    if not re.search("[a-zA-Z]", _COMMAND.sub("", re.sub(r"(?<=\d) x (?=\d)", "", name))):
        return value
    if re.search(r"[<>]|\\[lgn]e\b", name) and not name.startswith(("\\max", "\\min")):
        return None
    if len(sides) == 2 and (
        not _NAME.fullmatch(name) or re.match(r"\\(?:sin|cos|tan|log|ln|sqrt|frac)", name)
    ):
        return None
    return replace(value, subject=_compact(name), source=f"{name} = {value.source}")


def _compact(formula: str) -> str:
    formula = re.sub(r"([_^]) ?\{ ?(\w) ?\}(?!\d)", r"\1\2", formula)
    return re.sub(r"(?<=\d) (?=\d)|(\\[a-zA-Z]+) (?=[a-zA-Z])| ", _kept_space, formula)


def _kept_space(match: re.Match[str]) -> str:
    """A space matters only between two digits, and between a command and a letter."""
    text, (start, end) = match.string, match.span()
    before, after = text[start - 1 : start], text[end : end + 1]
    return match[0] if match[1] or (before.isdigit() and after.isdigit()) else ""
