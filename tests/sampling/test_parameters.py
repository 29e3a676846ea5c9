"""Every sampling parameter through the engine, against transformers' logits."""

import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from moot import LLM, BeamSearchParams, SamplingParams, StructuredOutputsParams
from moot.core.errors import InputError
from moot.core.sampling_params import RepetitionDetectionParams
from moot.core.seeds import child_seed
from moot.logits_processors import LogitsProcessor
from tests.engines import open_engine, request, run
from tests.sampling.harness import EOS, expected_token, process

PROMPT, VOCAB = [40, 41, 42, 40, 99, 260], 331
CLOSE = 0.02  # The KV cache is f16.


@pytest.fixture(scope="module")
def engine(tiny_model):
    return open_engine(tiny_model)


@pytest.fixture(scope="module")
def model(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model)


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].double()


def sample(engine, **settings):
    (output,) = run(engine, request(PROMPT, **settings))
    return output.outputs[0]


SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.4},
    {"top_k": 4},
    {"top_p": 0.35},
    {"min_p": 0.4},
    {"temperature": 0, "repetition_penalty": 0.5},
    {"temperature": 0, "frequency_penalty": -0.4},
    {"temperature": 0, "presence_penalty": -2},
    {"temperature": 0, "allowed_token_ids": [5, 6, 7, 330], "frequency_penalty": 2},
    {"logit_bias": {7: 5, 8: 4.5, 330: 4}},
    {"logit_bias": {EOS: 50}, "min_tokens": 7},
    {"logit_bias": {9: 50, EOS: 40}, "stop_token_ids": [9], "min_tokens": 3},
    {"logit_bias": {9: 4}, "stop_token_ids": [9, 10], "n": 3},
    {"temperature": 1.3, "top_k": 30, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.3, "n": 2},
]


def test_every_token_of_a_mixed_batch_is_what_the_formulas_draw(engine, model):
    requests = [request(PROMPT, seed=i, max_tokens=12, **each) for i, each in enumerate(SETTINGS)]
    for asked, output in zip(requests, run(engine, *requests), strict=True):
        params = asked.params
        assert len(output.outputs) == params.n
        for drawn in output.outputs:
            tokens, ends = drawn.token_ids, {EOS, *params.stop_token_ids}
            seed = params.seed if params.n == 1 else child_seed(params.seed, drawn.index)
            rows = logits_of(model, PROMPT + tokens)[len(PROMPT) - 1 : -1].numpy()
            assert tokens == [
                expected_token(process(row, params, PROMPT, tokens[:i]), params, seed, len(PROMPT) + i)
                for i, row in enumerate(rows)
            ], params
            assert not ends & set(tokens[:-1])
            assert drawn.finish_reason == ("stop" if tokens[-1] in ends else "length")
            assert drawn.stop_reason == (tokens[-1] if tokens[-1] in params.stop_token_ids else None)


@pytest.mark.parametrize("settings", [{"repetition_penalty": 1.6}, {"repetition_penalty": 0.7}])
def test_greedy_text_equals_transformers_generate(engine, model, settings):
    expected = model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=20, **settings)
    assert PROMPT + sample(engine, temperature=0, max_tokens=20, **settings).token_ids == expected[0].tolist()


def assert_scored(entries, row, token, count):
    logprobs, row = row.log_softmax(0).tolist(), row.numpy()
    assert next(iter(entries)) == token
    assert len(entries) == count + (entries[token].rank > count)
    for each, entry in entries.items():
        assert entry.logprob == pytest.approx(logprobs[each], abs=CLOSE)
        assert (row > row[each] + CLOSE).sum() < entry.rank <= (row >= row[each] - CLOSE).sum()
        assert each == token or entry.rank <= count
        assert isinstance(entry.decoded_token, str)


