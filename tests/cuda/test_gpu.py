"""`Gpu` against a mock of `torch.cuda` with the installed signatures: the order of its calls, no more."""

import gc
import itertools
from unittest import mock
from weakref import WeakSet

import pytest
import torch

from moot.core.errors import InputError
from moot.kernels.cuda import gpu as gpu_module
from moot.kernels.cuda.gpu import Gpu

CALLS = "CUDAGraph Stream current_stream device empty_cache get_device_properties graph_pool_handle"


@pytest.fixture
def cuda(monkeypatch):
    calls = mock.Mock()
    for name in [*CALLS.split(), "mem_get_info", "stream", "synchronize"]:
        calls.attach_mock(mock.create_autospec(getattr(torch.cuda, name)), name)
        monkeypatch.setattr(torch.cuda, name, getattr(calls, name))
    streams = itertools.cycle([mock.Mock() for _ in range(3)])
    calls.Stream.side_effect = lambda *_, **__: next(streams)
    monkeypatch.setattr(gpu_module, "_OPEN", WeakSet())
    monkeypatch.setattr(gc, "collect", calls.collect)
    return calls


def test_a_recording_frees_cached_memory_and_runs_once_before_its_capture(cuda):
    result, replay = Gpu(1).record(cuda.launch)
    assert replay() is result is cuda.launch.return_value
    wanted = ["empty_cache", "launch", "capture_begin", "launch", "capture_end", "wait_stream", "replay"]
    names = [name.rpartition(".")[2] for name, *_ in cuda.mock_calls]
    assert [name for name in names if name in wanted] == wanted
    assert cuda.device.call_args_list == [mock.call(1)] * 2


def test_nothing_is_collected_during_a_recording_even_one_that_fails(cuda):
    collecting = []

    def launch():
        collecting.append(gc.isenabled())
        return 1 / (2 - len(collecting))

    gpu = Gpu(0)
    with pytest.raises(ZeroDivisionError):
        gpu.record(launch)
    assert collecting == [False, False] and gc.isenabled()
    cuda.CUDAGraph.return_value.capture_end.assert_called_once()
    gpu.close()  # The lock is free again.


def test_open_engines_never_record_on_one_stream(cuda):
    first, second, third = Gpu(0), Gpu(0), Gpu(0)
    with pytest.raises(InputError, match="close one"):
        Gpu(0)
    second.close()
    for gpu in (first, third, Gpu(0)):
        gpu.record(lambda: None)
    assert len({call.args[0] for call in cuda.stream.call_args_list}) == 3
