"""Varied schemas that every finished output must satisfy."""

import datetime
import enum
import json
from typing import Literal

import jsonschema
import pydantic

STRING = {"type": "string", "maxLength": 6}
INTEGER = {"type": "integer"}
NUMBER = {"type": "number"}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=0, le=9)


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    colour: Colour | None = None


class Owner(pydantic.BaseModel, extra="forbid"):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    born: datetime.date
    spot: tuple[bool, Colour]


SCHEMAS = {
    "flat": record(name=STRING, age=INTEGER | {"minimum": 0, "maximum": 120}, ok={"type": "boolean"}),
    "pydantic": Owner.model_json_schema(),
    "odd keys": record(**{"": {"type": "null"}, 'a"b\\/\n': STRING, "é🙂<|im_end|>": {"const": "e\u0301"}}),
    "optional": {"type": "object", "properties": {"a": INTEGER, "b": STRING}, "additionalProperties": False},
    "open": {"type": "object", "properties": {"a": INTEGER}, "additionalProperties": STRING},
    "pattern keys": {"type": "object", "patternProperties": {"^a": INTEGER}, "additionalProperties": STRING},
    "counted keys": {
        "type": "object",
        "additionalProperties": {"const": 1},
        "minProperties": 1,
        "maxProperties": 2,
    },
    "enum": {"enum": [1, -1.5, 'a\n"é', None, [1, {"a": 2}], True, 2**53]},
    "control constant": {"const": "a\x01"},
    "delete constant": {"enum": ["a\x7f"]},
    "control pattern": {"type": "string", "pattern": r"^a\x02\v$"},
    "space pattern": {"type": "string", "pattern": r"^a[\sé]b$"},
    "array": {"type": "array", "items": STRING, "minItems": 2, "maxItems": 3, "uniqueItems": False},
    "tuple": {"type": "array", "prefixItems": [{"const": 1}, STRING], "items": False, "minItems": 1},
    "lengths": {"type": "string", "minLength": 3, "maxLength": 4},
    "pattern": {"type": "string", "pattern": '^[A-C]{2}-\\d["\\\\/]$'},
    "open range": NUMBER | {"exclusiveMinimum": -1, "exclusiveMaximum": 0.25},
    "multiple": INTEGER | {"multipleOf": 7, "minimum": -50, "maximum": 50},
    "int64 range": INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1},
    "any of": {"anyOf": [STRING, {"type": "null"}, record(a=NUMBER)]},
    "one of": {"oneOf": [STRING, {"type": "boolean"}]},
    "all of": {"allOf": [INTEGER | {"multipleOf": 2, "minimum": 1}, {"multipleOf": 3, "maximum": 40}]},
    "recursive": record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    "draft 4": {
        "$schema": "http://json-schema.org/draft-04/schema#",
        **INTEGER,
        "minimum": 0,
        "exclusiveMinimum": True,
        "maximum": 2,
        "exclusiveMaximum": True,
    },
    "draft 7": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"digit": INTEGER | {"minimum": 0, "maximum": 9}},
        **record(digit={"$ref": "#/definitions/digit"}),
    },
    **{name: {"type": "string", "format": name} for name in ("date", "uuid", "ipv4", "ipv6")},
}


def validate(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
