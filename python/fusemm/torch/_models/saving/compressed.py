"""A whole model in the format of compressed-tensors: the names of its tensors, and which scheme each layer has.

transformers only warns of a tensor that it cannot place, and leaves its layer random. So each name is tried here
against transformers' own rules.
"""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from ...._formats.compressed_tensors import Scheme
from ...._formats.layer import E2M1, is_integer
from ..._tensors.quantized import Quantized
from ..._tensors.slicing import LinearParams, block_of, by_row, repeats, stored_codes
from ..._tensors.stored import write
from ..analysis.experts import EXPERT_LAYERS

_ANY_EXPERT = r"re:.*\.experts\.\d+\.\w+$"
_EACH = "*"
"""After the name of experts, it stands for a dot and an expert's number."""
_SMALLEST_GROUP = 16
"""With smaller groups the scales would outweigh the codes."""


class Inexpressible(Exception):
    """compressed-tensors cannot hold the model, or transformers would silently misread it."""

    def warn(self) -> None:
        warnings.warn(f"Only fusemm will load this model. It is not saved as compressed-tensors: {self}", stacklevel=5)


class Contents(NamedTuple):
    """What a folder is to hold. It has no values, so that a writer can take a layer at a time."""

    keys: dict[str, str]
    """Those that the unquantized tensors have in the folder, by their keys in the class."""
    layers: dict[str, Callable[[], dict[str, Tensor]]]
    """For each quantized layer, what makes its tensors."""
    quantization_config: dict[str, Any]


class _Names:
    """From the names in a class to those in its published checkpoints, which vLLM and SGLang expect."""

    def __init__(self, model: Any, is_original: bool) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._state = model.state_dict()
        self._modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
        rules = get_model_conversion_mapping(model, add_legacy=False) if is_original else []
        # A rule that drops a prefix from the whole model is for reading another class's checkpoints.
        self._backwards: list[Any] = [
            rule.reverse_transform()
            for rule in reversed(rules)
            if isinstance(rule, WeightRenaming) and (rule.scope_prefix or not isinstance(rule, PrefixChange))
        ]

    def key(self, key: str) -> str:
        for stored in self._published(key), key:
            if self._arrives(stored, key):
                return stored
        raise Inexpressible(f"transformers would convert {key} as it loads it")

    def layer(self, name: str, scale_dtype: torch.dtype) -> str:
        """transformers converts a scale to the model's type only if it need not rename it, and else fails to run."""
        tensors = "weight", "weight_packed", "weight_scale", "weight_global_scale", "input_scale", "bias"
        keys = [f"{name}.{tensor}" for tensor in tensors]
        published = self._published(keys[0]).removesuffix(".weight")
        for stored in [published, name] if scale_dtype == self._state[keys[0]].dtype else [name]:
            if all(self._arrives(stored + key.removeprefix(name), key) for key in keys):
                return stored
        raise Inexpressible(f"transformers would convert the tensors of {name} as it loads them")

    def experts(self, name: str) -> tuple[str, tuple[str, ...]]:
        """The name of the experts, and those of each one's gate, up and down."""
        stored = self._published(f"{name}.0.down_proj.weight").removesuffix(".0.down_proj.weight")
        first = ["gate_up_proj"] * 2 if f"{name}.gate_up_proj" in self._state else ["up_proj"]
        expected = [f"{name}.{key}" for key in (*first, "down_proj")]
        for layers in EXPERT_LAYERS:
            if [self._loaded_as(f"{stored}.0.{layer}.weight")[0] for layer in layers[-len(expected) :]] == expected:
                return stored, layers
        raise Inexpressible(f"transformers reads no quantized form of {name}")

    def _published(self, key: str) -> str:
        return rename_source_key(key, self._backwards, [])[0]

    def _loaded_as(self, stored: str) -> tuple[str, str | None]:
        """The key in the class, and the pattern of the rule that changes the tensor's values, if any."""
        return rename_source_key(stored, self._renamings, self._converters)

    def _arrives(self, stored: str, key: str) -> bool:
        target, pattern = self._loaded_as(stored)
        # Where a rule leads to no module, transformers keeps the name.
        return (target, pattern) == (key, None) or (stored == key and target.rpartition(".")[0] not in self._modules)


def _fp4_scheme(name: str, weight: Quantized) -> Scheme:
    block, second = block_of(weight), by_row(weight).global_scale
    scheme = Scheme(E2M1, False, block, block[1])
    if weight.shape[-1] % block[1]:
        raise Inexpressible(f"{name} has groups of {block[1]}, which do not divide {weight.shape[-1]}")
    if (second is None) != (scheme.layer(weight.shape).global_scale is None):
        raise Inexpressible(f"{name} is neither MXFP4 nor NVFP4")
    if second is not None and not (weight.global_scale_divides and repeats(second, len(second), dim=0)):
        raise Inexpressible(f"{name} has a global scale that is not one divisor")  # A reciprocal would round.
    return scheme