@pytest.mark.parametrize("options", [{}, {"max_num_tokens": 4}])
def test_log_probabilities_are_the_models_own(tiny_model, model, options):
    shaping = {"temperature": 0.6, "logit_bias": {7: 5}, "repetition_penalty": 1.4, "top_k": 9, "seed": 1}
    counts = [(0, 3, 2), (5, 0, 20), (-1, -1, 1024), (2, 1000, 1)]
    requests = [
        request(PROMPT, logprobs=a, prompt_logprobs=b, confidence_top_k=c, max_tokens=5, **shaping)
        for a, b, c in counts
    ]
    plain, *outputs = run(
        open_engine(tiny_model, **options), request(PROMPT, max_tokens=5, **shaping), *requests
    )
    assert (plain.prompt_logprobs, plain.outputs[0].logprobs, plain.outputs[0].confidences) == (None,) * 3
    for (count, prompt_count, top), output in zip(counts, outputs, strict=True):
        drawn = output.outputs[0]
        assert drawn.token_ids == plain.outputs[0].token_ids
        rows = logits_of(model, PROMPT + drawn.token_ids)[:-1]
        assert output.prompt_logprobs[0] is None
        for entries, row, token in zip(output.prompt_logprobs[1:], rows[:5], PROMPT[1:], strict=True):
            assert_scored(entries, row, token, VOCAB if prompt_count in (-1, 1000) else prompt_count)
        for entries, row, token in zip(drawn.logprobs, rows[5:], drawn.token_ids, strict=True):
            assert_scored(entries, row, token, VOCAB if count == -1 else count)
        total = sum(entries[t].logprob for entries, t in zip(drawn.logprobs, drawn.token_ids, strict=True))
        assert drawn.cumulative_logprob == pytest.approx(total)
        confidences = -rows[5:].log_softmax(1).topk(min(top, VOCAB)).values.mean(1)
        assert drawn.confidences == pytest.approx(confidences.tolist(), abs=CLOSE)


def test_log_probabilities_under_a_grammar_are_of_what_it_allows(engine):
    drawn = sample(engine, structured_outputs={"regex": "[xyz]{4}"}, logprobs=-1, seed=0)
    for entries in drawn.logprobs:
        assert {entry.decoded_token for entry in entries.values()} == set("xyz")
        assert sum(math.exp(entry.logprob) for entry in entries.values()) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("word", ["a", "ab", "aba", "a b", "The", "é"])
def test_a_bad_word_never_appears_however_it_is_spelled(engine, word):
    tokenizer = engine.tokenizer
    letters = set(f" {word}z".encode())
    pieces = [t for t in range(3, 320) if set(tokenizer.token_bytes(t)) <= letters]
    settings = {"allowed_token_ids": pieces, "temperature": 2, "max_tokens": 60, "n": 16, "seed": 0}
    free, banned = run(engine, request(PROMPT, **settings), request(PROMPT, bad_words=[word], **settings))
    assert any(word in each.text for each in free.outputs)
    assert not any(word in each.text or each.finish_reason != "length" for each in banned.outputs)


def test_ends_and_their_text(engine):
    (letter,) = engine.tokenizer.encode("q")
    stop = {"logit_bias": {letter: 99}, "stop_token_ids": [letter], "max_tokens": 3}
    end = {"logit_bias": {EOS: 99}, "max_tokens": 3}
    for settings, expected in [
        (stop, ("", [letter], "stop", letter)),
        (stop | {"ignore_eos": True}, ("", [letter], "stop", letter)),
        (stop | {"include_stop_str_in_output": True}, ("q", [letter], "stop", letter)),
        (stop | {"max_tokens": 1}, ("", [letter], "stop", letter)),
        (end, ("", [EOS], "stop", None)),
        (end | {"ignore_eos": True}, ("", [EOS] * 3, "length", None)),
        (
            end | {"ignore_eos": True, "skip_special_tokens": False},
            ("<|im_end|>" * 3, [EOS] * 3, "length", None),
        ),
        ({"logit_bias": {letter: 99}, "stop": "qq", "min_tokens": 4}, ("qqq", [letter] * 5, "stop", "qq")),
        (
            {"logit_bias": {letter: 99}, "detokenize": False, "max_tokens": 2},
            ("", [letter] * 2, "length", None),
        ),
        ({"allowed_token_ids": [330], "max_tokens": 2}, ("", [330] * 2, "length", None)),
    ]:
        drawn = sample(engine, **settings)
        assert (drawn.text, drawn.token_ids, drawn.finish_reason, drawn.stop_reason) == expected, settings


def test_min_tokens_up_to_max_tokens_and_across_a_resume(engine):
    settings = {"logit_bias": {EOS: 99}, "min_tokens": 4, "seed": 0}
    whole = sample(engine, **settings).token_ids
    assert whole.index(EOS) == 4
    assert sample(engine, resume=whole[:2], **settings).token_ids == whole
    assert sample(engine, max_tokens=4, **settings).token_ids == whole[:4]


