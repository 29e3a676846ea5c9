"""How a matrix product is cut up. Every plan gives the same bits, so the choice is only about speed."""

from typing import NamedTuple

from moot.kernels.cpu.host import tile_panels


class TilePlan(NamedTuple):
    tallest: int
    """The most rows in a register tile."""
    block_bytes: int
    """Of the activations that stay in the cache while the weights stream past."""


def candidates(precision: str) -> list[TilePlan]:
    """The plans that this processor can run. The first is the default."""
    tallest = len(tile_panels(precision))
    heights = [height for height in (tallest, tallest - 1, tallest - 2) if height > 0]
    return [TilePlan(height, kilobytes << 10) for height in heights for kilobytes in (256, 128, 1024)]
