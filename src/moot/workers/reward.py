"""A worker for reward models that transformers' own classification classes load."""

import asyncio
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from moot.control import GenerationTask, RewardTask, TaskStatus, Worker
from moot.core.errors import InputError, describe

if TYPE_CHECKING:
    import torch

STEP_BREAK = "\n\n"
_STEP_SEPARATOR = "<extra_0>"


class RewardWorker(Worker):
    """Scores one text at a time, off the event loop, so that no score depends on what else is scored.

    A `RewardTask` gets its `reward_value`. It holds a finished text, or a "question" and a "response" in
    `custom_input_params`. So does a `GenerationTask` that has its output. One that asks for
    `context_logits` instead gets the classifier's.
    """

    def __init__(self, model: Any, tokenizer: Any, *, per_step: bool = False) -> None:
        self.model, self.tokenizer, self.per_step = model, tokenizer, per_step
        positions = getattr(model.config, "max_position_embeddings", None)
        self.max_seq_len = min(positions or tokenizer.model_max_length, tokenizer.model_max_length)
        self._one_at_a_time = threading.Lock()

    @classmethod
    def load(cls, model: str | Path, *, per_step: bool = False, device: str = "auto") -> Self:
        """An outcome model, or a token classifier that scores each step. No code from the model is run."""
        import torch
        import transformers

        on_gpu = torch.cuda.is_available() if device == "auto" else device != "cpu"
        try:
            config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False)
            per_step |= any(name.endswith("ForTokenClassification") for name in config.architectures or ())
            kind = "Token" if per_step else "Sequence"
            classifier, loading = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(
                model,
                dtype="auto" if on_gpu else torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        except Exception as error:  # transformers, the hub and safetensors each raise their own.
            raise InputError(f"cannot load the reward model {model}: {describe(error)[:300]}") from error
        if missing := sorted(loading["missing_keys"]):
            raise InputError(
                f"{model} is not a {kind.lower()} classifier: it has no weights for {missing[0]}"
            )
        if config.num_labels > 2:
            raise InputError(f"{model} has {config.num_labels} labels; a reward model has one or two")
        place = ("cuda" if on_gpu else "cpu") if device == "auto" else device
        return cls(classifier.to(place).eval(), tokenizer, per_step=per_step)

    async def reward_handler(self, task: RewardTask) -> TaskStatus:
        task.reward_value = await asyncio.to_thread(self._reward, task)
        return TaskStatus.SUCCESS

    async def generation_handler(self, task: GenerationTask) -> TaskStatus:
        if task.output_str is not None:
            question = task.chat_messages()[-1]["content"] if task.messages else task.input_str or ""
            pair = {"question": question, "response": task.output_str}
            task.reward_value = await asyncio.to_thread(self._reward, RewardTask(custom_input_params=pair))
        elif task.return_context_logits:
            await asyncio.to_thread(self._fill_logits, task)
        else:
            raise InputError("a reward model generates nothing: give it a finished task to score")
        return TaskStatus.SUCCESS

    task_handlers = {RewardTask: reward_handler, GenerationTask: generation_handler}

    def _fill_logits(self, task: GenerationTask) -> None:
        with self._one_at_a_time:
            task.prompt_tokens = task.input_tokens or self.tokenizer.encode(task.input_str or "")
            task.context_logits = self._logits(task.prompt_tokens)
        task.output_str, task.output_tokens, task.finish_reason = "", [], "stop"

    def _reward(self, task: RewardTask) -> float:
        with self._one_at_a_time:
            if task.custom_input_params is None:
                tokens = task.input_tokens or self.tokenizer.encode(task.input_str or "")
                return self._outcome(self._logits(tokens)[-1])
            question, response = task.custom_input_params["question"], task.custom_input_params["response"]
            if self.per_step:
                return self._steps(question, response)
            text, special = self._render(question, response)
            return self._outcome(self._logits(self.tokenizer.encode(text, add_special_tokens=special))[-1])

    def _steps(self, question: str, response: str) -> float:
        """The chance that the weakest step is right. A product would punish a solution for its length."""
        steps = [step.strip() for step in response.split(STEP_BREAK) if step.strip()] or [""]
        marked = _STEP_SEPARATOR in self.tokenizer.added_tokens_encoder
        body = "".join(step + _STEP_SEPARATOR for step in steps) if marked else STEP_BREAK.join(steps)
        text, special = self._render(question, body)
        encoding = self.tokenizer(text, add_special_tokens=special, return_offsets_mapping=True)
        end = text.rfind(body)
        if end < 0:
            raise InputError("the reward model's chat template changes the response, so its steps are lost")
        places = []
        for step in steps:
            end += len(step) + len(_STEP_SEPARATOR) * marked
            places.append(encoding.char_to_token(max(0, end - 1)) or 0)
            end += 0 if marked else len(STEP_BREAK)
        logits = self._logits(encoding["input_ids"])
        dropped = len(encoding["input_ids"]) - len(logits)
        logits = logits[[place - dropped for place in places if place >= dropped] or [-1]]
        chances = logits.softmax(-1)[:, 1] if logits.shape[-1] == 2 else logits.sigmoid()
        return float(chances.min())

    def _render(self, question: str, response: str) -> tuple[str, bool]:
        """The text to score, and whether it still lacks its special tokens."""
        if self.tokenizer.chat_template is None:
            return f"{question}{STEP_BREAK}{response}", True
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": response}]
        return self.tokenizer.apply_chat_template(turns, tokenize=False), False

    def _logits(self, tokens: list[int]) -> "torch.Tensor":
        """[tokens, labels], or [1, labels] from an outcome model. A text that is too long keeps its end."""
        import torch

        if not tokens:
            raise InputError("there is no text to score")
        kept = tokens[-min(len(tokens), self.max_seq_len or len(tokens)) :]
        with torch.inference_mode():
            logits = self.model(input_ids=torch.tensor([kept], device=self.model.device)).logits
        return logits.reshape(-1, logits.shape[-1]).float().cpu()

    @staticmethod
    def _outcome(logits: "torch.Tensor") -> float:
        return float(logits[0] if len(logits) == 1 else logits.softmax(-1)[1])
