"""From a call on tensors to a program, and from then on to that program's launch."""

import functools
import json
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _core, _settings
from .._core import Value

# The types whose meaning in PyTorch the operators and the compiler's rules account for. PyTorch 2.6 lacks e8m0.
_TYPES = ("pred", "s8", "u8", "s32", "s64", "f8e4m3fn", "f8e5m2", "f8e8m0fnu", "f16", "bf16", "f32", "f64")
TORCH_DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, _core.TYPES[name][0]) for name in _TYPES if hasattr(torch, _core.TYPES[name][0])
}
DTYPES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
# Where PyTorch has it. Each element holds two neighbours of a row, the first in its low bits.
FP4_PAIRS: tuple[torch.dtype, ...] = (torch.float4_e2m1fn_x2,) if hasattr(torch, "float4_e2m1fn_x2") else ()

LIBRARY: Any = torch.library.Library("fusemm", "FRAGMENT")
PROGRAMS_PER_OPERATOR = 4096
_FULL_ALIGNMENT = 16


def _describe(tensor: Tensor) -> tuple[int, Sequence[int], Sequence[int], object, int | None]:
    if tensor.layout != torch.strided:
        return 0, (), (), None, None
    device = tensor.device
    kind = device.type, device.index, tensor.dtype
    return tensor.data_ptr(), tensor.shape, tensor.stride(), kind, device.index if tensor.is_cuda else None


def stream_of(device: torch.device | int) -> int:
    if isinstance(device, torch.device) and device.type == "cpu":
        return 0
    return int(torch.cuda.current_stream(device).cuda_stream)


FRAMEWORK = _core.Framework(Tensor, getattr(Tensor, "__dlpack_c_exchange_api__", None), _describe, stream_of)


def token_buckets(most: int) -> list[int]:
    """The largest count of each bucket that shares a program, for 1 to `most` tokens. The last may exceed `most`."""
    tops = [0]
    while tops[-1] < most:
        tops.append(_core.top_of_bucket(tops[-1] + 1))
    return tops[1:]


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def wait_for_weights(data: Tensor) -> None:
    """A kernel reads packed weights before the work ahead of it has ended, so a write to them must end first."""
    if data.is_cuda and not is_capturing():
        torch.cuda.current_stream(data.device).synchronize()


def allows_tf32() -> bool:
    """PyTorch's setting for matmuls of float32. Where it has two APIs, the older one raises once the newer is used."""
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Programs belong to the CUDA context in which they are compiled."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@functools.cache
def capability_of(device: torch.device) -> int:
    """80 for sm_80, and 0 for the CPU. The library has the say, since it may take one GPU for another."""
    if device.type != "cuda":
        return 0
    graph = _core.Graph()
    graph.output(-graph.parameter("f32", [1]))
    with on_device(device):
        plan = _core.explain(graph, _core.Options(device="cuda"))
    return int(json.loads(plan.json())["target"].removeprefix("sm_"))


def pack_into(data: Tensor, program: _core.Program, parts: Sequence[Tensor]) -> None:
    """`parts` are the program's first parameters. The library reads them dense and aligned."""
    dense = [part.detach().resolve_neg().contiguous() for part in parts]
    # A subclass, such as a quantized layer's weight, may have no address.
    dense = [
        part if type(part) is Tensor and part.data_ptr() % _FULL_ALIGNMENT == 0 else part.clone() for part in dense
    ]
    addresses = [part.data_ptr() for part in dense] + [0] * (len(program.parameter_bytes) - len(dense))
    with on_device(data.device):
        program.pack(addresses, data.data_ptr(), stream_of(data.device))


def define(schema: str, run: Callable[..., object], fake: Callable[..., object], *tags: torch.Tag) -> Any:
    """Returns the new operator of torch.ops.fusemm. `fake` is for tensors without values."""
    name = LIBRARY.define(schema, tags=tags)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusemm::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.fusemm, name).default


