import asyncio

import pytest
import torch
import transformers

from moot.control import GenerationTask, RewardTask
from moot.core.errors import InputError
from moot.workers.reward import RewardWorker
from tests.tiny_models import tiny_tokenizer

PROMPT = "<|im_start|>user\nWhat?<|im_end|>\n<|im_start|>assistant\n"


def classifier(folder, kind, labels, separator=False):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<extra_0>"] * separator)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=331, num_labels=labels, max_position_embeddings=128, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"LlamaFor{kind}Classification")(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return lambda text: model(torch.tensor([tokenizer.encode(text)])).logits[0].detach()


def done(worker, task):
    asyncio.run(worker.run_task(task))
    return task


def reward(worker, response):
    return done(
        worker, RewardTask(custom_input_params={"question": "What?", "response": response})
    ).reward_value


def test_an_outcome_model_scores_the_conversation(tmp_path):
    logits = classifier(tmp_path, "Sequence", 1)
    worker, expected = RewardWorker.load(tmp_path, device="cpu"), float(logits(PROMPT + "72<|im_end|>\n"))
    assert reward(worker, "72") == pytest.approx(expected, abs=1e-4)
    assert done(worker, GenerationTask(input_str="What?", output_str="72")).reward_value == reward(
        worker, "72"
    )
    assert done(worker, RewardTask(input_str="hello")).reward_value == pytest.approx(float(logits("hello")))
    assert reward(worker, "a" + " 7" * 200) == reward(worker, "b" + " 7" * 200)


@pytest.mark.parametrize("separator", [False, True])
def test_a_step_model_scores_the_weakest_step(tmp_path, separator):
    logits = classifier(tmp_path, "Token", 2, separator)
    worker, steps = RewardWorker.load(tmp_path, per_step=True, device="cpu"), ["48", "24", "so 72"]
    joint, end = ("<extra_0>", "<extra_0>") if separator else ("\n\n", "")
    chances = [logits(PROMPT + joint.join(steps[:n]) + end)[-1].softmax(-1)[1] for n in (1, 2, 3)]
    assert reward(worker, "\n\n".join(steps)) == pytest.approx(float(min(chances)), abs=1e-4)
    task = done(worker, GenerationTask(input_str="hello world", return_context_logits=True))
    torch.testing.assert_close(task.context_logits, logits("hello world"))


def test_what_is_no_reward_model_is_refused(tiny_model, tmp_path):
    with pytest.raises(InputError, match="not a sequence classifier"):
        RewardWorker.load(tiny_model)
    with pytest.raises(InputError, match="cannot load the reward model"):
        RewardWorker.load(tmp_path)
