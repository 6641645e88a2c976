"""The mask of a decoding step as a range of keys for each request. It is found once, for all layers.

A step on a static cache gets the range instead of a mask, as int32 [B, 1, 1, 1] with the lengths or [B, 1, 1, 2] with
the starts too. Four dimensions make transformers hand that on untouched, even into a compiled graph. Any other step
gets SDPA's own mask, and the range is kept beside it, so code that derives another mask from that loses only speed.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.masking_utils import causal_mask_function, sdpa_mask

from . import growth
from .limits import MOST_TOKENS, may_read


class Span(NamedTuple):
    """As `decode_attention` names them."""

    lengths: Tensor
    starts: Tensor | None = None
    window: int = 0

    def as_mask(self, tokens: int, keys: int) -> Tensor:
        places = torch.arange(keys, device=self.lengths.device)
        ends = self.lengths.view(-1, 1, 1, 1) + torch.arange(1 - tokens, 1, device=places.device)[:, None]
        mask = places < ends
        if self.starts is not None:
            mask = mask & (places >= self.starts.view(-1, 1, 1, 1))
        return mask & (places >= ends - self.window) if self.window else mask


class _Note(NamedTuple):
    span: Span
    version: int
    is_steady: bool
    """The next step has as many keys."""


_NOTES = WeakTensorKeyDictionary()
_WITHOUT_HOLES = WeakTensorKeyDictionary()


def extended(padding: Tensor, length: int) -> Tensor:
    """A 2D mask for all later steps too. If it pads only on the left, their ranges are found without reading it."""
    mask = torch.nn.functional.pad(padding.bool(), (0, length - padding.shape[1]), value=True)
    if (mask[:, 1:] >= mask[:, :-1]).all():
        _WITHOUT_HOLES[mask] = True
    return mask


def _gives_ranges(options: dict[str, Any]) -> bool:
    """Of its own accord transformers intersects only ranges: the past, a window and a chunk."""
    function = options.get("mask_function")
    is_range = function is causal_mask_function or getattr(function, "__name__", "") == "and_mask"
    padding = options.get("attention_mask")
    is_unbroken = padding is None or (not torch.compiler.is_compiling() and padding in _WITHOUT_HOLES)
    return is_range and is_unbroken and not options.get("use_vmap")


def make_mask(*, batch_size: int, q_length: int, kv_length: int, **options: Any) -> Tensor | None:
    """The entry of transformers' mask registry."""
    past, first = options.get("q_offset", 0), options.get("kv_offset", 0)
    is_causal = options.get("mask_function") is causal_mask_function and options.get("attention_mask") is None
    is_counted = isinstance(past, Tensor)  # On the device, as a static cache does.
    is_short = statically_known_true(q_length <= MOST_TOKENS)  # A guard would split a graph for any length in two.
    is_static = is_short and (is_counted or (q_length == 1 and not options.get("allow_is_causal_skip", True)))
    if is_static and is_counted and is_causal:
        length: Tensor = past + (q_length - first)
        return length.int().repeat(batch_size, 1, 1, 1)

    mask: Tensor | None = sdpa_mask(batch_size=batch_size, q_length=q_length, kv_length=kv_length, **options)
    if mask is None or not is_short or kv_length == 0 or not (is_static or past > 0):
        return mask
    window = (options.get("local_size") or 0) if q_length > 1 else 0
    is_sure = q_length == 1 and _gives_ranges(options)
    if not (may_read(mask) or (is_sure and is_static)):
        return mask
    seen = mask.any(dim=2)[:, 0]
    starts = seen.byte().argmax(dim=-1).int()
    span = Span(starts + seen.sum(dim=-1, dtype=torch.int32), starts, window)
    if not is_sure and not torch.equal(mask, span.as_mask(q_length, kv_length)):
        return mask
    if is_static and not window:
        return torch.stack((span.lengths, starts), dim=-1).view(batch_size, 1, 1, 2)
    with torch.inference_mode(False):  # An inference tensor does not count its writes.
        mask = mask.clone() if mask.is_inference() else mask
    _NOTES[mask] = _Note(span, mask._version, is_static or first > 0 or kv_length != past + q_length)
    return mask


def _unpacked(mask: Tensor | None) -> Span | None:
    if mask is None or mask.dtype != torch.int32 or mask.shape[1:] not in ((1, 1, 1), (1, 1, 2)):
        return None
    # Given `flatten`, Inductor would compute a copy for each layer.
    lengths = mask.as_strided(mask.shape[:1], mask.stride()[:1])
    return Span(lengths, mask[:, 0, 0, 1] if mask.shape[3] == 2 else None)


def span_of(mask: Tensor | None, query: Tensor, key: Tensor) -> Span | None:
    """None where the mask is no range, or where each token would bring a new shape of keys, and so a new plan."""
    (batch, _, tokens, _), keys = query.shape, key.shape[2]
    if (span := _unpacked(mask)) is not None:
        return span if span.lengths.shape[0] == batch else None
    if torch.compiler.is_compiling():
        return None
    if mask is None:
        is_step = tokens == 1 and growth.has_room(key)
        return Span(torch.full((batch,), keys, dtype=torch.int32, device=key.device)) if is_step else None
    note: _Note | None = _NOTES.get(mask)
    if note is None or note.version != mask._version or mask.shape != (batch, 1, tokens, keys):
        return None
    return note.span if note.is_steady or growth.has_room(key) else None


def for_sdpa(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    span = _unpacked(mask)
    return mask if span is None else span.as_mask(query.shape[2], key.shape[2])
