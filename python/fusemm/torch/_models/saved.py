"""The form in which `state_dict` holds a quantized layer. docs/guide/saving.md describes it."""

import torch
from torch import Tensor

from .tensors import FLOATS, LayerTensors
from .weights import Weights, ceil_div, join_nibbles, split_nibbles

VERSION = 1
CONFIG = {"format": "fusemm", "version": VERSION}
"""It has no `quant_method`, so transformers raises. An unknown one would only make it warn, and give random layers."""
_OPTIONAL = ("zero", "order", "bias", "input_scale")
"""In the order of their bits in `format`."""
NAMES = ("format", "codes", "scale", *_OPTIONAL)
_NO_INPUT_BLOCK = -1


def write(weights: Weights) -> dict[str, Tensor]:
    input_block = _NO_INPUT_BLOCK if weights.input_block is None else weights.input_block
    tensors = {name: getattr(weights, name) for name in NAMES[1:]}
    present = sum(1 << bit for bit, name in enumerate(_OPTIONAL) if tensors[name] is not None)
    tensors["format"] = torch.tensor([VERSION, *weights.block, input_block, present], device=weights.codes.device)
    if weights.is_int4:
        tensors["codes"] = join_nibbles(weights.codes)
    # Copies, since safetensors refuses views and tensors that share memory.
    return {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items() if t is not None}


def _check_optional(layer: LayerTensors, present: int, is_grouped: bool) -> None:
    """Without its zero points or its order a layer would still load, and be wrong."""
    for bit, name in enumerate(_OPTIONAL):
        if (name in layer) != bool(present >> bit & 1):
            raise layer.error(name, "is not among those that `format` lists" if name in layer else "is missing")
        if name in layer and is_grouped and name in ("bias", "input_scale"):
            raise layer.error(name, "belongs to experts, which take none")


def read(layer: LayerTensors, shape: tuple[int, ...]) -> Weights:
    *experts, rows, columns = shape
    match layer.read("format", [torch.int64], None).tolist():
        case [version, *_] if version != VERSION:
            raise layer.error("format", f"has the version {version}, but this fusemm reads version {VERSION}")
        case [_, int(height), int(width), int(input_block), int(present)] if (
            height > 0 and width >= 0 and input_block >= -1 and present >> len(_OPTIONAL) == 0
        ):
            blocks = (*experts, ceil_div(rows, height), ceil_div(columns, width or columns))
        case other:
            fields = "version, block rows, block columns, input block, optional tensors"
            raise layer.error("format", f"is {other}, which is not [{fields}]")
    _check_optional(layer, present, is_grouped=bool(experts))

    if "codes" in layer and layer.store[layer.prefix + "codes"].dtype == torch.uint8:
        pairs = layer.read("codes", [torch.uint8], (*experts, rows, ceil_div(columns, 2)))
        codes = split_nibbles(pairs)[..., :columns]
    else:
        codes = layer.read("codes", [torch.float8_e4m3fn], shape)

    zero = layer.read("zero", [torch.uint8], blocks) if "zero" in layer else None
    if zero is not None and zero.max() > 15:
        raise layer.error("zero", "holds a value above 15")
    order = layer.read("order", [torch.int32], (*experts, columns)) if "order" in layer else None
    if order is not None and (order.sort().values != torch.arange(columns, device=order.device)).any():
        raise layer.error("order", "is not a permutation of the columns")
    return Weights(
        codes,
        layer.read_scale("scale", blocks),
        (height, width),
        zero=zero,
        order=order,
        bias=layer.read("bias", FLOATS, (*experts, rows)) if "bias" in layer else None,
        input_block=None if input_block == _NO_INPUT_BLOCK else input_block,
        input_scale=layer.read_scale("input_scale", ()) if "input_scale" in layer else None,
    )
