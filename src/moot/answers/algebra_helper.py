"""The helper process: Math-Verify, made exact, under limits of time and memory.

Each input line is a JSON list of formulas. The reply says whether they parse and, for two, are equivalent.
This file runs as a script and imports nothing of Moot.
"""

import json
import logging
import re
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

import sympy
import sympy.physics.units  # simplify imports it late, and it parses strings of its own.
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import grader
from sympy.parsing import sympy_parser

CPU_SECONDS = 2.0
MEMORY_BYTES = 2**30

_IMAGINARY = re.compile(r"(?<![a-zA-Z])i(?![a-zA-Z])")
# The parser takes any integer before a rational for a mixed number, so that 2(3) would be 5.
_SILENT_PRODUCT = re.compile(
    r"(?<![\d_^])\d+(?= ?(?:[({]|\\frac(?! ?\{\d+\} ?\{\d+\})))"
    r"|(?:\)|\\frac ?\{\d+\} ?\{\d+\})(?= ?(?:[\d(]|\\frac))"
)


def main() -> None:
    logging.disable()
    _make_exact()
    _reply([r"\frac{\sqrt{2}}{2} + (x + 1)^2", r"2^{-1/2} + x^2 + 2x + 1"])  # Lazy imports are not timed.
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # macOS refuses this limit.
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Unhandled, the signal ends the process.
        print(json.dumps(_reply(json.loads(line))), file=replies, flush=True)


def _make_exact() -> None:
    # SymPy turns strings into expressions with eval. Here a string can only ever be a number.
    sympy_parser.parse_expr = _number_only
    sympy_parser.eval_expr = _number_only
    # Math-Verify rounds to six places, takes tiny differences for zero, and finds any two equations
    # without real solutions equal.
    grader.sympy_numeric_eq = _exactly_equal
    grader.sympy_solve_and_compare = _proportional


def _number_only(text: str, *_: Any, **__: Any) -> Any:
    if not re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,4})?", text):
        raise ValueError("not a number")
    return sympy.Rational(text)


def _exactly_equal(a: Any, b: Any, *_: Any) -> bool:
    if isinstance(a, sympy.MatrixBase) or isinstance(b, sympy.MatrixBase):
        return False  # Math-Verify goes on to simplify their difference.
    return bool((a - b).doit().equals(0))


def _proportional(a: Any, b: Any, *_: Any) -> bool:
    """Whether one relation is the other times a constant."""
    if a.rel_op in ("==", "!=") or b.rel_op in ("==", "!="):
        ratio = sympy.simplify((a.lhs - a.rhs) / (b.lhs - b.rhs))
        return bool(a.free_symbols and a.rel_op == b.rel_op and ratio.is_number and ratio.is_nonzero)
    ratio = sympy.simplify((a.gts - a.lts) / (b.gts - b.lts))
    return bool(a.free_symbols and len(a.rel_op) == len(b.rel_op) and ratio.is_number and ratio.is_positive)


def _reply(formulas: list[str]) -> bool:
    try:
        parsed = [_parse(formula) for formula in formulas]
        if len(parsed) < 2:
            return True
        (a, a_value), (b, b_value) = parsed
        if (
            a_value is not None
            and b_value is not None
            and abs(a_value - b_value) > abs(a_value) / 10**9 + 1e-9
        ):
            return False
        # Math-Verify forgives its second argument more than its first, so both orders must pass.
        return all(
            grader.verify(x, y, allow_set_relation_comp=True, timeout_seconds=None)
            for x, y in ((a, b), (b, a))
        )
    except Exception:  # The parser raises plain Exception, and SymPy almost anything.
        return False


@lru_cache(maxsize=1024)
def _parse(formula: str) -> tuple[Any, Any]:
    """The expression and, if it is a finite constant, its approximate value."""
    if re.search(r"(?<![_^])\d \d", formula):
        raise ValueError("two numbers side by side")
    expression = latex2sympy(
        _SILENT_PRODUCT.sub(r"\g<0> \\cdot ", formula),
        is_real=None if _IMAGINARY.search(formula) or grader.should_treat_as_complex(formula) else True,
        normalization_config=None,
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )
    if imaginary := {symbol: sympy.I for symbol in expression.free_symbols if symbol.name == "i"}:
        expression = expression.xreplace(imaginary)
    if expression is sympy.true or expression is sympy.false:
        raise ValueError("a statement without unknowns")
    if not isinstance(expression, sympy.Expr) or expression.is_Matrix:
        return expression, None
    expression = expression.doit()
    if expression.has(sympy.nan, sympy.zoo):
        raise ValueError("undefined")
    value = expression.evalf(30) if expression.is_number else None
    return expression, value if value is not None and value.is_finite else None


if __name__ == "__main__":
    main()
