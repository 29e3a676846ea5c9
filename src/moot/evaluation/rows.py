"""Stream the rows of a JSON, JSON Lines, CSV, TSV or plain text file, with their line numbers."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from moot.core.errors import InputError, describe

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_LINES_ABOVE_HEADER = 50

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_BINARY_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".gz", ".zip", ".pdf", ".docx")
_DELIMITERS = ",\t;|"
_UNDECODED = re.compile("[\udc80-\udcff]")
_FENCE = re.compile(r"```\w*\s*")
_MARKDOWN_RULE = re.compile(r"```|[-:]{3,}")
_JSON_GAP = re.compile(r"(?:[\s,\ufeff]|```\w*)*+")

HeaderScore = Callable[[list[str]], int]
"""How well some cells would do as the header: 0 for not at all."""


@dataclass(frozen=True)
class Row:
    line: int
    value: Any
    """A table's row as a dictionary, a JSON value, or a line of text."""
    delimiter: str = ""


def read_rows(path: Path, encoding: str, header_score: HeaderScore, wanted: str) -> Iterator[Row]:
    """`wanted` describes the header's needed column, for the error when no line has it."""
    suffix = path.suffix.lower()
    if suffix in _BINARY_SUFFIXES:
        raise InputError(f"{path}: {suffix} files cannot be read; save it as CSV or JSON Lines")
    with _open(path, encoding) as file:
        pieces = _pieces(path, file, encoding)
        head = list(islice(pieces, MAX_LINES_ABOVE_HEADER + 1))
        start = "".join(piece[:200] for piece in head).lstrip()
        if suffix in _JSON_SUFFIXES or re.match(r'```json|\{\s*"|\[\s*[{"]', start):
            yield from _JsonRows(path, chain(head, pieces))
        elif header := _find_header(head, header_score, any_width=suffix in _TABLE_SUFFIXES):
            skipped, delimiter = header
            lines = _lines(path, chain(head, pieces))
            yield from _table_rows(path, islice(lines, skipped, None), skipped, delimiter)
        elif suffix in _TABLE_SUFFIXES and start:
            raise InputError(
                f"{path}: no header with {wanted}; it starts with {start.splitlines()[0][:80]!r}"
            )
        else:
            for number, line in enumerate(_lines(path, chain(head, pieces)), start=1):
                if line.strip() and not _FENCE.fullmatch(line):
                    yield Row(number, line)


def _open(path: Path, encoding: str) -> TextIO:
    try:
        return path.open(encoding=encoding, errors="surrogateescape")
    except LookupError:
        raise InputError(f"{encoding!r} is not a text encoding") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def _pieces(path: Path, file: TextIO, encoding: str) -> Iterator[str]:
    """The file's lines. A long one, such as a whole JSON array, comes in several pieces."""
    number = 1
    try:
        for piece in iter(lambda: file.readline(2**16), ""):
            if _UNDECODED.search(piece):
                raise UnicodeError
            if "\x00" in piece:
                raise InputError(f"{path}, line {number}: a NUL character; is the file UTF-16, or not text?")
            yield piece.removeprefix("\ufeff") if number == 1 else piece
            number += piece.endswith("\n")
    except UnicodeError:
        raise InputError(
            f"{path}, line {number}: this is not {encoding} text; save the file as UTF-8, "
            "or name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None


def _lines(path: Path, pieces: Iterator[str]) -> Iterator[str]:
    parts: list[str] = []
    number, length = 1, 0
    for piece in pieces:
        parts.append(piece)
        length += len(piece)
        if length > MAX_ROW_CHARACTERS:
            raise _too_long(path, number)
        if piece.endswith("\n"):
            yield "".join(parts)
            parts, number, length = [], number + 1, 0
    if parts:
        yield "".join(parts)


def _too_long(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: a row has more than {MAX_ROW_CHARACTERS:,} characters")


def _find_header(head: list[str], score: HeaderScore, *, any_width: bool) -> tuple[int, str] | None:
    """The number of lines above the best header, and its delimiter."""
    best, best_rank, previous = None, (0, 0, False), -1
    for skipped, line in enumerate("".join(head).split("\n")):
        # Of two lone names in a row, such as "Questions" and "Question", the first is a title.
        after_title = best is not None and best[0] == previous and best_rank[1] == 1
        previous = skipped if line.strip(_DELIMITERS + " ") else previous
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[: 2**16]], delimiter=delimiter, skipinitialspace=True), [])
            width = sum(bool(cell.strip()) for cell in cells)
            points = score(cells)
            # In a text file, "Question, then: what is..." is a question and no header.
            if not any_width and points < 2 and (delimiter != "\t" or (width == 1 and skipped)):
                continue
            # One more cell only counts against a lone title, or a row of data could outrank its header.
            rank = (points, min(width, 2), len(cells) > 1)
            if points and (rank > best_rank or (rank == best_rank and after_title)):
                best, best_rank, after_title = (skipped, delimiter), rank, False
    return best


def _table_rows(path: Path, lines: Iterator[str], skipped: int, delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if not header:
                header = cells
                named = [name.casefold() for name in header if name]
                if len(set(named)) < len(named):
                    raise InputError(f"{path}, line {line}: two columns have the same name")
            elif any(cells[len(header) :]):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}; "
                    f"put double quotes around text that contains {delimiter!r}"
                )
            elif any(cells) and cells != header and not _MARKDOWN_RULE.fullmatch("".join(cells)):
                yield Row(line, dict(zip(header, cells, strict=False)), delimiter)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: a double quote is unclosed or misplaced ({error})") from error


class _JsonRows:
    """The values of a JSON Lines file, or the items of a JSON array, holding only one at a time."""

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self._path, self._pieces = path, pieces
        self._text, self._position, self._line = "", 0, 1

    def __iter__(self) -> Iterator[Row]:
        in_array = False
        while first := self._next_character():
            if first == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(self._position + 1)
            else:
                yield Row(self._line, self._value())
        if in_array:
            raise InputError(f"{self._path}, line {self._line}: the file ends inside its JSON array")

    def _next_character(self) -> str:
        while True:
            gap = _JSON_GAP.match(self._text, self._position)
            self._advance(gap.end() if gap else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # No token spans lines, so an error with a whole line after it is not one of running short.
                final = "\n" in self._text[error.pos :]
                if not final and len(self._text) - self._position > MAX_ROW_CHARACTERS:
                    raise _too_long(self._path, self._line) from None
                within = self._text[self._position : error.pos].rstrip().count("\n")
                if final or not self._read_more():
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise InputError(f"{self._path}, line {self._line + within}: not JSON: {cause}") from None
            except (ValueError, RecursionError) as error:
                cause = "it is nested too deeply" if isinstance(error, RecursionError) else describe(error)
                raise InputError(f"{self._path}, line {self._line}: {cause}") from None
            else:
                self._advance(end)
                return value

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that decoding a long value again and again stays linear."""
        unread, more, length = self._text[self._position :], [], 0
        for piece in self._pieces:
            more.append(piece)
            length += len(piece)
            if length > len(unread):
                break
        self._text, self._position = unread + "".join(more), 0
        return bool(more)
