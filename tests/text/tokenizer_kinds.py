"""Small tokenizers of each kind that supported checkpoints use."""

import json
from functools import cache
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from moot.text.tokenizer import Tokenizer
from tests.tiny_models import CHAT_TEMPLATE, CORPUS, SMOL, tiny_tokenizer

KINDS = ["byte_level", "sentencepiece", "legacy_sentencepiece", "smol"]


def sentencepiece_tokenizer(legacy=False):
    """Mistral's kind: a dummy space before the text, and byte tokens for what the vocabulary lacks."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(vocab_size=110, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    specials = ["<unk>", "<s>", "</s>"]
    names = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab = {name: token for token, name in enumerate(names)}
    merges = [tuple(pair) for pair in learned["merges"]]
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    core.add_special_tokens(specials)
    if legacy:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


@cache
def tokenizer_of(kind):
    if kind == "smol":
        hf_hub_download(SMOL, "tokenizer_config.json")
        return Tokenizer.load(Path(hf_hub_download(SMOL, "tokenizer.json")).parent)
    if kind.endswith("sentencepiece"):
        return Tokenizer(sentencepiece_tokenizer(legacy=kind.startswith("legacy")))
    return Tokenizer(tiny_tokenizer(thinking=kind == "thinker"))


def byte_tokens(tokenizer, data):
    """One token for each byte."""
    return [tokenizer.pieces.text_tokens[bytes([byte])][0] for byte in data]
