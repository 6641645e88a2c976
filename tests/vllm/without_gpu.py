"""Makes vLLM's CUDA wheel load plug-ins, configure an engine and choose kernels as it would on an H100."""

import ctypes
import os
from pathlib import Path

STUB_DRIVER = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64/stubs/libcuda.so")


def pretend_h100():
    """Must precede any other import of vLLM. Tensors stay on the CPU, and none of vLLM's kernels can run."""
    # vLLM's extensions link against the driver. The stub bears the driver's soname, so the loader looks no further.
    ctypes.CDLL(str(STUB_DRIVER))

    from vllm import platforms

    platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    from vllm.platforms.cuda import CudaPlatform
    from vllm.platforms.interface import DeviceCapability

    answers = {
        "get_device_capability": DeviceCapability(9, 0),
        "get_device_name": "NVIDIA H100 80GB HBM3",
        "get_device_total_memory": 80 * 2**30,
        "num_compute_units": 132,
        "is_pin_memory_available": False,
    }
    for question, answer in answers.items():
        setattr(CudaPlatform, question, classmethod(lambda *_, answer=answer, **__: answer))
    platforms._current_platform = CudaPlatform()

    # vLLM inspects a model's class in a child process, which would import everything again and see no platform.
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()
