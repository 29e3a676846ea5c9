"""TensorRT-LLM's `BuildConfig`: the limits and features that an engine is built with."""

from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt


class KVCacheType(StrEnum):
    CONTINUOUS = "continuous"
    PAGED = "paged"


class BuildConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_assignment=True)

    max_input_len: PositiveInt = 1024
    max_seq_len: PositiveInt | None = None
    opt_batch_size: PositiveInt = 8
    max_batch_size: PositiveInt = 2048
    max_beam_width: PositiveInt = 1
    max_num_tokens: PositiveInt | None = 8192
    opt_num_tokens: PositiveInt | None = None
    max_prompt_embedding_table_size: NonNegativeInt = 0
    kv_cache_type: KVCacheType | None = None
    gather_context_logits: bool = False
    gather_generation_logits: bool = False
    strongly_typed: bool = True
    force_num_profiles: PositiveInt | None = None
    profiling_verbosity: Literal["layer_names_only", "detailed", "none"] = "layer_names_only"
    enable_debug_output: bool = False
    max_draft_len: NonNegativeInt = 0

    def resolved(self, max_positions: int) -> "BuildConfig":
        """A copy with the derived fields filled in, for a model with this context."""
        length = self.max_seq_len or max_positions
        most = length * self.max_batch_size
        return self.model_copy(
            update={"max_seq_len": length, "max_num_tokens": min(self.max_num_tokens or most, most)}
        )
