"""Keys and values that grow in place, in storage with room to spare.

A cache holds views of just its tokens, as transformers expects. The kernel gets a longer view, whose shape changes only
now and then. No position is written twice, so a view that somebody keeps never changes.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_SMALLEST_STEP = 64
_ROOM = WeakTensorKeyDictionary()
"""For each view that nothing has been appended to, the positions from its first to the end of its storage."""


def _rounded(length: int) -> int:
    """Up, by at most an eighth."""
    step = max(_SMALLEST_STEP, 1 << length.bit_length() >> 4)
    return length + -length % step


def _with_length(view: Tensor, length: int) -> Tensor:
    return view.as_strided((*view.shape[:2], length, view.shape[3]), view.stride())


def appended(old: Tensor, new: Tensor, *, slides: bool) -> Tensor:
    """As `torch.cat` of [B, heads, tokens, D]. It copies `old` only if that is full, or is not its own last result."""
    held, length = old.shape[2], old.shape[2] + new.shape[2]
    room: int = _ROOM.pop(old, 0)
    if room >= _rounded(length) and (torch.is_inference_mode_enabled() or not old.is_inference()):
        whole = _with_length(old, length)
    else:
        room = _rounded(length) + (_rounded(length // 8 + 1) if slides else 0)
        whole = old.new_empty(*old.shape[:2], room, old.shape[3])[:, :, :length]
        whole[:, :, :held] = old
    whole[:, :, held:] = new
    _ROOM[whole] = room
    return whole


def last(whole: Tensor, count: int) -> Tensor:
    """Of a result of `appended`: the tokens that a sliding window keeps."""
    kept = whole[:, :, -count:]
    _ROOM[kept] = _ROOM[whole] - (whole.shape[2] - kept.shape[2])
    return kept


def has_room(view: Tensor) -> bool:
    return not torch.compiler.is_compiling() and view in _ROOM


def padded(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """With garbage after their last token, if they have room for it."""
    if not (has_room(key) and has_room(value)):
        return key, value
    length = _rounded(key.shape[2])
    return _with_length(key, length), _with_length(value, length)
