"""Choose a back end."""

from moot.core.engine_options import EngineOptions
from moot.core.errors import InputError
from moot.core.progress import Progress
from moot.kernels.backend import Backend


def open_backend(options: EngineOptions, stored_dtype: str, progress: Progress) -> Backend:
    from moot.kernels.cpu.backend import CpuBackend

    if options.device.startswith("cuda"):
        raise InputError("no CUDA device is available")
    dtype = stored_dtype if options.dtype == "auto" else options.dtype
    return CpuBackend(dtype, int8=options.quantization == "int8", threads=options.threads, progress=progress)
