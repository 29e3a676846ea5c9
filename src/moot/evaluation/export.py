"""A run as a spreadsheet: one row for each question."""

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path

from moot.evaluation.run_file import QuestionRecord

COLUMNS = (
    *("number", "id", "question", "gold", "answer", "correct", "certainty", "stop_reason"),
    *("samples", "tokens", "seconds", "votes", "text", "error"),
)

_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d+)?")
# A formula, or what a spreadsheet would turn into a date, a time or a shorter number: 1/2, 3:4, 007.
_REINTERPRETED = re.compile(r"\s*+[=+\-@＝＋－＠]|[\t\r\n]|\d+(?:[-/:]\d+){1,2}$|0\d+$|\d{16,}$")


def write_csv(records: Iterable[QuestionRecord], path: Path) -> None:
    # Excel reads UTF-8 only after a byte-order mark.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        for record in records:
            row = _row(record)
            writer.writerow({name: _as_text(v) if isinstance(v, str) else v for name, v in row.items()})


def _row(record: QuestionRecord) -> dict[str, object]:
    row: dict[str, object] = {
        "number": record.index + 1,
        "correct": None if record.correct is None else int(record.correct),
        **record.model_dump(include={"id", "question", "gold", "seconds", "error"}),
    }
    if result := record.result:
        row |= {
            "answer": result.answer,
            "certainty": round(result.certainty, 4),
            "stop_reason": result.stop_reason,
            "samples": len(result.samples),
            "tokens": result.tokens_used,
            "votes": json.dumps(result.votes, ensure_ascii=False),
            "text": result.text,
        }
    return row


def _as_text(text: str) -> str:
    return "'" + text if _REINTERPRETED.match(text) and not _PLAIN_NUMBER.fullmatch(text) else text
