"""This folder has no __init__.py, which would make it a package named vllm."""

import os
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch
import without_gpu

sys.path.append(str(Path(__file__).parents[1] / "python"))  # For checkpoint_writers.

HAS_GPU = torch.cuda.is_available()
CAN_IMPORT_VLLM = HAS_GPU or without_gpu.STUB_DRIVER.exists()

# vLLM reports to nobody, and listens only on loopback.
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# The engine runs in the test's process, where its layers can be inspected.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


class SkippedModule(pytest.Module):
    def collect(self):
        pytest.skip(f"vLLM needs a GPU or {without_gpu.STUB_DRIVER}")


def pytest_pycollect_makemodule(module_path, parent):
    return None if CAN_IMPORT_VLLM else SkippedModule.from_parent(parent, path=module_path)


def pytest_configure(config):
    if not entry_points(group="vllm.general_plugins", name="fusemm"):
        raise pytest.UsageError("vLLM cannot see fusemm: install it, or build it and set PYTHONPATH=build/python")
    if CAN_IMPORT_VLLM and not HAS_GPU:
        without_gpu.pretend_h100()
    config.pluginmanager.register(Reporter(config))


class Reporter:
    """Prints what a test has measured as soon as it ends, also from a worker of pytest-xdist."""

    def __init__(self, config):
        self._config = config

    def pytest_runtest_logreport(self, report):
        lines = [f"    {line}" for name, line in report.user_properties if name == "measured"]
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if lines and terminal and report.when == "call":
            terminal.write_line("\n".join(["", f"{report.head_line} {report.outcome}", *lines]))


@pytest.fixture
def report(request):
    return lambda line: request.node.user_properties.append(("measured", line))


@pytest.fixture
def gpu():
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture(autouse=True)
def _same_random_numbers():
    torch.set_default_dtype(torch.float32)  # vLLM 0.26 leaves it changed if a model fails to build.
    torch.manual_seed(0)
