"""Every kind of constraint as one kind of text: llguidance's Lark."""

import json
import re

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from moot.core.errors import InputError, describe
from moot.core.structured_params import StructuredOutputsParams
from moot.grammar.schema import enforceable_schema

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_TEMPERATURE_OPTION = re.compile(r"^[ \t]*\w+[ \t]*\[[^\]\n]*\btemperature[ \t]*=", re.MULTILINE)


def lark_source(constraint: StructuredOutputsParams, *, forcing: bool) -> str:
    """With `forcing`, text that must come next has one tokenization; without it, every one is allowed."""
    if constraint.regex is not None:
        # Left as Unicode, \d would let a model write digits of any script.
        source = f"start: /{regex_to_lark(constraint.regex, 'dws')}/" if constraint.regex else 'start: ""'
    elif constraint.choice is not None:
        # One terminal, because a rule is limited to 2000 alternatives.
        source = "start: CHOICE\nCHOICE: " + " | ".join(map(_as_json, constraint.choice))
    elif constraint.grammar is not None:
        source = _from_grammar(constraint.grammar.removeprefix("\ufeff"))
    else:
        source = _from_schema(constraint)
    return source if forcing else source + '\n%llguidance {"no_forcing": true}'


def _from_grammar(grammar: str) -> str:
    if _GBNF_RULE.search(grammar):
        try:
            return gbnf_to_lark(grammar)
        except Exception as error:  # The converter raises plain Exception.
            raise InputError(f"the GBNF grammar cannot be read: {describe(error)}") from error
    if _TEMPERATURE_OPTION.search(grammar):
        raise InputError("a grammar rule's temperature option is not supported")
    return grammar


def _from_schema(constraint: StructuredOutputsParams) -> str:
    schema = {"type": "object"} if constraint.json is None else constraint.json
    schema = enforceable_schema(schema, closed=constraint.disable_additional_properties)
    layout: dict[str, object]
    if constraint.whitespace_pattern:
        layout = {"whitespace_pattern": constraint.whitespace_pattern}
    else:
        # Fixed whitespace leaves the model no choice between values, so that stretch needs no decode steps.
        space = "" if constraint.disable_any_whitespace else " "
        layout = {"whitespace_flexible": False, "item_separator": "," + space, "key_separator": ":" + space}
    return "start: %json " + _as_json(schema | {"x-guidance": layout})


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