def _scheme(name: str, params: LinearParams) -> Scheme:
    weight, _, input_block, input_scale, input_codes = params
    (height, width), columns, codes = block_of(weight), weight.shape[-1], stored_codes(weight)
    if weight.order is not None:
        raise Inexpressible(f"{name} has an activation order")
    if codes == E2M1:
        if input_block is not None or input_scale is not None:
            raise Inexpressible(f"{name} rounds its input to 8 bits, for weights of FP4")
        return _fp4_scheme(name, weight)
    if weight.table is not None:
        raise Inexpressible(f"{name} has the 4-bit codes of bitsandbytes")
    if input_block and columns > input_block and columns % input_block:
        raise Inexpressible(f"{name} rounds its input in groups of {input_block}, which do not divide {columns}")
    if is_integer(codes) or width == 0:
        height = 1
    elif height == 1 and repeats(weight.scale, width, dim=-2):  # Merging gave each row a copy of the scales.
        height = width
    group = math.gcd(width, columns) if height == 1 and width else width
    if group < min(width, _SMALLEST_GROUP):
        raise Inexpressible(f"{name} has groups of {width}, which do not divide {columns}")
    inputs = (0, input_block) if input_block and input_block > columns else (input_block, 0)
    return Scheme(codes, weight.zero is not None, (height, group), width, *inputs, input_scale is not None, input_codes)


def _schemes(
    model: Any, layers: Mapping[str, Callable[[], LinearParams]]
) -> tuple[dict[str, Scheme], dict[str, torch.dtype], Scheme | None]:
    """Each linear layer's, with the type of its scales, and the one that readers take for all experts."""
    tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
    linears: dict[str, Scheme] = {}
    scale_dtypes: dict[str, torch.dtype] = {}
    experts: list[Scheme] = []
    for name, read in layers.items():
        if not tied.isdisjoint((name, f"{name}.weight")):
            raise Inexpressible(f"{name} is tied to another layer")
        if (params := read()).weight.codes.ndim == 3:
            if params.weight.global_scale is not None:
                raise Inexpressible(f"transformers would pass over the global scales of {name}")
            if params.bias is not None:
                raise Inexpressible(f"transformers would pass over the biases of {name}")
            experts += [_scheme(name, part) for _, _, part in _expert_layers(name, params)]
        elif not isinstance(layer := model.get_submodule(name), nn.Linear):
            raise Inexpressible(f"{name} is a {type(layer).__name__}, and not an nn.Linear")
        elif params.bias is not None and layer.bias is None:
            raise Inexpressible(f"{name} has a bias, for which its class has no place")
        else:
            linears[name], scale_dtypes[name] = _scheme(name, params), params.weight.scale.dtype

    # Layers that a reader merges need one scheme, and a layer may lack zero points by chance.
    kind = attrgetter("codes", "input_codes", "input_block", "has_input_scale")
    with_zero = {kind(scheme) for scheme in (*linears.values(), *experts) if scheme.has_zero}
    linears = {name: replace(scheme, has_zero=kind(scheme) in with_zero) for name, scheme in linears.items()}
    return linears, scale_dtypes, _common_scheme(experts) if experts else None


def _common_scheme(experts: list[Scheme]) -> Scheme:
    """Gate and up have another K than down, so their groups may have been cut differently."""
    has_zero, group = any(scheme.has_zero for scheme in experts), math.gcd(*(scheme.block[1] for scheme in experts))
    shared = {replace(scheme, has_zero=has_zero, block=(scheme.block[0], group)) for scheme in experts}
    if len(shared) > 1:
        raise Inexpressible("its experts would need several schemes")
    return shared.pop()


def _expert_layers(name: str, params: LinearParams) -> Iterator[tuple[int, int, LinearParams]]:
    """Each expert's number, with 0 and its gate, 1 and its up, or 2 and its down."""
    for number, expert in enumerate(params.experts()):
        layers = {"gate_up_proj": [0, 1], "up_proj": [1], "down_proj": [2]}[name.rpartition(".")[2]]
        for index, layer in enumerate(layers):
            yield number, layer, expert.chunk(index, len(layers))


