"""MLPs, dense and routed, whose activation runs in the first matmul's epilogue."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._ops.experts import expert_layer
from .._ops.matmul import grouped_linear
from .._tensors.slicing import LinearParams, merge
from .analysis.recognize import MlpForm, is_like_gpt_oss
from .fusion import Fusion
from .layers import PackedMatmul, Part, QuantizedLinear, matmul_of, take_over


def _inner_matmul(parts: Sequence[LinearParams], dtype: torch.dtype, is_gated: bool) -> PackedMatmul:
    if is_gated and len(parts) == 1:  # Through `merge`, no block of scales holds rows of both gate and up.
        parts = [merge([parts[0].chunk(index, 2) for index in range(2)])]
    return PackedMatmul(parts, dtype, is_gated=is_gated)


class FusedMlp(Fusion):
    def __init__(self, module: nn.Module, form: MlpForm) -> None:
        super().__init__(module, form.guards, (*form.inner, form.down))
        self.form = form

    def set_weights(self, module: nn.Module, inner: Sequence[LinearParams], down: QuantizedLinear) -> None:
        layers = [module.get_submodule(name) for name in self.form.inner]
        take_over(layers, _inner_matmul(inner, down.matmul.dtype, self.form.is_gated))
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


class FusedExperts(Fusion):
    """For transformers' experts, which take [T, H] tokens, and [T, k] choices with their weights."""

    def __init__(self, module: nn.Module, form: MlpForm) -> None:
        super().__init__(module, form.guards)
        self.form = form

    def set_weights(self, module: nn.Module, gate_up: LinearParams, down: LinearParams, dtype: torch.dtype) -> None:
        matmuls = _inner_matmul([gate_up], dtype, is_gated=True), PackedMatmul([down], dtype)
        for name, matmul in zip((*self.form.inner, self.form.down), matmuls, strict=True):
            delattr(module, name)
            module._parameters.pop(f"{name}_bias", None)  # The matmul has it.
            module.add_module(name, Part(matmul).eval())

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if (arguments := self._first_arguments(3, args, keywords)) is None:
            raise TypeError(f"{type(module).__name__} takes {', '.join(self._names)}")
        x, choices, weights = arguments
        if self.why_in_parts(module) is not None:
            return self._run_in_parts(module, x, choices, weights, self._guards.hold(module))
        return expert_layer(x, choices, weights, **self.arguments(module))

    def why_in_parts(self, module: Any) -> str | None:
        """Why `expert_layer` cannot run them now."""
        gate_up, down = module.gate_up_proj.matmul, module.down_proj.matmul
        if gate_up.expert_order is not None or down.expert_order is not None:
            return "each expert has its own activation order"
        if (gate_up.input_block, gate_up.input_codes) != (down.input_block, down.input_codes):
            return "the experts' two matmuls round their inputs differently"
        return self._guards.failure(module)

    def arguments(self, module: Any) -> dict[str, Any]:
        """Those of `expert_layer` that follow the choices."""
        gate_up, down = module.gate_up_proj.matmul, module.down_proj.matmul
        weights = {"gate_up": gate_up.weight(), "down": down.weight(), "quantize": down.input_quantization()}
        return {**weights, "gate_up_bias": gate_up.bias, "down_bias": down.bias, **self._gating()}

    def describe(self, module: Any) -> str:
        return f"two grouped matmuls, with {self.form.activation} in the first"

    def _gating(self) -> dict[str, Any]:
        glu = self.form.glu
        return {"activation": self.form.activation, "limit": glu.limit, "alpha": glu.alpha, "beta": glu.beta}

    def _run_in_parts(self, module: Any, x: Tensor, choices: Tensor, weights: Tensor, is_fused: bool) -> Tensor:
        """Before each grouped matmul, each row is put in its own expert's activation order."""
        gate_up, down = module.gate_up_proj.matmul, module.down_proj.matmul
        last = down.shape[0] - 1
        is_kept = (choices >= 0) & (choices <= last)  # As in `expert_layer`. The others sort past the last expert's.
        keys, places = choices.where(is_kept, last + 1).flatten().sort(stable=True)
        counts = (keys[:, None] == torch.arange(last + 1, device=x.device)).sum(0, dtype=torch.int32)
        experts, weights = keys.clamp(max=last), weights.where(is_kept, 0)

        def ordered(rows: Tensor, matmul: PackedMatmul) -> Tensor:
            return rows if matmul.expert_order is None else rows.gather(1, matmul.expert_order[experts].long())

        def multiply(rows: Tensor, matmul: PackedMatmul, **epilogue: Any) -> Any:
            rounded = matmul.rounded(ordered(rows, matmul))
            return grouped_linear(rounded, matmul.weight(), counts, matmul.bias, out_dtype=x.dtype, **epilogue)

        tokens = x[places // choices.shape[1]]
        if is_fused:
            hidden = multiply(tokens, gate_up, **self._gating())
        else:
            both = gate_up.unpaired(ordered(tokens, gate_up), [0, 1], counts)
            hidden = module._apply_gate(both.unflatten(1, (2, -1)).mT.flatten(1) if is_like_gpt_oss(module) else both)
        rows: Tensor = multiply(hidden, down)[places.argsort()]
        return (rows.view(*choices.shape, rows.shape[1]).float() * weights[..., None]).sum(1).to(x.dtype)
