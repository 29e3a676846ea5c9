import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from moot import LLM, BeamSearchParams, SamplingParams
from tests.server.harness import serving


@pytest.fixture(scope="module")
def offline(served):
    return LLM(engine=served.engine)


@pytest.fixture(scope="module")
def reference(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    return lambda ids: torch.log_softmax(model(torch.tensor([ids])).logits[0].detach(), -1)


def test_a_reply_equals_offline_generation(served, offline):
    settings = {"seed": 3, "temperature": 0.8, "top_p": 0.9, "max_tokens": 24, "presence_penalty": 0.5}
    extras = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.2, "min_tokens": 3}
    (expected,) = offline.generate("hello world", SamplingParams(**settings, **extras))
    reply = served.complete(**settings, extra=extras)
    assert reply.id.startswith("cmpl-")
    assert reply.choices[0].text == expected.outputs[0].text
    assert reply.choices[0].finish_reason == expected.outputs[0].finish_reason
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert reply.usage.completion_tokens == len(expected.outputs[0].token_ids)


def test_batches_and_n_are_numbered_alike_whole_and_streamed(served, offline):
    prompts, settings = ["hello", "The answer is"], {"n": 3, "seed": 1, "max_tokens": 12}
    expected = [s for output in offline.generate(prompts, SamplingParams(**settings)) for s in output.outputs]
    whole = served.complete(prompts, **settings)
    assert [(c.index, c.text) for c in whole.choices] == [(i, s.text) for i, s in enumerate(expected)]

    *chunks, last = served.complete(prompts, **settings, stream=True, stream_options={"include_usage": True})
    for index, sample in enumerate(expected):
        pieces = [c for chunk in chunks for c in chunk.choices if c.index == index]
        assert "".join(piece.text for piece in pieces) == sample.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [
            sample.finish_reason
        ]
    assert last.choices == []
    assert (
        last.usage.completion_tokens
        == whole.usage.completion_tokens
        == sum(len(s.token_ids) for s in expected)
    )


def test_token_ids_are_a_prompt(served):
    ids = served.engine.tokenizer.encode("hello world")
    replies = [served.complete(prompt, temperature=0, echo=True) for prompt in ("hello world", ids, [ids])]
    assert len({reply.choices[0].text for reply in replies}) == 1
    assert replies[0].choices[0].text.startswith("hello world")


def test_max_tokens_is_16_unless_it_is_null(served):
    body = {"prompt": [5] * 1000, "ignore_eos": True}
    assert served.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 16
    reply = served.http.post("/v1/completions", json=body | {"max_tokens": None}).json()
    assert reply["usage"]["total_tokens"] == 1024


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echoed_logprobs_match_transformers(served, reference, max_tokens):
    prompt = "The final answer is 72, é."
    reply = served.complete(
        prompt, echo=True, logprobs=2, max_tokens=max_tokens, temperature=0, extra={"return_token_ids": True}
    )
    (choice,) = reply.choices
    ids = choice.prompt_token_ids + choice.token_ids
    expected, scores = reference(ids), choice.logprobs
    assert reply.usage.completion_tokens == len(choice.token_ids) == max_tokens
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(
        [expected[i, t].item() for i, t in enumerate(ids[1:])], abs=0.02
    )
    for position, top in enumerate(scores.top_logprobs[1:]):
        assert list(top.values())[:2] == pytest.approx(expected[position].topk(2).values.tolist(), abs=0.02)
    assert "bytes:\\xc3" in scores.tokens
    for token, offset in list(zip(scores.tokens, scores.text_offset, strict=True))[
        : len(choice.prompt_token_ids)
    ]:
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_chat_uses_the_template_and_gives_true_bytes(served, reference, tiny_model):
    parts = [{"type": "text", "text": "hello"}, {"type": "text", "text": "world"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hello\nworld"}]
    template = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template
    prompt = template(plain, add_generation_prompt=True, return_dict=False)
    settings = {"messages": messages, "max_completion_tokens": 8, "logprobs": True, "top_logprobs": 3}
    extra = {"guided_regex": "é€[a-z]{20}", "return_token_ids": True}

    reply = served.chat(**settings, seed=0, extra=extra)
    (choice,) = reply.choices
    assert reply.prompt_token_ids == prompt
    assert (
        b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content
    )
    streamed = [c.choices[0] for c in served.chat(**settings, seed=0, extra=extra, stream=True)]
    assert streamed[0].delta.role == "assistant"
    assert [entry for c in streamed for entry in c.logprobs.content] == choice.logprobs.content

    first = served.chat(**settings, seed=0).choices[0].logprobs.content[0]
    best = reference(prompt)[-1].topk(3).values.tolist()
    assert [top.logprob for top in first.top_logprobs] == pytest.approx(best, abs=0.02)


SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2]}},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}},
            r'\{.*"a".*\}',
        ),
        ({"guided_json": json.dumps(SCHEMA), "guided_whitespace_pattern": " ?"}, r'\{ ?"a" ?: ?[12] ?\}'),
        ({"response_format": {"type": "json_object"}}, r"\{.*"),
        ({"structured_outputs": {"regex": r"\d{3}", "json": None}}, r"\d{3}"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'root ::= "x" [0-9]'}, r"x\d"),
    ],
)
def test_every_spelling_of_a_constraint_is_enforced(served, fields, pattern):
    assert re.fullmatch(
        pattern, served.chat(seed=0, max_tokens=40, extra=fields).choices[0].message.content, re.S
    )


