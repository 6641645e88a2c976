"""Feed-forward blocks, dense and routed, whose activation runs in the first product's epilogue."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._experts import expert_layer
from .._products import Activation, grouped_linear
from .layers import Part, Product, QuantizedLinear
from .recognize import MlpForm
from .weights import Weights, concatenate


def _inner_product(parts: Sequence[Weights], dtype: torch.dtype, is_gated: bool) -> Product:
    whole = parts[0]
    if is_gated and len(parts) == 1:
        # Through `concatenate`, no block of scales holds rows of both halves.
        half = whole.rows // 2
        parts = [concatenate([whole.take_rows(range(half)), whole.take_rows(range(half, whole.rows))])]
    return Product(parts, dtype, is_gated=is_gated)


class FusedMlp(nn.Module):
    def __init__(self, form: MlpForm, inner: Sequence[Weights], down: Weights, dtype: torch.dtype) -> None:
        super().__init__()
        self.form = form
        product = _inner_product(inner, dtype, form.is_gated)
        for index, name in enumerate(form.inner):
            self.add_module(name, Part(product, index))
        self.add_module(form.down, QuantizedLinear(Product([down], dtype)))

    def products(self) -> tuple[Product, Product]:
        return getattr(self, self.form.inner[0]).product, getattr(self, self.form.down).product

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self._run(hidden_states, None)

    def _run(self, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        inner, down = self.products()
        # No tile of the product sees a whole row, so a scale for each token takes a step of its own in any case.
        quantize = None if down.input_block == 0 else down.input_quantization()
        hidden = inner.forward(x, activation=self.form.activation, quantize=quantize)
        y: Tensor = down.forward(hidden, out_dtype=out_dtype)
        return y


class FusedExperts(nn.Module):
    """Takes what transformers' experts take: [T, H] tokens, and [T, k] choices with their weights."""

    def __init__(self, gate_up: Weights, down: Weights, activation: Activation, dtype: torch.dtype) -> None:
        super().__init__()
        self.activation = activation
        self.num_experts = len(down.codes)
        self.gate_up_proj = Part(_inner_product([gate_up], dtype, is_gated=True))
        self.down_proj = Part(Product([down], dtype))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        gate_up, down = self.gate_up_proj.product, self.down_proj.product
        if gate_up.expert_order is not None or down.expert_order is not None or gate_up.input_block != down.input_block:
            return self._run_in_parts(hidden_states, top_k_index, top_k_weights)
        return expert_layer(
            hidden_states,
            top_k_index,
            top_k_weights,
            gate_up.weight(),
            down.weight(),
            activation=self.activation,
            quantize=down.input_quantization(),
        )

    def _run_in_parts(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Between the grouped products, each row is put in its own expert's activation order."""
        experts, places = choices.flatten().sort(stable=True)
        counts = (experts[:, None] == torch.arange(self.num_experts, device=x.device)).sum(0, dtype=torch.int32)

        def multiply(rows: Tensor, product: Product, activation: Activation | None) -> Tensor:
            if product.expert_order is not None:
                rows = rows.gather(1, product.expert_order[experts])
            y = grouped_linear(
                product.rounded(rows), product.weight(), counts, activation=activation, out_dtype=x.dtype
            )
            assert isinstance(y, Tensor)
            return y

        hidden = multiply(x[places // choices.shape[1]], self.gate_up_proj.product, self.activation)
        rows = multiply(hidden, self.down_proj.product, None)[places.argsort()]
        return (rows.view(*choices.shape, rows.shape[1]).float() * weights[..., None]).sum(1).to(x.dtype)