class Trace:
    """A graph in the making, and the tensors that its parameters stand for."""

    def __init__(self, device: torch.device, settings: _settings.Settings | None = None) -> None:
        self.device = device
        self.settings = settings or _settings.current()
        self.graph = _core.Graph()
        self.inputs: list[Tensor | None] = []  # For each parameter. Constants have none.
        self.weights: list[tuple[Tensor | None, list[int]]] = []  # The packed bytes of each, and its parameters.
        self.checks: list[Callable[[_core.Program], object]] = []  # For when it has been compiled.
        self.updated: list[int] = []  # The parameters that the graph's first results update in place.
        self.has_matmul = True  # Without one there is nothing to fuse into, and so nothing to be strict about.

    def input(self, tensor: Tensor, name: str = "") -> Value:
        self.inputs.append(tensor)
        dtype = "u8" if tensor.dtype in FP4_PAIRS else DTYPES[tensor.dtype]
        value = self.graph.parameter(dtype, tensor.shape, _strides_of(tensor), _alignment_of(tensor))
        value = value.named(name) if name else value
        if tensor.dtype in FP4_PAIRS:
            return _core.reshape(_core.bitcast(value, "f4e2m1fn"), [*tensor.shape[:-1], 2 * tensor.shape[-1]])
        return value

    def optional(self, tensor: Tensor | None, name: str) -> Value | None:
        return None if tensor is None else self.input(tensor, name)

    def update(self, tensor: Tensor, value: Value) -> None:
        """`value` is a scatter into the input `tensor`, and takes its place. Updates come before other results."""
        self.updated.append(next(index for index, given in enumerate(self.inputs) if given is tensor))
        self.graph.output(value, _strides_of(tensor), _alignment_of(tensor))

    def result_types(self) -> list[tuple[torch.dtype, list[int]]]:
        """Of the results that need memory of their own."""
        return [(TORCH_DTYPES[dtype], shape) for dtype, shape in self.graph.result_types[len(self.updated) :]]

    def start_weight(self, packed: Tensor | None) -> None:
        self.weights.append((packed, []))

    def constant(self, dtype: str, shape: Sequence[int], name: str) -> Value:
        """A part of the weight that was started last."""
        self.weights[-1][1].append(len(self.inputs))
        self.inputs.append(None)
        return self.graph.parameter(dtype, shape).named(name)

    def options(self, **more: Any) -> _core.Options:
        relaxed = {} if self.has_matmul else {"strict": False}
        own = {"device": self.device.type, "weights": [parts for _, parts in self.weights]}
        return self.settings.core(**{**own, **relaxed, **more})

    def compile(self) -> _core.Program:
        with on_device(self.device):
            program = _core.compile(self.graph, self.options())
            for check in self.checks:
                check(program)
        if self.updated and program.updated_parameters[: len(self.updated)] != self.updated:
            raise _core.Error("a tensor with these strides cannot be updated in place")
        for warning in program.explanation.warnings:
            warnings.warn(f"fusemm: {warning}", RuntimeWarning, stacklevel=2)
        return program


def _alignment_of(tensor: Tensor) -> int:
    address = (tensor.data_ptr() if type(tensor) is Tensor else 0) | _FULL_ALIGNMENT
    return address & -address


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
Run = Callable[..., list[Tensor]]


class Layout(NamedTuple):
    """What a program depends on of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # Empty if it is contiguous.
    address: int  # Only its alignment counts.

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tuple(_strides_of(tensor)), tensor.data_ptr() % _FULL_ALIGNMENT)

    def as_rows(self, rank: int, rows: int) -> "Layout":
        """With one dimension of so many rows in the place of the first `rank`."""
        taken = [stride for size, stride in zip(self.shape[:rank], self.strides, strict=False) if size > 1]
        return self._replace(shape=(rows, *self.shape[rank:]), strides=(*taken[-1:], *self.strides[rank:]))

    def on_meta(self) -> Tensor:
        strides = self.strides or torch.empty(self.shape, device="meta").stride()
        offset = self.address % _FULL_ALIGNMENT // self.dtype.itemsize
        span = sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, strides, strict=True))
        return torch.empty(offset + span + 1, dtype=self.dtype, device="meta").as_strided(self.shape, strides, offset)


def _converted(argument: Any, kind: type, convert: Callable[[Any], object]) -> Any:
    if isinstance(argument, kind):
        return convert(argument)
    if isinstance(argument, tuple | list):
        return tuple(_converted(element, kind, convert) for element in argument)
    return argument


def _trace(build: Build, arguments: Sequence[object], trace: Trace) -> list[Tensor]:
    """Fills the trace, and returns the tensors that it knows the arguments' by, in order."""
    tensors: list[Tensor] = []

    def distinct(tensor: Tensor) -> Tensor:
        """A tensor that comes twice in this call may not in the next."""
        tensors.append(tensor.detach().as_subclass(Tensor))
        return tensors[-1]

    for value in build(trace, *_converted(arguments, Tensor, distinct)):
        trace.graph.output(value)
    return tensors


