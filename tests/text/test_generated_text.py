"""Text, stop strings and banned words through the whole engine."""

import re

import pytest

from moot import LLM, RequestOutputKind, SamplingParams
from moot.core.sampling_params import RepetitionDetectionParams
from tests.text.tokenizer_kinds import byte_tokens, sentencepiece_tokenizer
from tests.tiny_models import write_tiny_model

EOS = 2


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def llm(request, tiny_model, tmp_path_factory):
    if request.param == "sentencepiece":
        tiny_model = write_tiny_model(tmp_path_factory.mktemp("mistral"), "mistral", vocab_size=383)
        sentencepiece_tokenizer().save_pretrained(tiny_model)
    with LLM(tiny_model, threads=1, kv_cache_tokens=4096) as llm:
        yield llm


def params(**fields):
    return SamplingParams(**{"max_tokens": 40, "seed": 0, "ignore_eos": True, **fields})


def sample(llm, **fields):
    """One whole sample, having checked that streaming it gives the same."""
    (whole,) = llm.generate("The", params(**fields), use_tqdm=False)[0].outputs
    deltas = [
        one.outputs[0] for one in llm.stream("The", params(output_kind=RequestOutputKind.DELTA, **fields))
    ]
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
    assert all(whole.text.startswith(one.outputs[0].text) for one in llm.stream("The", params(**fields)))
    return whole


def spell(llm, text):
    return llm.engine.tokenizer.pieces.spell(text.encode())


def text_of(llm, ids):
    tokenizer = llm.engine.tokenizer
    shown = [token for token in ids if token not in tokenizer.hf.all_special_ids and token > EOS]
    return b"".join(map(tokenizer.token_bytes, shown)).decode(errors="replace")


@pytest.mark.parametrize("seed", range(4))
def test_random_bytes_stream_as_they_decode(llm, seed):
    whole = sample(llm, seed=seed, temperature=2.0)
    assert whole.text == text_of(llm, whole.token_ids)
    assert "\ufffd" in whole.text


def test_a_character_split_across_tokens_is_never_shown_in_part(llm):
    whole = sample(llm, structured_outputs={"regex": "[🙂é你]{6}"})
    assert re.fullmatch("[🙂é你]{6}", whole.text)
    assert len(whole.token_ids) >= 12


def test_a_sample_cut_inside_a_character_ends_in_a_replacement(llm):
    assert sample(llm, structured_outputs={"choice": ["#🙂"]}, max_tokens=3).text == "#\ufffd"


def test_logits_past_the_tokenizer_have_no_text(llm):
    spare = llm.engine.info.vocab_size - 1
    assert spare >= len(llm.get_tokenizer())
    whole = sample(llm, logit_bias={spare: 100}, max_tokens=3, logprobs=1, stop="a")
    assert (whole.token_ids, whole.text) == ([spare] * 3, "")


@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_stop_strings_cut_where_a_search_of_the_free_text_does(llm, seed, include):
    fields = {"seed": seed, "allowed_token_ids": spell(llm, "The answer is 72, so the total")}
    free = sample(llm, **fields)
    stops = [free.text[20 + seed : 31], free.text[24:26] + free.text[26 : 26 + seed], "never"]
    end, stop = next((e, s) for e in range(40) for s in stops if free.text[:e].endswith(s))
    cut = sample(llm, stop=stops, include_stop_str_in_output=include, **fields)
    assert (cut.finish_reason, cut.stop_reason) == ("stop", stop)
    assert cut.text == free.text[: end if include else end - len(stop)]
    assert cut.token_ids == free.token_ids[: len(cut.token_ids)]
    assert len(text_of(llm, cut.token_ids[:-1])) < end <= len(text_of(llm, cut.token_ids))


def test_a_stop_string_inside_a_token_delivers_what_is_before_it(llm):
    whole = sample(llm, allowed_token_ids=spell(llm, " answer"), stop="sw")
    assert (whole.text, len(whole.token_ids)) == (" an", 1)


def test_the_start_of_a_stop_string_is_released_at_the_end(llm):
    whole = sample(llm, allowed_token_ids=spell(llm, "#"), stop="####!", max_tokens=6)
    assert (whole.text, whole.finish_reason) == ("######", "length")


@pytest.mark.parametrize(("min_tokens", "text"), [(0, ""), (1, ""), (2, "#"), (5, "####")])
def test_a_stop_string_must_end_after_min_tokens(llm, min_tokens, text):
    assert sample(llm, allowed_token_ids=spell(llm, "#"), stop="##", min_tokens=min_tokens).text == text


def test_a_stop_token_shows_only_when_asked(llm):
    fields = {"allowed_token_ids": spell(llm, "#"), "stop_token_ids": spell(llm, "#")}
    assert sample(llm, **fields).text == ""
    assert sample(llm, include_stop_str_in_output=True, **fields).text == "#"


def test_special_tokens_show_only_when_asked(llm):
    fields = {"allowed_token_ids": [1], "max_tokens": 2}
    assert sample(llm, **fields).text == ""
    assert sample(llm, skip_special_tokens=False, **fields).text == llm.get_tokenizer().decode([1]) * 2


def test_without_detokenize_there_are_only_ids(llm):
    whole = sample(llm, detokenize=False)
    assert (whole.text, whole.token_ids) == ("", sample(llm).token_ids)


@pytest.mark.parametrize("word", ["is", "é", "is is"])
def test_a_banned_word_never_appears_however_it_begins(llm, word):
    tokenizer = llm.engine.tokenizer
    allowed = byte_tokens(tokenizer, f'{word} \n"'.encode()) + spell(llm, " is") * (word != "é")
    counts = []
    for bad_words in ([], [word]):
        settings = params(
            n=8, max_tokens=100, temperature=2.0, allowed_token_ids=allowed, bad_words=bad_words
        )
        (output,) = llm.generate("The", settings, use_tqdm=False)
        assert output.error is None
        counts.append(sum(one.text.count(word) for one in output.outputs))
    assert counts[0] > 0 == counts[1]


def test_a_loop_ends_the_sample(llm):
    loop = RepetitionDetectionParams(max_pattern_size=4, min_count=5)
    whole = sample(llm, allowed_token_ids=spell(llm, "#"), repetition_detection=loop)
    assert (whole.text, whole.finish_reason, whole.stop_reason) == (
        "#####",
        "repetition",
        "repetition_detected",
    )
    assert (
        sample(llm, allowed_token_ids=spell(llm, "#"), repetition_detection=loop, min_tokens=8).text
        == "#" * 8
    )


def test_a_prompt_with_a_lone_surrogate_is_refused(llm):
    with pytest.raises(ValueError, match="surrogate"):
        llm.generate("a\ud83d", params(), use_tqdm=False)
    assert len(sample(llm).token_ids) == 40
