"""Read a question file: find its columns, and give each question with its gold answer."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from moot.answers import extract_answer
from moot.core.errors import InputError
from moot.evaluation.rows import Row, read_rows
from moot.evaluation.run_file import MAX_QUESTIONS

QUESTION_COLUMNS = ("question", "problem", "prompt", "query", "input", "instruction", "text", "q")
ANSWER_COLUMNS = (
    *("final_answer", "gold_answer", "correct_answer", "expected_answer", "reference_answer", "answer"),
    *("answer_key", "ground_truth", "gold", "target", "expected", "label", "reference", "solution"),
    *("output", "a"),
)
ID_COLUMNS = ("id", "unique_id", "question_id", "problem_id", "uid")

_ROWS_TO_FIND_THE_COLUMN = 50
_STATES_ITS_ANSWER = re.compile(
    r"\\boxed|\\fbox|(?i:\bthe (?:final )?answer is\b|^[^\w\n]*+(?:final )?answer[^\w:]*+:)", re.M
)
_COMMA_DECIMAL = re.compile(r"[-−+]?[$€£]? ?(?:[1-9]\d{0,2}(?:[. \u00a0\u202f]\d{3})+|\d+)(?:,\d+)? ?[%$€£]?")
_DECIMAL_OR_THOUSANDS = re.compile(r"\D*[1-9]\d{0,2}[.,]\d{3}\D*")


@dataclass(frozen=True)
class Question:
    index: int
    text: str
    gold: str | None = None
    id: str | None = None
    problem: str | None = None
    """Why it cannot be asked, if so."""


@dataclass(frozen=True)
class QuestionFile:
    """Iterating reads the file one question at a time, or raises `InputError` with the line and the cause."""

    path: Path
    question_column: str | None = None
    answer_column: str | None = None
    encoding: str = "utf-8"
    decimal_mark: Literal["point", "comma"] | None = None
    limit: int | None = None

    def __iter__(self) -> Iterator[Question]:
        first, named, asked, answered, cause = None, False, False, False, ""
        for index, row in enumerate(islice(self._rows(), self.limit)):
            if index == MAX_QUESTIONS:
                raise InputError(f"{self.path} has more than {MAX_QUESTIONS:,} questions")
            first = first or row
            fields = _by_name(row.value) if isinstance(row.value, dict) else None
            named |= bool(_column(fields, self._question_names)) if fields else not self.question_column
            if not named and index == _ROWS_TO_FIND_THE_COLUMN:
                break
            question = self._question(index, row, fields or {})
            asked |= question.problem is None
            cause = cause or f" ({question.problem})"
            answered |= _column(fields or {}, self._answer_names) is not None
            yield question
        if first and not named:
            found = ", ".join(first.value)[:200] if isinstance(first.value, dict) else "none"
            raise InputError(f"{self.path}, line {first.line}: no field with {self._wanted}; it has: {found}")
        if not asked:
            raise InputError(f"{self.path} has no questions{cause}")
        if self.answer_column and not answered:
            raise InputError(f"{self.path} has no column named {self.answer_column!r}")

    @property
    def _question_names(self) -> tuple[str, ...]:
        return (self.question_column,) if self.question_column else QUESTION_COLUMNS

    @property
    def _answer_names(self) -> tuple[str, ...]:
        return (self.answer_column,) if self.answer_column else ANSWER_COLUMNS

    @property
    def _wanted(self) -> str:
        if self.question_column:
            return f"the name {self.question_column!r}"
        return "a name such as question, problem or prompt (give another with --question-column)"

    def _rows(self) -> Iterator[Row]:
        for row in read_rows(self.path, self.encoding, self._header_score, self._wanted):
            yield from (Row(row.line, item, row.delimiter) for item in self._unwrapped(row.value))

    def _unwrapped(self, value: Any) -> list[Any]:
        """The items of a wrapper such as {"data": [...]}, or else the value alone."""
        if not isinstance(value, dict) or isinstance(_value(_by_name(value), self._question_names), str):
            return [value]
        lists = {name: item for name, item in value.items() if isinstance(item, list) and item}
        tables = [items for items in lists.values() if isinstance(items[0], dict)]
        if len(tables) == 1 and _column(_by_name(tables[0][0]), self._question_names):
            return tables[0]
        return lists["questions"] if list(lists) == ["questions"] else [value]

    def _header_score(self, cells: list[str]) -> int:
        names = _by_name(dict.fromkeys(cells))
        return (1 + bool(_column(names, self._answer_names))) * bool(_column(names, self._question_names))

    def _question(self, index: int, row: Row, fields: Mapping[str, Any]) -> Question:
        text = _value(fields, self._question_names) if isinstance(row.value, dict) else row.value
        if "a" in fields and "b" in fields and not self.answer_column:  # They are options, not answers.
            fields = {name: value for name, value in fields.items() if name != "a"}
        gold = self._gold(_as_text(_value(fields, self._answer_names)), row)
        name = _as_text(_value(fields, ID_COLUMNS))
        if not isinstance(text, str) or not text.strip():
            fault = "is empty" if text is None or isinstance(text, str) else "is not text"
            return Question(index, "", gold, name, f"line {row.line}: the question {fault}")
        if re.search("[\ud800-\udfff]", text):
            return Question(index, text, gold, name, f"line {row.line}: the question is not valid Unicode")
        return Question(index, text.strip(), gold, name)

    def _gold(self, gold: str | None, row: Row) -> str | None:
        if gold is None:
            return None
        if "####" in gold:  # GSM8K: a worked solution, then the answer.
            return gold.rpartition("####")[2].strip() or None
        if _STATES_ITS_ANSWER.search(gold):
            return extract_answer(gold) or gold
        if self.decimal_mark == "point" or not _COMMA_DECIMAL.fullmatch(gold):
            return gold
        if self.decimal_mark is None:
            # Spreadsheets separate cells with semicolons where the comma is the decimal mark.
            if row.delimiter != ";":
                return gold
            if _DECIMAL_OR_THOUSANDS.fullmatch(gold):
                raise InputError(
                    f"{self.path}, line {row.line}: the answer {gold!r} may be a decimal or thousands; "
                    "give --decimal-mark comma or --decimal-mark point"
                )
        return re.sub(r"[. \u00a0\u202f]", "", gold).replace(",", ".")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold() or name


def _by_name(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {_plain(name): value for name, value in fields.items()}


def _column(fields: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    """The first of the names that is there, in any case and spacing; failing that, in the plural."""
    plain = [_plain(name) for name in names]
    return next((name for name in (*plain, *(f"{name}s" for name in plain)) if name in fields), None)


def _value(fields: Mapping[str, Any], names: tuple[str, ...]) -> Any:
    column = _column(fields, names)
    return None if column is None else fields[column]


def _as_text(value: Any) -> str | None:
    if value is None or value != value:  # pandas writes a missing value as NaN.
        return None
    return (value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)) or None
