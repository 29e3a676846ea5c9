import pytest

from moot.text.spellings import TOKEN_BUDGET
from tests.text.tokenizer_kinds import KINDS, tokenizer_of


def holds_a_spelling(tokenizer, ids, word):
    spellings = tokenizer.spellings(word)
    return any(ids[at : at + len(s)] == s for s in spellings for at in range(len(ids)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "word", ["answer", " total", "the answer", "New York", "naïve", "你好", "72", "...", "'s"]
)
def test_a_word_is_caught_whatever_surrounds_it(kind, word):
    tokenizer = tokenizer_of(kind)
    for before in ["", " ", "\n", "a\n\n", "a  ", '"', ' "', '{"', "(", "-", "_", "a.", "\t", "\\"]:
        for after in ["", " a", ".", '",', "\n"]:
            ids = tokenizer.encode(before + word.lstrip() + after, add_special_tokens=False)
            assert holds_a_spelling(tokenizer, ids, word), (before, after)


def every_split(tokenizer, data):
    if not data:
        yield []
    for end in range(1, len(data) + 1):
        for token in tokenizer.pieces.text_tokens.get(data[:end], ()):
            yield from ([token, *rest] for rest in every_split(tokenizer, data[end:]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("word", ["hello", "total", "é"])
def test_a_short_word_is_caught_however_it_is_split(kind, word):
    tokenizer = tokenizer_of(kind)
    splits = [*every_split(tokenizer, word.encode()), *every_split(tokenizer, b" " + word.encode())]
    assert splits
    assert all(holds_a_spelling(tokenizer, ids, word) for ids in splits)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("word", ["cat", "the answer", "你好", "!", "\n"])
def test_every_spelling_writes_the_word(kind, word):
    tokenizer = tokenizer_of(kind)
    for spelling in tokenizer.spellings(word):
        assert word.encode() in b"".join(map(tokenizer.token_bytes, spelling))


def test_longer_words_are_left_alone():
    tokenizer = tokenizer_of("smol")
    assert not holds_a_spelling(tokenizer, tokenizer.encode("The cats scatter education category"), "cat")


def test_a_special_token_can_be_banned():
    assert [1] in tokenizer_of("smol").spellings("<|im_start|>")


@pytest.mark.parametrize("word", ["internationalization", "the quick brown fox " * 50, "-" * 1024])
def test_spellings_are_bounded(word):
    assert sum(map(len, tokenizer_of("smol").spellings(word))) <= TOKEN_BUDGET + 2 * len(word)
