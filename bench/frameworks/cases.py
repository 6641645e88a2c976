"""The cases, and their data, which is distributed as the C++ suite's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
LARGEST_E4M3 = 448
GROUP = 128

_FP8_DEVIATION = 100
_INT4_DEVIATION = 4.6
_RING_BYTES = 200_000_000
_LEAST_LAUNCHES = 8


@dataclass(frozen=True)
class Case:
    family: str
    m: int
    n: int
    k: int

    @property
    def size(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


CASES = [
    Case("fp8_tensor", 16, 8192, 8192),
    Case("fp8_tensor", 4096, 6144, 4096),
    Case("fp8_relu_requant", 16, 8192, 8192),
    Case("fp8_relu_requant", 256, 8192, 8192),
    Case("fp8_relu_requant", 4096, 6144, 4096),
    Case("fp8_relu_requant", 4096, 8192, 8192),
    Case("w4a16", 16, 8192, 8192),
]


@dataclass(frozen=True)
class Data:
    """A layer is called as `layer(x, *weights, *rest)`, on each copy of the weights in turn."""

    x: Tensor
    rotation: list[tuple[Tensor, ...]]
    rest: tuple[Tensor, ...]

    def turns(self) -> list[int]:
        """Which copy each launch reads. Whole turns, so that a replay does not start where the last one ended."""
        return list(range(len(self.rotation))) * math.ceil(_LEAST_LAUNCHES / len(self.rotation))


def make_data(case: Case, device: str) -> Data:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device)

    def fp8(*shape: int) -> Tensor:
        return (normal(*shape) * _FP8_DEVIATION).clamp(-LARGEST_E4M3, LARGEST_E4M3).to(E4M3)

    def rotation(weights: tuple[Tensor, ...], packed_bytes: int) -> list[tuple[Tensor, ...]]:
        copies = 2 if device == "cpu" else min(math.ceil(_RING_BYTES / packed_bytes), 1024)
        return [tuple(weight.clone() for weight in weights) for _ in range(copies)]

    torch.manual_seed(0)
    if case.family == "w4a16":
        codes = torch.randint(-8, 8, (case.n, case.k), dtype=torch.int8, device=device)
        scale = ((1 + normal(case.n, case.k // GROUP) / 5) / (_INT4_DEVIATION * math.sqrt(case.k))).bfloat16()
        return Data(normal(case.m, case.k).bfloat16(), rotation((codes, scale), codes.nbytes // 2 + scale.nbytes), ())
    numbers = 1 / _FP8_DEVIATION, 1 / (_FP8_DEVIATION * math.sqrt(case.k)), LARGEST_E4M3 / 8
    sx, sw, so = (torch.tensor(number, device=device) for number in numbers)
    rest = (sx, sw) if case.family == "fp8_tensor" else (sx, sw, (normal(case.n) / 4).bfloat16(), so)
    return Data(fp8(case.m, case.k), rotation((fp8(case.n, case.k),), case.n * case.k), rest)


def reference(case: Case, data: Data) -> Tensor:
    """The first result, in f32 throughout."""
    weight, *scale = (tensor.float() for tensor in data.rotation[0])
    if case.family == "w4a16":
        return data.x.float() @ (weight * scale[0].repeat_interleave(GROUP, dim=1)).T
    y = data.x.float() @ weight.T * data.rest[0] * data.rest[1]
    if case.family == "fp8_tensor":
        return y
    return ((y + data.rest[2]).relu() * data.rest[3]).clamp(max=LARGEST_E4M3)
