"""The work between matrix products, fused: each value is read once and written once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moot.kernels.cuda.attention_plan import PAGE_SIZE
from moot.kernels.records import AttentionShape, Batch

_PAGE = tl.constexpr(PAGE_SIZE)
_BLOCK = 1024
_HEADS_TOGETHER = 8


def _whole_row(width: int) -> dict[str, Any]:
    block = triton.next_power_of_2(width)
    return {
        "WIDTH": width,
        "BLOCK": block,
        "num_warps": min(16, max(1, block // 256)),
        "enable_fp_fusion": True,
    }


@triton.jit
def _embed(
    embedding: tl.tensor, history: tl.tensor, max_length: tl.tensor, slots: tl.tensor, positions: tl.tensor,
    out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slot = tl.load(slots + row).to(tl.int64)
    token = tl.load(history + slot * max_length + tl.load(positions + row), slot >= 0, other=-1).to(tl.int64)
    x = tl.load(embedding + token * WIDTH + columns, columns < tl.where(token >= 0, WIDTH, 0), other=0.0)
    tl.store(out + row * WIDTH + columns, x.to(tl.float32), columns < WIDTH)


def embed(embedding: Tensor, batch: Batch) -> Tensor:
    rows, history, width = batch.rows, batch.history, embedding.shape[1]
    out = embedding.new_empty(len(rows.slots), width, dtype=torch.float32)
    _embed[(len(out),)](
        embedding, history, history.shape[1], rows.slots, rows.positions, out, **_whole_row(width)
    )
    return out


@triton.jit
def _add_norm(
    residual: tl.tensor, update: tl.tensor, weight: tl.tensor, eps: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x, gain = tl.load(residual + cells, inside, other=0.0), tl.load(weight + columns, inside, other=0.0)
    if update is not None:
        x += tl.load(update + cells, inside, other=0.0).to(tl.float32)
        tl.store(residual + cells, x, inside)
    tl.store(out + cells, (x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain).to(out.dtype.element_ty), inside)


def add_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
) -> Tensor:
    out = torch.empty_like(residual, dtype=dtype)
    _add_norm[(len(out),)](residual, update, weight, float(eps), out, **_whole_row(out.shape[1]))
    return out


@triton.jit
def _gate(both: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates, inside = both + row * 2 * WIDTH + columns, columns < WIDTH
    x, up = tl.load(gates, inside).to(tl.float32), tl.load(gates + WIDTH, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, (x / (1 + tl.exp(-x)) * up).to(out.dtype.element_ty), inside)


def gate(both: Tensor) -> Tensor:
    out = both.new_empty(len(both), both.shape[1] // 2)
    _gate[(len(out), triton.cdiv(out.shape[1], _BLOCK))](
        both, out, out.shape[1], _BLOCK, enable_fp_fusion=True
    )
    return out


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, eps: tl.tensor, rotary: tl.tensor, pages: tl.tensor,
    page_tables: tl.tensor, table_width: tl.tensor, slots: tl.tensor, positions: tl.tensor, q: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, TOGETHER: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a few of a row's heads, be they of q, k or v, as a low and a high half."""
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER))[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    is_q, is_v, in_half = heads < HEADS, heads >= HEADS + KV_HEADS, dims < HALF
    inside = (heads < HEADS + 2 * KV_HEADS) & in_half
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row).to(tl.int64)
    page = tl.load(page_tables + slot * table_width + position // _PAGE, slot >= 0, other=0).to(tl.int64)
    sources = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * 2 * HALF + dims
    plain_low = tl.load(sources, inside, other=0.0).to(tl.float32)
    plain_high = tl.load(sources + HALF, inside, other=0.0).to(tl.float32)
    angles = rotary + position * 2 * HALF + dims
    cos, sin = tl.load(angles, in_half), tl.load(angles + HALF, in_half)

    low, high = plain_low, plain_high
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * tl.where(is_q, tl.load(q_norm + dims, in_half), tl.load(k_norm + dims, in_half))
        upper = HALF + dims
        high *= scale * tl.where(is_q, tl.load(q_norm + upper, in_half), tl.load(k_norm + upper, in_half))
    new_low = tl.where(is_v, plain_low, low * cos - high * sin).to(q.dtype.element_ty)
    new_high = tl.where(is_v, plain_high, high * cos + low * sin).to(q.dtype.element_ty)

    targets = q + (row * HEADS + heads) * 2 * HALF + dims
    tl.store(targets, new_low, inside & is_q)
    tl.store(targets + HALF, new_high, inside & is_q)
    plane = tl.where(is_v, 2 * (heads - HEADS - KV_HEADS) + 1, 2 * (heads - HEADS))
    targets = pages + ((page * 2 * KV_HEADS + plane) * _PAGE + position % _PAGE) * 2 * HALF + dims
    cached = inside & tl.where(slot >= 0, heads >= HEADS, False)
    tl.store(targets, new_low, cached)
    tl.store(targets + HALF, new_high, cached)


def rotate_and_store(
    qkv: Tensor,
    norms: tuple[Tensor, Tensor, float] | None,
    rotary: Tensor,
    pages: Tensor,
    shape: AttentionShape,
    batch: Batch,
) -> Tensor:
    heads, kv_heads, head_dim, _ = shape
    q_norm, k_norm, eps = norms or (None, None, 0.0)
    q, tables = qkv.new_empty(len(qkv), heads * head_dim), batch.page_tables
    _rotate_and_store[(len(q), triton.cdiv(heads + 2 * kv_heads, _HEADS_TOGETHER))](
        qkv, q_norm, k_norm, float(eps), rotary, pages, tables, tables.shape[1], batch.rows.slots,
        batch.rows.positions, q, heads, kv_heads, head_dim // 2, _HEADS_TOGETHER,
        triton.next_power_of_2(head_dim // 2), num_warps=2, enable_fp_fusion=True,
    )  # fmt: skip
    return q


@triton.jit(do_not_specialize=["count"])
def _copy_pages(
    cache: tl.tensor,
    pages: tl.tensor,
    copies: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A thread makes every copy of its own cells in order, so a copy may overwrite an earlier source."""
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    layer = cache + tl.program_id(1).to(tl.int64) * pages * SIZE + cells
    for index in range(count):
        source, target = tl.load(copies + 2 * index), tl.load(copies + 2 * index + 1)
        tl.store(layer + target * SIZE, tl.load(layer + source * SIZE, cells < SIZE), cells < SIZE)


def copy_pages(cache: Tensor, copies: Tensor) -> None:
    """`copies` is int64 [count, 2]."""
    layers, pages, size = cache.flatten(2).shape
    _copy_pages[(triton.cdiv(size, _BLOCK), layers)](
        cache, pages, copies, len(copies), size, _BLOCK, enable_fp_fusion=True
    )
