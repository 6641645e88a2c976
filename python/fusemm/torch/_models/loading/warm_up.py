"""Compiles a model's kernels on all cores while its weights load, so that no first call has to."""

import contextlib
import contextvars
import os
from collections.abc import Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .... import _core
from ...._warm_up import compile_kernels, samples_of
from ..._runtime import Record
from ..._warm_up import Calls, add_guess
from ..analysis.recognize import is_transformer_layer
from ..attention import plain
from ..layers import PackedMatmul
from ..parallel import is_split
from . import rehearsal

DEVICE_TYPES = ("cuda",)
_PROMPTS = 1, 8, 100, 300
"""Lengths at which PyTorch's libraries choose different kernels."""
_compiled: set[Record] = set()
"""By all the models of this process."""


def _matmuls(module: nn.Module) -> list[PackedMatmul]:
    return [part for part in module.modules() if isinstance(part, PackedMatmul)]


def _calls_in(scene: rehearsal.Scene) -> list[Record]:
    """Three dry runs tell those of all its counts."""
    one, two, three = (Calls(scene.play, count, is_dry=True) for count in (1, 2, 3))
    counts = range(2, scene.most + 1) if two.outline == three.outline else range(0)
    foreseen = [call for position in samples_of(counts) for call in three.extrapolate(two, counts[position])]
    return [call.at_top() for call in (*one.records, *two.records, *three.records, *foreseen)]


def _compile(calls: list[Record], progress: bool) -> None:
    kernels = _core.KernelSet()
    with ThreadPoolExecutor(os.cpu_count()) as planners:
        list(planners.map(lambda call: add_guess(call, kernels.add), calls))
    compile_kernels(kernels, progress)
    _compiled.update(calls)


@contextlib.contextmanager
def _forgetting_calls(model: nn.Module) -> Iterator[None]:
    """Some models keep a value from call to call, as Qwen-VL does the offsets of its batch's positions."""
    before = {part: dict(vars(part)) for part in model.modules() if isinstance(part, PreTrainedModel)}
    yield
    for part, attributes in before.items():
        vars(part).update(attributes)


class WarmUp:
    """For calls of up to `most` tokens. It is only a head start, so a model that it cannot call is left alone."""

    def __init__(self, model: Any, most: int, progress: bool) -> None:
        self._model, self._most, self._progress = model, most, progress
        self._compiler = ThreadPoolExecutor(1, "fusemm-warm-up")
        self._jobs: list[Future[None]] = []
        self._known: set[Hashable] = set()
        self._layer: tuple[nn.ModuleList, int] | None = None
        decoder = model.get_decoder()
        lists = [part for part in decoder.modules() if isinstance(part, nn.ModuleList)]
        self._places = {
            module: (layers, index)
            for layers in lists[:1]
            for index, layer in enumerate(layers)
            if is_transformer_layer(layer)
            for module in layer.modules()
        }

    def after_block(self, name: str) -> None:
        """The first layer of each kind stands for all that are still to be read."""
        done, self._layer = self._layer, self._places.get(self._model.get_submodule(name))
        if done is None or done == self._layer or not self._is_wanted():
            return
        layers, index = done
        matmuls = _matmuls(layers[index])
        kind = tuple((matmul.shape, matmul.weight().format, matmul.input_block) for matmul in matmuls)
        if matmuls and kind not in self._known:
            self._known.add(kind)
            with contextlib.suppress(Exception):
                self._rehearse(rehearsal.first_layers(self._model, layers, index + 1, matmuls[0].packed.device))

    def finish(self) -> None:
        if self._is_wanted():
            with _forgetting_calls(self._model):
                self._rehearse(self._model)
                for job in self._jobs:
                    job.result()
                gpus = {tensor.device for tensor in self._model.buffers() if tensor.is_cuda}
                with contextlib.suppress(Exception), torch.no_grad(), torch.random.fork_rng(gpus):
                    self._run()
        self._compiler.shutdown()

    def _is_wanted(self) -> bool:
        """Not for a split model: its ranks would wait for each other here, and one may have failed."""
        first = next((part for part in self._model.modules() if isinstance(part, PackedMatmul)), None)
        is_on_gpu = first is not None and first.packed.device.type in DEVICE_TYPES
        return self._most > 0 and is_on_gpu and not is_split(self._model)

    def _rehearse(self, model: Any) -> None:
        calls: list[Record] = []
        for scene in rehearsal.scenes(model, self._most):
            with contextlib.suppress(Exception), torch.no_grad():
                calls += _calls_in(scene)
        if new := [call for call in dict.fromkeys(calls) if call not in self._known and call not in _compiled]:
            self._known.update(new)
            self._jobs.append(self._compiler.submit(_compile, new, self._progress))

    def _run(self) -> None:
        """PyTorch and its libraries load each of their kernels when it first runs."""
        model = self._model
        if model.main_input_name != "input_ids":
            return
        lengths = [length for length in _PROMPTS if length <= self._most and rehearsal.has_positions(model, length)]
        for length in lengths:
            tokens = torch.ones(1, length, dtype=torch.long, device=model.device)
            if not model.can_generate():
                model(tokens)
                continue
            both = tokens.expand(2, -1)
            steps: dict[str, Any] = {"max_new_tokens": 6, "min_new_tokens": 6, "num_beams": 1, "pad_token_id": 0}
            steps["cache_implementation"] = "dynamic"  # A checkpoint's "static" would start torch.compile.
            sampling = {"do_sample": True, "top_p": 0.9, "temperature": 1.5, "repetition_penalty": 1.1}
            sampling["remove_invalid_values"] = True  # Sampling from NaN would end all work on the GPU.
            model.generate(tokens, attention_mask=torch.ones_like(tokens), **steps, **sampling)
            if length > 1:
                model.generate(both, attention_mask=rehearsal.padding_of(both), **steps, do_sample=False)
        if lengths and self._most >= plain.FEWEST_FOR_CUDNN.get():
            contextvars.copy_context().run(self._run_as_if_long, lengths[-1])

    def _run_as_if_long(self, length: int) -> None:
        plain.FEWEST_FOR_CUDNN.set(0)
        rehearsal.prompt(self._model, 1, length)
