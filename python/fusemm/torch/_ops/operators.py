"""Registers operators with PyTorch, and goes round its dispatcher when that has nothing to do."""

import dataclasses
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ... import _core
from ..._core import Value
from .._runtime import DTYPES, FP4_PAIRS, FRAMEWORK, LIBRARY, Run, Trace, define, dispatcher
from .operands import OPERAND_FIELDS, Operand, Result, operand_of

_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

IMPLEMENTATIONS: dict[object, Run] = {}  # By operator.


class Arguments:
    """An operator's arguments, as the fields of a dataclass. An Operand or a dataclass stands for its own fields."""

    # Where rows are independent: the flat arguments that may have a row for each token, such as "x.scale". All but the
    # last dimension of the first count the tokens, and every result starts with those. A bucket of counts then shares
    # one program, for which `build` gets meta tensors in their place, with one dimension of tokens.
    by_token: ClassVar[tuple[str, ...]] = ()

    def results(self) -> list[Result]:
        """Checks what it can. Sizes may be symbolic."""
        raise NotImplementedError

    def build(self, trace: Trace) -> list[Value]:
        raise NotImplementedError

    @staticmethod
    def supervise(caller: str, given: dict[str, Any], run: Run) -> list[Tensor] | None:
        """As `dispatcher` takes it. `given` holds the flat arguments by name, and they are unchecked until `run`."""
        return None


class _Kind(NamedTuple):
    schema: str
    noun: str
    accepts: Callable[[Any], bool]


def _is_integer(value: object) -> bool:
    return isinstance(value, int | torch.SymInt) and not isinstance(value, bool)


def _is_number(value: object) -> bool:
    return isinstance(value, float) or _is_integer(value)


def _tuple_of(accepts: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, tuple | list) and all(map(accepts, value))


_KINDS: dict[object, _Kind] = {
    Tensor: _Kind("Tensor", "a tensor", lambda value: isinstance(value, Tensor)),
    str: _Kind("str", "a string", lambda value: isinstance(value, str)),
    bool: _Kind("bool", "True or False", lambda value: isinstance(value, bool)),
    int: _Kind("int", "an integer", _is_integer),
    float: _Kind("float", "a number", _is_number),
    torch.dtype: _Kind("ScalarType", "a torch.dtype", lambda value: isinstance(value, torch.dtype)),
    Sequence[int]: _Kind("int[]", "a tuple of integers", _tuple_of(_is_integer)),
    Sequence[float]: _Kind("float[]", "a tuple of numbers", _tuple_of(_is_number)),
}


class _Parameter(NamedTuple):
    name: str  # As the caller knows it, such as "weight.scale".
    kind: _Kind
    is_optional: bool

    def declaration(self) -> str:
        return f"{self.kind.schema}{'?' if self.is_optional else ''} {self.name.replace('.', '_')}"


def _parameters_of(group: Any) -> Iterator[_Parameter]:
    for field in dataclasses.fields(group):
        name = field.metadata.get("name", field.name)
        if dataclasses.is_dataclass(field.type):
            yield from _parameters_of(field.type)
        elif field.type == Operand:
            yield _Parameter(name, _KINDS[Tensor], False)
            yield from (_Parameter(f"{name}.{part}", _KINDS[kind], True) for part, kind in OPERAND_FIELDS.items())
        elif type(None) in typing.get_args(field.type):
            yield _Parameter(name, _KINDS[typing.get_args(field.type)[0]], True)
        else:
            yield _Parameter(name, _KINDS[field.type], False)


def _grouped(kind: Any, flat: Iterator[Any]) -> Any:
    if kind == Operand:
        return operand_of(next(flat), **{part: next(flat) for part in OPERAND_FIELDS})
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        return kind(**{field.name: _grouped(field.type, flat) for field in dataclasses.fields(kind)})
    return next(flat)


def _type_text(value: object, wanted: _Kind) -> str:
    if isinstance(value, tuple | list) and wanted.schema.endswith("[]"):
        return f"({', '.join(type(element).__name__ for element in value)})"
    return type(value).__name__


