"""The work on a whole model: its table, its gated MLPs, and all its kernels.

vLLM shows a quantization method one layer at a time. So this begins when the first layer has its weights, and ends with
the last.
"""

import hashlib
import re
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm.auto import tqdm
from vllm.config import get_current_vllm_config
from vllm.distributed import is_local_first_rank
from vllm.logger import init_logger

from .. import __version__, _core
from .._warm_up import compile_kernels
from ._gating import fuse_activation
from ._linear import FusemmLinearMethod
from ._method import Method, packed_parameters
from ._slabs import Slabs

_LOADING_THREADS = 4  # Each may hold a result as large as a full batch's.
_parents: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


class Verdict(NamedTuple):
    """A layer has it as `fusemm_verdict`."""

    name: str
    reason: str  # Why it keeps vLLM's kernel. Empty if it runs on fusemm.
    config: Any  # vLLM's, for the part of the model that holds it.


def _log(message: str) -> None:
    if is_local_first_rank():
        init_logger("vllm.fusemm").info("%s", message)


@nn.modules.module.register_module_module_registration_hook
def _note_parent(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """vLLM tells a method nothing of what surrounds its layer. This module is imported before any model is built."""
    if child is not None:
        _parents.setdefault(child, weakref.ref(parent))


def _parent_of(module: nn.Module) -> nn.Module | None:
    return _parents[module]() if module in _parents else None


def enlist(layer: Any, name: str, method: Any, reason: str = "") -> Any:
    """Returns `method`, which now has its part in the model's start-up."""
    layer.fusemm_verdict = Verdict(name, reason, get_current_vllm_config())
    if method is not None:
        process = method.process_weights_after_loading

        def process_in_turn(layer: Any) -> None:
            start_up = getattr(layer, "fusemm_start_up", None) or _StartUp(layer)
            process(layer)
            start_up.count(layer)

        method.process_weights_after_loading = process_in_turn
    return method


def table(layers: list[Any]) -> str:
    def row(layer: Any) -> tuple[str, str, str]:
        name, reason, _ = layer.fusemm_verdict
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
        return (pattern, "vLLM", reason) if reason else (pattern, "fusemm", layer.quant_method.describe())

    counts = Counter(map(row, layers))
    rows = [("Layers", "Count", "Runs on", ""), *((name, str(n), *rest) for (name, *rest), n in counts.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows)


class _StartUp:
    def __init__(self, layer: nn.Module) -> None:
        model = layer
        while (parent := _parent_of(model)) is not None:
            model = parent
        enlisted: list[Any] = [module for module in model.modules() if hasattr(module, "fusemm_verdict")]
        layers = [each for each in enlisted if not hasattr(each, "fusemm_start_up")]  # A draft model may share some.
        for each in layers:
            each.fusemm_start_up = self
            if not each.fusemm_verdict.reason and not isinstance(each.quant_method, Method):
                each.fusemm_verdict = each.fusemm_verdict._replace(reason="the model gave it a method of its own")
        self._layers = [each for each in layers if not each.fusemm_verdict.reason]
        self._pending, self._slabs = set(self._layers), Slabs()
        self._seconds, self._compilations = 0.0, _core.compilation_count()
        self._fuse_activations()
        self._table = table(layers)
        _log(f"fusemm {__version__}:\n{self._table}")
        self._configs = {id(config): config for _, _, config in (each.fusemm_verdict for each in layers)}.values()
        self._compile()

    def count(self, layer: nn.Module) -> None:
        """Notes that a layer has its weights."""
        is_last = self._pending == {layer}
        if layer in self._pending:
            self._pending.remove(layer)
            for packed in packed_parameters(layer):
                self._slabs.add(packed)
        if is_last:
            self._slabs.flush()
            self._load_programs()
            compiled = _core.compilation_count() - self._compilations
            _log(f"fusemm: {compiled} kernels compiled, and every token count ready, in {self._seconds:.1f} s")
        if not self._pending:
            self._key_compile_cache()

    def _fuse_activations(self) -> None:
        for layer in self._layers:
            # An adapter adds to the gate and up projections before their activation.
            if isinstance(layer.quant_method, FusemmLinearMethod) and layer.fusemm_verdict.config.lora_config is None:
                fuse_activation(_parent_of(layer) or layer, layer, layer.quant_method)

    def _kinds(self) -> list[tuple[Any, Method]]:
        return list({layer.quant_method.kind(): (layer, layer.quant_method) for layer in self._layers}.values())

    def _compile(self) -> None:
        """On all cores at once, before packing would compile the first few one by one."""
        start, kernels = time.perf_counter(), _core.KernelSet()
        for _, method in self._kinds():
            # A graph brings the kernels of all the counts down to the last power of two.
            counts = [n for n in method.token_counts() if n.bit_count() == 1 or n == method.token_counts()[-1]]
            for program in *method.packing_programs(), *map(method.planned, counts):
                kernels.add(*program)
        compile_kernels(kernels, progress=bool(self._layers) and is_local_first_rank())
        self._seconds += time.perf_counter() - start

    def _load_programs(self) -> None:
        start = time.perf_counter()
        kinds = self._kinds()
        total = sum(len(method.token_counts()) for _, method in kinds)
        bar = tqdm(desc="fusemm: loading", total=total, unit="program", disable=not is_local_first_rank())
        with bar, ThreadPoolExecutor(_LOADING_THREADS) as pool:
            for layer, method in kinds:
                # The largest first, so that the others reuse its memory.
                for _ in pool.map(torch.inference_mode()(method.trial(layer)), reversed(method.token_counts())):
                    bar.update()
        self._seconds += time.perf_counter() - start

    def _key_compile_cache(self) -> None:
        """vLLM's compiled graphs hold our choices and the weights' formats, of which its cache key knows nothing."""
        choices = __version__, self._table, [layer.quant_method.formats for layer in self._layers]
        for config in self._configs:
            config.additional_config[f"fusemm {hashlib.sha256(repr(choices).encode()).hexdigest()}"] = True
