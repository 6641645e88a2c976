import os

import pytest
import torch

# JAX shares the GPU with PyTorch, and shard_map needs two devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_warm_up(monkeypatch):
    """On a GPU, each tiny model that loads would compile a hundred kernels."""
    if torch.cuda.is_available():
        monkeypatch.setattr("fusemm.torch._models.loading.warm_up.DEVICE_TYPES", ())


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()
    with torch.no_grad():
        yield
