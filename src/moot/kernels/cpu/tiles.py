"""The innermost loop of every matrix product: a few rows times packed panels, summed in registers.

An output is summed over the depth in order whatever the tile's shape, so batching never changes a bit.

A tile function takes:
    rows, x, x_stride      the activations: f32, or int16 for int8 weights; strides are in bytes
    panels, w, w_stride    an even number of panels, each `depth` rows of 16 weights
    depth
    out, out_stride, keep  f32 results, added to what is there if `keep`
    ahead, ahead_step      in its nth step a panel prefetches `ahead + n * ahead_step` bytes past its start
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import types
from numba.core import cgutils

from moot.kernels.cpu import codegen
from moot.kernels.cpu.codegen import F32, FLOATS, I8, I32, I64, SHORTS, at, broadcast, shuffle
from moot.kernels.cpu.host import FLOAT_ROWS, HAS_AVX2, INT8_ROWS, LANES, PAIRED_ROWS
from moot.kernels.cpu.native import Bytes, primitive

GROUP = 64
"""int8 weights of one column share a scale over this much depth."""
GROUP_BYTES = LANES * (GROUP + 2)
"""A panel's weights for one group, in pairs along the depth, and then their bf16 scales."""
_HALF = LANES // 2
_BYTES = ir.VectorType(I8, LANES)


@dataclass(frozen=True)
class _Operands:
    x: ir.Value
    x_stride: ir.Value
    panels: ir.Value
    w: ir.Value
    w_stride: ir.Value
    depth: ir.Value
    out: ir.Value
    out_stride: ir.Value
    keep: ir.Value
    ahead: ir.Value
    ahead_step: ir.Value


def _zeros(b: ir.IRBuilder, kind: ir.Type, rows: int, columns: int) -> list[list[ir.Value]]:
    return [[cgutils.alloca_once_value(b, kind(None)) for _ in range(columns)] for _ in range(rows)]


def _activation(b: ir.IRBuilder, o: _Operands, row: int, step: ir.Value, kind: ir.Type) -> ir.Value:
    return b.load(at(b, at(b, o.x, b.mul(o.x_stride, I64(row))), b.mul(step, I64(4)), kind), align=4)


def _prefetch(b: ir.IRBuilder, o: _Operands, panel: ir.Value, step: ir.Value) -> None:
    codegen.prefetch(b, at(b, panel, b.add(o.ahead, b.mul(step, o.ahead_step))))


def _float_sums(
    load: Callable[..., ir.Value], size: int, b: ir.IRBuilder, o: _Operands, rows: int, panels: list[ir.Value]
) -> list[list[ir.Value]]:
    sums = _zeros(b, FLOATS, rows, len(panels))
    with cgutils.for_range(b, o.depth) as loop:
        weights = [load(b, at(b, panel, b.mul(loop.index, I64(LANES * size)))) for panel in panels]
        for panel in panels:
            _prefetch(b, o, panel, loop.index)
        for row in range(rows):
            x = broadcast(b, _activation(b, o, row, loop.index, F32))
            for weight, slot in zip(weights, sums[row], strict=True):
                b.store(codegen.multiply_add(b, x, weight, b.load(slot)), slot)
    return sums


def _add_pair_products(b: ir.IRBuilder, sums: ir.Value, x: ir.Value, weights: ir.Value) -> ir.Value:
    """Multiply 16 int16 lanes, and add each two neighbours to one of 8 int32 lanes."""
    if not HAS_AVX2:
        products = b.mul(b.sext(x, codegen.INTS), b.sext(weights, codegen.INTS))
        even, odd = (shuffle(b, products, products, range(first, LANES, 2)) for first in (0, 1))
        return b.add(sums, b.add(even, odd))
    sums = b.add(sums, codegen.call(b, "llvm.x86.avx2.pmadd.wd", sums.type, x, weights))
    # An empty instruction stops LLVM from regrouping the additions, for which it lacks the registers.
    llvmlite.binding.initialize_native_asmparser()
    return b.asm(ir.FunctionType(sums.type, [sums.type]), "", "=x,0", [sums], side_effect=True)


