"""The option `pack`: parameters and buffers, packed once, and again when PyTorch counts a change."""

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.fx import Node
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from ... import _core
from .._runtime import pack_into
from .nodes import aten, dtype_of, is_matmul, is_tensor, operation, source_of, tensor_inputs, walk
from .region import Facts, Region, bytes_of, evaluate

_RANGES = {name: _core.TYPES[name][1:] for name in ("u4", "s4")}
_INTEGERS = torch.int8, torch.uint8, torch.int32, torch.int64

_Key = tuple[tuple[object, ...], ...]  # For each weight, its identity first.


def _may_be_codes(region: Region) -> list[Node]:
    """The integers that follow from the weights alone, and are about to be added to or to become floats."""
    from_weights = set(walk(region.parameters[: len(region.weights)], forward=True))
    varying = [*region.parameters[len(region.weights) :], *filter(is_matmul, region.graph.nodes)]
    from_weights.difference_update(walk(varying, forward=True))
    found: dict[Node, None] = {}
    for node in filter(is_tensor, region.graph.nodes):
        inputs = tensor_inputs(node)
        if dtype_of(node).is_floating_point or (operation(node) in (aten.add, aten.sub) and len(inputs) == 2):
            found.update(dict.fromkeys(source_of(source) for source in inputs if source in from_weights))
    return [node for node in found if dtype_of(node) in _INTEGERS and node not in region.tables]


def find_facts(region: Region, weights: Sequence[Tensor]) -> Facts:
    """PyTorch has no 4-bit tensors, so only the values tell that an int8 holds int4. It checks indices on the way."""
    candidates = _may_be_codes(region)
    if candidates or region.lookups or region.tables:
        _refuse_capture(weights[0].device)
    if not region.looks_up_by_inputs:
        region.check_indices(weights, may_wait=True)
    known = dict(zip(region.parameters, weights, strict=False))
    facts: list[tuple[str, str | tuple[int, ...]]] = [
        (node.name, tuple(bytes_of(known[node]).tolist())) for node in region.tables
    ]
    for node in candidates:
        codes = evaluate(node, known)
        least, most = map(int, torch.aminmax(codes)) if codes.numel() else (0, 0)
        facts += [(node.name, name) for name, (low, high) in _RANGES.items() if low <= least and most <= high][:1]
    return tuple(facts)


def _refuse_capture(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise _core.Error("weights cannot be packed during a stream capture; call the model once before it")


def _lasting_bytes(count: int, device: torch.device) -> Tensor:
    """While Inductor warms a CUDA graph up, what its thread allocates comes from a pool that the graph reuses."""
    if device.type != "cuda":
        return torch.empty(count, dtype=torch.uint8, device=device)
    stream = torch.cuda.current_stream(device)

    def allocate() -> Tensor:
        with torch.cuda.stream(stream):
            return torch.empty(count, dtype=torch.uint8, device=device)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(allocate).result()


class Packings:
    """The packed forms of a matmul's weights, which all its regions share. It lives as long as their memory."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.device = weights[0].device
        key = _key_of(weights)
        # A weak reference to a tensor itself would make torch.utils.swap_tensors refuse it.
        self._storages = [weakref.ref(weight.untyped_storage(), lambda _: _forget(key)) for weight in weights]
        self._stamp = _stamp_of(weights)
        self.is_outdated = False  # By a change that the stamp may not show.
        self._facts: dict[Region, Facts] = {}
        self.by_digest: dict[str, tuple[_core.Program, Tensor]] = {}
        self.retired: list[Tensor] = []  # Outdated, but a CUDA graph may still read them.

    def facts(self, region: Region, weights: Sequence[Tensor]) -> Facts:
        if region not in self._facts:
            self._facts[region] = find_facts(region, weights)
        return self._facts[region]

    def add(self, digest: str, program: _core.Program, weights: Sequence[Tensor]) -> None:
        _refuse_capture(self.device)
        data = _lasting_bytes(program.packed_bytes, self.device)
        if program.packed_bytes:
            pack_into(data, program, weights)
        self.by_digest[digest] = program, data

    def follow(self, weights: Sequence[Tensor]) -> None:
        """Packs again if the weights have changed: into the same memory if it can, which keeps CUDA graphs right."""
        stamp = _stamp_of(weights)
        if stamp == self._stamp and not self.is_outdated:
            return
        _refuse_capture(self.device)
        if any([find_facts(region, weights) != old for region, old in self._facts.items()]):
            self.retired += [data for _, data in self.by_digest.values() if data.is_cuda]
            self.by_digest.clear()
            self._facts.clear()
        for program, data in self.by_digest.values():
            pack_into(data, program, weights)
        self._stamp, self.is_outdated = stamp, False


def _key_of(weights: Sequence[Tensor]) -> _Key:
    return tuple((id(w), w.untyped_storage()._cdata, w.storage_offset(), w.shape, w.stride(), w.dtype) for w in weights)


def _stamp_of(weights: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(weight._version, weight.data_ptr()) for weight in weights]


_BY_FIRST_WEIGHT: dict[object, dict[_Key, Packings]] = {}  # By its identity.


def _forget(key: _Key) -> None:
    group = _BY_FIRST_WEIGHT.get(key[0][0], {})
    group.pop(key, None)
    if not group:
        _BY_FIRST_WEIGHT.pop(key[0][0], None)


def _all_packings() -> list[tuple[_Key, Packings]]:
    return [item for group in list(_BY_FIRST_WEIGHT.values()) for item in list(group.items())]


def _outdate_parameters_of(optimizer: Optimizer, *_: object) -> None:
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for key, packings in _all_packings():
        packings.is_outdated |= any(part[0] in stepped for part in key)


@functools.cache
def _watch_optimizers() -> None:
    """PyTorch does not count the writes of its fused optimizers, nor of those that go through `.data`."""
    register_optimizer_step_post_hook(torch.compiler.disable(_outdate_parameters_of))


def packings_of(weights: Sequence[Tensor]) -> Packings:
    key = _key_of(weights)
    packings = _BY_FIRST_WEIGHT.get(key[0][0], {}).get(key)
    if packings is None:
        _watch_optimizers()
        packings = Packings(weights)
        _BY_FIRST_WEIGHT.setdefault(key[0][0], {})[key] = packings
    else:
        packings.follow(weights)
    return packings


def follow_for_replay(arguments: Iterable[object]) -> bool:
    """Replaying a CUDA graph calls no operator, so this looks for changed weights among the graph's arguments."""
    given: Mapping[object, Tensor] = {id(argument): argument for argument in arguments if isinstance(argument, Tensor)}
    is_right = True
    for identity in given:
        for key, packings in list(_BY_FIRST_WEIGHT.get(identity, {}).items()):
            weights = [given[part[0]] for part in key if part[0] in given]
            if _key_of(weights) == key:
                packings.follow(weights)
                is_right &= not packings.retired
    return is_right


@contextmanager
def packed_for_now() -> Iterator[None]:
    """What is first packed inside is freed on leaving."""
    before = {key for key, _ in _all_packings()}
    try:
        yield
    finally:
        for key in {key for key, _ in _all_packings()} - before:
            _forget(key)


def forget_all() -> None:
    _BY_FIRST_WEIGHT.clear()
