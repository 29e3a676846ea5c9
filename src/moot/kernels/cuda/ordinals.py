"""Floats as integers, so that a bisection between two of them ends, and "just below" is minus one."""

import triton
import triton.language as tl


@triton.jit
def ordinal(x: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with no gaps. Both zeros give 0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def from_ordinal(n: tl.tensor) -> tl.tensor:
    return tl.where(n < 0, -n | -0x80000000, n).to(tl.float32, bitcast=True)


@triton.jit
def midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Their sum could overflow."""
    return (low >> 1) + (high >> 1) + (low & high & 1)
