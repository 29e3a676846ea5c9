import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from moot.core.sampling_params import SamplingParams
from moot.text.stream import TextStream
from moot.text.tokenizer import Tokenizer
from tests.text.tokenizer_kinds import byte_tokens, tokenizer_of


def word_tokenizer(words, decoder=None):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, words[0]))
    if decoder:
        core.decoder = decoder
    core.add_special_tokens(["<x>", "<y>"])
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=core))


WORDS = ["a", "b", "c", "ab", "ba", "aab", "abc", "cabab", "DEF", "G", "HI", "J", "?\n"]
PLAIN = word_tokenizer(WORDS, tokenizers.decoders.Fuse())


def run(tokenizer, ids, prompt=(0,), **fields):
    """The pieces streamed after each token and at the end, and the stop string."""
    params = SamplingParams(max_tokens=None, **fields)
    stream = TextStream(tokenizer, prompt, params)
    pieces, stop = [], None
    for count, token in enumerate(ids):
        stop = stream.push(token, check_stop=count >= params.min_tokens)
        pieces.append(stream.take_new())
        assert stream.text == "".join(pieces)
        if stop:
            break
    stream.finish()
    pieces.append(stream.take_new())
    assert stream.text == "".join(pieces)
    return pieces, stop


def run_words(words, **fields):
    return run(PLAIN, [WORDS.index(word) for word in words], **fields)


def test_a_stop_string_that_spans_tokens_streams_none_of_itself():
    assert run_words(["a", "DEF", "G", "HI", "J"], stop="DEFGHIJ") == (["a", "", "", "", "", ""], "DEFGHIJ")


def test_text_before_a_stop_string_in_one_token_is_delivered():
    assert run_words(["?\n"], stop="\n") == (["?", ""], "\n")


def test_text_is_held_only_while_it_may_become_a_stop_string():
    assert run_words(["DEF", "G", "a", "DEF"], stop="DEFGHIJ") == (["", "", "DEFGa", "", "DEF"], None)


def test_nothing_is_held_when_the_stop_string_is_shown():
    assert run_words(["DEF", "G", "HI"], stop="FGH", include_stop_str_in_output=True)[0] == [
        "DEF",
        "G",
        "H",
        "",
    ]


@settings(max_examples=600)
@given(
    words=st.lists(st.sampled_from(WORDS[:8]), max_size=12),
    stops=st.lists(st.text("abc", min_size=1, max_size=6), max_size=4),
    min_tokens=st.integers(0, 5),
    include=st.booleans(),
)
def test_stopping_matches_a_search_of_the_whole_text(words, stops, min_tokens, include):
    text = "".join(words)
    ends = range(len("".join(words[:min_tokens])) + 1, len(text) + 1)
    end, stop = next(((e, s) for e in ends for s in stops if text[:e].endswith(s)), (len(text), None))
    pieces, found = run_words(words, stop=stops, min_tokens=min_tokens, include_stop_str_in_output=include)
    assert found == stop
    assert "".join(pieces) == text[: end if include or not stop else end - len(stop)]


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@given(data=st.binary(max_size=20) | st.text(max_size=10).map(str.encode))
def test_bytes_split_anywhere_decode_as_python_decodes_them(kind, data):
    tokenizer = tokenizer_of(kind)
    pieces, _ = run(tokenizer, byte_tokens(tokenizer, data), prompt=tokenizer.encode("a"))
    assert "".join(pieces) == data.decode(errors="replace")


@given(ids=st.lists(st.integers(0, 330), max_size=30), skip=st.booleans())
def test_any_tokens_give_the_text_that_transformers_gives(ids, skip):
    tokenizer = tokenizer_of("byte_level")
    pieces, _ = run(tokenizer, ids, skip_special_tokens=skip)
    assert "".join(pieces) == tokenizer.hf.decode(ids, skip_special_tokens=skip)


def test_a_stop_string_can_be_split_inside_a_character():
    tokenizer = tokenizer_of("byte_level")
    pieces, stop = run(tokenizer, byte_tokens(tokenizer, "🙃🙂!".encode()), stop="🙂")
    assert ("".join(pieces), stop) == ("🙃", "🙂")


def test_a_character_that_the_prompt_began_is_finished_or_left_out():
    tokenizer = tokenizer_of("byte_level")
    ids = byte_tokens(tokenizer, "a🙂b".encode())
    assert "".join(run(tokenizer, ids[3:], prompt=ids[:3])[0]) == "🙂b"
    assert "".join(run(tokenizer, ids[5:], prompt=ids[:3])[0]) == "b"


def test_sentencepiece_keeps_a_first_space_only_after_text():
    tokenizer = tokenizer_of("sentencepiece")
    ids = tokenizer.encode("answer is", add_special_tokens=False)
    assert "".join(run(tokenizer, ids, prompt=tokenizer.encode("The"))[0]) == " answer is"
    assert "".join(run(tokenizer, ids, prompt=tokenizer.encode(""))[0]) == "answer is"


def test_a_skipped_special_token_cannot_match_a_stop_string():
    tokenizer = tokenizer_of("byte_level")
    ids = tokenizer.encode("a<|im_start|>b")
    assert run(tokenizer, ids, stop="<|im") == (["a", "", "b", ""], None)
    assert run(tokenizer, ids, stop="<|im", skip_special_tokens=False) == (["a", "", ""], "<|im")


@pytest.mark.parametrize(("spaces", "text"), [(True, " a <x> <y> a"), (False, " a <x><y> a")])
def test_spaces_between_special_tokens(spaces, text):
    spaced = word_tokenizer(["a"])
    pieces, _ = run(spaced, [0, 1, 2, 0], skip_special_tokens=False, spaces_between_special_tokens=spaces)
    assert "".join(pieces) == text


def test_without_detokenize_there_is_no_text():
    assert run_words(["a", "b"], detokenize=False) == (["", "", ""], None)


def test_forks_go_their_own_ways():
    stream = TextStream(PLAIN, [0], SamplingParams(stop="ab"))
    for word in "ca":
        stream.push(WORDS.index(word), check_stop=True)
    twin = stream.fork()
    assert twin.push(WORDS.index("b"), check_stop=True) == "ab"
    assert stream.push(WORDS.index("c"), check_stop=True) is None
    assert (stream.text, twin.text) == ("cac", "c")
