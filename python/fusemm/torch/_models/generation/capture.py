"""Tells whether a step can be replayed from a CUDA graph, and captures it."""

import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .. import parallel
from ..decoder.hooks import has_users_hook

_TRUSTED = "torch.nn.", "transformers.", "peft.", "fusemm."
"""Their modules keep no state on the host from one step to the next."""
_aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def structure_of(model: Any) -> Hashable | None:
    """All that decides whether its step involves the host. None if a user's code would expect to run each time."""
    hooks = nn.modules.module
    is_watched = hooks._global_forward_hooks or hooks._global_forward_pre_hooks or torch._C._len_torch_dispatch_stack()
    if is_watched or torch.is_autocast_enabled() or torch.is_grad_enabled() or model.training:
        return None
    modules = list(model.modules())
    for module in modules:
        if has_users_hook(module) or "forward" in vars(module) or module._compiled_call_impl:
            return None
    kinds: tuple[Any, ...] = tuple(map(type, modules))
    is_trusted = all(str(kind.forward.__module__).startswith(_TRUSTED) for kind in set(kinds))
    return (kinds, model.config._attn_implementation) if is_trusted and not parallel.is_split(model) else None


def _waits(func: Any, args: Any) -> bool:
    if func.overloadpacket not in (_aten.index, _aten.index_put, _aten.index_put_):
        return torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags
    is_mask = [index.dtype == torch.bool for index in args[1] if index is not None]
    if len(args) == 3 and args[2].ndim == 0 and args[2].is_cpu:  # A number is copied, but for a masked fill.
        return is_mask != [True]
    return any(is_mask)


def _is_composite(func: Any, device: torch.device) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return func.namespace == "aten" and has_kernel(_COMPOSITE) and not has_kernel(device.type.upper())


class HostWatch(TorchDispatchMode):
    """Notes whether values pass between the host and the device, as they do in dynamic RoPE. No graph can hold that."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self.saw_host = device, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_composite(func, self._device):  # In inference mode, `if tensor:` arrives whole, without its read's tag.
            with self:
                return func._op_dk(_COMPOSITE, *args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        places = {tensor.device == self._device for tensor in tensors if tensor.ndim or "copy" in func.__name__}
        # `torch.tensor` has made its copy by the time that it shows.
        is_copy = len(places) > 1 or (func is _aten.lift_fresh.default and result.is_cuda)
        self.saw_host |= is_copy or (_waits(func, args) and tensors[0].device == self._device)
        return result


_capturing = threading.Lock()
_idle: dict[torch.device, list[torch.cuda.CUDAGraph]] = defaultdict(list)
"""A new graph takes over the memory of one that is done, which nothing else would free."""
_sampling: list[int] = []
"""Threads. A capture takes over the GPU's random generator, which then raises an error in any other."""


@contextlib.contextmanager
def sampling() -> Iterator[None]:
    """Meanwhile, no other thread captures."""
    with _capturing:
        _sampling.append(threading.get_ident())
    try:
        yield
    finally:
        with _capturing:
            _sampling.remove(threading.get_ident())


@functools.cache
def _stream_of(device: torch.device) -> Any:
    """Always the same, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device, priority=-1)


def captured(step: Callable[[], Any], device: torch.device) -> Callable[[], Any] | None:
    """A function that runs the step, and gives the same tensors each time. None while another thread samples."""
    with _capturing:
        return None if set(_sampling) - {threading.get_ident()} else _captured(step, device)


def _captured(step: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`, which waits for the GPU and empties the allocator's cache.
    with torch.cuda.stream(_stream_of(device)):
        old = _idle[device].pop() if _idle[device] else None
        graph.capture_begin(None if old is None else old.pool(), capture_error_mode="thread_local")
        try:
            result = step()
        finally:
            graph.capture_end()

    def replay() -> Any:
        graph.replay()
        return result

    weakref.finalize(replay, _idle[device].append, graph)
    return replay


class SideStream:
    """For work that follows all on the current stream, but that a wait for the current stream must not wait for."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device) if device.type == "cuda" else None

    def run(self, work: Callable[[], Any]) -> Any:
        if self._stream is None:
            return work()
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            return work()

    def join(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
