import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from moot import BeamSearchParams, SamplingParams
from moot.core.errors import InputError
from moot.models.prompt_tuning import load_prompt_embeddings

PROMPT = [5, 80, 200, 17, 44]
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
PLAIN = {"do_sample": False, "max_new_tokens": 8, "eos_token_id": None, "pad_token_id": 0}


def table(rows, seed=0):
    return 0.2 * torch.randn(rows, 72, generator=torch.Generator().manual_seed(seed))


def embedded(reference, virtual):
    return torch.cat([virtual, reference.get_input_embeddings()(torch.tensor(PROMPT))])[None]


def write_adapter(tiny_model, folder, config):
    torch.manual_seed(0)
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config).eval()
    tuned.save_pretrained(folder)
    return tuned


@pytest.fixture
def adapter(tiny_model, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6)
    return tmp_path, write_adapter(tiny_model, tmp_path, config)


@pytest.mark.parametrize("rows", [1, 64, 70])
def test_a_table_is_transformers_inputs_embeds(tiny_model, load, reference, rows):
    llm = load(tiny_model, max_prompt_embedding_table_size=70, max_num_tokens=24, gather_context_logits=True)
    (output,) = llm.generate(
        [PROMPT], GREEDY.replace(return_context_logits=True), prompt_embeddings=table(rows)
    )
    inputs = embedded(reference, table(rows))
    assert output.outputs[0].token_ids == reference.generate(inputs_embeds=inputs, **PLAIN)[0].tolist()
    expected = reference(inputs_embeds=inputs).logits[0, rows:]
    torch.testing.assert_close(output.context_logits, expected, atol=0.03, rtol=0.01)


def test_beams_take_a_table(tiny_model, load, reference):
    llm = load(tiny_model, max_prompt_embedding_table_size=4, max_beam_width=3)
    (output,) = llm.beam_search([PROMPT], BeamSearchParams(3, 8, ignore_eos=True), prompt_embeddings=table(4))
    inputs = embedded(reference, table(4))
    expected = reference.generate(inputs_embeds=inputs, num_beams=3, num_return_sequences=3, **PLAIN)
    assert [beam.tokens[len(PROMPT) :] for beam in output.sequences] == expected.tolist()


def test_an_adapter_gives_pefts_tokens(tiny_model, load, adapter):
    folder, tuned = adapter
    llm, prompt = load(tiny_model, max_prompt_embedding_table_size=6), torch.tensor([PROMPT])
    expected = tuned.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **PLAIN)
    with_it, without = llm.generate([PROMPT] * 2, GREEDY, prompt_embeddings=[str(folder), None])
    assert with_it.outputs[0].token_ids == expected[0, -8:].tolist() != without.outputs[0].token_ids


def test_only_equal_tables_share_pages(tiny_model, load):
    first, second = table(70), table(70)
    second[0] += 1

    def run(llm, *tables):
        params = GREEDY.replace(logprobs=0)
        outputs = llm.generate([PROMPT] * len(tables), params, prompt_embeddings=list(tables))
        return [(output.outputs[0].cumulative_logprob, output.num_cached_tokens) for output in outputs]

    def fresh():
        return load(tiny_model, max_prompt_embedding_table_size=70)

    (one,), (other,), llm = run(fresh(), first), run(fresh(), second), fresh()
    assert one != other and run(fresh(), first, second) == [one, other]
    assert run(llm, first) + run(llm, second) + run(llm, first.clone()) == [one, other, (one[0], 74)]


def test_tensors_come_in_the_usual_forms():
    for form in (table(3)[None], table(3).numpy(), torch.nn.Parameter(table(3))):
        assert torch.equal(load_prompt_embeddings(form), table(3))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (table(5), "max_prompt_embedding_table_size"),
        (table(2)[:, :70], "72"),
        (table(2)[0], "72"),
        (table(2) / 0, "finite"),
        (table(2).long(), "floating"),
        (3, "not int"),
        ("no/such/adapter", "not a folder"),
    ],
)
def test_a_wrong_table_is_refused(tiny_model, load, source, message):
    with pytest.raises(InputError, match=message):
        load(tiny_model, max_prompt_embedding_table_size=4).generate(
            [PROMPT], GREEDY, prompt_embeddings=source
        )


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        (peft.LoraConfig(task_type="CAUSAL_LM"), "LORA"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PREFIX_TUNING"),
    ],
)
def test_other_adapters_are_refused_by_name(tiny_model, tmp_path, config, kind):
    write_adapter(tiny_model, tmp_path, config)
    with pytest.raises(InputError, match=kind):
        load_prompt_embeddings(tmp_path)


def test_a_broken_adapter_is_refused(adapter):
    folder, weights = adapter[0], adapter[0] / "adapter_model.safetensors"
    config = json.loads((folder / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | {"num_virtual_tokens": 7}))
    with pytest.raises(InputError, match="states"):
        load_prompt_embeddings(folder)
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        load_prompt_embeddings(folder)
    weights.rename(folder / "adapter_model.bin")
    with pytest.raises(InputError, match=r"\.bin"):
        load_prompt_embeddings(folder)