def test_a_stop_string_is_never_streamed(served):
    text = served.complete(seed=2, max_tokens=30, extra={"guided_regex": "[a-z]{40}"}).choices[0].text
    stop = text[10:14]
    chunks = list(
        served.complete(seed=2, max_tokens=30, stop=stop, extra={"guided_regex": "[a-z]{40}"}, stream=True)
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].choices[0].stop_reason) == ("stop", stop)


def test_beam_search_equals_offline(served, offline):
    (expected,) = offline.beam_search(["hello"], BeamSearchParams(3, 6))
    reply = served.complete(
        "hello", n=3, max_tokens=6, temperature=0, echo=True, extra={"use_beam_search": True}
    )
    assert [choice.text for choice in reply.choices] == [beam.text for beam in expected.sequences]


@pytest.mark.parametrize(("side", "kept"), [("left", [8, 9]), ("right", [5, 6])])
def test_truncation(served, side, kept):
    extra = {"truncate_prompt_tokens": 2, "truncation_side": side, "return_token_ids": True}
    assert served.complete([5, 6, 7, 8, 9], extra=extra).choices[0].prompt_token_ids == kept


def test_concurrent_streams_equal_offline(served, offline):
    params = [SamplingParams(seed=seed, max_tokens=20) for seed in range(40)]
    expected = [output.outputs[0].text for output in offline.generate(["hello world"] * 40, params)]

    def stream(seed):
        return "".join(
            chunk.choices[0].text for chunk in served.complete(seed=seed, max_tokens=20, stream=True)
        )

    with ThreadPoolExecutor(40) as pool:
        assert list(pool.map(stream, range(40))) == expected


def test_tokenize_and_detokenize(served, tiny_model):
    hf = AutoTokenizer.from_pretrained(tiny_model)
    reply = served.http.post("/tokenize", json={"prompt": "héllo world", "return_token_strs": True}).json()
    assert (reply["tokens"], reply["token_strs"]) == (hf.encode("héllo world"), hf.tokenize("héllo world"))
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 1024)
    assert served.http.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {
        "prompt": "héllo world"
    }
    messages = [{"role": "user", "content": "hi"}]
    expected = hf.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert served.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == expected


def test_models(served):
    assert [model.id for model in served.client.models.list()] == ["tiny", "tiny:vote"]
    assert served.client.models.retrieve("tiny").max_model_len == 1024


def test_metrics_count_what_was_served(served):
    def counts():
        return (
            served.metric("moot:generation_tokens_total"),
            served.metric("moot:request_success_total", finished_reason="length"),
            served.metric("moot:time_to_first_token_seconds_count"),
        )

    before = counts()
    served.complete(n=2, max_tokens=5, extra={"ignore_eos": True})
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [10, 2, 1]


@pytest.mark.parametrize("extra", [{}, {"use_beam_search": True, "top_k": -1}])
def test_a_default_length_fits_a_context_that_the_cache_limits(tiny_model, extra):
    with LLM(tiny_model, kv_cache_tokens=128, threads=1) as llm, serving(llm.engine) as server:
        extra = extra | {"ignore_eos": True}
        assert server.complete([5] * 120, extra=extra).usage.total_tokens == 128
        assert server.chat("hi", extra=extra).usage.total_tokens == 128