@pytest.mark.parametrize(("regex", "length"), [("[xy]{2}", 2), ("[xy]+", 5), ("[xy]{1,3}", 3), ("", 0)])
def test_min_tokens_holds_back_the_end_until_the_grammar_has_finished(engine, regex, length):
    constraint = {"regex": regex} if regex else {"choice": [""]}
    drawn = sample(engine, structured_outputs=constraint, min_tokens=5, logit_bias={EOS: 99})
    assert (len(drawn.text), drawn.finish_reason) == (length, "stop")


def test_ends_wait_for_the_grammar(engine):
    (letter,) = engine.tokenizer.encode("q")
    settings = {"structured_outputs": {"regex": "[xy]{3,9}"}, "stop_token_ids": [letter]}
    for end in (EOS, letter):
        drawn = sample(engine, logit_bias={end: 99}, **settings)
        assert (len(drawn.text), drawn.token_ids[-1], drawn.finish_reason) == (3, end, "stop")


def test_a_thinking_budget_overrides_the_masks(tiny_thinker):
    engine = open_engine(tiny_thinker)
    start, end, letter = engine.tokenizer.encode("<think></think>q")
    asked = request([40, start], thinking_token_budget=3, allowed_token_ids=[letter], max_tokens=6)
    assert run(engine, asked)[0].outputs[0].token_ids == [letter] * 3 + [end] + [letter] * 2


def test_masks_that_leave_no_token_fail_that_request_alone(engine):
    x, y = engine.tokenizer.encode("xy")
    letters = StructuredOutputsParams(regex="[ab]{3}")
    emptied = [
        {"allowed_token_ids": [EOS], "min_tokens": 1},
        {"allowed_token_ids": [x], "stop_token_ids": [x], "min_tokens": 2, "temperature": 0},
        {"allowed_token_ids": [x], "bad_words": ["x"], "logprobs": 2, "confidence_top_k": 2},
        {"allowed_token_ids": [x], "bad_words": ["xxx"], "n": 3, "top_p": 0.5, "top_k": 2, "min_p": 0.1},
        {"allowed_token_ids": [x, y], "structured_outputs": letters},
        {"bad_words": ["a", "b"], "structured_outputs": letters},
    ]
    alone = sample(engine, seed=4)
    *failed, neighbour = run(engine, *(request(PROMPT, **each) for each in emptied), request(PROMPT, seed=4))
    assert all("no token can be sampled" in output.error for output in failed)
    assert neighbour.outputs[0] == alone == sample(engine, seed=4)


def test_nothing_leaks_into_a_reused_slot_or_a_neighbour(tiny_model, engine):
    settings = [*SETTINGS, {"bad_words": ["a", "e", " "]}, {"structured_outputs": {"regex": "[a-z]{9}"}}]

    def requests():
        return [request(PROMPT, seed=7, max_tokens=7 + i % 5, **each) for i, each in enumerate(settings)]

    alone = [run(open_engine(tiny_model, kv_cache_tokens=256), each)[0].outputs for each in requests()]
    for crowded in (
        engine,
        open_engine(tiny_model, max_batch_size=1),
        open_engine(tiny_model, max_batch_size=3),
    ):
        assert [output.outputs for output in run(crowded, *requests())] == alone
        assert [output.outputs for output in run(crowded, *requests()[::-1])] == alone[::-1]


@pytest.mark.filterwarnings("ignore:temperature")
@pytest.mark.parametrize("settings", [{"top_p": 1e-4}, {"top_p": 1e-4, "temperature": 1e-4}, {"top_k": 1}])
def test_nearly_greedy_settings_are_greedy(engine, settings):
    drawn = sample(engine, logprobs=1, **settings)
    assert drawn.token_ids == sample(engine, temperature=0).token_ids
    assert math.isfinite(drawn.cumulative_logprob)


def test_seeds(engine):
    seeds = [None, None, -1, -1, 0, 1, -2, 2**63 - 1, -(2**63), 2**64 - 3]
    assert len({tuple(sample(engine, seed=seed).token_ids) for seed in seeds}) == len(seeds)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, device="cpu", threads=1, kv_cache_tokens=1024) as llm:
        yield llm


