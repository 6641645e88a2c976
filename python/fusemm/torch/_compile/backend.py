"""torch.compile(model, backend="fusemm")."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._inductor import list_mode_options
from torch._inductor.decomposition import select_decomp_table
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node

from ... import _core, _settings
from .._tensors.checks import expect_choice
from . import negative_indices, weights
from .nodes import aten, is_tensor, source_of
from .operator import Choices
from .rewrite import rewrite

Compiled = Callable[..., Any]

_OUTSIDE_SHOWN = 10
# Padding a matmul, or folding weights into the graph, would hide its operands from us.
_INDUCTOR_OPTIONS = {"shape_padding": False, "freezing": False}


class Splitter:
    """Rewrites the ATen graphs that AOTAutograd makes of one Dynamo graph, and notes what stays outside."""

    def __init__(self, choices: Choices, target: str = "") -> None:
        self._choices = choices
        self._target = target
        self.outside: list[str] = []

    def __call__(self, module: GraphModule, inputs: Sequence[Any], static: Sequence[int], is_inference: bool) -> None:
        placeholders = module.graph.find_nodes(op="placeholder")
        written = {
            source_of(node.args[0]) for node in module.graph.find_nodes(op="call_function", target=aten.copy_.default)
        }
        constants: set[Node] = {
            placeholders[index]
            for index in (static if self._choices.pack else ())
            if is_tensor(placeholders[index]) and (is_inference or not inputs[index].requires_grad)
        }
        self.outside += rewrite(module, constants - written, self._choices, self._target)


def _decompositions() -> dict[Any, Any]:
    """Inductor's, but for those that turn small matmuls into reductions. And one for `glu`, which it leaves whole."""
    kept = aten.mm, aten.bmm, aten.addmm, aten.baddbmm
    table = {**select_decomp_table(), **get_decompositions([aten.glu])}
    return {
        op: negative_indices.refuse_in_decomposition(op, rule)
        for op, rule in table.items()
        if getattr(op, "overloadpacket", op) not in kept
    }


def compile_over_inductor(module: GraphModule, inputs: Sequence[Any], split: Splitter, options: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner  # It takes seconds.

    def inner(module: GraphModule, inputs: Sequence[Any], **facts: Any) -> Any:
        if not facts.get("is_backward"):
            split(module, inputs, facts.get("static_input_idxs", ()), facts.get("is_inference", False))
            negative_indices.refuse_in_graph(module.graph)
            module.recompile()
        return compile_fx_inner(module, inputs, **facts)

    # That cache would not tell this back end from Inductor. Inductor's own, which sees the rewritten graph, stays on.
    with torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return compile_fx(module, inputs, inner, {**_INDUCTOR_OPTIONS, **options}, _decompositions())


def compile_over_eager(
    module: GraphModule,
    inputs: Sequence[Any],
    split: Splitter,
    runner_of: Callable[[GraphModule], Compiled] = lambda module: module.forward,
) -> Any:
    def forward(module: GraphModule, inputs: Sequence[Any], is_inference: bool) -> Any:
        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        tokens = len(metadata.tokens)
        split(module, inputs, [tokens + index for index in metadata.static_input_indices], is_inference)
        return make_boxed_func(runner_of(module))

    return aot_autograd(
        fw_compiler=functools.partial(forward, is_inference=False),
        inference_compiler=functools.partial(forward, is_inference=True),
        bw_compiler=lambda module, inputs: make_boxed_func(module.forward),
        decompositions=_decompositions(),
        keep_inference_input_mutations=True,
    )(module, inputs)


def choices_from(options: dict[str, Any]) -> Choices:
    """Takes ours out of the options."""
    replays = options.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs)
    ours = {name: options.pop(name) for name in ("strict", "pack", "precision") if name in options}
    choices = Choices(**ours, replays=replays)
    if not isinstance(choices.strict, bool) or not isinstance(choices.pack, bool):
        raise TypeError("the options strict and pack must be True or False")
    expect_choice("the option precision", choices.precision, (None, "fast", "precise"))
    return choices


def _strict_error(outside: list[str]) -> _core.Error:
    more = [f"and {len(outside) - _OUTSIDE_SHOWN} more"] * (len(outside) > _OUTSIDE_SHOWN)
    return _core.Error("\n  ".join(["strict: work stays outside fusemm's kernels:", *outside[:_OUTSIDE_SHOWN], *more]))


def _has_tangent(argument: object) -> bool:
    return isinstance(argument, torch.Tensor) and forward_ad.unpack_dual(argument).tangent is not None


def _is_lazily_negated(argument: object) -> bool:
    """Inductor's kernels read memory as it is, and miss the bits by which a view such as `z.conj().imag` differs."""
    return isinstance(argument, torch.Tensor) and (argument.is_neg() or argument.is_conj())


def compile_graph(module: GraphModule, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any]) -> Compiled:
    rest = {**(list_mode_options(mode) if mode else {}), **options}
    choices = choices_from(rest)
    fallback = rest.pop("fallback", "inductor")
    split = Splitter(choices)
    expect_choice("the option fallback", fallback, ("inductor", "eager"))
    if fallback == "eager" and rest:
        raise ValueError(f"without Inductor, the options {', '.join(rest)} mean nothing")
    if fallback == "inductor" and not any(map(_is_lazily_negated, inputs)):
        compiled = compile_over_inductor(module, inputs, split, rest)
    else:
        compiled = compile_over_eager(module, inputs, split)

    def run(*arguments: Any) -> Any:
        if split.outside and (choices.strict or _settings.current().strict):
            raise _strict_error(split.outside)
        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            raise RuntimeError('the back end "fusemm" takes no forward-mode tangent; detach its inputs')
        if choices.pack and choices.replays and not weights.follow_for_replay(arguments):
            raise _core.Error("new weights need other kernels than the CUDA graph has; call torch.compiler.reset()")
        return compiled(*arguments)

    return run
