"""The work on a whole model: its table, its gated MLPs, its decoder layers, and all its kernels.

vLLM shows a quantization method one layer at a time. So this begins when the first layer has its weights, and ends with
the last.
"""

import hashlib
import re
import time
import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn
from vllm.config import get_current_vllm_config

from .. import __version__, _core
from ._experts import FusemmExpertsMethod
from ._gating import fuse_activation
from ._head import claim_head
from ._linear import FusemmLinearMethod
from ._method import Method, packed_parameters
from ._options import options_of
from ._programs import Calls, compile_all, landmarks, load_all, log
from ._slabs import Slabs

_parents: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


class Verdict(NamedTuple):
    """A layer has it as `fusemm_verdict`."""

    name: str
    reason: str  # Why it keeps vLLM's kernel. Empty if it runs on fusemm.
    config: Any  # vLLM's, for the part of the model that holds it.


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


def _enlist_head(model: nn.Module, config: Any) -> Any:
    """Returns the output head, if it is to be rounded. Only the whole model shows whether it is tied."""
    scheme = options_of(config).head
    if scheme is None or (claim := claim_head(model, scheme, config)) is None:
        return None
    head, method = claim
    head.quant_method = enlist(head, method.name, method)
    return head


def table(layers: list[Any], others: Iterable[tuple[str, bool, str]] = ()) -> str:
    """Each of the `others` has a name, whether it runs on fusemm, and a note."""

    def row(layer: Any) -> tuple[str, bool, str]:
        name, reason, _ = layer.fusemm_verdict
        return name, not reason, reason or layer.quant_method.describe()

    counts = Counter(
        (re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name), "fusemm" if is_ours else "vLLM", text)
        for name, is_ours, text in (*map(row, layers), *others)
    )
    rows = [("Layers", "Count", "Runs on", ""), *((name, str(n), *rest) for (name, *rest), n in counts.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows)


class _StartUp:
    def __init__(self, layer: Any) -> None:
        # Importing vLLM's FlashAttention fixes its support for CUDA graphs, so the server's config must be known.
        from ._families import Fusion

        model, config = layer, layer.fusemm_verdict.config
        while (parent := _parent_of(model)) is not None:
            model = parent
        head = _enlist_head(model, config)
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
        self._take_routing()
        self._fusion = Fusion(model, config, bool(self._layers))
        self._table = table(layers, self._fusion.rows)
        log(f"fusemm {__version__}:\n{self._table}")
        self._configs = {id(config): config for _, _, config in (each.fusemm_verdict for each in layers)}.values()
        self._compile()
        # Unless weights are rounded as they load, all are here, and vLLM may have passed the head already.
        if head is not None and not any(getattr(each.quant_method, "uses_meta_device", False) for each in layers):
            head.quant_method.process_weights_after_loading(head)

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
            log(f"fusemm: {compiled} kernels compiled, and every token count ready, in {self._seconds:.1f} s")
        if not self._pending:
            self._key_compile_cache()

    def _fuse_activations(self) -> None:
        for layer in self._layers:
            # An adapter adds to the gate and up projections before their activation.
            if isinstance(layer.quant_method, FusemmLinearMethod) and layer.fusemm_verdict.config.lora_config is None:
                fuse_activation(_parent_of(layer) or layer, layer, layer.quant_method)

    def _take_routing(self) -> None:
        for layer in self._layers:
            if isinstance(layer.quant_method, FusemmExpertsMethod):
                layer.quant_method.take_routing(_parent_of(layer))

    def _kinds(self, layers: list[Any]) -> list[tuple[Any, Method]]:
        return list({layer.quant_method.kind(): (layer, layer.quant_method) for layer in layers}.values())

    def _unfused(self) -> list[tuple[Any, Method]]:
        fused = {linear for layer in self._fusion.layers for linear in layer.linear_layers()}
        return self._kinds([layer for layer in self._layers if layer not in fused])

    def _fused(self) -> list[Calls]:
        """What comes before attention must wait for the KV cache."""
        every = (calls for layer in self._fusion.layers for calls in layer.feed_forward_calls())
        return list({calls.kind(): calls for calls in every}.values())

    def _compile(self) -> None:
        """Before packing would compile the first few kernels one by one."""
        start = time.perf_counter()
        packing = (program for _, method in self._kinds(self._layers) for program in method.packing_programs())
        unfused = (method.planned(n) for _, method in self._unfused() for n in landmarks(method.token_counts()))
        compile_all([*packing, *unfused, *(program for calls in self._fused() for program in calls.planned())])
        self._seconds += time.perf_counter() - start

    def _load_programs(self) -> None:
        start = time.perf_counter()
        unfused = [(method.trial(layer), method.token_counts()) for layer, method in self._unfused()]
        load_all([*unfused, *(calls.trials() for calls in self._fused())])
        self._seconds += time.perf_counter() - start

    def _key_compile_cache(self) -> None:
        """vLLM's compiled graphs hold our choices and the weights' formats, of which its cache key knows nothing."""
        choices = __version__, self._table, [layer.quant_method.formats for layer in self._layers]
        for config in self._configs:
            config.additional_config[f"fusemm {hashlib.sha256(repr(choices).encode()).hexdigest()}"] = True
