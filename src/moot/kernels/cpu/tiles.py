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
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from moot.kernels.cpu import codegen
from moot.kernels.cpu.codegen import F32, FLOATS, I8, I16, I32, I64, at, broadcast, shuffle
from moot.kernels.cpu.host import FLOAT_PANELS, HAS_AVX2, HAS_AVX512, HAS_VNNI, INT8_PANELS, LANES
from moot.kernels.cpu.native import Bytes, primitive

GROUP = 64
"""int8 weights of one column share a scale over this much depth."""
GROUP_BYTES = LANES * (GROUP + 2)
"""A panel's weights for one group, in pairs along the depth, and then their bf16 scales."""
_PARTS = 1 if HAS_AVX512 else 2
"""The integer tile takes a panel whole, or in halves."""
_PART = LANES // _PARTS
_LINE = 64
_FLOAT_STEPS, _INT8_STEPS = 4, 2
"""In one turn of a tile's loop. More are no faster."""
_FUSED = "=v,0,v,*m"
_BYTES, _SHORTS = ir.VectorType(I8, 2 * _PART), ir.VectorType(I16, 2 * _PART)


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


def _activation_at(b: ir.IRBuilder, o: _Operands, row: int, step: ir.Value, kind: ir.Type) -> ir.Value:
    return at(b, at(b, o.x, b.mul(o.x_stride, I64(row))), b.mul(step, I64(4)), kind)


def _prefetch(b: ir.IRBuilder, o: _Operands, panel: ir.Value, step: ir.Value) -> None:
    codegen.prefetch(b, at(b, panel, b.add(o.ahead, b.mul(step, o.ahead_step))))


def _held_together(panels: list[ir.Value]) -> list[range]:
    """The panels whose weights are in registers at once. With 32 of them, there is room for all."""
    columns = range(len(panels))
    return [columns] if HAS_AVX512 else [columns[i : i + 1] for i in columns]


def _add_products(b: ir.IRBuilder, total: ir.Value, x_at: ir.Value, weights: ir.Value) -> ir.Value:
    if HAS_AVX512:  # On Zen a broadcast of its own takes time from the arithmetic, and this one does not.
        return codegen.assembly(b, FLOATS, "vfmadd231ps $3{1to16}, $2, $0", _FUSED, total, weights, x_at)
    return codegen.multiply_add(b, broadcast(b, b.load(x_at, align=4)), weights, total)


def _float_sums(
    load: Callable[..., ir.Value], size: int, b: ir.IRBuilder, o: _Operands, rows: int, panels: list[ir.Value]
) -> list[list[ir.Value]]:
    sums, step_bytes = _zeros(b, FLOATS, rows, len(panels)), LANES * size

    def add(steps: list[ir.Value]) -> None:
        for (index, step), held in product(enumerate(steps), _held_together(panels)):
            weights = {}
            for column in held:
                if index * step_bytes % _LINE == 0:
                    _prefetch(b, o, panels[column], step)
                weights[column] = load(b, at(b, panels[column], b.mul(step, I64(step_bytes))))
            for row in range(rows):
                x_at = _activation_at(b, o, row, step, F32)
                for column in held:
                    slot = sums[row][column]
                    b.store(_add_products(b, b.load(slot), x_at, weights[column]), slot)
            if rows > 2:
                codegen.fence(b)

    whole = b.udiv(o.depth, I64(_FLOAT_STEPS))
    with codegen.rolled_loop(b, I64(0), whole) as turn:
        add([b.add(b.mul(turn, I64(_FLOAT_STEPS)), I64(i)) for i in range(_FLOAT_STEPS)])
    with codegen.rolled_loop(b, b.mul(whole, I64(_FLOAT_STEPS)), o.depth) as step:
        add([step])
    return sums


def _add_pair_products(
    b: ir.IRBuilder, sums: list[ir.Value], x_at: ir.Value, weights: list[ir.Value]
) -> list[ir.Value]:
    """For each part of a panel, multiply int16 lanes and add each two neighbours to an int32 sum.

    x86's instructions are spelled out, because LLVM regroups the additions and then runs out of registers.
    """
    parts, kind = list(zip(sums, weights, strict=True)), sums[0].type
    if HAS_VNNI and HAS_AVX512:
        return [codegen.assembly(b, kind, "vpdpwssd $3{1to16}, $2, $0", _FUSED, *sums, *weights, x_at)]
    x = b.bitcast(broadcast(b, b.load(x_at, align=4), _PART), _SHORTS)
    if HAS_VNNI:
        return [
            codegen.assembly(b, kind, "{vex} vpdpwssd $3, $2, $0", "=x,0,x,x", *part, x) for part in parts
        ]
    if HAS_AVX512:
        code, results = "vpmaddwd $4, $3, $1; vpaddd $1, $0, $0", ir.LiteralStructType([kind, _SHORTS])
        return [b.extract_value(codegen.assembly(b, results, code, "=v,=&v,0,v,v", *sums, x, *weights), 0)]
    if HAS_AVX2:
        results = ir.LiteralStructType([kind] * 2 + [_SHORTS] * 2)
        code = "vpmaddwd $7, $2, $3; vpmaddwd $8, $2, $2; vpaddd $2, $1, $1; vpaddd $3, $0, $0"
        done = codegen.assembly(b, results, code, "=x,=x,=&x,=&x,0,1,2,x,x", *sums, x, *weights)
        return [b.extract_value(done, half) for half in (0, 1)]
    added = []
    for total, weight in parts:
        products = b.mul(b.sext(x, codegen.INTS), b.sext(weight, codegen.INTS))
        even, odd = (shuffle(b, products, products, range(first, LANES, 2)) for first in (0, 1))
        added.append(b.add(total, b.add(even, odd)))
    return added


