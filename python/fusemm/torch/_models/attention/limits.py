"""What the attention kernels take. A model on the CPU keeps to the same, so that it runs the same code."""

import contextlib
import itertools
import operator
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from .... import _core


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _fits(tokens: int, qk_size: int, v_size: int, page_size: int) -> bool:
    return not _core.attention_refusal(tokens=tokens, qk_size=qk_size, v_size=v_size, page_size=page_size)


MOST_TOKENS = next(tokens for tokens in itertools.count() if not _fits(tokens + 1, 128, 128, 0))
TYPES = (torch.bfloat16, torch.float16)


def kernel_takes(query: Tensor, qk_size: int, v_size: int, page_size: int = 0) -> bool:
    """For a query of [B, heads, tokens, D]."""
    sizes = [operator.index(size) for size in (query.shape[2], qk_size, v_size, page_size)]  # They may be symbolic.
    return query.dtype in TYPES and _fits(*sizes)


_is_for_graph = ContextVar("fusemm.is_for_graph", default=False)


@contextlib.contextmanager
def as_in_a_graph() -> Iterator[None]:
    """An eager call in here takes the paths that it will take when it is captured."""
    token = _is_for_graph.set(True)
    try:
        yield
    finally:
        _is_for_graph.reset(token)


def may_read(tensor: Tensor) -> bool:
    """Whether the host may wait for its values, or keep it for later."""
    if torch.compiler.is_compiling() or _is_for_graph.get():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
