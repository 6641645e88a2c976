"""One vLLM engine with random weights, and the timing of its steps. serve.py runs each in a process of its own."""

import functools
import itertools
import random
import statistics
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fusemm
import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models import registry

BATCHES, CACHED_TOKENS, PREFILL_TOKENS = (1, 16, 64), 1024, 4096
_SAMPLES, _STEPS_PER_SAMPLE, _PROFILED_STEPS, _LISTED_KERNELS = 5, 20, 8, 12
_DECODE_PROMPT = CACHED_TOKENS - _SAMPLES * _STEPS_PER_SAMPLE // 2 - 8  # The middle sample has CACHED_TOKENS.
_DECODE_TOKENS = 150
_TOKENS_PER_REQUEST = 1140  # In the KV cache, with the rounding to pages.


@torch.no_grad()
def _fill_with_noise(model: torch.nn.Module) -> None:
    """vLLM's own dummy weights are nearly zero, on which the GPU draws less power and so runs faster."""
    is_int4 = any(name.endswith("weight_packed") for name, _ in model.named_parameters())
    for name, parameter in model.named_parameters():
        values = parameter.data
        torch.manual_seed(zlib.crc32(name.encode()))  # With fusemm and without, tokens then reach the same experts.
        if name.endswith("weight_packed"):
            values.random_(-(2**31), 2**31)
        elif not values.is_floating_point():
            continue
        elif values.dtype == torch.float8_e4m3fn:
            values.copy_(torch.empty_like(values, dtype=torch.bfloat16).normal_(0, 100).clamp_(-448, 448))
        elif "scale" in name and is_int4:
            # Uniform codes have a mean of -0.5. With scales of one sign, that would steer all tokens to a few experts.
            values.uniform_(0.5e-3, 1.5e-3).mul_(2 * torch.randint_like(values, 2) - 1)
        elif "scale" in name:
            values.uniform_(2.5e-5, 7.5e-5)
        elif "norm" in name:
            values.fill_(1)
        else:
            values.normal_(0, 1 if "embed" in name else 0.005)


class _NoiseLoader(DummyModelLoader):  # type: ignore[misc]
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        _fill_with_noise(model)


def prepare(architecture: str) -> None:
    """Does the part of start-up that needs no GPU memory."""
    import vllm.v1.worker.gpu.model_runner
    import vllm.v1.worker.gpu_model_runner
    import vllm.v1.worker.gpu_worker  # noqa: F401

    register_model_loader("noise")(_NoiseLoader)
    registry._run_in_subprocess = lambda function: function()  # Saves importing vLLM again to inspect a class.
    registry.ModelRegistry.models[architecture].load_model_cls()


def _weights_of(worker: Any) -> dict[str, int]:
    model = worker.get_model()
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in model.parameters()}
    methods = [type(getattr(module, "quant_method", None)) for module in model.modules()]
    return {
        "parameter_bytes": sum(storages.values()),
        "loaded_bytes": int(worker.model_runner.model_memory_usage),
        "fusemm_layers": sum(method.__module__.startswith("fusemm.") for method in methods),
        "fused_layers": sum(hasattr(getattr(module, "impl", None), "fused_layer") for module in model.modules()),
    }


