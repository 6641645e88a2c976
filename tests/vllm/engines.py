"""Runs vLLM's engines in a child process, which outlives them so that vLLM is imported once.

A failure can leave vLLM's global state or the CUDA context unusable, so it ends the child and spares the next test.
"""

import contextlib
import multiprocessing
import os
import signal
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import fusemm

PATIENCE = 900  # Seconds. The driver takes minutes over Marlin's PTX, once on each machine.

# Many engines share the GPU.
ARGUMENTS = {
    "skip_tokenizer_init": True,
    "max_model_len": 256,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 32,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 2**27,
    "gpu_memory_utilization": 0.01,
    "attention_backend": "FLASH_ATTN",
    "enable_prefix_caching": False,
    "enforce_eager": True,
}


def environment(cache):
    """vLLM keeps its compiled graphs in `cache`."""
    return {
        "VLLM_CACHE_ROOT": str(cache),
        # Inductor would otherwise move it into that folder, and each engine would compile vLLM's own kernels again.
        "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", os.path.expanduser("~/.triton/cache")),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "CUDA_CACHE_MAXSIZE": str(2**32),
        # These two would run nvcc.
        "VLLM_USE_DEEP_GEMM": "0",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
    }


@dataclass
class Run:
    result: object
    on_fusemm: Counter
    """Linear and expert layers by the last part of their names, a draft model's included."""
    on_vllm: Counter
    vllm_kernels: set
    fused: int
    """Decoder layers."""
    compilations: int
    """fusemm's, after start-up."""
    counters: dict
    """vLLM's count of its work in torch.compile and CUDA graphs, in this process."""


def _layers(worker):
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase

    runner = worker.model_runner
    drafter = getattr(runner, "drafter", None) or getattr(runner, "speculator", None)
    models = [worker.get_model(), *([drafter.model] if hasattr(drafter, "model") else [])]
    ours, theirs, kernels = Counter(), Counter(), set()
    for layer in (module for model in models for module in model.modules()):
        if isinstance(layer, LinearBase | RoutedExperts):
            name = "experts" if isinstance(layer, RoutedExperts) else layer.prefix.rpartition(".")[2]
            is_ours = type(layer.quant_method).__module__.startswith("fusemm.")
            (ours if is_ours else theirs)[name] += 1
            method = getattr(layer, "scheme", None) or layer.quant_method
            kernels |= {type(getattr(method, field, None)).__name__ for field in ("kernel", "fp8_linear")}
            kernels |= {getattr(getattr(method, "experts_cls", None), "__name__", "NoneType")}
    fused = sum(hasattr(getattr(module, "impl", None), "fused_layer") for model in models for module in model.modules())
    return ours, theirs, kernels - {"NoneType"}, fused


def _start_child(variables):
    os.environ |= variables
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()  # Saves importing vLLM again to inspect a class.


def _run_here(task, folder, arguments):
    from vllm import LLM
    from vllm.compilation.counter import compilation_counter

    llm = LLM(str(folder), **ARGUMENTS | arguments)
    (layers,) = llm.collective_rpc(_layers)
    before = fusemm._core.compilation_count()
    result = task(llm)
    run = Run(result, *layers, fusemm._core.compilation_count() - before, dict(vars(compilation_counter)))
    llm.llm_engine.engine_core.shutdown()
    return run


class Child:
    def __init__(self, cache):
        self._variables, self._pool, self._pid = environment(cache), None, None

    def run(self, task, folder, **arguments):
        """Starts an engine with these of `LLM`'s arguments, and calls `task(llm)`."""
        try:
            if self._pool is None:
                context = multiprocessing.get_context("spawn")
                self._pool = ProcessPoolExecutor(1, context, _start_child, (self._variables,))
                self._pid = self._pool.submit(os.getpid).result(PATIENCE)
            return self._pool.submit(_run_here, task, folder, arguments).result(PATIENCE)
        except BaseException:
            self.close()
            raise

    def close(self):
        if self._pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._pool = self._pid = None


def run_alone(cache, task, folder, **arguments):
    """In a new process, as torch.compile needs."""
    with contextlib.closing(Child(cache)) as child:
        return child.run(task, folder, **arguments)