def _check_tensor(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor")
    if tensor.dtype not in (*DTYPES, *FP4_PAIRS):
        raise TypeError(f"{name} is {tensor.dtype}, which fusemm does not have")
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{name} is on {tensor.device}, but must be on the CPU or a CUDA device")
    if tensor.device != first.device:
        raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")


class Signature:
    """Turns an operator's flat arguments into checked `Arguments`. Its errors start with the caller's name."""

    def __init__(self, caller: str, group: type[Arguments]) -> None:
        self.caller = caller
        self._group = group
        self.parameters = list(_parameters_of(group))
        self._names = [parameter.name for parameter in self.parameters]
        self.by_token = tuple(map(self._names.index, group.by_token))

    def results(self, *flat: Any) -> list[Result]:
        try:
            self._check_kinds(flat)
            arguments: Arguments = _grouped(self._group, iter(flat))
            return arguments.results()
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.caller}: {error}") from None

    def build(self, trace: Trace, *flat: Any) -> list[Value]:
        try:
            arguments: Arguments = _grouped(self._group, iter(flat))
            return arguments.build(trace)
        except (ValueError, _core.Error) as error:
            raise ValueError(f"{self.caller}: {error}") from None

    def supervise(self, run: Run, *flat: Any) -> list[Tensor] | None:
        return self._group.supervise(self.caller, dict(zip(self._names, flat, strict=True)), run)

    def _check_kinds(self, flat: Sequence[Any]) -> None:
        for (name, kind, is_optional), value in zip(self.parameters, flat, strict=True):
            if value is None and is_optional:
                continue
            if not kind.accepts(value):
                raise TypeError(f"{name} must be {kind.noun}, not {_type_text(value, kind)}")
            numbers = value if isinstance(value, tuple | list) else [value]
            if any(type(number) is int and abs(number) >= 2**62 for number in numbers):
                raise ValueError(f"{name} is too large")
            if isinstance(value, Tensor):
                _check_tensor(name, value, self.parameters[0].name, flat[0])


def _refuse_backward(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype, caller: str) -> Tensor:
    raise RuntimeError(f"fusemm.torch.{caller} is for inference only, and has no backward pass; detach its inputs")


define(
    "_refuse_backward(Tensor gradient, SymInt[] shape, ScalarType dtype, str caller) -> Tensor",
    _refuse_backward,
    lambda gradient, shape, dtype, _: gradient.new_empty(shape, dtype=dtype),
)


class _InferenceOnly(torch.autograd.Function):
    """Its refusal is an operator, since `torch.compile` traces a backward pass whether or not one will run."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., list[Tensor]], caller: str, *flat: object) -> tuple[Tensor, ...]:
        ctx.caller = caller
        ctx.types = [(value.shape, value.dtype) if isinstance(value, Tensor) else None for value in flat]
        with torch._C._AutoDispatchBelowAutograd():
            results = run(*flat)
        # Integer codes alone would cut the graph without a word. `output_of` adds this zero to their static scale.
        if not any(result.is_floating_point() for result in results):
            return *results, results[0].new_zeros((), dtype=torch.float32)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        refusals = (
            torch.ops.fusemm._refuse_backward(gradients[0], *kind, ctx.caller) if is_needed else None
            for kind, is_needed in zip(ctx.types, ctx.needs_input_grad[2:], strict=True)
        )
        return None, None, *refusals

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        raise RuntimeError(f"fusemm.torch.{ctx.caller} is for inference only, and takes no tangent; detach its inputs")


def _needs_no_dispatcher(flat: tuple[object, ...]) -> bool:
    is_watched = _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing()
    if is_watched or forward_ad._current_level >= 0:  # A tensor with a tangent looks like any other.
        return False
    return FRAMEWORK.are_plain(flat, _PLAIN_TYPES, torch.is_grad_enabled())


def operator(name: str, group: type[Arguments], caller: str = "") -> Callable[..., list[Tensor]]:
    """Defines torch.ops.fusemm.<name>, and returns a faster way to call it."""
    signature = Signature(caller or name, group)
    run = dispatcher(signature.build, signature.results, signature.supervise, signature.by_token)

    def fake(*flat: Any) -> list[Tensor]:
        return [flat[0].new_empty(shape, dtype=dtype) for shape, dtype in signature.results(*flat)]

    def enter_autograd(*flat: object) -> list[Tensor]:
        if _needs_no_dispatcher(flat):
            return run(*flat)
        return list(_InferenceOnly.apply(registered, signature.caller, *flat))  # type: ignore[no-untyped-call]

    def call(*flat: object) -> list[Tensor]:
        if is_dynamo_compiling():
            return registered(*flat)
        if _needs_no_dispatcher(flat):
            return run(*flat)
        try:
            return registered(*flat)
        except RuntimeError:
            signature.results(*flat)  # What the schema refuses gets the same error as in a plain call.
            raise

    schema = f"{name}({', '.join(map(_Parameter.declaration, signature.parameters))}) -> Tensor[]"
    registered: Run = define(schema, run, fake, *_TAGS)
    LIBRARY.impl(name, enter_autograd, "Autograd")
    IMPLEMENTATIONS[registered] = run
    return call
