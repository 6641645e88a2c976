"""Tells how a module of transformers keeps its experts, and what they compute."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import get_args

from torch import Tensor, nn

from ..._ops.matmul import Activation, Glu
from .formulas import Term, glu_spellings, spellings
from .reading import Guards, Unproven, digest_of, forward_aliases, home_of
from .tracing import trace

EXPERT_LAYERS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
"""The names that checkpoints give the layers of one expert."""


@dataclass(frozen=True)
class Layout:
    """Of the class's two parameters. Unless a field says otherwise, each is [experts, N, K], with the gate first."""

    count: int
    hidden: int
    """The features of a token."""
    inner: int
    """Those between the two matmuls."""
    is_gated: bool = True
    is_interleaved: bool = False
    is_transposed: bool = False
    has_bias: bool = False
    is_dense: bool = False
    """It takes no choices, but as many rows for one expert as for the next."""

    @property
    def names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.is_gated else "up_proj", "down_proj"

    def layers_in(self, name: str) -> int:
        """How many of an expert's layers that parameter holds."""
        return 2 if name == "gate_up_proj" else 1

    def shape(self, name: str) -> tuple[int, int, int]:
        """As [experts, N, K]."""
        if name == "down_proj":
            return self.count, self.hidden, self.inner
        return self.count, self.layers_in(name) * self.inner, self.hidden

    def parameters(self) -> dict[str, tuple[int, ...]]:
        """Their shapes in the class."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name in self.names:
            count, rows, columns = self.shape(name)
            shapes[name] = (count, columns, rows) if self.is_transposed else (count, rows, columns)
            if self.has_bias:
                shapes[f"{name}_bias"] = count, rows
        return shapes

    def rows(self, name: str) -> list[slice]:
        """Of each of the layers in that parameter."""
        if self.layers_in(name) == 1:
            return [slice(None)]
        return (
            [slice(0, None, 2), slice(1, None, 2)]
            if self.is_interleaved
            else [slice(self.inner), slice(self.inner, None)]
        )

    def layer_names(self, module: str, spelling: tuple[str, str, str]) -> dict[str, list[str]]:
        """For each parameter, expert by expert, in a checkpoint that has linear layers in its place."""
        spelled = spelling[:2] if self.is_gated else spelling[1:2], spelling[2:]
        return {
            name: [f"{module}.{expert}.{layer}" for expert in range(self.count) for layer in layers]
            for name, layers in zip(self.names, spelled, strict=True)
        }

    def layers(self, name: str, values: Callable[[str], Tensor]) -> list[tuple[Tensor, Tensor | None]]:
        """Those in that parameter as [experts, N, K], with their biases. `values` gives a parameter's by its name."""
        weight, bias = values(name), values(f"{name}_bias") if self.has_bias else None
        weight = weight.mT if self.is_transposed else weight
        return [(weight[:, rows], None if bias is None else bias[:, rows]) for rows in self.rows(name)]


@dataclass(frozen=True)
class ExpertsForm:
    layout: Layout
    activation: Activation | None
    """None if no epilogue has the formula between the two matmuls."""
    glu: Glu
    guards: Guards


_OWN_CODE: dict[str, dict[str, bool]] = {
    "d51d1d892c5f": {"is_transposed": True, "is_dense": True},  # Llama 4
    **{digest: {} for digest in ("a371ed1a76bc", "71137179b3ec")},  # Step 3.5 and 3.7
}
"""The layouts of the classes that declare none, by the digest of their `forward`."""


def _declared(module: nn.Module) -> dict[str, bool] | None:
    """Their loop cannot be traced. transformers vouches for the classes to which it gives its interface for experts."""
    forward = type(module).forward
    if not home_of(inspect.unwrap(forward)).startswith("transformers.models."):
        return None
    if getattr(module, "has_post_expert_norm", False):
        return None
    if home_of(forward) == "transformers.integrations.moe" and len(inspect.signature(forward).parameters) == 4:
        return {
            "is_gated": getattr(module, "has_gate", True),
            "is_interleaved": not getattr(module, "is_concatenated", True),
            "is_transposed": getattr(module, "is_transposed", False),
            "has_bias": getattr(module, "has_bias", False),
        }
    with suppress(Unproven):
        return _OWN_CODE.get(digest_of(forward))
    return None


def layout_of(module: nn.Module) -> Layout | None:
    """None for any module but unquantized experts with code that is known."""
    shapes = {name: tuple(tensor.shape) for name, tensor in module.named_parameters()}
    if len(shapes.get("down_proj", ())) != 3 or (declared := _declared(module)) is None:
        return None
    count, rows, columns = shapes["down_proj"]
    hidden, inner = (columns, rows) if declared.get("is_transposed") else (rows, columns)
    layout = Layout(count, hidden, inner, **declared)
    return layout if layout.parameters() == shapes else None


def _constants(guards: Guards) -> list[Glu]:
    """Those that the code may have made of the numbers that it read. The plainest come first."""
    numbers = [float(value) for _, value in guards.values if type(value) in (int, float) and 0 < value < float("inf")]
    return [Glu(*each) for each in product([None, *numbers], [1.0, *numbers], [0.0, 1.0])]


def experts_form(module: nn.Module) -> ExpertsForm | None:
    """For experts that are MLPs, with a formula between their matmuls that can be traced. Others give None."""
    if (layout := layout_of(module)) is None:
        return None
    if "forward" in vars(module) and not forward_aliases(module):  # The patch would go on calling the loop.
        return None
    rows = layout.rows(layout.names[0])
    first = Term("first", width=len(rows) * layout.inner)
    gate, *ups = (first.columns(part.start, part.stop, part.step) for part in rows)
    if layout.is_gated and not layout.is_dense:
        traced = trace(module, "_apply_gate", {}, first)
    elif (traced := trace(module, "act_fn", {}, gate)) and ups:
        traced = traced[0] * ups[0], traced[1]
    if traced is None:
        return None
    hidden, guards = traced
    for glu, activation in product(_constants(guards), get_args(Activation)):
        if hidden in (glu_spellings(activation, glu, gate, *ups) if ups else spellings(activation, gate)):
            return ExpertsForm(layout, activation, glu, guards)
    return ExpertsForm(layout, None, Glu(), guards)
