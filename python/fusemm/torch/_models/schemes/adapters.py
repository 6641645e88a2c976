"""Finds the layers of adapters. They are small, so rounding would spare little, and all that was learnt is in them."""

import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import product

from torch import nn

from ..analysis import recognize

_ADAPTER_NAME = re.compile(r"(^|[._])(lora|adapter)(?!.*\.base_layer$)", re.IGNORECASE)
_ADAPTER_CLASS = re.compile("Lora|LoRA|Adapter")
_DEPTH = 3  # As in a layer's list of sequences.
_MOST_RANK = 1024  # Latent attention has such pairs too, with more features.
_NARROW = 8  # A pair with nothing beside it must narrow its input this much, which a model's own layers seldom do,
_MOST_NARROW_RANK = 256  # and to fewer features than most experts have.

_Shape = tuple[int, int]
"""Outputs and inputs."""


def adapter_layers(modules: dict[str, nn.Module]) -> set[nn.Module]:
    """In doubt a layer counts as one, since leaving it unrounded costs only memory."""
    found = {*_named(modules), *_narrow_pairs(modules.values())}
    return found.union(*map(_pairs_beside_a_weight, modules.values()))


def _named(modules: dict[str, nn.Module]) -> Iterator[nn.Module]:
    for name, module in modules.items():
        # Further up, such a name is that of a whole model with adapters in it.
        if _ADAPTER_NAME.search(".".join(name.split(".")[-3:])):
            yield module
        if hasattr(type(module), "adapter_layer_names"):  # A wrapper of PEFT's.
            adapts_parameter = "parameter_name" in vars(module)  # It adds to that parameter itself, in each call.
            if adapts_parameter and any(map(recognize.holds_experts, module.children())):
                warnings.warn("experts with an adapter stay unquantized: merge it first to round them", stacklevel=1)
            for key, child in module.named_children():
                yield from child.modules() if key != "base_layer" or adapts_parameter else ()
        elif _ADAPTER_CLASS.search(type(module).__name__):
            sizes = {layer: recognize.weight_of(layer).numel() for layer in recognize.linears_in(module).values()}
            # Beside a pair of matrices, the large layer is the one that they adapt.
            yield from (layer for layer, size in sizes.items() if len(sizes) < 3 or 2 * size <= sum(sizes.values()))


def _shapes(module: nn.Module) -> set[_Shape]:
    """Of its own matrices. Only a linear layer says which side is the input."""
    if isinstance(module, nn.Linear):
        return {(module.out_features, module.in_features)}
    if recognize.holds_experts(module):  # Its matrices are biases, a row for each expert.
        return set()
    matrices = [parameter for parameter in module.parameters(recurse=False) if parameter.ndim == 2]
    return {
        shape for rows, columns in (each.shape for each in matrices) for shape in [(rows, columns), (columns, rows)]
    }


def _is_gated_mlp(module: nn.Module) -> bool:
    """A narrow expert has the shapes of an adapter, but with its first matrix twice."""
    shapes = [(layer.out_features, layer.in_features) for layer in module.children() if isinstance(layer, nn.Linear)]
    return len(shapes) == 3 and any(shapes.count(shape) == 2 and shape[::-1] in shapes for shape in shapes)


def _below(module: nn.Module, depth: int) -> Iterator[nn.Module]:
    yield module
    if depth and not _is_gated_mlp(module):
        for child in module.children():
            yield from _below(child, depth - 1)


def _pairs(shapes: set[_Shape]) -> Iterator[tuple[_Shape, _Shape]]:
    """The second can take the first's result, and together they are smaller than their product."""
    for (rank, inputs), (outputs, same) in product(shapes, repeat=2):
        if rank == same <= _MOST_RANK and rank * (inputs + outputs) <= inputs * outputs:
            yield (rank, inputs), (outputs, rank)


def _pairs_beside_a_weight(module: nn.Module) -> set[nn.Module]:
    """LoRA: the pair's product has the shape of the layer that it adapts."""
    if isinstance(module, nn.Sequential):  # Its layers follow one another.
        return set()
    weights = _shapes(module).union(*map(_shapes, filter(recognize.is_linear, module.children())))
    near = {layer: _shapes(layer) for layer in _below(module, _DEPTH if weights else 0)}
    matched = {shape for a, b in _pairs(set().union(*near.values())) if (b[0], a[1]) in weights for shape in (a, b)}
    return {layer for layer, shapes in near.items() if shapes & matched}


def _narrow_pairs(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Bottlenecks, and LoRA that hooks apply from elsewhere in the model."""
    layers = {layer: _shapes(layer) for layer in modules}
    for mlp in list(filter(_is_gated_mlp, layers)):
        layers |= {layer: set() for layer in mlp.children()}
    every = set().union(*layers.values())
    matched = set()
    for a, b in _pairs(every):
        rank, widths = a[0], {a[1], b[0]}
        adapts = any(min(shape) > rank and not widths.isdisjoint(shape) for shape in every)
        if adapts and rank <= min(_MOST_NARROW_RANK, min(widths) // _NARROW):
            matched |= {a, b}
    return {layer for layer, shapes in layers.items() if shapes & matched}
