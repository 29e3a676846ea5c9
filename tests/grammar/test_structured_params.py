import copy
import pickle

import pydantic
import pytest

from moot.core.sampling_params import SamplingParams
from moot.core.structured_params import GuidedDecodingParams, StructuredOutputsParams


def nested(depth):
    schema = {}
    for _ in range(depth - 1):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "got none"),
        ({"json_object": False}, "got none"),
        ({"regex": "a", "choice": ["a"]}, "got regex and choice"),
        ({"choice": []}, "at least 1"),
        ({"choice": "yes"}, "list"),
        ({"choice": [1]}, "string"),
        ({"choice": ["\ud800"]}, "unicode"),
        ({"grammar": " \n"}, "blank"),
        ({"regex": "a\0"}, "NUL"),
        ({"regex": "a" * 1_000_001}, "at most"),
        ({"json": ""}, "cannot be read"),
        ({"json": "[1]"}, "JSON object"),
        ({"json": int}, "cannot be read"),
        ({"json": '{"minimum": NaN}'}, "cannot be read"),
        ({"json": {"const": "\ud800"}}, "cannot be read"),
        ({"json": nested(65)}, "deeper than 64"),
        ({"json": '{"a":' * 100_000}, "deeper than 64"),
        ({"regex": "a", "whitespace_pattern": " "}, "whitespace_pattern applies"),
        ({"json_object": True, "whitespace_pattern": " ", "disable_any_whitespace": True}, "not both"),
        ({"structural_tag": "{}"}, "structural_tag is not supported"),
        ({"regex": "a", "backend": "outlines"}, "backend"),
        ({"regexp": "a"}, "regexp"),
    ],
)
def test_wrong_constraints_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        StructuredOutputsParams(**fields)


def test_a_schema_is_kept_as_a_dict_of_its_own():
    schema = nested(64)
    params = StructuredOutputsParams(schema)
    schema["items"].clear()
    assert params.json == nested(64)
    assert StructuredOutputsParams(json='\ufeff{"type": "null"}\r\n').json == {"type": "null"}
    assert StructuredOutputsParams(json={}).json == {}


def test_a_local_pydantic_model_pickles():
    class Local(pydantic.BaseModel):
        count: int

    params = SamplingParams(structured_outputs=StructuredOutputsParams(json=Local))
    assert pickle.loads(pickle.dumps(params)) == copy.deepcopy(params) == params
    assert params.structured_outputs.json == Local.model_json_schema()


def test_every_spelling_gives_the_same_params():
    expected = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a"))
    assert SamplingParams(structured_outputs={"regex": "a"}) == expected
    assert SamplingParams(guided_decoding=GuidedDecodingParams(regex="a")) == expected
    assert (
        SamplingParams(guided_decoding=GuidedDecodingParams.from_optional(regex="a", json=None)) == expected
    )
    assert GuidedDecodingParams.from_optional(json=None) is None


def test_a_later_change_is_checked_again():
    params = SamplingParams(structured_outputs={"regex": "a"})
    params.structured_outputs.choice = ["b"]
    with pytest.raises(ValueError, match="exactly one"):
        params.replace()