def _top_kernels(work: Callable[[], object], steps: int) -> str:
    """Where launches overlap, each is charged with the time by which it ends after those before it."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    launches = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    times: dict[str, float] = {}
    busy_until = 0.0
    for launch in sorted(launches, key=lambda launch: launch.time_range.start):
        start, busy_until = max(launch.time_range.start, busy_until), max(launch.time_range.end, busy_until)
        times[launch.name] = times.get(launch.name, 0) + (busy_until - start) / steps
    counts, longest = Counter(launch.name for launch in launches), sorted(times, key=lambda name: -times[name])
    lines = [f"{times[name]:9.0f} us {counts[name] / steps:5.0f}x {name[:100]}" for name in longest[:_LISTED_KERNELS]]
    return "\n".join([f"{sum(times.values()):9.0f} us {len(launches) / steps:5.0f}x in all", *lines])


class Engine:
    def __init__(self, folder: Path, config: dict[str, Any], with_fusemm: bool) -> None:
        """`folder` holds `config` as config.json."""
        token_bytes = config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"] * 2 * 2
        llm = LLM(
            str(folder),
            quantization="fusemm" if with_fusemm else None,
            load_format="noise",
            skip_tokenizer_init=True,
            max_model_len=4200,
            max_num_seqs=max(BATCHES),
            max_num_batched_tokens=8192,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=max(BATCHES) * _TOKENS_PER_REQUEST * token_bytes,
            gpu_memory_utilization=0.02,  # Only checked against the free memory, which other engines have taken.
            attention_backend="FLASH_ATTN",
            compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
        )
        self._engine, self._names, self._random = llm.llm_engine, map(str, itertools.count()), random.Random(0)
        self._vocabulary = range(100, min(100_000, config["vocab_size"]))
        self._compilations = fusemm._core.compilation_count()
        self.weights: dict[str, int] = llm.collective_rpc(_weights_of)[0]

    def late_compilations(self) -> int:
        return fusemm._core.compilation_count() - self._compilations

    def warm_up(self) -> None:
        for batch in BATCHES:
            self._submit(batch, _DECODE_PROMPT, 4)
            self._finish()
        self._prefill_seconds()

    def times(self) -> Iterator[tuple[str, float]]:
        """Each case of suite.csv, with its wall time in microseconds."""
        for batch in BATCHES:
            self._reach_decoding(batch, _DECODE_PROMPT, _DECODE_TOKENS, settling_steps=6)
            samples = [self._step_seconds(batch, _STEPS_PER_SAMPLE) for _ in range(_SAMPLES)]
            self._finish()
            yield f"batch{batch}", statistics.median(samples) * 1e6
        yield f"prefill{PREFILL_TOKENS}", statistics.median(self._prefill_seconds() for _ in range(_SAMPLES)) * 1e6

    def profiles(self) -> Iterator[tuple[str, str]]:
        for batch in BATCHES:
            self._reach_decoding(batch, CACHED_TOKENS - 12, 32, settling_steps=2)
            kernels = _top_kernels(functools.partial(self._step_seconds, batch, _PROFILED_STEPS), _PROFILED_STEPS)
            self._finish()
            yield f"batch{batch}", kernels
        yield f"prefill{PREFILL_TOKENS}", _top_kernels(self._prefill_seconds, 1)

    def _submit(self, requests: int, prompt_tokens: int, new_tokens: int) -> None:
        for name in itertools.islice(self._names, requests):
            prompt = {"prompt_token_ids": self._random.choices(self._vocabulary, k=prompt_tokens)}
            greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
            self._engine.add_request(name, prompt, greedy)

    def _finish(self) -> None:
        while self._engine.has_unfinished_requests():
            self._engine.step()
        torch.cuda.synchronize()

    def _reach_decoding(self, batch: int, prompt_tokens: int, new_tokens: int, settling_steps: int) -> None:
        self._submit(batch, prompt_tokens, new_tokens)
        while len(self._engine.step()) < batch:
            if not self._engine.has_unfinished_requests():
                raise RuntimeError(f"{batch} requests never ran together")
        self._step_seconds(batch, settling_steps)

    def _step_seconds(self, batch: int, steps: int) -> float:
        start = time.perf_counter()
        tokens = sum(len(self._engine.step()) for _ in range(steps))
        seconds = time.perf_counter() - start
        if tokens != batch * steps:
            raise RuntimeError(f"{steps} steps of {batch} requests gave {tokens} tokens")
        return seconds / steps

    def _prefill_seconds(self) -> float:
        time.sleep(0.1)  # So that the GPU does not throttle.
        start = time.perf_counter()
        self._submit(1, PREFILL_TOKENS, 1)
        self._finish()
        return time.perf_counter() - start
