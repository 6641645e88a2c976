"""MLPs whose activation runs in the first matmul's epilogue."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._tensors.slicing import LinearParams, merge
from .analysis.recognize import MlpForm
from .fusion import Fusion
from .layers import PackedMatmul, QuantizedLinear, matmul_of, take_over


def first_matmul(parts: Sequence[LinearParams], dtype: torch.dtype, is_gated: bool) -> PackedMatmul:
    if is_gated and len(parts) == 1:  # Through `merge`, no block of scales holds rows of both gate and up.
        parts = [merge([parts[0].chunk(index, 2) for index in range(2)])]
    return PackedMatmul(parts, dtype, is_gated=is_gated)


class FusedMlp(Fusion):
    def __init__(self, module: nn.Module, form: MlpForm) -> None:
        super().__init__(module, form.guards, (*form.inner, form.down))
        self.form = form

    def set_weights(self, module: nn.Module, inner: Sequence[LinearParams], down: QuantizedLinear) -> None:
        layers = [module.get_submodule(name) for name in self.form.inner]
        take_over(layers, first_matmul(inner, down.matmul.dtype, self.form.is_gated))
        down._take_over(module.get_submodule(self.form.down))

    def inner_matmul(self, module: nn.Module) -> PackedMatmul | None:
        """None if a layer has been replaced by one that was packed otherwise."""
        return matmul_of([getattr(module, name) for name in self.form.inner], is_gated=self.form.is_gated)

    def obstacle(self, module: Any) -> str | None:
        if (failure := super().obstacle(module)) is None and self.inner_matmul(module) is None:
            return f"{' or '.join(self.form.inner)} was replaced"
        return failure

    def describe(self, module: Any) -> str:
        return f"two matmuls, with {self.form.activation} in the first"

    def parts(self, module: Any) -> list[nn.Module]:
        return [getattr(module, name) for name in (*self.form.inner, self.form.down)]

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        arguments, inner = self._first_arguments(1, args, keywords), self.inner_matmul(module)
        if arguments is None or inner is None or not self._guards.hold(module):
            return self.forward(module, *args, **keywords)
        down = getattr(module, self.form.down)
        # No tile of the matmul sees a whole row, so a scale for each token takes a step of its own in any case.
        quantize = None if down.matmul.input_block == 0 else down.matmul.input_quantization()
        return down._multiply(inner.forward(arguments[0], activation=self.form.activation, quantize=quantize))
