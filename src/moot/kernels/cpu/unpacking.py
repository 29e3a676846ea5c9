"""Stored packed matrices: checked before a kernel indexes them, or turned back into plain weights."""

import torch
from torch import Tensor

from moot.kernels.cpu.host import LANES
from moot.kernels.cpu.packing import PackedMatrix, panel_bytes
from moot.kernels.cpu.tiles import GROUP, GROUP_BYTES


def from_bytes(
    panels: Tensor, bias: Tensor | None, precision: str, outputs: int, inputs: int, gated: bool
) -> PackedMatrix:
    """A matrix over flat uint8 `panels`, with no copy. Raises `ValueError` unless every size is exact."""
    count = 2 * -(-outputs // (LANES if gated else 2 * LANES))
    if len(panels) != count * panel_bytes(inputs, precision):
        raise ValueError(f"{len(panels)} bytes are not a {outputs} by {inputs} matrix in {precision}")
    if bias is not None and len(bias) != count * LANES:
        raise ValueError(f"{len(bias)} values are not the bias of {outputs} outputs")
    return PackedMatrix(panels.view(count, -1), bias, precision, outputs, inputs, gated)


def _in_order(columns: Tensor) -> Tensor:
    """[..., 16] from the order 0, 8, 1, 9..."""
    return columns.unflatten(-1, (LANES // 2, 2)).transpose(-1, -2).flatten(-2)


def _dequantized(panels: Tensor) -> Tensor:
    """To [panels, 16, depth]."""
    groups = panels.unflatten(1, (-1, GROUP_BYTES))
    pairs = groups[..., : GROUP * LANES].view(torch.int8).unflatten(2, (GROUP // 2, LANES, 2))
    scales = _in_order(groups[..., GROUP * LANES :].contiguous().view(torch.bfloat16))
    return (pairs * scales.float()[:, :, None, :, None]).permute(0, 3, 1, 2, 4).flatten(2)


def _out_of_panels(panels: Tensor, matrix: PackedMatrix) -> Tensor:
    """[panels, 16, inputs] to [rows, inputs], without the padding."""
    parts = panels.unflatten(0, (-1, 2 if matrix.gated else 1)).transpose(0, 1).flatten(1, 2)
    return parts[:, : matrix.outputs].flatten(0, 1).contiguous()


def unpack(matrix: PackedMatrix) -> tuple[Tensor, Tensor | None]:
    """The weight and bias that `pack` was given. int8 weights come back as f32, with their rounding."""
    if matrix.precision == "int8":
        panels = _dequantized(matrix.panels)[..., : matrix.inputs]
    else:
        rows = matrix.panels.view(getattr(torch, matrix.precision)).unflatten(1, (-1, LANES))
        panels = (_in_order(rows) if matrix.precision == "bfloat16" else rows).transpose(1, 2)
    bias = None if matrix.bias is None else _out_of_panels(matrix.bias.view(-1, LANES, 1), matrix).flatten()
    return _out_of_panels(panels, matrix), bias
