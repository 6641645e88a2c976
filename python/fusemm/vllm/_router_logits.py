"""From attention's result to a router's logits, as one program."""

from dataclasses import dataclass, replace

from torch import Tensor

from .. import _core
from .._core import Value
from ..torch._ops import layer_parts as parts
from ..torch._ops.decoder import NO_PROJECTION, flat_projection
from ..torch._ops.layer_parts import Norm, Projection
from ..torch._ops.operands import Result
from ..torch._ops.operators import Arguments, operator
from ..torch._runtime import Trace


@dataclass
class RouterLogits(Arguments):
    x: Tensor
    residual: Tensor
    norm: Norm
    router: Projection
    output: Projection | None

    by_token = ("x", "residual")

    def results(self) -> list[Result]:
        (tokens, width), dtype = self.residual.shape, self.x.dtype
        return [Result([tokens, each], dtype) for each in (self.router.weight.shape[0], width, width)]

    def build(self, trace: Trace) -> list[Value]:
        if trace.device.type == "cuda":  # A library's call would need a program for each token count.
            trace.settings = replace(trace.settings, backend="native")
        x = trace.input(self.x, "x")
        dtype = x.dtype
        if self.output is not None:
            x = parts.project(trace, "output", self.output, x, dtype, "precise")
        stream = _core.convert(parts.widened(x) + parts.widened(trace.input(self.residual, "residual")), dtype)
        normed = _core.convert(parts.normalize(trace, "norm.", self.norm, stream), dtype)
        logits = parts.project(trace, "router", self.router, normed, dtype, "precise")
        return [_core.convert(logits, dtype), normed, stream]


_router_logits = operator("vllm_router_logits", RouterLogits)


def router_logits(
    x: Tensor, *, residual: Tensor, norm: Norm, router: Projection, output: Projection | None
) -> list[Tensor]:
    """Returns the logits, the normed tokens, and the residual stream `residual + output(x)`."""
    flat_output = NO_PROJECTION if output is None else flat_projection("output", output)
    return _router_logits(x, residual, *norm, *flat_projection("router", router), *flat_output)
