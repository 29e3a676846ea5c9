"""The calls that only a real device can answer. The rest of the back end also runs on host tensors."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Result = TypeVar("Result")

_CAPTURING = threading.Lock()  # PyTorch allows one capture at a time in a process.


class Gpu:
    """Any thread may call: each method names its device, and work goes to that device's current stream.

    Pinned buffers come from PyTorch's caching host allocator, which reuses none before its copy has run.
    So a step that is planned ahead never overwrites the buffers of the step before it.
    """

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(index)
        self.multiprocessors: int = properties.multi_processor_count
        self.shared_bytes: int = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self._capture_stream = torch.cuda.Stream(self.device)
        self._pool = torch.cuda.graph_pool_handle()
        # Destroying a graph can free its stream's cuBLAS workspace, which the others use: all go together.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def current(self) -> AbstractContextManager[object]:
        """Triton launches on the calling thread's current device, wherever the tensors are."""
        return torch.cuda.device(self.device.index)

    def free_bytes(self) -> int:
        with _CAPTURING, self.current():
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info()[0]

    def send(self, values: np.ndarray, target: Tensor) -> None:
        """Queue a copy to the device. `values` may change as soon as this returns."""
        with self.current():
            pinned = torch.empty(target.shape, dtype=target.dtype, pin_memory=True)
            pinned.numpy()[...] = values
            target.copy_(pinned, non_blocking=True)

    def fetch(self, source: Tensor) -> Callable[[], np.ndarray]:
        """Queue a copy to the host. The function waits for that copy, and for no later work."""
        with self.current():
            pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
            pinned.copy_(source, non_blocking=True)
            copied = torch.cuda.current_stream().record_event()

        def wait() -> np.ndarray:
            copied.synchronize()
            return pinned.numpy().copy()

        return wait

    def record(self, launch: Callable[[], Result]) -> tuple[Result, Callable[[], Result]]:
        """Run `launch` once. Return its result, and a function that runs its kernels again as a graph.

        Graphs share one pool for their temporaries, so the result must lie in the same memory each time.
        """
        graph, side = torch.cuda.CUDAGraph(), self._capture_stream
        with _CAPTURING, self.current():
            main = torch.cuda.current_stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                result = launch()  # Also compiles kernels and sets up cuBLAS, which a capture may not do.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    launch()
                finally:
                    graph.capture_end()
            main.wait_stream(side)
        self._graphs.append(graph)

        def replay() -> Result:
            with self.current():
                graph.replay()
            return result

        return result, replay

    def close(self) -> None:
        with _CAPTURING, self.current():
            torch.cuda.synchronize()
            for graph in self._graphs:
                graph.reset()
            self._graphs.clear()
