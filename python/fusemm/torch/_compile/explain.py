"""fusemm.explain, for PyTorch."""

import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.fx.node import map_arg

from ... import _core, _settings
from .. import _runtime
from .._ops.operators import IMPLEMENTATIONS
from .._rollback import rolled_back
from .._runtime import Layout, Record
from . import weights
from .backend import Compiled, Splitter, choices_from, compile_over_eager
from .operator import OPERATOR, run_on_meta


class _Traced(BaseException):
    """Ends a call before its graph runs. It has no records if only running can tell them."""

    def __init__(self, records: list[Record] | None) -> None:
        self.records = records


def explain(
    function: Callable[..., Any], args: Sequence[Any], target: str, options: Mapping[str, Any] | None
) -> tuple[list[_core.Explanation], list[str]]:
    """The plan of each call of fusemm, in the order of the calls, and the work that stays outside."""
    choices = choices_from(dict(_options_of(function) if options is None else options))
    records = _trace(function, args, split := Splitter(choices, target))
    if records is None:
        records = _run(function, args, split := Splitter(replace(choices, strict=False), target))
    place = {"device": "auto", "target": target} if target else {}
    plans = []
    for record in records:
        trace = record.trace()
        with _runtime.on_device(trace.device):
            plans.append(_core.explain(trace.graph, trace.options(strict=False, **place)))
    return plans, split.outside


def _options_of(function: object) -> Mapping[str, Any]:
    """Those of a compiled function. PyTorch tells them only for Inductor, so this looks for its back end."""
    if not hasattr(function, "get_compiler_config"):
        return {}
    backend = inspect.getclosurevars(function.get_compiler_config).nonlocals["self"].callback
    while inner := getattr(backend, "_torchdynamo_orig_backend", getattr(backend, "_torchdynamo_orig_callable", None)):
        backend = inner
    options: Mapping[str, Any] = getattr(backend, "kwargs", {}).get("options", {})
    return options


def _call(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    return function(*args)


def _compiled(backend: Callable[..., Any], *, fullgraph: bool) -> Compiled:
    # Dynamo allows each code object only a few compilations, and these must not count against the user's.
    call = types.FunctionType(_call.__code__.replace(), _call.__globals__)
    return torch.compile(call, backend=backend, dynamic=False, fullgraph=fullgraph)


def _trace(function: Callable[..., Any], args: Sequence[Any], split: Splitter) -> list[Record] | None:
    """Runs nothing: Dynamo applies a function's side effects only after its graph. None if one graph cannot hold it."""

    def runner_of(module: GraphModule) -> Compiled:
        def stop(*inputs: object) -> None:
            raise _Traced(_records_of(module, inputs))

        return stop

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Any:
        return compile_over_eager(module, inputs, split, runner_of)

    try:
        _compiled(backend, fullgraph=True)(function, args)
    except _Traced as traced:
        return traced.records
    except torch._dynamo.exc.TorchDynamoException:
        return None
    return []  # It has no operation on tensors.


def _records_of(module: GraphModule, inputs: Sequence[Any]) -> list[Record] | None:
    given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))

    def stand_in(node: Node) -> Any:
        value = given.get(node, node.meta.get("val"))
        if not isinstance(value, Tensor):
            return value
        address = value.data_ptr() if node in given else int(value.storage_offset()) * value.element_size()
        return Layout(value.dtype, tuple(value.shape), value.stride(), address).on_meta()

    records = []
    for node in module.graph.nodes:
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims", "fusemm"):
            return None  # A branch or another library's operator may call ours.
        if node.target is not OPERATOR and node.target not in IMPLEMENTATIONS:
            continue
        if any(has_free_symbols(source.meta["val"]) for source in node.all_input_nodes):
            return None  # A size depends on data.
        arguments: Any = map_arg(node.args, stand_in)
        with _runtime.recording() as calls:
            if node.target is OPERATOR:
                key, tensors, _, sizes = arguments
                run_on_meta(key, list(tensors), [given[weight] for weight in node.args[2]], sizes)
            else:
                IMPLEMENTATIONS[node.target](*arguments)
        records += [call._replace(device=node.meta["val"][0].device) for call in calls]
    return records


def _run(function: Callable[..., Any], args: Sequence[Any], split: Splitter) -> list[Record]:
    """What follows a graph break may depend on the values before it, so they must be the true ones."""
    compiled = _compiled(lambda module, inputs: compile_over_eager(module, inputs, split), fullgraph=False)
    with (
        rolled_back(function, *args),
        weights.packed_for_now(),
        _settings.options(strict=False),
        _runtime.recording() as records,
    ):
        compiled(function, args)
    return records
