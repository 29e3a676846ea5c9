"""JSON compared by value: key order, spacing, escapes and the spelling of numbers do not matter."""

import json
from decimal import Decimal
from typing import Any

MAX_DEPTH = 64


def json_key(text: str) -> str | None:
    """One spelling for each JSON value, itself JSON, or None if `text` is not JSON."""
    try:
        return _spell(json.loads(text, parse_int=Decimal, parse_float=Decimal), MAX_DEPTH)
    except (ValueError, ArithmeticError, RecursionError):
        return None


def _spell(value: Any, depth_left: int) -> str:
    if depth_left < 0:
        raise ValueError("nested too deeply")
    if isinstance(value, dict):
        members = (f"{_spell(name, 0)}:{_spell(value[name], depth_left - 1)}" for name in sorted(value))
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_spell(item, depth_left - 1) for item in value) + "]"
    if isinstance(value, Decimal):
        return _spell_number(value)
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _spell_number(number: Decimal) -> str:
    # Decimal.normalize would round to the context's precision.
    written = "".join(map(str, number.as_tuple().digits))
    digits = written.rstrip("0")
    if not digits:
        return "0"
    exponent = int(number.as_tuple().exponent) + len(written) - len(digits)
    shortest = Decimal(f"{'-' * number.is_signed()}{digits}e{exponent}")
    return format(shortest, "f" if abs(exponent) <= 32 else "e")