def _unquantized_layers(others: Collection[str], model: Any, names: _Names) -> Iterator[str]:
    """All that a reader may take for a linear layer, as vLLM does a router, under both of its names."""
    for key, tensor in model.state_dict().items():
        owner, _, name = key.rpartition(".")
        module = model.get_submodule(owner)
        is_left = key in others or key in model.all_tied_weights_keys
        if is_left and name == "weight" and tensor.ndim == 2 and not isinstance(module, nn.Embedding):
            yield from (owner, names.key(key).rpartition(".")[0])
        elif is_left and tensor.ndim == 3 and owner.endswith(".experts"):
            yield from _each_expert(owner, names.key(key).rpartition(".")[0])


def _each_expert(*names: str) -> list[str]:
    """vLLM and SGLang look up the experts' scheme under the name of one's layers, in either spelling."""
    return [f"{name}{_EACH}.{layer}" for name in names for layers in EXPERT_LAYERS for layer in layers]


def _patterns(schemes: Mapping[str, Scheme | None]) -> dict[str, str]:
    """For each layer, the shortest end of its name that only its scheme has. Readers differ in how names begin."""
    ends: dict[str, list[str]] = {}
    owners: dict[str, set[Scheme | None]] = defaultdict(set)
    for name, scheme in schemes.items():
        parts = name.split(".")
        ends[name] = [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]
        for end in ends[name]:
            owners[end].add(scheme)

    def pattern(name: str) -> str:
        end = next((end for end in ends[name] if len(owners[end]) == 1), name)
        if end == name and _EACH not in name:
            return name
        start = "" if end == name else r"(.*\.)?"
        return "re:" + start + r"\.\d+".join(map(re.escape, end.split(_EACH))) + "$"

    return {name: pattern(name) for name in schemes}


def _config(schemes: Mapping[str, Scheme | None], experts: Scheme | None) -> dict[str, Any]:
    # transformers gives all experts the first scheme with a pattern that mentions them.
    targets: dict[Scheme, set[str]] = {} if experts is None else {experts: set()}
    ignore = set()
    for name, pattern in _patterns(schemes).items():
        if (scheme := schemes[name]) is None:
            ignore.add(pattern)
        else:
            targets.setdefault(scheme, set()).add(_ANY_EXPERT if _EACH in name else pattern)
    # Only a lone scheme goes by class: SGLang tries classes before the names of the layers that it merges.
    groups = [
        scheme.config() | {"targets": sorted(found) if len(targets) > 1 else ["Linear"]}
        for scheme, found in targets.items()
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": sorted(ignore),
    }


def _linear_tensors(stored: str, scheme: Scheme, params: LinearParams) -> dict[str, Tensor]:
    """On the host, so that saving needs little of the GPU's memory."""
    written = write(params, scheme.layer(params.weight.shape), "cpu")
    return {f"{stored}.{key}": tensor for key, tensor in written.items()}


def compress(
    model: Any,
    layers: Mapping[str, Callable[[], LinearParams]],
    others: Collection[str],
    cache_scales: Collection[str] = (),
    *,
    is_original: bool,
) -> Contents:
    """If it raises no `Inexpressible`, nor will the layers that it gives.

    `model` is the unquantized one, and needs no values. `layers` unpack one at a time, and `others` are the other
    keys of the state dict. `is_original` asks for the names of published checkpoints.
    """
    names = _Names(model, is_original)
    if extra := set(others) - model.state_dict().keys():
        raise Inexpressible(f"its class has no place for {min(extra)}")
    if replaced := {type(module).__name__ for module in model.modules()} & MODULES_TO_PATCH_FOR_QUANTIZATION.keys():
        raise Inexpressible(f"transformers would put other layers in the place of {min(replaced)}")
    linears, scale_dtypes, experts = _schemes(model, layers)
    keys = {key: names.key(key) for key in (*others, *cache_scales)}
    schemes: dict[str, Scheme | None] = dict.fromkeys(_unquantized_layers(others, model, names))
    makers: dict[str, Callable[[], dict[str, Tensor]]] = {}

    def of_linear(name: str, stored: str) -> dict[str, Tensor]:
        return _linear_tensors(stored, linears[name], layers[name]())

    def of_experts(name: str, stored: str, projections: tuple[str, ...], scheme: Scheme) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for number, projection, params in _expert_layers(name, layers[name]()):
            tensors |= _linear_tensors(f"{stored}.{number}.{projections[projection]}", scheme, params)
        return tensors

    for name in layers:
        if name in linears:
            stored = names.layer(name, scale_dtypes[name])
            schemes |= dict.fromkeys((name, stored), linears[name])
            makers[name] = partial(of_linear, name, stored)
        elif experts:
            owner = name.rpartition(".")[0]
            stored, projections = names.experts(owner)
            schemes |= dict.fromkeys(_each_expert(owner, stored), experts)
            makers[name] = partial(of_experts, name, stored, projections, experts)
    return Contents(keys, makers, _config(schemes, experts))
