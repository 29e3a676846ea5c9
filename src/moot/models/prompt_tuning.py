"""The virtual tokens of prompt tuning, from a tensor or a PEFT adapter."""

import os
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moot.core.errors import InputError, describe
from moot.models.checkpoint import read_json

_TABLE = "prompt_embeddings"


def load_prompt_embeddings(source: Tensor | np.ndarray | str | os.PathLike[str]) -> Tensor:
    """[virtual tokens, hidden], from that tensor, a batch of one, or a PEFT prompt-tuning folder."""
    if isinstance(source, str | os.PathLike):
        table = _read_adapter(Path(os.path.expanduser(source)))
    elif isinstance(source, Tensor):
        table = source.detach()
    elif isinstance(source, np.ndarray) and source.dtype.kind == "f":
        table = torch.from_numpy(source.astype(np.float32))
    else:
        raise InputError(
            f"prompt embeddings are a float tensor or a PEFT adapter's folder, not {type(source).__name__}"
        )
    if not table.is_floating_point():
        raise InputError(f"prompt embeddings must be floating point, not {table.dtype}")
    return table[0] if table.ndim == 3 and len(table) == 1 else table


def _read_adapter(folder: Path) -> Tensor:
    if not os.path.isdir(folder):
        raise InputError(f"{folder} is not a folder: give the one that holds adapter_config.json")
    config, weights = read_json(folder / "adapter_config.json"), folder / "adapter_model.safetensors"
    if (kind := config.get("peft_type")) != "PROMPT_TUNING":
        raise InputError(f"{folder} is a {kind} adapter; only PROMPT_TUNING is supported")
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
        raise InputError(f"{folder} was tuned for {task}; only CAUSAL_LM is supported")
    if not weights.is_file():
        raise InputError(f"{folder} has no {weights.name}; other formats, such as .bin, are not read")
    try:
        with safe_open(weights, "pt") as file:
            if others := sorted(set(file.keys()) - {_TABLE}):
                raise InputError(
                    f"{weights} changes the model's own weights ({others[0]}), which is not supported"
                )
            table = file.get_tensor(_TABLE).clone()
    except (SafetensorError, OSError) as error:
        raise InputError(f"{weights} is damaged: {describe(error)}") from None
    stated = [config.get("num_virtual_tokens"), config.get("token_dim")]
    if list(table.shape) != stated:
        raise InputError(f"{weights} holds {list(table.shape)}, but adapter_config.json states {stated}")
    return table