def _int8_sums(b: ir.IRBuilder, o: _Operands, rows: int, panels: list[ir.Value]) -> list[list[ir.Value]]:
    floats = ir.VectorType(F32, _PART)
    sums = _zeros(b, floats, rows, _PARTS * len(panels))
    with cgutils.for_range(b, b.udiv(o.depth, I64(GROUP))) as group:
        start = b.mul(group.index, I64(GROUP_BYTES))
        exact = _zeros(b, ir.VectorType(I32, _PART), rows, _PARTS * len(panels))
        with codegen.rolled_loop(b, I64(0), I64(GROUP // 2 // _INT8_STEPS)) as turn:
            for index, held in product(range(_INT8_STEPS), _held_together(panels)):
                pair = b.add(b.mul(turn, I64(_INT8_STEPS)), I64(index))
                step, weights = b.add(b.mul(group.index, I64(GROUP // 2)), pair), {}
                for column in held:
                    if index * 2 * LANES % _LINE == 0:
                        _prefetch(b, o, panels[column], step)
                    source = at(b, panels[column], b.add(start, b.mul(pair, I64(2 * LANES))))
                    parts = (at(b, source, i * _BYTES.count, _BYTES) for i in range(_PARTS))
                    weights[column] = [b.sext(b.load(part, align=1), _SHORTS) for part in parts]
                for row in range(rows):
                    x_at = _activation_at(b, o, row, step, I32)
                    for column in held:
                        slots = exact[row][_PARTS * column : _PARTS * (column + 1)]
                        added = _add_pair_products(b, [b.load(slot) for slot in slots], x_at, weights[column])
                        for value, slot in zip(added, slots, strict=True):
                            b.store(value, slot)
                if rows > 2:
                    codegen.fence(b)
        end = b.add(start, I64(GROUP * LANES))
        scales = [part for panel in panels for part in codegen.widen_bfloat16(b, at(b, panel, end))]
        for row in range(rows):
            for scale, part, slot in zip(scales, exact[row], sums[row], strict=True):
                b.store(codegen.multiply_add(b, b.sitofp(b.load(part), floats), scale, b.load(slot)), slot)
    return sums


def _emit_tile(
    b: ir.IRBuilder, o: _Operands, rows: int, start: ir.Value, together: int, emit_sums: Callable[..., Any]
) -> ir.Value:
    """Reads the panels from `start` on as `together` unbroken runs. Returns the first that is left over."""
    run = b.udiv(b.sub(o.panels, start), I64(together))
    with cgutils.for_range(b, run) as loop:
        numbers = [b.add(b.add(start, loop.index), b.mul(run, I64(i))) for i in range(together)]
        sums = emit_sums(b, o, rows, [at(b, o.w, b.mul(number, o.w_stride)) for number in numbers])
        for row, slots in enumerate(sums):
            line = at(b, o.out, b.mul(o.out_stride, I64(row)))
            for index, slot in enumerate(slots):
                value = b.load(slot)
                column, lane = divmod(index * value.type.count, LANES)
                target = at(b, at(b, line, b.mul(numbers[column], I64(4 * LANES))), 4 * lane, value.type)
                kept = b.fadd(value, b.load(target, align=4))
                b.store(b.select(b.icmp_signed("!=", o.keep, I64(0)), kept, value), target, align=4)
    return b.add(start, b.mul(run, I64(together)))


def _define(widths: tuple[int, ...], emit_sums: Callable[..., Any]) -> Callable[..., None]:
    @primitive(types.void)
    def body(b: ir.IRBuilder, rows: ir.Value, operands: ir.Value) -> None:
        o = _Operands(*cgutils.unpack_tuple(b, operands))
        for height, width in enumerate(widths, 1):
            with b.if_then(b.icmp_signed("==", rows, I64(height))):
                left = _emit_tile(b, o, height, I64(0), width, emit_sums)
                if width > 2:
                    _emit_tile(b, o, height, left, 2, emit_sums)

    return body


_bfloat16 = _define(FLOAT_PANELS, partial(_float_sums, codegen.load_bfloat16, 2))
_float16 = _define(FLOAT_PANELS, partial(_float_sums, codegen.load_float16, 2))
_float32 = _define(FLOAT_PANELS, partial(_float_sums, codegen.load_float32, 4))
_int8 = _define(INT8_PANELS, _int8_sums)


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
