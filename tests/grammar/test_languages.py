"""What each kind of constraint allows and refuses, found by walking its masks."""

import datetime
import itertools
import json
import re

import pytest

from moot.core.errors import InputError
from tests.grammar.schemas import INTEGER, SCHEMAS, STRING, record, validate
from tests.grammar.walking import walker_of

tiny = walker_of("byte_level")


def outputs(constraint, walker=tiny, count=12, **fields):
    guide = walker.guide(constraint, **fields)
    finished = [text for seed in range(count) if (text := walker.walk(guide.fork(), seed)) is not None]
    assert len(finished) >= count // 2
    return finished


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece", "legacy_sentencepiece"])
@pytest.mark.parametrize("name", SCHEMAS)
def test_every_finished_output_validates(kind, name):
    for text in outputs({"json": SCHEMAS[name]}, walker_of(kind)):
        validate(text, SCHEMAS[name])


@pytest.mark.parametrize("name", SCHEMAS)
def test_outputs_validate_when_nothing_is_fast_forwarded(name):
    for text in outputs({"json": SCHEMAS[name]}, bad_words=["zebra"]):
        validate(text, SCHEMAS[name])


def test_json_object_means_an_object():
    assert all(isinstance(json.loads(text), dict) for text in outputs({"json_object": True}))
    assert not tiny.accepts({"json_object": True}, "[1]")


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize(
    "regex",
    [r"\d{3}-\w\s\S", r"^(yes|no)$", r"a/b\/[/\\]", " é+🙂\n", r"(?i)ab?", r"[\d.]{2}#", r'"[^"]{2}"', ""],
)
def test_outputs_match_their_regex(kind, regex):
    assert all(re.fullmatch(regex, text, re.ASCII) for text in outputs({"regex": regex}, walker_of(kind)))


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize(
    "choices", [["a", "ab", "abc"], ["", " x"], ['.*"\\', "🙂\n\x7f\0"], ["<|im_end|></s>"]]
)
def test_exactly_the_choices_come_out(kind, choices):
    assert set(outputs({"choice": choices}, walker_of(kind), count=120)) == set(choices)


def test_thousands_of_choices():
    choices = [f"item {number}" for number in range(5000)]
    assert set(outputs({"choice": choices})) <= set(choices)


@pytest.mark.parametrize(
    "grammar",
    [
        'start: pair+\npair: "(" pair* ")"',
        '# brackets\r\nroot ::= pair+\r\npair ::= "(" pair* ")"\r\n',
        '\ufeffroot ::= ("(" root? ")")+',
    ],
)
def test_lark_and_gbnf_accept_exactly_balanced_brackets(grammar):
    for length in range(1, 7):
        for text in map("".join, itertools.product("()", repeat=length)):
            depths = list(itertools.accumulate(1 if bracket == "(" else -1 for bracket in text))
            assert tiny.accepts({"grammar": grammar}, text) == (min(depths) >= 0 and depths[-1] == 0)


def test_a_grammar_can_hold_a_schema():
    grammar = f'start: "%json x" %json {json.dumps(record(a={"const": "#/"}))} "!" // %json'
    assert outputs({"grammar": grammar}, count=1) == ['%json x{"a": "#/"}!']


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({}, '{"a": [1, 2]}', '{"a":  [1, 2]}'),
        ({"disable_any_whitespace": True}, '{"a":[1,2]}', '{"a": [1,2]}'),
        ({"whitespace_pattern": r"[\n ]{0,3}"}, '{\n  "a": [1,2]\n}', '{\n   "a": [1,2]}'),
    ],
)
def test_whitespace_is_bounded(options, good, bad):
    assert tiny.accepts({"json_object": True, **options}, good)
    assert not tiny.accepts({"json_object": True, **options}, bad)


def test_a_whitespace_pattern_cannot_make_invalid_json():
    def takes(pattern, text):
        return tiny.accepts({"json_object": True, "whitespace_pattern": pattern}, text)

    for pattern in (r"\s*", r"[\s\n]{0,4}"):
        assert [takes(pattern, f'{{"a":{space}1}}') for space in " \n\f\xa0"] == [True, True, False, False]
    assert takes("", '{"a":1}') and not takes("", '{"a": 1}')
    for pattern in ("x+", ".?", "[^a]", "[ -a]", "[ *]"):
        with pytest.raises(ValueError, match="whitespace_pattern"):
            takes(pattern, "{}")


def test_disable_additional_properties_reaches_nested_objects():
    schema = {"properties": {"properties": {"properties": {"a": INTEGER}}}}
    closed = {"json": schema, "disable_additional_properties": True}
    assert tiny.accepts({"json": schema}, '{"properties": {"b": 1}}')
    assert tiny.accepts(closed, '{"properties": {"a": 1}}')
    assert not tiny.accepts(closed, '{"properties": {"b": 1}}')


def test_an_escaped_key_cannot_dodge_its_schema():
    assert not tiny.accepts({"json": {"properties": {"a": INTEGER}}}, r'{"\u0061": "text"}')


