"""The contenders that run in PyTorch, timed in CUDA graphs."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import fusemm.torch
import torch
from torch import Tensor

from .cases import E4M3, GROUP, LARGEST_E4M3, Case, Data
from .timing import REPEATS, time_on_host, time_replays

_HOST_CALLS = 500

Launch = Callable[[], Any]


def fp8_tensor(x: Tensor, w: Tensor, sx: Tensor, sw: Tensor) -> Tensor:
    return torch._scaled_mm(x, w.T, sx, sw, out_dtype=torch.bfloat16)


def fp8_relu_requant(x: Tensor, w: Tensor, sx: Tensor, sw: Tensor, bias: Tensor, so: Tensor) -> tuple[Tensor, Tensor]:
    y = torch._scaled_mm(x, w.T, sx, sw, bias, out_dtype=torch.bfloat16, use_fast_accum=True).float().relu()
    return (y * so).clamp(-LARGEST_E4M3, LARGEST_E4M3).to(E4M3), y.abs().max()


def w4a16(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
    return x @ (codes.to(x.dtype) * scale.repeat_interleave(GROUP, dim=1)).T


_LAYERS: dict[str, Callable[..., Any]] = {layer.__name__: layer for layer in (fp8_tensor, fp8_relu_requant, w4a16)}


def _on_each_copy(layer: Callable[..., Any], data: Data) -> list[Launch]:
    # As parameters, so that torch.compile knows them for weights.
    rotation = [[torch.nn.Parameter(weight, requires_grad=False) for weight in weights] for weights in data.rotation]
    return [functools.partial(layer, data.x, *weights, *data.rest) for weights in rotation]


def _operator(case: Case, data: Data) -> list[Launch]:
    x: Tensor | fusemm.torch.Quantized
    if case.family == "w4a16":
        x, weights = data.x, [fusemm.torch.Quantized(*copy, block=(1, GROUP), bits=4) for copy in data.rotation]
    else:
        x = fusemm.torch.Quantized(data.x, data.rest[0])
        weights = [fusemm.torch.Quantized(codes, data.rest[1]) for (codes,) in data.rotation]
    packed = [fusemm.torch.pack(weight, input_dtype=data.x.dtype) for weight in weights]
    return [functools.partial(fusemm.torch.linear, x, weight) for weight in packed]


def _contenders(case: Case, data: Data) -> Iterator[tuple[str, list[Launch]]]:
    layer = _LAYERS[case.family]
    if case.family != "fp8_relu_requant":  # The operator gives no amax.
        yield "fusemm.torch.linear", _operator(case, data)
    if case.family == "fp8_tensor":
        yield "torch._scaled_mm", _on_each_copy(layer, data)
        return
    compilers: dict[str, dict[str, Any]] = {
        "fusemm torch.compile": {"backend": "fusemm", "options": {"pack": True}},
        "torch.compile": {"backend": "inductor"},
    }
    for name, how in compilers.items():
        torch.compiler.reset()
        yield name, _on_each_copy(torch.compile(layer, fullgraph=True, dynamic=False, **how), data)


def _time_graph(launches: Sequence[Launch]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for launch in launches:
            launch()
    return time_replays(graph.replay) / len(launches)


def measure(case: Case, data: Data) -> Iterator[tuple[str, float, Tensor]]:
    """Each contender's name, microseconds and first result."""
    for name, copies in _contenders(case, data):
        result = [launch() for launch in copies][-1]
        us = _time_graph([copies[turn] for turn in data.turns()]) if data.x.is_cuda else time_on_host(copies[0])
        yield name, us, result[0] if isinstance(result, tuple) else result


def measure_host(case: Case, data: Data) -> dict[str, float]:
    """Microseconds that an eager call keeps the host busy. The case is so small that the GPU keeps up."""
    x, (weight,), (sx, sw) = data.x, data.rotation[0], data.rest
    theirs = functools.partial(torch._scaled_mm, x, weight.T, sx, sw, out_dtype=torch.bfloat16)
    (ours,) = _operator(case, Data(x, data.rotation[:1], data.rest))
    calls: dict[str, Launch] = {"fusemm.torch.linear": ours, "torch._scaled_mm": theirs}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(REPEATS):
        for name, call in calls.items():
            samples[name].append(time_on_host(call, _HOST_CALLS if x.is_cuda else 1))
            if x.is_cuda:
                torch.cuda.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}
