"""The calls that users make of a model, at sizes small enough to show which operators they will need."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._runtime import recording
from ..attention import limits, masks, support
from ..convert import fuse
from ..fusion import fusion_of
from ..generation import mirror
from ..generation.replay import takes_static_cache
from ..layers import PackedMatmul, QuantizedLinear
from ..mlp import FusedMlp
from ..schemes.towers import tower_modules

_PAST = 24
"""Tokens in the cache. Too many to pass for a decoding step."""
_PAGE = 64
_MOST_REQUESTS = 256
_POSITIONS = "max_position_embeddings", "max_target_positions", "n_positions", "max_seq_len"
_FEW_STEPS = 10


class Scene(NamedTuple):
    """The sizes in the operators' calls are linear in the count that `play` gets, from 2 on."""

    play: Callable[[int], object]
    most: int


def _tokens(model: Any, batch: int, length: int) -> Tensor:
    return torch.ones(batch, length, dtype=torch.long, device=model.device)


def has_positions(model: Any, length: int) -> bool:
    """For a prompt and a few steps. An index past a table of positions would end all work on the GPU."""
    config = model.config.get_text_config()
    most = [getattr(config, key, None) for key in _POSITIONS]
    return all(length + _FEW_STEPS <= limit for limit in most if isinstance(limit, int) and limit > 0)


def padding_of(tokens: Tensor) -> Tensor:
    mask = torch.ones_like(tokens)
    mask[0, 0] = 0
    return mask


def prompt(model: Any, batch: int, length: int) -> Any:
    tokens = _tokens(model, batch, length)
    return model(tokens, **({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}))


class _Steps:
    """Those of `generate`, after a prompt whose own calls are not recorded."""

    def __init__(self, model: Any, is_padded: bool) -> None:
        self._model, self._is_padded = model, is_padded

    def on_dynamic_cache(self, batch: int, length: int) -> None:
        self._call(batch, length, self._cache(batch), self._mask(batch, length))

    def on_static_cache(self, batch: int, capacity: int) -> None:
        mask = None if (padding := self._mask(batch, 1)) is None else masks.extended(padding, capacity)
        cache = mirror.Mirror(self._cache(batch), capacity).static
        with limits.as_in_a_graph():
            self._call(batch, 1, cache, mask)

    def _call(self, batch: int, length: int, cache: Any, mask: Tensor | None) -> None:
        tokens = _tokens(self._model, batch, length)
        self._model(tokens, position_ids=tokens, attention_mask=mask, **{support.CACHE: cache})

    def _mask(self, batch: int, length: int) -> Tensor | None:
        return padding_of(_tokens(self._model, batch, _PAST + length)) if self._is_padded else None

    def _cache(self, batch: int) -> Any:
        with recording(is_dry=True):
            cache = self._model(_tokens(self._model, batch, _PAST), use_cache=True)[support.CACHE]
        while not getattr(cache.layers[-1], "is_initialized", True):  # Of layers that `first_layers` left out.
            cache.layers.pop()
        return cache

    def scenes(self, most: int) -> Iterator[Scene]:
        requests, pages = min(most, _MOST_REQUESTS), 1 + 2 * most // _PAGE
        yield Scene(lambda count: self.on_dynamic_cache(count, 1), requests)
        yield Scene(lambda count: self.on_dynamic_cache(1, count), min(most, limits.MOST_TOKENS))
        yield Scene(lambda count: self.on_static_cache(count, 4 * _PAGE), requests)
        yield Scene(lambda count: self.on_static_cache(1, count * _PAGE), pages)
        yield Scene(lambda count: self.on_static_cache(2, count * _PAGE), pages)


def _alone(module: nn.Module, layer: QuantizedLinear, count: int) -> None:
    module(torch.zeros(1, count, layer.in_features, dtype=layer.matmul.dtype, device=layer.matmul.packed.device))


def _blocks(module: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """The MLPs and the other layers in it, each with the layer that takes its input."""
    if isinstance(fusion := fusion_of(module), FusedMlp):
        yield module, getattr(module, fusion.form.inner[0])
    elif isinstance(module, QuantizedLinear):
        yield module, module
    else:
        for child in module.children():
            yield from _blocks(child)


def scenes(model: Any, most: int) -> Iterator[Scene]:
    takes_text = model.main_input_name == "input_ids"
    apart = {*tower_modules(model), *[model.get_output_embeddings()]} if takes_text else set(model.modules())
    blocks = {(type(block), layer.matmul.shape): (block, layer) for block, layer in _blocks(model) if block in apart}
    yield from (Scene(partial(_alone, *pair), most) for pair in blocks.values())
    if not takes_text or not has_positions(model, _PAST):
        return
    yield Scene(partial(prompt, model, 1), most)
    yield Scene(partial(prompt, model, 2), most // 2)
    if model.can_generate() and not model.config.is_encoder_decoder and takes_static_cache(model):
        for is_padded in False, True:
            yield from _Steps(model, is_padded).scenes(most)


def first_layers(model: Any, layers: nn.ModuleList, count: int, device: torch.device) -> Any:
    """A copy of a model that is still loading, up to that layer. What has no values yet takes no memory."""
    shared: dict[int, Any] = {id(layers): (first := nn.ModuleList())}
    shared |= {id(module): module for module in model.modules() if isinstance(module, PackedMatmul)}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_meta:
            zeros = torch.zeros(tensor.shape[-1:], dtype=tensor.dtype, device=device).expand(tensor.shape)
            shared[id(tensor)] = nn.Parameter(zeros, False) if isinstance(tensor, nn.Parameter) else zeros
    if (head := model.get_output_embeddings()) is not None:  # A matmul would give it memory.
        shared[id(head)] = nn.Identity()
    copied = copy.deepcopy(model, shared)
    first.extend(copy.deepcopy(layers[index], shared) for index in range(count))
    fuse(copied)
    return copied
