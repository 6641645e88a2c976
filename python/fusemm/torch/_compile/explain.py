"""fusemm.explain, for PyTorch."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import _core
from .. import _runtime
from .backend import Splitter, compile_over_eager
from .operator import Choices


def _call(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    return function(*args)


def explain(
    function: Callable[..., Any], args: Sequence[Any], target: str
) -> tuple[list[_core.Explanation], list[str]]:
    """The plan of each call of fusemm, in the order of the calls, and the work that stays outside."""
    split = Splitter(Choices(), target)
    # Dynamo allows each code object only a few compilations, and these must not count against the user's.
    call = types.FunctionType(_call.__code__.replace(), _call.__globals__)
    compiled = torch.compile(
        call, backend=lambda graph, inputs: compile_over_eager(graph, inputs, split), dynamic=False
    )
    with _runtime.recording() as traces:
        compiled(function, args)
    place = {"device": "auto", "target": target} if target else {}
    plans = []
    for trace in traces:
        with _runtime.on_device(trace.device):
            plans.append(_core.explain(trace.graph, trace.options(strict=False, **place)))
    return plans, split.outside
