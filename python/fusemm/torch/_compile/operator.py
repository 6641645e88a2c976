"""fusemm::_region, the operator that runs a region."""

import functools
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ... import _core, _settings
from ..._core import Value
from .. import _runtime
from .._runtime import DTYPES, Layout, Trace, define
from .nodes import is_packed
from .region import Facts, Region
from .weights import find_facts, packings_of


@dataclass(frozen=True)
class Choices:
    """The options of torch.compile that are fusemm's."""

    strict: bool = False
    pack: bool = False
    precision: str | None = None
    replays: bool = False  # Whether Inductor captures the calls in CUDA graphs.


@dataclass(eq=False)
class _Entry:
    region: Region
    choices: Choices
    digests: dict[Hashable, str] = field(default_factory=dict)  # Of the packing that each kind of call needs.


_ENTRIES: dict[str, _Entry] = {}
_MOST_DIGESTS = 1 << 16


def register(region: Region, choices: Choices) -> str:
    """The name by which a graph calls the region. It is the same in every process, as Inductor's caches need."""
    key = f"{region.key} {choices}"
    _ENTRIES.setdefault(key, _Entry(region, choices))
    return key


def _build(
    trace: Trace,
    entry: _Entry,
    inputs: Sequence[Tensor],
    sizes: Sequence[int],
    weights: Sequence[tuple[str, Sequence[int]]],
    facts: Facts,
    packed: Tensor | None,
) -> list[Value]:
    trace.settings = trace.settings.tightened(entry.choices.strict, entry.choices.precision)
    trace.start_weight(packed)
    constants = [trace.constant(dtype, shape, "weight") for dtype, shape in weights]
    pairs = zip(entry.region.parameters[len(weights) :], inputs, strict=False)
    tensors = [tensor if is_packed(node) else trace.input(tensor) for node, tensor in pairs]
    return entry.region.build(trace, [*constants, *tensors, *sizes], facts)


_dispatch = _runtime.dispatcher(_build)


@functools.cache
def _warn_of_inference_tensors() -> None:
    warnings.warn(
        "fusemm does not pack weights that were made in inference mode, since PyTorch does not count their changes; "
        "make or load the model outside torch.inference_mode() for the fastest kernels",
        stacklevel=2,
    )


def _can_pack(weights: Sequence[Tensor]) -> bool:
    if any(weight.is_inference() for weight in weights):
        _warn_of_inference_tensors()
        return False
    return bool(weights)


def _types_of(weights: Sequence[Tensor]) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((DTYPES[weight.dtype], tuple(weight.shape)) for weight in weights)


def run_on_meta(key: str, inputs: list[Tensor], weights: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Takes inputs on the meta device beside real weights, whose values decide how they would be packed."""
    entry = _ENTRIES[key]
    stand_ins = [Layout.of(weight).on_meta() for weight in weights]
    if not _can_pack(weights):
        return _dispatch(entry, stand_ins + inputs, sizes, (), (), None)
    return _dispatch(entry, inputs, sizes, _types_of(weights), find_facts(entry.region, weights), stand_ins[0])


def _run(key: str, inputs: list[Tensor], weights: list[Tensor], sizes: list[int]) -> list[Tensor]:
    entry = _ENTRIES[key]
    packs = _can_pack(weights)
    if entry.region.lookups and (entry.region.looks_up_by_inputs or not packs):
        entry.region.check_indices([*weights, *inputs])
    if not packs:
        return _dispatch(entry, weights + inputs, sizes, (), (), None)
    types = _types_of(weights)
    packings = packings_of(weights)
    facts = packings.facts(entry.region, weights)
    arguments = entry, inputs, sizes, types, facts
    layouts = [(tensor.shape, tensor.stride(), tensor.data_ptr() % 16) for tensor in inputs]
    kind = _settings.current(), packings.device, types, facts, *sizes, *layouts
    if (digest := entry.digests.get(kind, "")) not in packings.by_digest:
        trace = Trace(packings.device)
        for result in _build(trace, *arguments, None):
            trace.graph.output(result)
        if len(entry.digests) >= _MOST_DIGESTS:
            entry.digests.clear()
        with _runtime.on_device(packings.device):
            digest = entry.digests[kind] = _core.packing_of(trace.graph, trace.options())
        if digest not in packings.by_digest:
            packings.add(digest, trace.compile(), weights)
    _, packed = packings.by_digest[digest]
    return _dispatch(*arguments, packed)


def _infer(key: str, inputs: list[Tensor], weights: list[Tensor], sizes: list[Any]) -> list[Tensor]:
    return _ENTRIES[key].region.infer([*weights, *inputs, *sizes])


OPERATOR = define("_region(str key, Tensor[] inputs, Tensor[] weights, SymInt[] sizes) -> Tensor[]", _run, _infer)