def _int8_sums(b: ir.IRBuilder, o: _Operands, rows: int, panels: list[ir.Value]) -> list[list[ir.Value]]:
    halves = [(panel, half) for panel in panels for half in (0, 1)]
    floats = ir.VectorType(F32, _HALF)
    sums = _zeros(b, floats, rows, len(halves))
    with cgutils.for_range(b, b.udiv(o.depth, I64(GROUP))) as group:
        start = b.mul(group.index, I64(GROUP_BYTES))
        exact = _zeros(b, ir.VectorType(I32, _HALF), rows, len(halves))
        with codegen.rolled_loop(b, I64(GROUP // 4)) as line:  # Two pairs fill a cache line.
            pairs = [b.add(b.mul(line, I64(2)), I64(second)) for second in (0, 1)]
            steps = [b.add(b.mul(group.index, I64(GROUP // 2)), pair) for pair in pairs]
            for panel in panels:
                _prefetch(b, o, panel, steps[0])
            for pair, step in zip(pairs, steps, strict=True):
                offset = b.add(start, b.mul(pair, I64(2 * LANES)))
                pointers = [at(b, at(b, p, offset), half * LANES, _BYTES) for p, half in halves]
                weights = [b.sext(b.load(pointer, align=1), SHORTS) for pointer in pointers]
                for row in range(rows):
                    x = b.bitcast(broadcast(b, _activation(b, o, row, step, I32), _HALF), SHORTS)
                    for weight, slot in zip(weights, exact[row], strict=True):
                        b.store(_add_pair_products(b, b.load(slot), x, weight), slot)
        end = b.add(start, I64(GROUP * LANES))
        scales = [half for panel in panels for half in codegen.widen_bfloat16(b, at(b, panel, end))]
        for row in range(rows):
            for scale, part, slot in zip(scales, exact[row], sums[row], strict=True):
                b.store(codegen.multiply_add(b, b.sitofp(b.load(part), floats), scale, b.load(slot)), slot)
    return sums


def _emit_tile(
    b: ir.IRBuilder, o: _Operands, rows: int, together: int, emit_sums: Callable[..., Any]
) -> None:
    with cgutils.for_range_slice(b, I64(0), o.panels, I64(together)) as (first, _):
        panels = [at(b, o.w, b.mul(b.add(first, I64(i)), o.w_stride)) for i in range(together)]
        for row, slots in enumerate(emit_sums(b, o, rows, panels)):
            start = at(b, o.out, b.add(b.mul(o.out_stride, I64(row)), b.mul(first, I64(4 * LANES))))
            for column, slot in enumerate(slots):
                value = b.load(slot)
                target = at(b, start, 4 * value.type.count * column, value.type)
                kept = b.fadd(value, b.load(target, align=4))
                b.store(b.select(b.icmp_signed("!=", o.keep, I64(0)), kept, value), target, align=4)


def _define(tallest: int, paired: int, emit_sums: Callable[..., Any]) -> Callable[..., None]:
    @primitive(types.void)
    def body(b: ir.IRBuilder, rows: ir.Value, operands: ir.Value) -> None:
        o = _Operands(*cgutils.unpack_tuple(b, operands))
        for height in range(1, tallest + 1):
            with b.if_then(b.icmp_signed("==", rows, I64(height))):
                _emit_tile(b, o, height, 2 if height <= paired else 1, emit_sums)

    return body


_bfloat16 = _define(FLOAT_ROWS, PAIRED_ROWS, partial(_float_sums, codegen.load_bfloat16, 2))
_float16 = _define(FLOAT_ROWS, PAIRED_ROWS, partial(_float_sums, codegen.load_float16, 2))
_float32 = _define(FLOAT_ROWS, PAIRED_ROWS, partial(_float_sums, codegen.load_float32, 4))
_int8 = _define(INT8_ROWS, 0, _int8_sums)


def _tile_function(index: int, precision: str) -> Callable[..., None]:
    # Numba can cache a closure over a number but not one over a function, so the choice is made by index.
    def tile(
        rows: int,
        x: Bytes,
        x_stride: int,
        panels: int,
        w: Bytes,
        w_stride: int,
        depth: int,
        out: Bytes,
        out_stride: int,
        keep: int,
        ahead: int,
        ahead_step: int,
    ) -> None:
        operands = (x, x_stride, panels, w, w_stride, depth, out, out_stride, keep, ahead, ahead_step)
        if index == 0:
            _bfloat16(rows, operands)
        elif index == 1:
            _float16(rows, operands)
        elif index == 2:
            _float32(rows, operands)
        else:
            _int8(rows, operands)

    tile.__qualname__ = tile.__name__ = f"{precision}_tile"
    return tile


TILES = {name: _tile_function(i, name) for i, name in enumerate(("bfloat16", "float16", "float32", "int8"))}
