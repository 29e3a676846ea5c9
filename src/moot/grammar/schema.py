"""Checks a JSON Schema for what llguidance would pass over in silence, and readies it for compiling.

llguidance itself refuses the standard keywords and string formats that it lacks, by name.
"""

import copy
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from moot.core.errors import InputError

Schema = dict[str, Any]

_IGNORED_BY_LLGUIDANCE = (
    "contentEncoding",
    "contentMediaType",
    "contentSchema",
    "disallow",
    "divisibleBy",
    "extends",
    "x-guidance",
)
_HOLDS_SCHEMAS = (
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "oneOf",
)
_NAMES_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def enforceable_schema(schema: Schema, *, closed: bool) -> Schema:
    """A copy to compile. With `closed`, objects that list properties take no others unless they say so."""
    schema = copy.deepcopy(schema)
    for node in _subschemas(schema):
        # Under an older draft's name, llguidance would skip the keywords of newer ones.
        node.pop("$schema", None)
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if closed and ("properties" in node or "patternProperties" in node):
            node.setdefault("additionalProperties", False)
        _refuse_unenforced(node)
    return schema


def _refuse_unenforced(node: Schema) -> None:
    for keyword in _IGNORED_BY_LLGUIDANCE:
        if keyword in node:
            raise InputError(f"the JSON Schema keyword {keyword} cannot be enforced")
    least, required = node.get("minProperties"), node.get("required")
    if isinstance(least, int | float) and least > 1 + (len(required) if isinstance(required, list) else 0):
        raise InputError(
            "the JSON Schema keyword minProperties cannot be enforced when it asks for more than one "
            "property beyond the required ones, because a key could be repeated"
        )


def _subschemas(root: Schema) -> Iterator[Schema]:
    """Every place that is read as a schema, including those that only a `$ref` leads to."""
    seen: set[int] = set()
    waiting: list[Any] = [root]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting.extend(node)
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            waiting.extend(node.get(keyword) for keyword in _HOLDS_SCHEMAS)
            for keyword in _NAMES_SCHEMAS:
                if isinstance(named := node.get(keyword), dict):
                    waiting.extend(named.values())
            waiting.append(_target(root, node.get("$ref")))


def _target(root: Schema, reference: Any) -> Any:
    if not isinstance(reference, str) or "#/" not in reference:
        return None
    node: Any = root
    for step in unquote(reference.partition("#/")[2]).split("/"):
        try:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
    return node
