"""The decoding steps of one call of `generate`. Each call captures anew, so no change to the model goes unseen."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._runtime import is_capturing
from ..attention import limits, masks, support
from . import capture, mirror

DEVICE_TYPES = ("cuda",)
_FEWEST_STEPS = 4
"""The capture takes about as long as two eager steps, and one more may come before it."""
_ROOM, _ALIGNMENT = 1024, 256
"""Tokens. A cache gets so much room, or a quarter of its length, and then moves to a larger one."""
_CACHE, _MASK = support.CACHE, "attention_mask"


class _History(NamedTuple):
    """Of a model's kinds of step."""

    needs_host: dict[Hashable, bool]
    warm: set[tuple[Hashable, int]]
    """With a batch size at which it has run eagerly. A library may time its kernels then, which no capture allows."""


_HISTORIES: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()


def _outline(inputs: dict[str, Any]) -> Hashable:
    """Steps with one outline differ only in their tensors' values, and in the ones that end their mask."""
    others = ((name, value) for name, value in inputs.items() if name not in (_CACHE, _MASK))
    return tuple((name, (value.shape, value.dtype) if isinstance(value, Tensor) else value) for name, value in others)


def _is_plain_step(inputs: dict[str, Any]) -> bool:
    tokens, mask = inputs.get("input_ids"), inputs.get(_MASK)
    if tokens is None or tokens.shape[1] != 1 or tokens.device.type not in DEVICE_TYPES or is_capturing():
        return False
    for name, value in inputs.items():
        is_input = isinstance(value, Tensor) and value.device == tokens.device
        if (name.startswith("output_") and value) or not (is_input or name == _CACHE or isinstance(value, int | None)):
            return False
    cache: Any = inputs.get(_CACHE)
    return mirror.can_mirror(cache) and (mask is None or mask.shape == (len(tokens), mirror.length_of(cache) + 1))


def _free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return float("inf")
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _capacity(cache: Any, steps: int, device: torch.device) -> int | None:
    """None if the memory is short."""
    length = mirror.length_of(cache)
    capacity = length + min(steps, max(_ROOM, length // 4))
    capacity += -capacity % _ALIGNMENT
    return capacity if mirror.added_bytes(cache, capacity) <= _free_bytes(device) / 2 else None


class _Step:
    """The model's call on tensors that stay where they are."""

    def __init__(self, model: Any, inputs: dict[str, Any], capacity: int, padding: Tensor | None) -> None:
        self._model, self._outline, self._mirror = model, _outline(inputs), mirror.Mirror(inputs[_CACHE], capacity)
        given = {name: value for name, value in inputs.items() if name != _MASK and isinstance(value, Tensor)}
        self._tensors = {name: value.clone() for name, value in given.items()}
        mask = None if padding is None else masks.extended(padding, capacity)
        self._inputs = inputs | self._tensors | {_CACHE: self._mirror.static, _MASK: mask}
        self._replay: Callable[[], Any] | None = None
        self._side, self._ahead = capture.SideStream(inputs["input_ids"].device), None

    def takes(self, inputs: dict[str, Any]) -> bool:
        return self._mirror.continues(inputs.get(_CACHE)) and _outline(inputs) == self._outline

    def run_eagerly(self) -> Any:
        return self._finish(self._call())

    def replay(self, inputs: dict[str, Any]) -> Any:
        if (outputs := self._ahead) is not None:
            self._ahead = None
            self._side.join()
            return self._finish(outputs)
        self._take(inputs)
        self._replay = self._replay or capture.captured(self._call, inputs["input_ids"].device)
        return self._finish((self._replay or self._call)())

    def may_run_ahead(self) -> bool:
        """A step that is never asked for only writes past the end of the cache. A recurrent state has no such place."""
        return self._replay is not None and not any(map(mirror.is_state, self._mirror.static.layers))

    def run_ahead(self, inputs: dict[str, Any]) -> None:
        assert self._replay is not None
        self._take(inputs)
        self._ahead = self._side.run(self._replay)

    def close(self) -> None:
        """Its memory may then go to others."""
        self._side.synchronize()

    def _take(self, inputs: dict[str, Any]) -> None:
        for name, tensor in self._tensors.items():
            tensor.copy_(inputs[name])

    def _call(self) -> Any:
        with limits.as_in_a_graph():
            return self._model(**self._inputs)

    def _finish(self, outputs: Any) -> Any:
        self._mirror.advance()
        static, dynamic = self._mirror.static, self._mirror.dynamic
        return type(outputs)(**{name: dynamic if value is static else value for name, value in outputs.items()})


class Replaying:
    """What the loop of `generate` gets for the model. It calls this for each token after the first, `count` at most."""

    def __init__(self, model: Any, count: int) -> None:
        self._model, self._count = model, count
        self._step: _Step | None = None
        self._may_start = True
        self._keywords: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        self._count -= 1
        if self._step is not None and self._step.takes(inputs):
            self._may_start = True
            return self._step.replay(inputs)
        # Only after a graph that was of use: otherwise the next step would fare no better.
        may_start, self._may_start = self._may_start, False
        self.close()
        outputs = self._start(inputs) if may_start and self._count + 1 >= _FEWEST_STEPS else None
        return self._model(**inputs) if outputs is None else outputs

    def _update_model_kwargs_for_generation(self, *args: Any, **options: Any) -> Any:
        self._keywords = self._model._update_model_kwargs_for_generation(*args, **options)
        return self._keywords

    def run_ahead(self, input_ids: Tensor, *_: Any, **__: Any) -> bool:
        """A stopping criterion that never stops. It starts the next step before the loop waits to know whether to."""
        if self._count > 0 and self._step is not None and self._step.may_run_ahead():
            inputs = self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **self._keywords)
            if self._step.takes(inputs):
                self._step.run_ahead(inputs)
        return False

    def close(self) -> None:
        if self._step is not None:
            self._step.close()
        self._step = None

    def _start(self, inputs: dict[str, Any]) -> Any:
        """Runs the first step on a static cache, if the rest are likely to replay."""
        model = self._model
        if not (_is_plain_step(inputs) and takes_static_cache(model)) or not (structure := capture.structure_of(model)):
            return None
        mask, tokens = inputs.get(_MASK), inputs["input_ids"]
        padding = None if mask is None or mask.all() else mask
        kind, history = (structure, tuple(inputs), padding is None), _HISTORIES.setdefault(model, _History({}, set()))
        if history.needs_host.get(kind) or not (capacity := _capacity(inputs[_CACHE], self._count + 1, tokens.device)):
            return None

        step = _Step(model, inputs, capacity, padding)
        if kind not in history.needs_host:
            with capture.HostWatch(tokens.device) as watch:
                outputs = step.run_eagerly()
            history.needs_host[kind] = watch.saw_host
        else:
            outputs = step.replay(inputs) if (kind, len(tokens)) in history.warm else step.run_eagerly()
        history.warm.add((kind, len(tokens)))
        self._step = None if history.needs_host[kind] else step
        return outputs


def takes_static_cache(model: Any) -> bool:
    return bool(model._can_compile_fullgraph) and model.config.get_text_config()._attn_implementation == support.NAME
