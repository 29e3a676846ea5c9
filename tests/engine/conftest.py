"""The engine's suite runs on the CPU, and again on a GPU if there is one."""

import pytest
import torch

from tests import engines

ON_GPU = [pytest.param("cuda", marks=pytest.mark.triton)] if torch.cuda.is_available() else []


@pytest.fixture(scope="module", params=["cpu", *ON_GPU], autouse=True)
def device(request):
    """What `open_engine` opens on. A fixture that keeps an engine must ask for this one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engines, "DEVICE", engines.DEVICES[request.param])
        yield engines.DEVICE


@pytest.fixture(autouse=True)
def _skip_what_is_for_the_cpu(request, device):
    if request.node.get_closest_marker("cpu_only") and not device.exact:
        pytest.skip("holds only on the CPU")
