"""Which of vLLM's batches run on `decode_attention`. Its programs are static in their sizes, and made at start-up.

A CUDA graph keeps the program of the batch that it was captured with, whatever batch it then serves. vLLM captures a
graph for decoding with the most tokens that a request may have in it, so that program fits them all.
"""

from typing import Any, NamedTuple

from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode

from .. import _core
from ._releases import captured_requests, varies_decode_lengths

_FEW_REQUESTS = 8  # So many have a program each, whether or not they have a CUDA graph.
_FEW_SPECULATING_REQUESTS = 64  # Likewise, with any numbers of tokens.


class Batch(NamedTuple):
    """The sizes of a program."""

    requests: int
    tokens: int
    is_packed: bool = False
    """If so, a request may have fewer tokens."""

    @property
    def rows(self) -> int:
        return self.requests * self.tokens


def reason_not_to_decode(config: Any) -> str:
    if envs.VLLM_BATCH_INVARIANT:  # Then a token's bits may not depend on whether its batch only decodes.
        return "with VLLM_BATCH_INVARIANT, decoding needs the kernel of prefill"
    is_whole = config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
    return "whole CUDA graphs also serve mixed batches" if is_whole else ""


def _is_uniform(batch: Batch, starts: Tensor) -> bool:
    """Whether each request has all its tokens, but for empty ones at the end, which pad the batch."""
    if batch.tokens == 1:
        return True
    bounds = starts[: batch.requests + 1].tolist()
    return bool(bounds[bounds[-1] // batch.tokens] == bounds[-1])


class Batches:
    """Those of a server that have a program."""

    def __init__(self, config: Any, qk_size: int, v_size: int, page_size: int) -> None:
        self._most_tokens = most_tokens = 1 + config.num_speculative_tokens
        wanted = set()
        if most_tokens > 1:
            wanted |= {Batch(requests, most_tokens, True) for requests in range(1, _FEW_SPECULATING_REQUESTS + 1)}
        if not varies_decode_lengths(config):  # Or no batch could vouch for the others that its graph will serve.
            wanted |= {
                Batch(requests, tokens)
                for tokens in {1, most_tokens}
                for requests in (*range(1, _FEW_REQUESTS + 1), *captured_requests(config, tokens))
            }
        sizes = {"qk_size": qk_size, "v_size": v_size, "page_size": page_size}
        self.all = {
            batch
            for batch in wanted
            if batch.requests <= config.scheduler_config.max_num_seqs
            and not _core.attention_refusal(tokens=batch.tokens, **sizes)
            and not reason_not_to_decode(config)
        }

    def find(self, requests: int, tokens: int, rows: int, starts: Tensor) -> Batch | None:
        """For requests of up to so many `tokens`, whose first rows are the `starts`, on the host."""
        uniform, packed = Batch(requests, tokens), Batch(requests, self._most_tokens, True)
        if uniform in self.all and rows == uniform.rows and _is_uniform(uniform, starts):
            return uniform
        return packed if packed in self.all and tokens <= packed.tokens and rows <= packed.rows else None
