"""The fused sampler: masks, bias, penalties, temperature, filters and the draw, a row to an item."""

from __future__ import annotations

import math

import numpy as np

from moot.kernels.cpu.draw import draw
from moot.kernels.cpu.host import LANES
from moot.kernels.cpu.native import Floats, Ints, Longs, as_ints, as_shorts, is_given, outlined
from moot.kernels.cpu.selection import first_index, peak_of
from moot.kernels.cpu.vectors import (
    MINUS_INFINITY,
    copy_scaled,
    fill,
    flags_of,
    load_first,
    store_first,
    where,
)
from moot.kernels.records import NO_TOKEN, Count, RowMode, Stage

_GRAMMAR, _RULES, _PENALTIES, _SCALE, _DRAW = (stage.value for stage in Stage)
_PROMPT_LENGTH, _MIN_LENGTH, _ALLOWED_IDS, _BIASES, _STOP_IDS, _BAD_TOKENS = map(int, Count)
_COUNTS, _GIVEN, _DRAW_MASKED = len(Count), int(RowMode.GIVEN), int(RowMode.DRAW_MASKED)


def scratch_floats(size: int) -> int:
    return 2 * (size + LANES)


@outlined
def _keep_only(row: Floats, size: int, ids: Ints, count: int, kept: Floats) -> None:
    for i in range(count):
        kept[i] = row[ids[i]]
    fill(row, size, MINUS_INFINITY)
    for i in range(count):
        row[ids[i]] = kept[i]


@outlined
def _ban_words(row: Floats, words: Ints, count: int, output: Ints, generated: int) -> None:
    start = 0
    for end in range(count):
        if words[end] < 0:
            before = end - start
            matched = 0
            while (
                matched < before <= generated
                and words[start + matched] == output[generated - before + matched]
            ):
                matched += 1
            if matched == before:
                row[~words[end]] = MINUS_INFINITY
            start = end + 1


@outlined
def _penalize(
    row: Floats, penalties: Floats, history: Ints, prompt_length: int, length: int, uses: Ints
) -> None:
    """Costs the length of the history, not of the vocabulary: only the entries of seen tokens are touched."""
    repetition, frequency, presence = penalties[0], penalties[1], penalties[2]
    for i in range(length):
        token = history[i]
        if token >= 0:
            uses[token] = 0
    for i in range(prompt_length, length):
        token = history[i]
        if token >= 0:
            uses[token] += 1
    for i in range(length):
        token = history[i]
        if token >= 0 and uses[token] >= 0:
            logit = row[token] / repetition if row[token] > 0 else row[token] * repetition
            if uses[token]:
                logit -= frequency * np.float32(uses[token]) + presence
            row[token], uses[token] = logit, -1


def sample(
    index: int,
    scratch: Floats,
    logits: Floats,
    raw: Floats,
    size: int,
    stages: int,
    history: Ints,
    max_length: int,
    slots: Ints,
    positions: Ints,
    modes: Ints,
    temperatures: Floats,
    top_k: Ints,
    top_p: Floats,
    min_p: Floats,
    seeds: Longs,
    penalties: Floats,
    counts: Ints,
    allowed_ids: Ints,
    bias_ids: Ints,
    bias_values: Floats,
    stop_ids: Ints,
    bad_tokens: Ints,
    masks: Ints,
    list_width: int,
    bad_width: int,
    tokens: Ints,
) -> None:
    row, slot, position = logits + index * size, slots[index], positions[index]
    history, counts, penalties = history + slot * max_length, counts + slot * _COUNTS, penalties + slot * 3
    if stages & _GRAMMAR and modes[index] == _DRAW_MASKED:
        allowed = as_shorts(masks + index * ((size + 31) // 32))
        for i in range(0, size, LANES):
            x = load_first(row + i, size - i, 0.0)
            store_first(row + i, size - i, where(flags_of(allowed[i // LANES]), x, MINUS_INFINITY))
    if is_given(raw):
        copy_scaled(row, raw + index * size, size, 1.0)
    if modes[index] == _GIVEN:
        tokens[index] = history[position]
        return

    prompt_length, lists = counts[_PROMPT_LENGTH], slot * list_width
    if stages & _RULES:
        if counts[_ALLOWED_IDS]:
            _keep_only(row, size, allowed_ids + lists, counts[_ALLOWED_IDS], scratch)
        for i in range(counts[_BIASES]):
            row[bias_ids[lists + i]] += bias_values[lists + i]
        if position < counts[_MIN_LENGTH]:
            for i in range(counts[_STOP_IDS]):
                row[stop_ids[lists + i]] = MINUS_INFINITY
        words = bad_tokens + slot * bad_width
        _ban_words(row, words, counts[_BAD_TOKENS], history + prompt_length, position - prompt_length)
    if stages & _PENALTIES and (penalties[0] != 1 or penalties[1] != 0 or penalties[2] != 0):
        _penalize(row, penalties, history, prompt_length, position, as_ints(scratch))

    temperature = temperatures[slot]
    if stages & _SCALE and temperature > 0 and temperature != 1:
        copy_scaled(row, row, size, np.float32(1) / temperature)
    peak = peak_of(row, size)
    if stages & _SCALE and temperature > 0 and min_p[slot] > 0:
        least = peak + math.log(min_p[slot])
        for i in range(0, size, LANES):
            x = load_first(row + i, size - i, 0.0)
            store_first(row + i, size - i, where(x < least, MINUS_INFINITY, x))

    if stages & _DRAW:
        if not peak > MINUS_INFINITY:
            token = NO_TOKEN
        elif temperature == 0 or peak == np.inf:
            token = first_index(row, size, peak)
        else:
            token = draw(row, size, peak, top_k[slot], top_p[slot], seeds[slot], position, scratch)
        tokens[index] = history[position] = token
