"""Stands in for the code of transformers' experts."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..._ops.experts import expert_layer
from ..._tensors.slicing import LinearParams
from ..analysis.experts import ExpertsForm
from ..analysis.reading import change_class
from ..fusion import Fusion, fusion_of, own_class
from ..layers import Part
from ..mlp import first_matmul
from .patchwork import Patchwork, Weights
from .sorting import Sorting


class FusedExperts(Fusion):
    """They take [T, H] tokens, and [T, k] choices with their weights, unless their layout is dense."""

    def __init__(self, module: nn.Module, form: ExpertsForm) -> None:
        super().__init__(module, form.guards)
        self.form = form

    def set_weights(self, module: nn.Module, first: Weights, down: Weights, dtype: torch.dtype) -> None:
        layout = self.form.layout
        is_paired = layout.is_gated and self.form.activation is not None
        projections = [
            Part(first_matmul([weights], dtype, is_gated))
            if isinstance(weights, LinearParams)
            else Patchwork(weights, layout.count, dtype)
            for weights, is_gated in ((first, is_paired), (down, False))
        ]
        for name, projection in zip(layout.names, projections, strict=True):
            delattr(module, name)
            module._parameters.pop(f"{name}_bias", None)  # The matmul has it.
            module.add_module(name, projection.eval())

    def install(self, module: nn.Module) -> None:
        if fusion_of(module) is None:
            module.register_load_state_dict_pre_hook(_take_unquantized)
        super().install(module)

    def projections(self, module: Any) -> tuple[Any, Any]:
        first, down = self.form.layout.names
        return getattr(module, first), getattr(module, down)

    def is_patchwork(self, module: Any) -> bool:
        return any(isinstance(projection, Patchwork) for projection in self.projections(module))

    def can_split(self, module: Any) -> bool:
        """Along the features between the matmuls. The module's own activation may count on all of them."""
        return self.form.activation is not None and not self.is_patchwork(module)

    def has_bias(self, module: Any) -> bool:
        matmuls = [each for one in self.projections(module) for each in getattr(one, "matmuls", None) or [one.matmul]]
        return any(matmul.bias is not None for matmul in matmuls)

    def run(self, module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        layout = self.form.layout
        if (arguments := self._first_arguments(1 if layout.is_dense else 3, args, keywords)) is None:
            raise TypeError(f"{type(module).__name__} takes {', '.join(self._names)}")
        if not layout.is_dense:
            return self.routed(module, *arguments)
        rows = arguments[0].reshape(layout.count, -1, layout.hidden)
        choices = torch.arange(layout.count, device=rows.device)[:, None].expand(rows.shape[:2]).reshape(-1, 1)
        return self.routed(module, rows.flatten(0, 1), choices, rows.new_ones(choices.shape))

    def routed(self, module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """In a dense layout the weights multiply the experts' inputs."""
        if self.why_in_parts(module) is not None:
            return self._run_in_parts(module, x, choices, weights)
        return expert_layer(x, choices, weights, **self.arguments(module))

    def why_in_parts(self, module: Any) -> str | None:
        """Why `expert_layer` cannot run them now."""
        if self.is_patchwork(module):
            return "the experts' layers do not all fit one grouped matmul"
        first, down = self.projections(module)
        if first.matmul.expert_order is not None or down.matmul.expert_order is not None:
            return "each expert has its own activation order"
        if (first.matmul.input_block, first.matmul.input_codes) != (down.matmul.input_block, down.matmul.input_codes):
            return "the experts' two matmuls round their inputs differently"
        if self.form.activation is None:
            return "no kernel has the experts' activation"
        return self._guards.failure(module)

    def arguments(self, module: Any) -> dict[str, Any]:
        """Those of `expert_layer` that follow the choices."""
        first, down = self.projections(module)
        return {
            "gate_up": first.matmul.weight(),
            "down": down.matmul.weight(),
            "gate_up_bias": first.matmul.bias,
            "down_bias": down.matmul.bias,
            "quantize": down.matmul.input_quantization(),
            "is_gated": self.form.layout.is_gated,
            "weights_inputs": self.form.layout.is_dense,
            **self._epilogue(),
        }

    def describe(self, module: Any) -> str:
        if self.is_patchwork(module):
            return "a grouped matmul for each scheme among its layers"
        return "two grouped matmuls" + (f", with {self.form.activation} in the first" if self.form.activation else "")

    def _epilogue(self) -> dict[str, Any]:
        glu = self.form.glu
        return {"activation": self.form.activation, "limit": glu.limit, "alpha": glu.alpha, "beta": glu.beta}

    def _run_in_parts(self, module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        first, down = self.projections(module)
        sorting = Sorting(choices, self.form.layout.count)
        tokens, weights = x[sorting.places // choices.shape[1]], weights.where(sorting.is_kept, 0)
        if self.form.layout.is_dense:
            tokens, weights = (tokens * weights.flatten()[sorting.places, None]).to(x.dtype), sorting.is_kept
        if isinstance(first, Part) and self.form.activation is not None and self._guards.hold(module):
            hidden = sorting.multiply(tokens, first.matmul, **self._epilogue())
        else:
            hidden = self._own_activation(module, _project(first, tokens, sorting))
        rows = sorting.undone(_project(down, hidden, sorting))
        return (rows.view(*choices.shape, rows.shape[1]).float() * weights[..., None]).sum(1).to(x.dtype)

    def _own_activation(self, module: Any, y: Tensor) -> Any:
        layout = self.form.layout
        if not layout.is_gated:
            return module.act_fn(y)
        if layout.is_dense:
            gate, up = y.chunk(2, dim=-1)
            return module.act_fn(gate) * up
        return module._apply_gate(y.unflatten(1, (2, -1)).mT.flatten(1) if layout.is_interleaved else y)


def _project(projection: Any, rows: Tensor, sorting: Sorting) -> Any:
    """With no activation, and with the gate's columns first."""
    if isinstance(projection, Patchwork):
        return projection(rows, sorting.experts)
    matmul = projection.matmul
    if matmul.is_gated:
        return matmul.unpaired(sorting.in_activation_order(rows, matmul), [0, 1], sorting.counts)
    return sorting.multiply(rows, matmul)


def _take_unquantized(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """State dicts of version 1 may hold these experts unquantized. Rounding them would give another model."""
    if not isinstance(fusion := fusion_of(module), FusedExperts):
        return
    shapes = fusion.form.layout.parameters()
    if any(getattr(state.get(prefix + name), "shape", None) != shape for name, shape in shapes.items()):
        return
    message = f"{type(module).__name__} becomes unquantized, as in the state dict. Capture any CUDA graph of it again"
    warnings.warn(message, stacklevel=1)
    down = fusion.projections(module)[1]
    dtype, device = (down.matmul if isinstance(down, Part) else down).dtype, next(down.buffers()).device
    for name in fusion.form.layout.names:
        delattr(module, name)
    for name, shape in shapes.items():
        module.register_parameter(name, nn.Parameter(torch.empty(shape, dtype=dtype, device=device), False))
    del vars(module)["_fusion"]
    change_class(module, own_class(module))
