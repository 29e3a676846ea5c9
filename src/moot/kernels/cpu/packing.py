"""Weights, rearranged once into the panels that the tiles stream through.

A panel is 16 output columns over the whole depth, and panels come in pairs: 32 neighbouring columns,
or 16 gate columns and their 16 up columns. The layout is the same on every processor.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moot.kernels.cpu.host import LANES
from moot.kernels.cpu.memory import Arena
from moot.kernels.cpu.tiles import GROUP, GROUP_BYTES

_PANELS_AT_ONCE = 128  # Bounds the temporary copies.


@dataclass(frozen=True)
class PackedMatrix:
    panels: Tensor
    """uint8 [panels, bytes of one]"""
    bias: Tensor | None
    """f32, in the panels' order."""
    precision: str
    outputs: int
    inputs: int
    gated: bool


def padded_depth(inputs: int, precision: str) -> int:
    return -(-inputs // GROUP) * GROUP if precision == "int8" else inputs


def panel_bytes(inputs: int, precision: str) -> int:
    if precision == "int8":
        return padded_depth(inputs, precision) // GROUP * GROUP_BYTES
    return inputs * LANES * getattr(torch, precision).itemsize


def _in_panels(weight: Tensor, gated: bool) -> Tensor:
    """[outputs, inputs] to [panels, 16, inputs], padded with zeros."""
    parts = weight.unflatten(0, (2 if gated else 1, -1))
    if missing := -parts.shape[1] % (LANES if gated else 2 * LANES):
        parts = F.pad(parts, (0, 0, 0, missing))
    return parts.unflatten(1, (-1, LANES)).transpose(0, 1).flatten(0, 1)


def _interleaved(columns: Tensor) -> Tensor:
    """[..., 16] to the order 0, 8, 1, 9..., in which bf16 widens cheaply."""
    return columns.unflatten(-1, (2, LANES // 2)).transpose(-1, -2)


def _quantized(panels: Tensor) -> Tensor:
    groups = F.pad(panels.float(), (0, -panels.shape[2] % GROUP)).unflatten(2, (-1, GROUP))
    # Raised by a rounding step, so that the scale's own rounding never makes a weight overflow.
    scales = (groups.abs().amax(-1) * (1 + 2**-8) / 127).clamp(min=1e-30).bfloat16()
    integers = groups.div_(scales[..., None]).round_().to(torch.int8)
    pairs = integers.view(torch.int16).permute(0, 2, 3, 1).flatten(2)
    return torch.cat([pairs, _interleaved(scales.transpose(1, 2)).flatten(2).view(torch.int16)], dim=2)


def pack(weight: Tensor, bias: Tensor | None, gated: bool, precision: str, arena: Arena) -> PackedMatrix:
    outputs, inputs = weight.shape
    panels = _in_panels(weight, gated)
    packed = arena.take(len(panels) * panel_bytes(inputs, precision)).view(len(panels), -1)
    for source, target in zip(panels.split(_PANELS_AT_ONCE), packed.split(_PANELS_AT_ONCE), strict=True):
        if precision == "int8":
            target.view(torch.int16).copy_(_quantized(source).flatten(1))
            continue
        rows = target.view(getattr(torch, precision)).unflatten(1, (inputs, LANES))
        if precision == "bfloat16":  # As `_interleaved`, by halves, which PyTorch copies seven times as fast.
            for first, half in enumerate(source.chunk(2, dim=1)):
                rows[..., first::2].copy_(half.transpose(1, 2))
        else:
            rows.copy_(source.transpose(1, 2))
    if bias is not None:
        bias = _in_panels(bias.float()[:, None], gated).flatten().clone()
    return PackedMatrix(packed, bias, precision, outputs // 2 if gated else outputs, inputs, gated)
