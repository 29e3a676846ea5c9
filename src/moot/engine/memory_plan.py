"""How much memory a model will take, and how large its cache can be."""

from dataclasses import dataclass

from moot.core.build_config import BuildConfig
from moot.core.engine_options import EngineOptions
from moot.core.errors import InputError
from moot.engine.limits import Limits
from moot.kernels.backend import Backend
from moot.models.config import ModelConfig

_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int8": 66 / 64}
_MOST_CACHE_TOKENS = 1 << 22


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes. On the CPU, the cache and the step are committed only as they are used."""

    weights: int
    step: int
    kv_cache: int
    pages: int
    limits: Limits


def readable(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def weight_bytes(config: ModelConfig, dtype: str, precision: str) -> int:
    """The embedding is never quantised, so int8 weights hold a tied one twice."""
    embedding = config.vocab_size * config.hidden_size
    if config.tied_embeddings and precision == dtype:
        embedding = 0
    multiplied = config.parameters - (0 if config.tied_embeddings else embedding)
    return int(multiplied * _BYTES[precision] + embedding * _BYTES[dtype])


def page_bytes(config: ModelConfig, ops: Backend) -> int:
    return len(config.attention) * ops.page_bytes(config.attention[0])


def require_room_for_weights(config: ModelConfig, ops: Backend) -> None:
    if (needed := weight_bytes(config, ops.dtype, ops.precision)) > (free := ops.free_memory()):
        advice = "" if ops.precision == "int8" else ", or quantization int8 on the CPU"
        raise InputError(
            f"the model's weights need {readable(needed)} and only {readable(free)} of memory is free: "
            f"choose a smaller model{advice}"
        )


def plan_memory(
    config: ModelConfig, build: BuildConfig, ops: Backend, options: EngineOptions, *, weights_count: bool
) -> MemoryPlan:
    """`weights_count` says that the free memory is without the weights already: loaded, and not mapped."""
    weights, size = weight_bytes(config, ops.dtype, ops.precision), page_bytes(config, ops)
    owed = 0 if weights_count else weights

    def limits(pages: int) -> Limits:
        return Limits.of(build, pages, ops.page_size, ops.prefill_chunk)

    if (kv_cache_tokens := options.kv_cache_tokens) is not None:
        pages = -(-kv_cache_tokens // ops.page_size)
        if pages * size > (free := max(0, ops.free_memory() - owed)):
            raise InputError(
                f"kv_cache_tokens={kv_cache_tokens} needs {readable(pages * size)} "
                f"and only {readable(free)} is free"
            )
    else:
        # Each sample needs a page, so a step is no wider than the largest cache that could be.
        most = min(ops.cache_memory(owed) // size, _MOST_CACHE_TOKENS // ops.page_size)
        pages = min(most, ops.cache_memory(owed + _step_bytes(config, limits(max(1, most)))) // size)
        if pages < 1:
            raise InputError(
                "the model's weights and a step leave no memory for the KV cache: "
                "choose a smaller model, or lower max_batch_size"
            )
    return MemoryPlan(weights, _step_bytes(config, limits(pages)), pages * size, pages, limits(pages))


def _step_bytes(config: ModelConfig, limits: Limits) -> int:
    """The largest step's activations, and its logits with their copy for scoring."""
    heads, kv_heads, head_dim, _ = config.attention[0]
    row = 4 * config.hidden_size + 3 * config.intermediate_size + (3 * heads + 2 * kv_heads) * head_dim
    tokens = min(limits.prefill_tokens + limits.slots, limits.step_tokens)
    return 4 * (tokens * row + 2 * limits.logit_rows * config.vocab_size)
