import pytest
import torch

from moot.kernels.cpu import backend, memory, pool

GUARD, PATTERN = 256, 0xA5


class GuardedMemory:
    """Hands out exact-sized, NaN-filled buffers between guard regions."""

    def __init__(self):
        self._blocks = []

    def bytes(self, size):
        block = torch.full((size + 2 * GUARD,), PATTERN, dtype=torch.uint8)
        self._blocks.append(block)
        return block[GUARD : GUARD + size].fill_(0xFF)

    def like(self, shape, dtype):
        return self.bytes(torch.Size(shape).numel() * dtype.itemsize).view(dtype).view(shape)

    def copy(self, tensor):
        return self.like(tensor.shape, tensor.dtype).copy_(tensor)

    def check(self):
        for block in self._blocks:
            assert (block[:GUARD] == PATTERN).all() and (block[-GUARD:] == PATTERN).all()
        self._blocks.clear()


@pytest.fixture(scope="module")
def guarded():
    """Puts guard regions around the weights, cache, outputs and scratch of every CPU back end."""
    guards = GuardedMemory()
    run = pool.Pool.run

    def run_on_exact_scratch(self, program):
        size = -(-program.scratch_bytes // 4) * 4
        self._scratch = guards.bytes(size * self.threads)
        self._shared[[pool._SCRATCH, pool._SCRATCH_BYTES]] = self._scratch.data_ptr(), size
        run(self, program)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool.Pool, "run", run_on_exact_scratch)
        patch.setattr(memory.Arena, "take", lambda self, size: guards.bytes(size))
        patch.setattr(backend, "aligned", guards.like)
        patch.setattr(
            backend.CpuBackend,
            "_buffer",
            lambda self, name, *shape, dtype=torch.float32: guards.like(shape, dtype),
        )
        yield guards