def _device_of(arguments: Sequence[object]) -> torch.device:
    tensors: list[Tensor] = []
    _converted(arguments, Tensor, tensors.append)
    return tensors[0].device if tensors else torch.device("cpu")


def _at_top(arguments: Sequence[Any], by_token: Sequence[int]) -> tuple[object, ...]:
    """With a `Layout` for the top of the bucket in the place of each tensor or layout that has a row for each token."""
    counts = tuple(arguments[by_token[0]].shape[:-1])
    top = _core.top_of_bucket(math.prod(counts))
    grown = list(arguments)
    for position in by_token:
        layout = Layout.of(grown[position]) if isinstance(grown[position], Tensor) else grown[position]
        if layout is not None and layout.shape[: len(counts)] == counts:
            grown[position] = layout.as_rows(len(counts), top)
    return tuple(grown)


class Record(NamedTuple):
    """A call of an operator, with a `Layout` in the place of each tensor."""

    build: Build
    settings: _settings.Settings
    device: torch.device
    arguments: tuple[Any, ...]
    by_token: tuple[int, ...]

    def at_top(self) -> "Record":
        """The call whose program this one tries first."""
        counts = self.arguments[self.by_token[0]].shape[:-1] if self.by_token else ()
        return self._replace(arguments=_at_top(self.arguments, self.by_token)) if math.prod(counts) > 1 else self

    def trace(self) -> Trace:
        trace = Trace(self.device, self.settings)
        _trace(self.build, _converted(self.arguments, Layout, Layout.on_meta), trace)
        return trace


def _layouts_of(arguments: Sequence[object]) -> Any:
    return _converted(arguments, Tensor, Layout.of)


@functools.lru_cache(256)
def _result_types(call: Record) -> list[tuple[torch.dtype, list[int]]]:
    return call.trace().result_types()


def _zeros_for(call: Record) -> list[Tensor]:
    return [torch.zeros(shape, dtype=dtype, device=call.device) for dtype, shape in _result_types(call)]


_recorded: ContextVar[list[Record] | None] = ContextVar("fusemm.recorded", default=None)
_is_dry = ContextVar("fusemm.is_dry", default=False)


@contextmanager
def recording(*, is_dry: bool = False) -> Iterator[list[Record]]:
    """Lists the calls of operators inside. They run as ever, or if it is dry, compile nothing and give zeros."""
    records: list[Record] = []
    tokens = _recorded.set(records), _is_dry.set(is_dry)
    try:
        yield records
    finally:
        _recorded.reset(tokens[0])
        _is_dry.reset(tokens[1])


