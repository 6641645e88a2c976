"""`generate` with its decoding steps as a CUDA graph, since the host launches more slowly than the GPU runs."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin, StoppingCriteriaList

from ..patch import Patch
from . import capture, replay


def install(model: Any) -> None:
    model._fusemm_generation = Patch(_wrap)


@functools.cache
def _wrap() -> None:
    """On the base class, where `generate` looks up its loop for greedy search and sampling."""
    plain: Callable[..., Any] = GenerationMixin._sample

    @functools.wraps(plain)
    def sample(self: Any, input_ids: torch.Tensor, *args: Any, **options: Any) -> Any:
        settings = options.get("generation_config") if "stopping_criteria" in options else None
        with contextlib.ExitStack() as stack:
            if getattr(settings, "do_sample", False) and input_ids.device.type in replay.DEVICE_TYPES:
                stack.enter_context(capture.sampling())
            if "_fusemm_generation" in vars(self) and settings is not None and not settings.disable_compile:
                steps = settings.max_length - input_ids.shape[1] - 1  # Prefill gives the first token.
                self = stack.enter_context(contextlib.closing(replay.Replaying(self, steps)))
                options["stopping_criteria"] = StoppingCriteriaList([*options["stopping_criteria"], self.run_ahead])
            return plain(self, input_ids, *args, **options)

    GenerationMixin._sample = sample  # type: ignore[method-assign]