@pytest.mark.parametrize("year", ["0000", "0001", "0400", "1900", "2000", "2023", "2024"])
def test_dates_are_those_of_the_calendar(year):
    for day in (f"{year}-{month:02}-{day:02}" for month in (1, 2, 4, 12) for day in (0, 1, 28, 29, 30, 31)):
        try:
            real = bool(datetime.date.fromisoformat(day))
        except ValueError:
            real = False
        assert tiny.accepts({"json": {"format": "date"}}, f'"{day}"') == real
        assert tiny.accepts({"json": {"format": "date-time"}}, f'"{day}T23:59:59Z"') == real
        assert not tiny.accepts({"json": {"format": "date-time"}}, f'"{day}T23:59:60Z"')


@pytest.mark.parametrize(("name", "least", "most"), [("int8", -128, 127), ("uint32", 0, 2**32 - 1)])
def test_integer_formats_are_ranges(name, least, most):
    found = [
        tiny.accepts({"json": INTEGER | {"format": name}}, str(n)) for n in (least - 1, least, most, most + 1)
    ]
    assert found == [False, True, True, False]


def test_an_object_with_hundreds_of_optional_properties():
    schema = {"properties": {f"k{number}": INTEGER for number in range(800)}}
    guide = tiny.write(tiny.guide({"json": schema}), '{"k3": 1, "k700": 2}')
    assert guide.complete


UNENFORCEABLE = {
    "not": STRING,
    "if": STRING,
    "uniqueItems": True,
    "contains": STRING,
    "maxContains": 1,
    "propertyNames": STRING,
    "dependencies": {"a": ["b"]},
    "dependentRequired": {"a": ["b"]},
    "dependentSchemas": {"a": STRING},
    "unevaluatedItems": False,
    "unevaluatedProperties": False,
    "$dynamicRef": "#a",
    "contentEncoding": "base64",
    "contentMediaType": "text/html",
    "contentSchema": STRING,
    "divisibleBy": 2,
    "x-guidance": {"lenient": True},
    "oneOf": [INTEGER, {"type": "number"}],
    "minProperties": 2,
    "format": "postcode",
    "const": 2**53 + 1,
    "enum": [[1e21]],
    "minimum": 1e30,
}
PLACES = [
    lambda part: {"json": part},
    lambda part: {"json": record(a={"type": "array", "items": {"anyOf": [STRING, part]}})},
    lambda part: {"json": {"$schema": "http://json-schema.org/draft-04/schema#", "allOf": [part]}},
    lambda part: {"json": {"$ref": "#/components/a~1b", "components": {"a/b": part}}},
    lambda part: {"grammar": f'start: "a" %json {json.dumps(part)}'},
]


@pytest.mark.parametrize("keyword", UNENFORCEABLE)
def test_an_unenforceable_keyword_is_refused_by_name_wherever_it_stands(keyword):
    for place in PLACES:
        with pytest.raises(InputError, match=re.escape(keyword)):
            tiny.guide(place({keyword: UNENFORCEABLE[keyword]}))


def test_annotations_and_properties_named_like_keywords_are_fine():
    schema = record(contentEncoding={"const": {"not": 1}}) | {
        "title": "T",
        "x-order": 1,
        "default": {"if": 1},
    }
    assert outputs({"json": schema}, count=1) == ['{"contentEncoding": {"not": 1}}']


def chain(length):
    return {str(link): {"items": {"$ref": f"#/$defs/{link + 1}"}} for link in range(length)} | {
        str(length): {}
    }


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no token can come next"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": 'root ::= "a'}, "GBNF"),
        ({"grammar": 'start: a\na[temperature=0.5]: "a"'}, "temperature"),
        ({"grammar": "start: " + "(" * 5000 + '"a"' + ")" * 5000}, "nested"),
        ({"grammar": "".join(f"r{n}: r{n + 1}\n" for n in range(15000))}, "more than 1000 rules"),
        ({"json": {"$ref": "#/$defs/0", "$defs": chain(5000)}}, "more than 1000"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"type": "str"}}, "str"),
        ({"json": {"type": "string", "minLength": 3, "maxLength": 2}}, "Unsatisfiable"),
        ({"json": INTEGER | {"format": "unix-time"}}, "unix-time"),
    ],
)
def test_a_wrong_constraint_gets_one_short_line(constraint, message):
    with pytest.raises(InputError, match=message) as refusal:
        tiny.guide(constraint)
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 500


def test_the_deepest_grammar_allowed_does_not_overflow_the_stack():
    rules = "".join(f"r{n}: " + "(/[ac]/ " * 25 + f"r{n + 1}" + ")?" * 25 + "\n" for n in range(990))
    assert tiny.accepts({"grammar": f'start: r0\n{rules}r990: "b"'}, "acca")


@pytest.mark.parametrize("schema", ["null", "[1]", '"{}"', '{"const": "\\ud800"}', '{"const": NaN}', "{"])
def test_a_wrong_schema_in_a_grammar_is_an_input_error(schema):
    with pytest.raises(InputError, match="%json schema"):
        tiny.guide({"grammar": f"start: %json {schema}"})
