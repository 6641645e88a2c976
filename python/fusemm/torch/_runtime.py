"""From a call on tensors to a program, and from then on to that program's launch."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .. import _core, _settings
from .._core import Value

DTYPES = {
    torch.bool: "pred",
    torch.int8: "s8",
    torch.uint8: "u8",
    torch.int32: "s32",
    torch.int64: "s64",
    torch.float8_e4m3fn: "f8e4m3fn",
    torch.float8_e5m2: "f8e5m2",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
TORCH_DTYPES = {name: dtype for dtype, name in DTYPES.items()}

PROGRAMS_PER_OPERATOR = 4096
_FULL_ALIGNMENT = 16


def _describe(tensor: Tensor) -> tuple[int, object, int | None]:
    if tensor.layout != torch.strided:
        return 0, None, None
    device = tensor.device
    kind = device.type, device.index, tensor.dtype, tensor.shape, tensor.stride()
    return tensor.data_ptr(), kind, device.index if tensor.is_cuda else None


def stream_of(device: torch.device | int) -> int:
    if isinstance(device, torch.device) and device.type == "cpu":
        return 0
    return int(torch.cuda.current_stream(device).cuda_stream)


FRAMEWORK = _core.Framework(Tensor, getattr(Tensor, "__dlpack_c_exchange_api__", None), _describe, stream_of)


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Programs belong to the CUDA context in which they are compiled."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class Trace:
    """A graph in the making, and the tensors that its parameters stand for."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.settings = _settings.current()
        self.graph = _core.Graph()
        self.inputs: list[Tensor | None] = []  # For each parameter. Constants have none.
        self._layouts: list[object] = []
        self.packed: Tensor | None = None
        self.check_packing: Callable[[str, int], None] = lambda digest, size: None
        self.precision: str | None = None  # For all FP8 products, whatever the graph says.
        self.has_product = True  # Without one there is nothing to fuse into, and so nothing to be strict about.

    def input(self, tensor: Tensor, name: str = "") -> Value:
        address = (tensor.data_ptr() if type(tensor) is Tensor else 0) | _FULL_ALIGNMENT
        layout = _strides_of(tensor), address & -address
        self.inputs.append(tensor)
        self._layouts.append(layout)
        value = self.graph.parameter(DTYPES[tensor.dtype], tensor.shape, *layout)
        return value.named(name) if name else value

    def optional(self, tensor: Tensor | None, name: str) -> Value | None:
        return None if tensor is None else self.input(tensor, name)

    def constant(self, dtype: str, shape: Sequence[int], name: str, strides: Sequence[int] = ()) -> Value:
        """A parameter that is part of `packed`."""
        self.inputs.append(None)
        self._layouts.append(strides)
        return self.graph.parameter(dtype, shape, strides).named(name)

    def options(self, **more: Any) -> _core.Options:
        constants = [index for index, tensor in enumerate(self.inputs) if tensor is None]
        relaxed = {} if self.has_product else {"strict": False}
        own = {"device": self.device.type, "constants": constants, "precision": self.precision}
        return self.settings.core(**{**own, **relaxed, **more})

    def identity(self) -> str:
        """Equal for traces that give the same program."""
        return f"{self.device} {self.settings} {self._layouts} {self.graph}"

    def compile(self) -> _core.Program:
        with on_device(self.device):
            program = _core.compile(self.graph, self.options())
        for warning in program.explanation.warnings:
            warnings.warn(f"fusemm: {warning}", RuntimeWarning, stacklevel=2)
        self.check_packing(program.packing, program.packed_bytes)
        return program


def _strides_of(tensor: Tensor) -> list[int]:
    """PyTorch leaves the stride of a dimension of size 1 to chance. It must not decide on a kernel."""
    if tensor.is_contiguous():
        return []
    strides = list(tensor.stride())
    following = 1
    for axis in reversed(range(tensor.dim())):
        if tensor.shape[axis] == 1:
            strides[axis] = following
        following = max(following, strides[axis] * tensor.shape[axis])
    return strides


Build = Callable[..., Sequence[Value]]
_recorded: ContextVar[list[Trace] | None] = ContextVar("fusemm.recorded", default=None)


@contextmanager
def recording() -> Iterator[list[Trace]]:
    """Inside, operators only note their graphs, and return zeros."""
    traces: list[Trace] = []
    token = _recorded.set(traces)
    try:
        yield traces
    finally:
        _recorded.reset(token)


def is_recording() -> bool:
    return _recorded.get() is not None


def _distinct(argument: Any, tensors: list[Tensor]) -> Any:
    """Gives each tensor an identity of its own, since one that comes twice in this call may not in the next."""
    if isinstance(argument, Tensor):
        tensors.append(argument.detach().as_subclass(Tensor))
        return tensors[-1]
    if type(argument) in (tuple, list):
        return type(argument)(_distinct(element, tensors) for element in argument)
    return argument


def _trace(build: Build, arguments: Sequence[object]) -> tuple[Trace, list[Tensor]]:
    tensors: list[Tensor] = []
    arguments = _distinct(tuple(arguments), tensors)
    trace = Trace(tensors[0].device if tensors else torch.device("cpu"))
    for value in build(trace, *arguments):
        trace.graph.output(value)
    return trace, tensors


def _call_of(trace: Trace, tensors: list[Tensor]) -> _core.Call:
    def allocator(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
        # PyTorch parses separate sizes twice as fast as a tuple of them.
        sizes: Any = shape or [()]
        return functools.partial(torch.empty, *sizes, dtype=dtype, device=trace.device)

    program = trace.compile()
    is_cuda = trace.device.type == "cuda"
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    return _core.Call(
        program,
        [None if tensor is None else positions[id(tensor)] for tensor in trace.inputs],
        positions.get(id(trace.packed)),
        [allocator(shape, TORCH_DTYPES[dtype]) for dtype, shape in trace.graph.result_types],
        allocator([program.workspace_bytes], torch.uint8) if is_cuda and program.workspace_bytes else None,
    )


def dispatcher(build: Build, check: Callable[..., object] = lambda *arguments: None) -> Callable[..., list[Tensor]]:
    """A function that runs the graph of `build(trace, *arguments)`, which is called once for each kind of arguments.

    Tensors are of one kind if their types, shapes, strides, alignments and devices are equal; numbers, strings and
    sequences if they are equal; and anything else if it is the same object. `check` sees the arguments before `build`.
    """

    def prepare(settings: object, is_recording: bool, *arguments: object) -> object:
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            return first_call(arguments)
        # This much Python may start the garbage collector, and freeing an old CUDA graph or module ends a capture.
        return _core.shielding_captures(lambda: first_call(arguments))

    def first_call(arguments: Sequence[object]) -> _core.Call | list[Tensor]:
        check(*arguments)
        trace, tensors = _trace(build, arguments)
        if (recorded := _recorded.get()) is not None:
            if trace.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise _core.Error("operators that only record cannot be captured: the CUDA graph would give zeros")
            trace.packed = None
            trace.inputs = [None if tensor is None else tensor.to("meta") for tensor in trace.inputs]
            recorded.append(trace)
        elif trace.device.type != "meta":
            return _call_of(trace, tensors)
        types = trace.graph.result_types
        return [torch.zeros(shape, dtype=TORCH_DTYPES[dtype], device=trace.device) for dtype, shape in types]

    warm = _core.Dispatcher(FRAMEWORK, prepare, PROGRAMS_PER_OPERATOR)
    settings, recorded = _settings.current, _recorded.get
    return lambda *arguments: warm(settings(), recorded() is not None, *arguments)
