"""For `vllm serve --worker-extension-cls probe.Probe`: lets a test ask the process that holds the model."""

import os

import fusemm
import torch
from vllm.utils.import_utils import import_pynvml


def _held_by_this_process():
    """With code and graphs, which PyTorch does not count. In a container NVML may not know our process id."""
    nvml = import_pynvml()
    nvml.nvmlInit()
    gpus = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    processes = (process for gpu in gpus for process in nvml.nvmlDeviceGetComputeRunningProcesses(gpu))
    return sum(process.usedGpuMemory or 0 for process in processes if process.pid == os.getpid())


class Probe:
    def fusemm_probe(self):
        methods = [getattr(module, "quant_method", None) for module in self.get_model().modules()]
        return {
            "layers": sum(type(method).__module__.startswith("fusemm.") for method in methods),
            "compilations": fusemm._core.compilation_count(),
            "tensors": torch.cuda.memory_allocated(),
            "gpu": _held_by_this_process() or torch.cuda.memory_reserved(),
        }
