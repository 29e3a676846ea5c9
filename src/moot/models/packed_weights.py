"""A decoder's weights on disk, in the layout that the CPU kernels read, so that they load by memory map."""

import contextlib
import json
import mmap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moot.core.progress import Progress
from moot.kernels.backend import Backend, Matrix
from moot.kernels.cpu.backend import CpuBackend
from moot.kernels.cpu.packing import PackedMatrix
from moot.kernels.cpu.unpacking import from_bytes, unpack
from moot.models.checkpoint import read_json
from moot.models.config import ModelConfig
from moot.models.decoder import Decoder, Layer

DATA_FILE = "weights.moot"
INDEX_FILE = "weights.json"
"""Each array's name, with its offset and size in the data file. Shapes follow from the model's config."""
_ALIGNMENT = 64


def _arrays(decoder: Decoder) -> dict[str, Tensor]:
    """In the order in which a step reads them."""
    parts: dict[str, Any] = {} if decoder.embedding is decoder.head else {"embedding": decoder.embedding}
    for index, layer in enumerate(decoder.layers):
        named = vars(layer).copy()
        if head_norms := named.pop("head_norms"):
            named |= {"q_norm": head_norms[0], "k_norm": head_norms[1]}
        parts |= {f"{index}.{name}": part for name, part in named.items()}
    arrays = {}
    for name, part in (parts | {"final_norm": decoder.final_norm, "head": decoder.head}).items():
        arrays[name] = part.panels if isinstance(part, PackedMatrix) else part
        if isinstance(part, PackedMatrix) and part.bias is not None:
            arrays[f"{name}.bias"] = part.bias
    return arrays


def write_packed(decoder: Decoder, folder: Path, progress: Progress) -> None:
    """`decoder` was loaded by the CPU back end."""
    arrays, index = _arrays(decoder), {}
    with open(folder / DATA_FILE, "wb") as file:
        for done, (name, array) in enumerate(arrays.items()):
            progress("Writing weights", done, len(arrays))
            file.write(bytes(-file.tell() % _ALIGNMENT))
            index[name] = file.tell(), array.nbytes
            file.write(array.numpy().data)
    (folder / INDEX_FILE).write_text(json.dumps(index) + "\n")


class PackedWeights:
    """Kernels index raw memory, so every array is checked against the config. Raises `ValueError`."""

    def __init__(self, folder: Path, config: ModelConfig, dtype: str, precision: str) -> None:
        self._config, self._dtype, self._precision = config, dtype, precision
        self._index = read_json(folder / INDEX_FILE)
        with open(folder / DATA_FILE, "rb") as file:
            region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # PyTorch wants it writable.
        with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages for files.
            region.madvise(mmap.MADV_HUGEPAGE)
        self._data = torch.frombuffer(region, dtype=torch.uint8)

    def maps(self, ops: Backend) -> bool:
        """Whether this back end multiplies by the file's bytes as they are."""
        return isinstance(ops, CpuBackend) and ops.precision == self._precision

    def decoder(self, ops: Backend, progress: Progress) -> Decoder:
        config = self._config
        hidden, inner, vocab = config.hidden_size, config.intermediate_size, config.vocab_size
        heads, kv_heads, head_dim, _ = config.attention[0]

        def norm(name: str, size: int = hidden) -> Tensor:
            if len(values := self._floats(name)) != size:
                raise ValueError(f"{name} has {len(values)} values instead of {size}")
            return ops.vector(values)

        def matrix(name: str, outputs: int, inputs: int, gated: bool = False) -> Matrix:
            packed = self._matrix(name, self._precision, outputs, inputs, gated)
            return packed if self.maps(ops) else ops.matrix(*unpack(packed), gated=gated)

        def layer(index: int) -> Layer:
            progress("Loading weights", index, len(config.attention))
            head_norms = None
            if config.head_norms:
                head_norms = (
                    norm(f"{index}.q_norm", head_dim),
                    norm(f"{index}.k_norm", head_dim),
                    config.norm_eps,
                )
            return Layer(
                attention_norm=norm(f"{index}.attention_norm"),
                qkv=matrix(f"{index}.qkv", (heads + 2 * kv_heads) * head_dim, hidden),
                head_norms=head_norms,
                out=matrix(f"{index}.out", hidden, heads * head_dim),
                mlp_norm=norm(f"{index}.mlp_norm"),
                gate_up=matrix(f"{index}.gate_up", inner, hidden, gated=True),
                down=matrix(f"{index}.down", hidden, inner),
            )

        shared = config.tied_embeddings and self._precision == self._dtype
        embedding: Matrix = self._matrix("head" if shared else "embedding", self._dtype, vocab, hidden)
        if config.tied_embeddings and not self.maps(
            ops
        ):  # The embedding is the copy without int8's rounding.
            head = ops.matrix(unpack(embedding)[0])
        else:
            head = matrix("head", vocab, hidden)
        if not (self.maps(ops) and ops.dtype == self._dtype):
            embedding = ops.embedding(unpack(embedding)[0], head if config.tied_embeddings else None)
        elif shared:
            embedding = head
        layers = tuple(map(layer, range(len(config.attention))))
        progress("Loading weights", len(layers), len(layers))
        return Decoder(config, embedding, layers, norm("final_norm"), head)

    def _bytes(self, name: str) -> Tensor:
        match self._index.get(name):
            case [int(offset), int(size)] if (
                0 <= offset < offset + size <= len(self._data) and offset % _ALIGNMENT == size % 4 == 0
            ):
                return self._data[offset : offset + size]
        raise ValueError(f"{INDEX_FILE} gives {name} no place in {DATA_FILE}")

    def _floats(self, name: str) -> Tensor:
        return self._bytes(name).view(torch.float32)

    def _matrix(
        self, name: str, precision: str, outputs: int, inputs: int, gated: bool = False
    ) -> PackedMatrix:
        bias = self._floats(f"{name}.bias") if f"{name}.bias" in self._index else None
        return from_bytes(self._bytes(name), bias, precision, outputs, inputs, gated)
