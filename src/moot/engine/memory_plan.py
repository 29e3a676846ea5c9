"""How much memory a model will take, and how large its cache can be."""

from moot.core.errors import InputError
from moot.kernels.backend import Backend
from moot.models.config import ModelConfig

_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int8": 66 / 64}
_MOST_CACHE_TOKENS = 1 << 22


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def weight_bytes(config: ModelConfig, dtype: str, precision: str) -> int:
    """The embedding is never quantised, so int8 weights hold a tied one twice."""
    embedding = config.vocab_size * config.hidden_size
    if config.tied_embeddings and precision == dtype:
        embedding = 0
    multiplied = config.parameters - (0 if config.tied_embeddings else embedding)
    return int(multiplied * _BYTES[precision] + embedding * _BYTES[dtype])


def step_bytes(config: ModelConfig, tokens: int, logit_rows: int) -> int:
    """A step's activations, and its logits with their copy for scoring."""
    heads, kv_heads, head_dim, _ = config.attention[0]
    row = 4 * config.hidden_size + 3 * config.intermediate_size + (3 * heads + 2 * kv_heads) * head_dim
    return 4 * (tokens * row + 2 * logit_rows * config.vocab_size)


def page_bytes(config: ModelConfig, ops: Backend) -> int:
    return len(config.attention) * ops.page_bytes(config.attention[0])


def require_room_for_weights(needed: int, ops: Backend) -> None:
    if needed > (free := ops.free_memory()):
        raise InputError(
            f"the model's weights need {gigabytes(needed)} and only {gigabytes(free)} of memory is free: "
            "choose a smaller model, or quantization int8 on the CPU"
        )


def cache_pages(config: ModelConfig, ops: Backend, wanted_tokens: int | None, step: int) -> int:
    """Call this once the weights are loaded."""
    size = page_bytes(config, ops)
    if wanted_tokens is not None:
        pages = -(-wanted_tokens // ops.page_size)
        if pages * size > (free := ops.free_memory()):
            raise InputError(
                f"kv_cache_tokens={wanted_tokens} needs {gigabytes(pages * size)} and only {gigabytes(free)} is free"
            )
        return pages
    pages = min(ops.cache_memory(step) // size, _MOST_CACHE_TOKENS // ops.page_size)
    if pages < 1:
        raise InputError("the model's weights leave no memory for its KV cache: choose a smaller model")
    return pages