def _call_of(trace: Trace, tensors: list[Tensor], program: _core.Program, serves_bucket: bool = False) -> _core.Call:
    def allocator(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
        # PyTorch parses separate sizes twice as fast as a tuple of them.
        sizes: Any = shape or [()]
        return functools.partial(torch.empty, *sizes, dtype=dtype, device=trace.device)

    def row_allocator(shape: Sequence[int], dtype: torch.dtype) -> Callable[..., Tensor]:
        row, device = shape[1:], trace.device
        return lambda *counts: torch.empty(*counts, *row, dtype=dtype, device=device)

    for_result = row_allocator if serves_bucket else allocator
    is_cuda = trace.device.type == "cuda"
    positions = {id(tensor): position for position, tensor in enumerate(tensors)}
    inputs = [*trace.inputs, *(packed for packed, _ in trace.weights)]
    return _core.Call(
        program,
        [None if tensor is None else positions[id(tensor)] for tensor in inputs],
        [for_result(shape, dtype) for dtype, shape in trace.result_types()],
        allocator([program.workspace_bytes], torch.uint8) if is_cuda and program.workspace_bytes else None,
        serves_bucket,
    )


def _call_for_bucket(build: Build, arguments: Sequence[Any], by_token: Sequence[int]) -> _core.Call | None:
    """Where the program for the top of the bucket cannot take fewer tokens, it serves only a call that is the top."""
    grown: Any = _at_top(arguments, by_token)
    trace = Trace(_device_of(arguments))
    try:
        tensors = _trace(build, _converted(grown, Layout, Layout.on_meta), trace)
        program = trace.compile()
    except (ValueError, _core.Error):
        return None  # If the call itself is wrong, its own trace says so with the caller's sizes.
    shape = grown[by_token[0]].shape
    stand_ins = [tensor is not None and tensor.is_meta for tensor in trace.inputs]
    if program.tokens == shape[0] and program.parameters_by_token == stand_ins:
        return _call_of(trace, tensors, program, serves_bucket=True)
    return _call_of(trace, tensors, program) if shape == arguments[by_token[0]].shape else None


def dispatcher(
    build: Build,
    check: Callable[..., object] = lambda *arguments: None,
    supervise: Callable[..., list[Tensor] | None] = lambda run, *arguments: None,
    by_token: tuple[int, ...] = (),
) -> Run:
    """A function that runs the graph of `build(trace, *arguments)`, which is called once for each kind of arguments.

    Tensors are of one kind if their types, shapes, strides, alignments and devices are equal; numbers, strings and
    sequences if they are equal; and anything else if it is the same object. `check` sees the arguments before `build`.

    `supervise(run, *arguments)` is for the kinds that depend on more than that, such as a setting or a tensor's
    values. It sees each call of those, and returns the results. For any other kind it returns None, and is not asked
    again, so that their warm calls pay nothing for it.

    `by_token` has the positions of the arguments that may have a row for each token, as in `Arguments`. Calls that
    differ only in their token count are then of one kind within a bucket, where its program can take fewer tokens.
    """

    def prepare(has_bucket: bool, settings: _settings.Settings, is_recorded: bool, *arguments: object) -> object:
        results = supervise(run_supervised, *arguments)
        return admit(has_bucket, settings, is_recorded, *arguments) if results is None else results

    def admit(has_bucket: bool, settings: _settings.Settings, is_recorded: bool, *arguments: object) -> object:
        # This much Python may start the garbage collector, and freeing an old CUDA graph or module ends a capture.
        shield = _core.shielding_captures if is_capturing() else lambda work: work()
        if not is_recorded:
            return shield(lambda: first_call(has_bucket, arguments))
        call: Any = shield(lambda: Record(build, settings, _device_of(arguments), _layouts_of(arguments), by_token))
        results = _zeros_for(call) if _is_dry.get() else supervised(settings, False, *arguments)
        if (records := recorded()) is not None:
            records.append(call)
        return results

    def first_call(has_bucket: bool, arguments: Sequence[object]) -> _core.Call | list[Tensor]:
        check(*arguments)
        device = _device_of(arguments)
        if has_bucket and device.type != "meta" and (call := _call_for_bucket(build, arguments, by_token)):
            return call
        trace = Trace(device)
        tensors = _trace(build, arguments, trace)
        if device.type != "meta":
            return _call_of(trace, tensors, trace.compile())
        return [torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in trace.result_types()]

    def run_supervised(*arguments: object) -> list[Tensor]:
        return supervised(settings(), recorded() is not None, *arguments)

    positions = [2 + position for position in by_token]  # After the settings and whether the call is recorded.
    warm = _core.Dispatcher(FRAMEWORK, prepare, PROGRAMS_PER_OPERATOR, positions)
    supervised = _core.Dispatcher(FRAMEWORK, admit, PROGRAMS_PER_OPERATOR, positions)
    settings, recorded = _settings.current, _recorded.get
    return lambda *arguments: warm(settings(), recorded() is not None, *arguments)
