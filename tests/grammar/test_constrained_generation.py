"""Constraints through the whole engine."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from moot import LLM, GuidedDecodingParams, RequestOutputKind, SamplingParams
from tests.grammar.schemas import SCHEMAS, STRING, Owner, record, validate
from tests.tiny_models import SMOL

EOS = 2
SMALL = {"threads": 1, "kv_cache_tokens": 8192}
CHAT = [{"role": "user", "content": "hello"}]
LONG_KEYS = record(**{"the final answer is": {"type": "boolean"}, "what is the question": {"enum": [1, 2]}})


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, **SMALL) as llm:
        yield llm


@pytest.fixture(scope="module")
def thinker(tiny_thinker):
    with LLM(tiny_thinker, **SMALL) as llm:
        yield llm


def params(constraint, **fields):
    return SamplingParams(**{"structured_outputs": constraint, "max_tokens": 200, "seed": 0, **fields})


def samples(llm, constraint, prompt="hello", **fields):
    (output,) = llm.generate(prompt, params(constraint, **fields), use_tqdm=False)
    assert output.error is None
    return output.outputs


def ids(llm, text):
    return llm.get_tokenizer().encode(text)


def test_every_finished_output_of_a_mixed_batch_validates(llm):
    closing = dict.fromkeys([*ids(llm, '"'), *ids(llm, "}"), *ids(llm, "]"), EOS], 3.0)
    settings = [params({"json": schema}, n=6, logit_bias=closing) for schema in SCHEMAS.values()]
    outputs = llm.generate(["hello"] * len(settings), settings, use_tqdm=False)
    for (name, schema), output in zip(SCHEMAS.items(), outputs, strict=True):
        finished = [sample.text for sample in output.outputs if sample.finish_reason == "stop"]
        assert output.error is None and finished, name
        for text in finished:
            validate(text, schema)


def test_a_real_model_fills_a_pydantic_model():
    question = [{"role": "user", "content": "Describe a pet owner in JSON."}]
    settings = SamplingParams(n=3, seed=0, max_tokens=90, guided_decoding=GuidedDecodingParams(json=Owner))
    with LLM(SMOL, threads=1, kv_cache_tokens=1024) as llm:
        (output,) = llm.chat(question, settings, use_tqdm=False)
    assert [sample.finish_reason for sample in output.outputs] == ["stop"] * 3
    assert all(Owner.model_validate_json(sample.text).pet.kind in ("cat", "dog") for sample in output.outputs)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}-[é🙂]{2}"}, r"\d{3}-[é🙂]{2}"),
        ({"choice": ["a", "ab", "The answer"]}, "a|ab|The answer"),
        ({"choice": ["all of this is forced"]}, "all of this is forced"),
        ({"choice": [""]}, ""),
        ({"grammar": 'root ::= "(" [0-9] ("+" [0-9])? ")"'}, r"\(\d(\+\d)?\)"),
        ({"grammar": 'start: "x" | "y" "z"'}, "x|yz"),
    ],
)
def test_each_kind_of_constraint(llm, constraint, pattern):
    for sample in samples(llm, constraint, n=6):
        assert sample.finish_reason == "stop"
        assert re.fullmatch(pattern, sample.text)


def test_forced_text_takes_no_decode_steps(llm):
    before = llm.engine.stats().steps
    (sample,) = samples(llm, {"json": LONG_KEYS})
    assert llm.engine.stats().steps - before <= 7 < len(sample.token_ids) / 2


@pytest.mark.parametrize(
    ("constraint", "drawn"), [({"json": LONG_KEYS}, 4), ({"choice": ["all of this is forced"]}, 0)]
)
def test_forced_text_carries_log_probabilities(llm, tiny_model, constraint, drawn):
    (sample,) = samples(llm, constraint, logprobs=2)
    assert sample.token_ids == samples(llm, constraint)[0].token_ids
    prompt = ids(llm, "hello")
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny_model)(
            torch.tensor([prompt + sample.token_ids])
        ).logits
    expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(sample.token_ids)), sample.token_ids]
    found = [
        position[token].logprob for token, position in zip(sample.token_ids, sample.logprobs, strict=True)
    ]
    # A drawn token's log-probability is taken after the mask, which can only raise it.
    gaps = torch.tensor(found) - expected
    assert gaps.min() > -0.05 and max(found) <= 0
    assert (gaps > 0.05).sum() <= drawn and gaps[0].abs() < 0.05
    assert sample.cumulative_logprob == pytest.approx(sum(found), abs=1e-3)


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_forced_text_stops_at_max_tokens(llm, limit):
    (sample,) = samples(llm, {"json": LONG_KEYS}, max_tokens=limit)
    assert (len(sample.token_ids), sample.finish_reason) == (limit, "length")
    assert '{"the final answer is'.startswith(sample.text)


def test_forced_text_stops_at_the_end_of_the_context(llm):
    prompt = {"prompt_token_ids": [9] * 1020}
    (sample,) = samples(llm, {"choice": ["#" * 50]}, prompt, max_tokens=None)
    assert (sample.text, sample.finish_reason) == ("####", "length")


def test_a_stop_string_cuts_forced_text(llm):
    (sample,) = samples(llm, {"json": LONG_KEYS}, stop="answer")
    assert (sample.text, sample.stop_reason) == ('{"the final ', "answer")


def test_a_finished_grammar_outranks_min_tokens_and_ignore_eos(llm):
    for sample in samples(llm, {"choice": ["yes", "no"]}, n=4, min_tokens=50, ignore_eos=True):
        assert sample.text in ("yes", "no")
        assert sample.finish_reason == "stop" and EOS not in sample.token_ids


def test_min_tokens_and_ignore_eos_keep_an_open_grammar_going(llm):
    eager = {"logit_bias": {EOS: 100}, "max_tokens": 9}
    assert samples(llm, {"regex": "#+"}, **eager)[0].text == "#"
    assert samples(llm, {"regex": "#+"}, min_tokens=5, **eager)[0].text == "#" * 5
    assert samples(llm, {"regex": "#+"}, ignore_eos=True, **eager)[0].text == "#" * 9


@pytest.mark.parametrize("stop", ["7", "!", "<|im_start|>"])
def test_a_stop_id_waits_until_the_grammar_accepts(llm, stop):
    (token,) = ids(llm, stop)
    (sample,) = samples(llm, {"regex": r"(\d,){3}\d*"}, stop_token_ids=[token], logit_bias={token: 100})
    assert re.fullmatch(r"(\d,){3}", sample.text)
    assert (sample.finish_reason, sample.stop_reason) == ("stop", token)


def test_other_masks_apply_to_forced_text(llm):
    letters = [token for letter in "The answer" for token in ids(llm, letter)]
    assert samples(llm, {"choice": ["The answer"]}, allowed_token_ids=letters)[0].token_ids == letters
    for sample in samples(llm, {"regex": r"[a-c]{12}"}, n=4, bad_words=["b"]):
        assert re.fullmatch("[ac]{12}", sample.text)


@pytest.mark.parametrize("collision", [{"allowed_token_ids": [40]}, {"bad_words": ["#"]}])
def test_masks_that_leave_no_token_fail_that_request_alone(llm, collision):
    settings = [params({"regex": "#+"}, **collision), params({"choice": ["fine"]})]
    failed, fine = llm.generate(["hello"] * 2, settings, use_tqdm=False)
    assert failed.outputs[0].finish_reason == "error" and "token" in failed.error
    assert fine.outputs[0].text == "fine"


def test_a_refused_schema_leaves_the_engine_serving(llm):
    with pytest.raises(ValueError, match="uniqueItems"):
        samples(llm, {"json": {"type": "array", "uniqueItems": True}})
    with pytest.raises(ValueError, match="thinking_token_budget"):
        samples(llm, None, thinking_token_budget=4)
    assert samples(llm, {"choice": ["fine"]})[0].text == "fine"


def test_samples_are_the_same_alone_in_a_crowd_and_preempted(llm, tiny_model):
    kinds = [{"json": SCHEMAS["pydantic"]}, None, {"regex": "[a-z#]{200}"}, {"json": LONG_KEYS}]
    settings = [params(kind, seed=seed, max_tokens=150) for seed in range(3) for kind in kinds]
    alone = [llm.generate("hello", one, use_tqdm=False)[0].outputs[0].token_ids for one in settings]
    with LLM(tiny_model, threads=1, kv_cache_tokens=256, max_num_tokens=16, max_batch_size=6) as small:
        for engine in (llm, small):
            outputs = engine.generate(["hello"] * len(settings), settings, use_tqdm=False)
            assert [output.outputs[0].token_ids for output in outputs] == alone
        assert small.engine.stats().preemptions > 0


def test_drafts_do_not_change_a_constrained_sample(llm, tiny_model):
    constraint = {
        "json": {"type": "array", "items": record(a={"enum": [1, 2]}), "minItems": 8, "maxItems": 8}
    }
    with LLM(tiny_model, max_draft_len=4, **SMALL) as drafting:
        for kind in (constraint, {"regex": "(ab|ac){20}"}):
            assert samples(drafting, kind)[0].token_ids == samples(llm, kind)[0].token_ids


def test_streamed_json_equals_whole_json(llm):
    constraint = {"json": SCHEMAS["odd keys"]}
    pieces = llm.stream("hello", params(constraint, output_kind=RequestOutputKind.DELTA))
    assert "".join(piece.outputs[0].text for piece in pieces) == samples(llm, constraint)[0].text


@pytest.mark.parametrize("budget", [0, 1, 6])
@pytest.mark.parametrize("opened", [True, False])
def test_the_constraint_starts_after_the_thinking(thinker, budget, opened):
    think, end_think = ids(thinker, "<think></think>")
    prompt = thinker.engine.tokenizer.render_chat(CHAT) + "<think>" * opened
    bias = {EOS: 100, think: 20, end_think: -100}
    schema = record(answer=STRING)
    for sample in samples(
        thinker, {"json": schema}, prompt, n=3, thinking_token_budget=budget, logit_bias=bias
    ):
        assert sample.token_ids.index(end_think) == budget + (not opened)
        validate(sample.text.partition("</think>")[2], schema)


def test_a_thought_that_ends_by_itself_needs_no_budget(thinker):
    bias = dict.fromkeys(ids(thinker, "</think>"), 4.0)
    for sample in samples(thinker, {"json": LONG_KEYS}, "hello<think>", n=4, logit_bias=bias):
        assert json.loads(sample.text.partition("</think>")[2]).keys() == LONG_KEYS["properties"].keys()


def test_a_closed_thought_is_not_opened_again(thinker):
    prompt = thinker.engine.tokenizer.render_chat(CHAT) + "<think>\n\n</think>\n\n"
    bias = dict.fromkeys(ids(thinker, "<think>"), 100)
    assert samples(thinker, {"choice": ["yes", "no"]}, prompt, logit_bias=bias)[0].text in ("yes", "no")


def test_a_budget_works_without_a_constraint(thinker):
    (end_think,) = ids(thinker, "</think>")
    fields = {
        "max_tokens": 9,
        "ignore_eos": True,
        "logit_bias": {end_think: -100},
        "thinking_token_budget": 4,
    }
    (sample,) = samples(thinker, None, "hello<think>", **fields)
    assert (sample.token_ids.index(end_think), len(sample.token_ids)) == (4, 9)
