"""Host memory that a GPU maps at an address of its own, as on AMD. The runtime is a stand-in."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tilewire.language import layout
from tilewire.runtime.control.node import Control
from tilewire.runtime.control.shm_store import ShmStore, create_shm_store
from tilewire.runtime.device import mapping
from tilewire.runtime.memory.peer_table import build_table

pytestmark = pytest.mark.cpu

SHIFT = 1 << 32


def get_device_pointer(pointer, host, flags):
    pointer._obj.value = host.value + SHIFT
    return 0


@pytest.mark.parametrize(("hip", "shift"), [("7.2", SHIFT), (None, 0)])
def test_kernels_get_the_devices_addresses(monkeypatch, hip, shift):
    shm = ShmStore(create_shm_store(1), 0, 1)
    with monkeypatch.context() as patch:
        patch.setattr(torch.version, "hip", hip)
        patch.setattr(
            mapping.ctypes, "CDLL", lambda path: mock.Mock(hipHostGetDevicePointer=get_device_pointer)
        )
        patch.setattr(torch.cuda, "cudart", lambda: mock.Mock(cudaHostRegister=lambda *args: 0))
        patch.setattr(torch, "as_tensor", lambda span, device: span.__cuda_array_interface__["data"][0])
        address = mapping.pin(shm.memory, 4096)
    device = SimpleNamespace(
        heaps=[torch.zeros(1)], has_atomics=True, store_address=address, torch_device="cpu"
    )
    table = build_table(device, Control(shm, timeout=1))
    assert table[layout.ABORT_FLAG.value] == shm.abort_flag.ctypes.data + shift
    assert table[layout.REPORT.value] == shm.reports[0].ctypes.data + shift