WRONG = {
    "n": [0, 1.5, 10**6],
    "temperature": [-1, 2.01, math.nan, math.inf, "hot", None],
    "top_k": [0.01, -2, math.nan, math.inf],
    "top_p": [0, 1.01, math.nan],
    "min_p": [-0.1, 1.1, math.nan],
    "repetition_penalty": [0, math.nan, math.inf],
    "frequency_penalty": [2.1, math.nan],
    "presence_penalty": [-2.1, math.nan],
    "seed": [0.5, 2**64, math.nan],
    "max_tokens": [0, 2.5],
    "min_tokens": [-1, 17],
    "logprobs": [-2, 0.5],
    "prompt_logprobs": [-2],
    "confidence_top_k": [0],
    "stop": [[""], [5]],
    "bad_words": [[""], [[5]], ["x"] * 2 + [str(i) for i in range(200)]],
    "stop_token_ids": [[VOCAB], [-1], [2**40], [0.5], "12", list(range(200))],
    "allowed_token_ids": [[], [VOCAB], [-1], [2**70], [5] * 2000],
    "logit_bias": [{VOCAB: 1}, {-1: 1}, {5: math.nan}, {5: math.inf}, {"five": 1}, [5]],
    "thinking_token_budget": [-2, True, 1.0],
    "extra_args": [[1]],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name in WRONG for value in WRONG[name]])
def test_a_wrong_value_is_refused_by_name_and_the_engine_goes_on(llm, name, value):
    params = SamplingParams()
    setattr(params, name, value)  # Past the constructor's check.
    with pytest.raises(InputError, match=name):
        llm.generate(["a", "b"], [SamplingParams(), params], use_tqdm=False)
    (output,) = llm.generate("a", SamplingParams(max_tokens=1, allowed_token_ids=[5]), use_tqdm=False)
    assert output.outputs[0].token_ids == [5]


UNSUPPORTED = {
    "flat_logprobs": [True],
    "logprob_token_ids": [[5], np.arange(3)],
    "prompt_logprob_token_ids": [[[5]]],
    "prompt_logprob_start": [1],
    "skip_reading_prefix_cache": [True],
    "trace_decode_token_ids": [[5]],
    "routed_experts_prompt_start": [1],
    "watermarking": [True],
    "logits_processors": [[print]],
    "truncate_prompt_tokens": [5],
    "skip_clone": [True],
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_what_is_unsupported_reads_as_off_and_is_refused_by_name(name):
    assert not getattr(SamplingParams(), name)
    for value in UNSUPPORTED[name]:
        with pytest.raises(InputError, match=f"{name} is not supported"):
            SamplingParams(**{name: value})
        with pytest.raises(ValueError, match=name):
            setattr(SamplingParams(), name, value)


def test_what_is_unsupported_may_be_stated_as_off(engine):
    off = {"flat_logprobs": False, "logprob_token_ids": None, "skip_reading_prefix_cache": False}
    assert sample(engine, seed=1, **off) == sample(engine, seed=1)
    assert BeamSearchParams(2, 3, allowed_token_ids=None) == BeamSearchParams(2, 3)
    with pytest.raises(ValueError, match="allowed_token_ids"):
        BeamSearchParams(2, 3, allowed_token_ids=[5])


def test_fields_may_be_given_by_position():
    assert SamplingParams(2, 0.5) == SamplingParams(n=2, presence_penalty=0.5)
    assert BeamSearchParams(2, 3, True) == BeamSearchParams(beam_width=2, max_tokens=3, ignore_eos=True)
    assert RepetitionDetectionParams(4, 1, 3).min_count == 3
    with pytest.raises(TypeError, match="too many values for n"):
        SamplingParams(2, n=3)


def test_a_bias_of_minus_infinity_bans_a_token(engine):
    assert set(sample(engine, allowed_token_ids=[5, 6], logit_bias={5: -math.inf}).token_ids) == {6}


def test_processors_can_read_the_ids_that_vllm_adds(tiny_model):
    seen = []

    class Reader(LogitsProcessor):
        @classmethod
        def validate_params(cls, params):
            seen.append((params.all_stop_token_ids, params.eos_token_id, params.bad_words_token_ids))

        def add_request(self, slot, params):
            self.validate_params(params.clone().replace(top_k=3))

        def apply(self, logits, ctx):
            return logits

    engine = open_engine(tiny_model, logits_processors=[Reader])
    sample(engine, stop_token_ids=[9], bad_words=["hello"], max_tokens=1)
    assert seen == [({9}, None, None), ({9, EOS}, EOS, engine.tokenizer.spellings("hello"))]


def test_numpy_values_are_taken(engine):
    plain = sample(engine, top_k=5, seed=3, temperature=0.5, allowed_token_ids=[4, 5, 6], logit_bias={4: 1})
    assert plain == sample(
        engine,
        top_k=np.int64(5),
        seed=np.int32(3),
        temperature=np.float32(0.5),
        allowed_token_ids=np.arange(4, 7),
        logit_bias={np.int64(4): np.float32(1)},
    )
