"""What only a GPU can prove. Without one these tests are a rehearsal, against the stand-ins of support/rehearsal.py."""

import contextlib

import pytest
from support import rehearsal


@pytest.fixture(autouse=True)
def _rehearse(device):
    with contextlib.nullcontext() if device.type == "cuda" else rehearsal.torch_cuda():
        yield
