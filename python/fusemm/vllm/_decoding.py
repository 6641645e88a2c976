"""What the attention back ends share: a layer's calls of `decode_attention`, and the way into vLLM's classes."""

import functools
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _core
from .._formats.layer import ceil_div
from ..torch._ops.attention import decode_attention
from ..torch._runtime import is_capturing
from ._batches import Batch, Batches
from ._programs import Calls, compile_all, load_all, log
from ._releases import check_subclasses

E4M3 = torch.float8_e4m3fn
_TABLE_ALIGNMENT = 128  # In tokens, to which vLLM rounds the width of its block tables.


def has_fp8_cache(layer: Any) -> bool:
    return layer.kv_cache_dtype in ("fp8", "fp8_e4m3")


def common_obstacles(layer: Any, config: Any, v_size: int) -> dict[str, Any]:
    """The reasons why an attention layer of any kind must keep its back end, each with whether it holds."""
    parallel, plain = config.parallel_config, ("auto", str(config.model_config.dtype).removeprefix("torch."))
    refusal = _core.attention_refusal(tokens=1, qk_size=layer.head_size, v_size=v_size, page_size=0)
    return {
        refusal: bool(refusal),
        f"its cache is {layer.kv_cache_dtype}": layer.kv_cache_dtype not in plain and not has_fp8_cache(layer),
        "it shares another layer's cache": getattr(layer, "kv_sharing_target_layer_name", None) is not None,
        "context parallelism cuts its keys": (
            parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1
        ),
    }


class Requests(NamedTuple):
    """vLLM's tensors, which may go on past those that decode."""

    lengths: Tensor
    page_table: Tensor
    query_starts: Tensor


def decode(batch: Batch, query: Tensor, rows: int, requests: Requests, arguments: dict[str, Any]) -> Tensor:
    """Attention for the first `rows` of the query."""
    arguments = arguments | {"lengths": requests.lengths[: batch.requests], "page_table": requests.page_table}
    if not batch.is_packed:
        result: Tensor = decode_attention(query[:rows].unflatten(0, (batch.requests, -1)), **arguments)
        return result.flatten(0, 1)
    padded = query.new_empty(batch.rows, *query.shape[1:])  # So that one program serves every sum of tokens.
    padded[:rows] = query[:rows]
    starts = requests.query_starts[: batch.requests + 1]
    packed: Tensor = decode_attention(padded, query_starts=starts, max_tokens=batch.tokens, **arguments)
    return packed[:rows]


def _try_decoding(batch: Batch, device: torch.device, *, like: Tensor, width: int, **arguments: Any) -> None:
    query = torch.empty_strided((batch.rows, *like.shape[1:]), like.stride(), dtype=like.dtype, device=device)
    zeros = torch.zeros(batch.requests + 1, dtype=torch.int32, device=device)
    decode(batch, query, batch.rows, Requests(zeros, zeros.new_zeros(batch.requests, width), zeros), arguments)


class CachePrograms:
    """A layer's programs that depend on its cache's shape. They are made in the first warm-up run that has a cache."""

    def __init__(self, config: Any, v_size: int, ready: set[Hashable]) -> None:
        """A model's layers share `ready`."""
        self.dtype, self.v_size, self._ready = config.model_config.dtype, v_size, ready
        self.other_calls: Callable[[], list[Calls]] = list  # Those of a fused layer.
        self.expect(0, set())

    def expect(self, longest_request: int, batches: set[Batch]) -> None:
        """With a length of 0, the cache will serve no requests."""
        self._longest, self._batches, self._width, self._pages = longest_request, sorted(batches), 0, 0

    def are_missing(self, cache: Tensor, table: Tensor | None) -> bool:
        if not self._longest:
            return False
        has_new_table = table is not None and table.shape[1] != self._width
        return (has_new_table or cache.shape[0] != self._pages) and not is_capturing()

    def make(self, query: Tensor, table: Tensor | None, arguments: dict[str, Any]) -> None:
        """For queries with the layout of this one, and these of `decode`'s arguments."""
        self._pages, page_size = arguments["keys"].shape[:2]
        if table is None:  # With some settings, only a request brings a block table.
            self._width = ceil_div(ceil_div(self._longest, _TABLE_ALIGNMENT) * _TABLE_ALIGNMENT, page_size)
        else:
            self._width = table.shape[1]
        arguments = {"like": query[:2], "width": self._width, **arguments}
        own = [Calls(_try_decoding, query.device, arguments, self._batches, self._batches)] if self._batches else []
        new = {kind: calls for calls in (*own, *self.other_calls()) if (kind := calls.kind()) not in self._ready}
        if not new:
            return
        start, before = time.perf_counter(), _core.compilation_count()
        compile_all([program for calls in new.values() for program in calls.planned()])
        load_all([calls.trials() for calls in new.values()], threads=1)  # The cache leaves room for one batch.
        if query.is_cuda:  # The trials ran on another stream.
            torch.cuda.synchronize(query.device)
        self._ready.update(new)
        compiled = _core.compilation_count() - before
        log(f"fusemm: {compiled} kernels compiled for the KV cache, in {time.perf_counter() - start:.1f} s")


def announce_cache(spec: Any, layer_names: list[str], config: Any) -> Batches:
    """For a new metadata builder. vLLM makes those for each cache that it allocates."""
    layers = [config.compilation_config.static_forward_context[name] for name in layer_names]
    batches = Batches(config, layers[0].head_size, layers[0].impl.programs.v_size, spec.block_size)
    # Before the real cache, vLLM may make a small one with which to measure its CUDA graphs.
    is_real = config.cache_config.num_gpu_blocks is not None
    if not is_real:
        batches.all.clear()
    for layer in layers:
        layer.impl.programs.expect(config.model_config.max_model_len if is_real else 0, batches.all)
    return batches


def batch_of(metadata: Any) -> Batch | None:
    """The program that a builder has chosen, if any."""
    return getattr(metadata, "fusemm_batch", None)


@functools.cache
def _extended(backend: Any, builder: type, impl: type) -> Any:
    def subclass(*bases: type, **members: object) -> type:
        return type(f"Fusemm{bases[-1].__name__}", bases, {"__module__": __name__, **members})

    builder, impl = subclass(builder, backend.get_builder_cls()), subclass(impl, backend.get_impl_cls())
    check_subclasses(builder, impl)
    return subclass(backend, get_builder_cls=staticmethod(lambda: builder), get_impl_cls=staticmethod(lambda: impl))


def backend_obstacle(layer: Any, known: tuple[str, ...]) -> str:
    """Back ends go by their names, because importing one that vLLM has not chosen can fail."""
    backend = layer.attn_backend
    is_known = f"{backend.__module__}.{backend.__name__}" in known and type(layer.impl) is backend.get_impl_cls()
    return "" if is_known else f"its back end is {backend.__name__}"


def extend_backend(layer: Any, builder: type, impl: type, programs: CachePrograms) -> None:
    """Lays our classes over those of the back end that vLLM has chosen, before it makes a cache."""
    layer.attn_backend = _extended(layer.attn_backend, builder, impl)
    layer.impl.__class__ = layer.attn_backend.get_impl_cls()
    layer.impl.programs = programs
