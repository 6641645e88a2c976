"""Registers operators with PyTorch, and goes round its dispatcher when that has nothing to do."""

import dataclasses
import functools
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from ... import _core
from ..._core import Value
from .._runtime import DTYPES, FP4_PAIRS, FRAMEWORK, LIBRARY, Run, Trace, define, dispatcher
from .operands import OPERAND_FIELDS, Operand, Result, operand_of

_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

IMPLEMENTATIONS: dict[object, Run] = {}  # By operator.


class Arguments:
    """An operator's arguments, as the fields of a dataclass.

    An Operand, a NamedTuple or a dataclass stands for its own fields. Those of an optional one are all None if it is
    absent. Their names start with its name, unless it is a dataclass that is always there.
    """

    # Where rows are independent: the flat arguments that may have a row for each token, such as "x.scale". All but the
    # last dimension of the first count the tokens, and every result starts with those. A bucket of counts then shares
    # one program, for which `build` gets meta tensors in their place, with one dimension of tokens.
    by_token: ClassVar[tuple[str, ...]] = ()
    # The flat arguments that `build` may give to `Trace.update`. PyTorch compiles an operator that writes to its
    # arguments only if the number of its results is fixed, so there empty tensors fill them up to `most_results`.
    updates: ClassVar[tuple[str, ...]] = ()
    most_results: ClassVar[int] = 0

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
    tuple[int, int]: _Kind("int[]", "a tuple of integers", _tuple_of(_is_integer)),
    Sequence[float]: _Kind("float[]", "a tuple of numbers", _tuple_of(_is_number)),
}


class _Parameter(NamedTuple):
    name: str  # As the caller knows it, such as "weight.scale".
    kind: _Kind
    is_optional: bool
    within: str = ""  # How the names start in the innermost optional group that it belongs to.

    def declaration(self, alias: str) -> str:
        mark = "?" if self.is_optional or self.within else ""
        return f"{self.kind.schema}{alias}{mark} {self.name.replace('.', '_')}"


class _Field(NamedTuple):
    attribute: str
    name: str
    type: Any
    is_optional: bool


@functools.cache
def _fields_of(group: Any) -> list[_Field]:
    """Empty for a type that is no group."""
    if dataclasses.is_dataclass(group):
        found = [(each.name, each.metadata.get("name", each.name), each.type) for each in dataclasses.fields(group)]
    else:
        found = [(name, name, group.__annotations__[name]) for name in getattr(group, "_fields", ())]
    return [
        _Field(attribute, name, typing.get_args(kind)[0], True)
        if type(None) in typing.get_args(kind)
        else _Field(attribute, name, kind, False)
        for attribute, name, kind in found
    ]


def _parameters_of(group: Any, prefix: str = "", within: str = "") -> Iterator[_Parameter]:
    for _, name, kind, is_optional in _fields_of(group):
        path = prefix + name
        if kind == Operand:
            yield _Parameter(path, _KINDS[Tensor], False, within)
            yield from (_Parameter(f"{path}.{part}", _KINDS[each], True) for part, each in OPERAND_FIELDS.items())
        elif not _fields_of(kind):
            plain = str if typing.get_origin(kind) is typing.Literal else kind
            yield _Parameter(path, _KINDS[plain], is_optional, within)
        elif is_optional:
            yield from _parameters_of(kind, f"{path}.", f"{path}.")
        else:
            yield from _parameters_of(kind, prefix if dataclasses.is_dataclass(kind) else f"{path}.", within)


def _grouped(kind: Any, flat: Iterator[Any], is_optional: bool = False) -> Any:
    if kind == Operand:
        return operand_of(next(flat), **{part: next(flat) for part in OPERAND_FIELDS})
    if not (fields := _fields_of(kind)):
        return next(flat)
    values = {field.attribute: _grouped(field.type, flat, field.is_optional) for field in fields}
    return None if is_optional and all(value is None for value in values.values()) else kind(**values)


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
        self.updates = tuple(map(self._names.index, group.updates))

    def schema(self, name: str) -> str:
        aliases = {position: f"(a{position}!)" for position in self.updates}
        declarations = (each.declaration(aliases.get(position, "")) for position, each in enumerate(self.parameters))
        results = f"({', '.join(['Tensor'] * self._group.most_results)})" if self.updates else "Tensor[]"
        return f"{name}({', '.join(declarations)}) -> {results}"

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
        return self._group.supervise(self.caller, self.by_name(flat), run)

    def by_name(self, flat: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._names, flat, strict=True))

    def _check_kinds(self, flat: Sequence[Any]) -> None:
        given = [name for name, value in zip(self._names, flat, strict=True) if value is not None]
        for (name, kind, is_optional, within), value in zip(self.parameters, flat, strict=True):
            if value is None and (is_optional or (within and not any(each.startswith(within) for each in given))):
                continue
            if not kind.accepts(value):
                raise TypeError(f"{name} must be {kind.noun}, not {_type_text(value, kind)}")
            numbers = value if isinstance(value, tuple | list) else [value]
            if any(type(number) is int and abs(number) >= 2**62 for number in numbers):
                raise ValueError(f"{name} is too large")
            if isinstance(value, Tensor):
                _check_tensor(name, value, self.parameters[0].name, flat[0])


SIGNATURES: dict[str, Signature] = {}  # By the operator's name.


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


def _counting_writes(run: Run, updates: Sequence[int]) -> Run:
    """Autograd, and whatever keeps a copy of a tensor, learn of a write from its version."""

    def counted(*flat: Any) -> list[Tensor]:
        results = run(*flat)
        increment_version([flat[position] for position in updates if flat[position] is not None])
        return results

    return counted


def operator(name: str, group: type[Arguments], caller: str = "") -> Callable[..., list[Tensor]]:
    """Defines torch.ops.fusemm.<name>, and returns a faster way to call it."""
    signature = SIGNATURES[name] = Signature(caller or name, group)
    run = dispatcher(signature.build, signature.results, signature.supervise, signature.by_token)

    if signature.updates:
        run = _counting_writes(run, signature.updates)

    def filled(results: list[Tensor]) -> list[Tensor]:
        return results + [results[0].new_empty(0) for _ in range(group.most_results - len(results))]

    def kernel(*flat: object) -> list[Tensor]:
        return filled(run(*flat))

    def fake(*flat: Any) -> list[Tensor]:
        return filled([flat[0].new_empty(shape, dtype=dtype) for shape, dtype in signature.results(*flat)])

    def enter_autograd(*flat: object) -> list[Tensor]:
        if _needs_no_dispatcher(flat):
            return kernel(*flat)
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

    registered: Run = define(signature.schema(name), kernel, fake, *_TAGS)
    LIBRARY.impl(name, enter_autograd, "Autograd")
    IMPLEMENTATIONS[registered] = run
    return call
