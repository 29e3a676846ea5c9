"""Build a decoder from a checkpoint's tensors."""

import torch
from torch import Tensor

from moot.core.errors import InputError
from moot.core.progress import Progress, no_progress
from moot.kernels.backend import Backend, Matrix
from moot.models.checkpoint import Checkpoint
from moot.models.config import ModelConfig
from moot.models.decoder import Decoder, Layer


def load_decoder(
    checkpoint: Checkpoint, config: ModelConfig, ops: Backend, progress: Progress = no_progress
) -> Decoder:
    hidden, inner, vocab = config.hidden_size, config.intermediate_size, config.vocab_size
    heads, kv_heads, head_dim, _ = config.attention[0]
    q, kv = heads * head_dim, kv_heads * head_dim

    def norm(name: str, size: int = hidden) -> Tensor:
        return ops.vector(checkpoint.read(f"{name}.weight", size))

    def fused(prefix: str, inputs: int, gated: bool = False, **outputs: int) -> Matrix:
        """Projections of one input, stacked into one matrix."""
        weights = [checkpoint.read(f"{prefix}.{name}.weight", size, inputs) for name, size in outputs.items()]
        bias = None
        if any(f"{prefix}.{name}.bias" in checkpoint for name in outputs):
            bias = torch.cat(
                [checkpoint.read(f"{prefix}.{name}.bias", size) for name, size in outputs.items()]
            )
        return ops.matrix(torch.cat(weights) if len(weights) > 1 else weights[0], bias, gated=gated)

    def layer(index: int) -> Layer:
        progress("Loading weights", index, len(config.attention))
        block = f"model.layers.{index}"
        attention, head_norms = f"{block}.self_attn", None
        if config.head_norms:
            head_norms = (
                norm(f"{attention}.q_norm", head_dim),
                norm(f"{attention}.k_norm", head_dim),
                config.norm_eps,
            )
        return Layer(
            attention_norm=norm(f"{block}.input_layernorm"),
            qkv=fused(attention, hidden, q_proj=q, k_proj=kv, v_proj=kv),
            head_norms=head_norms,
            out=fused(attention, q, o_proj=hidden),
            mlp_norm=norm(f"{block}.post_attention_layernorm"),
            gate_up=fused(f"{block}.mlp", hidden, gated=True, gate_proj=inner, up_proj=inner),
            down=fused(f"{block}.mlp", inner, down_proj=hidden),
        )

    tied, words = config.tied_embeddings, "model.embed_tokens.weight"
    if tied and words not in checkpoint:  # Either name of a tied pair may be the one that was saved.
        words = "lm_head.weight"
    elif tied and "lm_head.weight" in checkpoint:
        pair = (checkpoint.read(name, vocab, hidden) for name in (words, "lm_head.weight"))
        if not torch.equal(*pair):
            raise InputError(
                "lm_head differs from the embeddings: set tie_word_embeddings to false in config.json"
            )
    head = ops.matrix(checkpoint.read(words if tied else "lm_head.weight", vocab, hidden))
    embedding = ops.embedding(checkpoint.read(words, vocab, hidden), head if tied else None)
    layers = tuple(map(layer, range(len(config.attention))))
    progress("Loading weights", len(layers), len(layers))
    return Decoder(config, embedding, layers, norm("model.norm"), head)
