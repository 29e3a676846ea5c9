"""A processor's state stays with its sample, whatever happens to the rows."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moot import SamplingParams
from moot.kernels.records import RowMode
from moot.logits_processors import (
    AdapterLogitsProcessor,
    BatchUpdate,
    LogitBiasLogitsProcessor,
    LogitsProcessor,
    MinPLogitsProcessor,
    MinTokensLogitsProcessor,
    MoveDirectionality,
    process_dict_updates,
)
from tests.sampling.harness import Bench, tensor
from tests.sampling.random_samples import random_sample

BUILT_IN = [MinPLogitsProcessor, LogitBiasLogitsProcessor, MinTokensLogitsProcessor]
SWAP, ONE_WAY = MoveDirectionality.SWAP, MoveDirectionality.UNIDIRECTIONAL
VOCAB, CPU = 33, torch.device("cpu")
seeds = st.integers(0, 2**31)
few = settings(max_examples=15)  # Each is a long history.


def random_updates(rng, size=6):
    """Updates of every shape that the interface allows, each with the rows that it leaves."""
    rows = [None] * size
    for _ in range(15):
        if rng.random() < 0.2 and any(rows):
            yield None, rows
            continue
        removed, added, moved = rng.permutation(size)[: rng.integers(3)].tolist(), [], []
        for row in removed:
            rows[row] = None
        for row in rng.permutation(size)[: rng.integers(4)].tolist():
            rows[row] = sample = random_sample(rng, VOCAB)
            added.append((row, sample.params, sample.prompt, sample.output))
        for _ in range(rng.integers(4)):
            (source, target), direction = rng.permutation(size)[:2].tolist(), [SWAP, ONE_WAY][rng.integers(2)]
            rows[source], rows[target] = rows[target] if direction is SWAP else None, rows[source]
            moved.append((source, target, direction))
        yield BatchUpdate(size, removed, added, moved), rows


@few
@given(seeds)
def test_dict_updates_follow_a_list_of_rows(seed):
    entries = {}
    for update, rows in random_updates(np.random.default_rng(seed)):
        before = dict(entries)
        # A seed of 0 is a state that is false but not None.
        changed = process_dict_updates(entries, update, lambda p, *_: p.seed % 3 if p.temperature else None)
        assert entries == {row: s.params.seed % 3 for row, s in enumerate(rows) if s and s.params.temperature}
        assert changed or entries == before
        assert not (changed and update is None)


class Marker(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        if params.top_k:
            return lambda prompt, output, row: row + len(prompt) + 100 * len(output)
        return (lambda output, row: row.add_(len(output))) if params.top_p < 1 else None


def by_formula(cls, row, params, prompt, output, _):
    if cls is MinPLogitsProcessor:
        probabilities = row.softmax(0)
        row[probabilities < params.min_p * probabilities.max()] = -math.inf
    elif cls is LogitBiasLogitsProcessor:
        for token, bias in (params.logit_bias or {}).items():
            row[token] += bias
    elif cls is MinTokensLogitsProcessor:
        row[params.stop_token_ids if len(output) < params.min_tokens else []] = -math.inf
    else:
        row += len(prompt) + 100 * len(output) if params.top_k else len(output) * (params.top_p < 1)


@pytest.mark.parametrize("cls", [*BUILT_IN, Marker])
@few
@given(seeds)
def test_processors_alone_under_adds_removals_moves_and_swaps(cls, seed):
    rng, processor = np.random.default_rng(seed), cls(None, CPU, False)
    for update, rows in random_updates(rng):
        processor.update_state(update)
        logits = tensor(rng.normal(0, 2, (len(rows), VOCAB)))
        expected = logits.clone()
        for row, sample in enumerate(rows):
            if sample:
                by_formula(cls, expected[row], *sample)
        torch.testing.assert_close(processor.apply(logits), expected)
        for sample in filter(None, rows):
            sample.output.append(1)


def test_an_adapter_alone_raises():
    processor, params = Marker(None, CPU, False), SamplingParams(top_k=1)
    with pytest.raises(ValueError, match="prompt ids"):
        processor.update_state(BatchUpdate(1, [], [(0, params, None, [])], []))
    processor.req_info[0] = lambda row: row[:1]
    with pytest.raises(ValueError, match=r"shape \[1\]"):
        processor.apply(torch.zeros(1, 4))


def engine_steps(rng, benches):
    """Admit, end and preempt samples, and give a changing few of them rows in a changing order."""
    seated, preempted = {}, []
    for _ in range(20):
        for slot in [slot for slot in seated if rng.random() < 0.2]:
            sample = seated.pop(slot)
            preempted += [sample] * int(rng.random() < 0.5)
            for bench in benches:
                bench.release(slot)
        for slot in [slot for slot in range(6) if slot not in seated and rng.random() < 0.5]:
            seated[slot] = preempted.pop() if preempted else random_sample(rng, VOCAB)
            for bench in benches:
                bench.admit(slot, *seated[slot])
        rows = []
        for slot in rng.permutation(list(seated)).tolist():
            length = len(benches[0].tokens[slot])
            rows += [(slot, length - 1, RowMode.GIVEN)] * int(rng.random() < 0.3)
            rows += [(slot, length, RowMode.DRAW)] * int(rng.random() < 0.8)
        yield seated, [list(column) for column in zip(*rows, strict=True)] or [[], [], []]
        for slot, _, mode in rows:
            if mode == RowMode.DRAW:
                seated[slot].output.append(token := int(rng.integers(VOCAB)))
                for bench in benches:
                    bench.sampler.history.write(slot, [token], len(bench.tokens[slot]))
                    bench.tokens[slot].append(token)


@pytest.mark.parametrize("processors", [BUILT_IN, *([cls] for cls in BUILT_IN)])
@few
@given(seeds)
def test_built_in_processors_equal_the_fused_path(processors, seed):
    rng = np.random.default_rng(seed)
    benches = Bench(VOCAB, rows=12), Bench(VOCAB, rows=12, processors=processors)
    for _, (slots, positions, modes) in engine_steps(rng, benches):
        results, logits = [], rng.normal(0, 3, (len(slots), VOCAB))
        for bench in benches:
            processed, raw = tensor(logits), torch.empty(logits.shape)
            tokens, failures = bench.sampler.sample(processed, *bench.batch(slots, positions, modes), raw)
            results.append((tokens.tolist(), failures, processed.tolist(), raw.tolist()))
        assert results[0] == results[1]


@few
@given(seeds)
def test_both_interfaces_see_just_the_drawing_rows_with_their_own_samples(seed):
    seen = {}

    class ByRow(LogitsProcessor):
        rows = {}

        def is_argmax_invariant(self):
            return False

        def update_state(self, update):
            if update is None:
                return
            assert not {row for row, *_ in update.added} & set(update.removed)
            for row in update.removed:
                del self.rows[row]
            for row, params, prompt, output in update.added:
                self.rows[row] = params.seed, prompt, output
            for source, target, direction in update.moved:
                assert direction is ONE_WAY and target not in self.rows
                self.rows[target] = self.rows.pop(source)
            assert sorted(self.rows) == list(range(update.batch_size))

        def apply(self, logits):
            rows = [self.rows[row] for row in range(len(logits))]
            seen["row"] = [(s, p, list(o), row.tolist()) for (s, p, o), row in zip(rows, logits, strict=True)]
            return logits

    class BySlot(LogitsProcessor):
        def __init__(self, vllm_config, req_states):
            self.states, self.staged, self.seeds = req_states, {}, {}

        def add_request(self, req_idx, sampling_params):
            self.staged[req_idx] = sampling_params.seed
            return True

        def apply_staged_writes(self):
            self.seeds.update(self.staged)

        def apply(self, logits, ctx):
            states, seen["slot"] = self.states, []
            assert ctx.expanded_idx_mapping.tolist() == ctx.idx_mapping.tolist() == list(ctx.idx_mapping_np)
            for row, slot in enumerate(ctx.idx_mapping_np):
                tokens = states.all_token_ids.gpu[slot, : states.total_len.gpu[slot]].tolist()
                start = states.prompt_len.np[slot]
                assert (ctx.input_ids[row], ctx.pos[row]) == (tokens[-1], len(tokens) - 1)
                assert start <= states.prefill_len.np[slot] <= ctx.seq_lens_upper_bound_np[row] == len(tokens)
                seen["slot"].append((self.seeds[slot], tokens[:start], tokens[start:]))
            return logits

    rng, bench = np.random.default_rng(seed), Bench(VOCAB, rows=12, processors=[ByRow, BySlot])
    for seated, (slots, positions, modes) in engine_steps(rng, [bench]):
        seen.update(row=[], slot=[])
        logits = np.repeat(np.arange(len(slots))[:, None] * 100, VOCAB, axis=1)
        bench.step(logits, slots, positions, modes)
        drawing = [(row, seated[slot]) for row, slot in enumerate(slots) if modes[row] == RowMode.DRAW]
        expected = sorted((s.params.seed, s.prompt, s.output, row) for row, s in drawing)
        assert not bench.failures
        assert sorted((*sample, round(max(row) / 100)) for *sample, row in seen["row"]) == expected
        assert sorted(seen["slot"]) == [entry[:3] for entry in expected]
